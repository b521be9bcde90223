//! Converts between bytes and the objects that are not plain bytes on a device: arrays, and users'
//! values. Compression is a separate matter, in `core::packing`.

use std::any::Any;
use std::sync::Arc;

use custrata_driver::plumbing::Resource;
use custrata_driver::{Result, Slice, SliceMut, Stream};

/// Rebuilds one object from its bytes.
pub(crate) trait Codec: Send + Sync {
    /// Queues the work on `stream`, whose device the result is on.
    fn decode(&self, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Arc<dyn Decoded>>;
}

/// An array or a value while it is on a device.
pub(crate) trait Decoded: Any + Send + Sync {
    /// Queues the work that saves the object into `bytes`.
    ///
    /// # Safety
    /// No unique guard of the object exists.
    unsafe fn encode(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()>;

    /// The record of the GPU work on the object, if it is one allocation.
    fn resource(&self) -> Option<&Arc<Resource>> {
        None
    }

    /// For an object without a [`Self::resource`]: the part that a graph was last found to use.
    fn captured(&self) -> Option<Arc<Resource>> {
        None
    }

    fn set_captured(&self, _part: &Arc<Resource>) {}
}
