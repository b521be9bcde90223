//! Devices, contexts, streams and events, and the tracking that orders work between them.
//!
//! Each module imports only from those before it in this list: `cleanup` and `extensions`,
//! `device`, `context`, `tracking`, `peer` and `plain_allocator`, `stream`, and then the rest.

pub(crate) mod cleanup;
pub(crate) mod context;
pub(crate) mod device;
mod event;
pub(crate) mod extensions;
pub(crate) mod foreign_stream;
mod green;
mod host_function;
pub(crate) mod observe;
mod peer;
pub(crate) mod plain_allocator;
pub(crate) mod stream;
pub(crate) mod tracking;

pub(crate) mod exports {
    pub use super::context::exports::*;
    pub use super::device::Device;
    pub use super::event::exports::*;
    pub use super::green::{GreenContext, SmGroup, SmSplit};
    pub use super::observe::KernelFault;
    pub use super::peer::{PeerAccess, PeerLink};
    pub use super::stream::{Stream, StreamFlags};
}
