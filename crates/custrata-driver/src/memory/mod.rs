//! Typed memory: buffers, views of them, and the driver's own allocations.

mod buffer;
mod host_view;
pub(crate) mod plain;
mod view;

pub(crate) mod exports {
    pub use super::buffer::{Buffer, DeviceBuffer, PinnedBuffer, kind};
    pub use super::host_view::{HostView, HostViewMut};
    pub use super::view::{Slice, SliceMut, View, ViewMut};
}

pub(crate) mod plumbing {
    pub use super::buffer::bytes_of;
    pub use super::plain::{PlainDevice, PlainPinned};
}
