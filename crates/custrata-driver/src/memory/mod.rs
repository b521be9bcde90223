//! Typed memory: buffers, views of them, and the driver's own allocations.

mod buffer;
mod driver_pool;
mod foreign;
mod growable;
mod host_view;
mod interprocess;
mod managed;
mod parts;
mod physical;
mod pinned;
mod pinned_pages;
mod plain;
mod pointer;
mod refused;
mod view;
mod virtual_memory;

pub(crate) mod exports {
    pub use super::buffer::{Buffer, DeviceBuffer, ManagedBuffer, PinnedBuffer, kind};
    pub use super::driver_pool::{DriverPool, DriverPoolStats};
    pub use super::growable::GrowableBuffer;
    pub use super::host_view::{HostView, HostViewMut};
    pub use super::interprocess::MemoryHandle;
    pub use super::managed::{Advice, Attachment, Location};
    pub use super::physical::PhysicalMemory;
    pub use super::pinned::PinnedFlags;
    pub use super::pointer::{MemoryKind, PointerInfo};
    pub use super::refused::Refused;
    pub use super::view::{Slice, SliceMut, View, ViewMut};
    pub use super::virtual_memory::PhysicalFlags;
}

pub(crate) mod plumbing {
    pub use super::buffer::bytes_of;
    pub use super::pinned_pages::{PINNED_ALIGNMENT, PinnedPages};
    pub use super::virtual_memory::{PhysicalKind, grant_access, reserve_addresses};
}
