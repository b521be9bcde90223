//! Objects that are not plain bytes on a device: arrays, and users' values.

use std::any::Any;
use std::sync::Arc;

use custrata_driver::plumbing::Resource;
use custrata_driver::{Result, Slice, SliceMut, Stream};

/// Rebuilds one object from its bytes.
pub(crate) trait Codec: Send + Sync {
    /// Queues the work on `stream`, whose device the result is on.
    fn decode(&self, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Arc<dyn Decoded>>;
}

/// Such an object while it is on a device.
pub(crate) trait Decoded: Any + Send + Sync {
    /// Queues the work that writes it into `bytes`.
    ///
    /// # Safety
    /// Nothing has it uniquely.
    unsafe fn encode(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()>;

    /// The record of the GPU work on it, if it is one allocation.
    fn resource(&self) -> Option<&Arc<Resource>> {
        None
    }

    /// Without a [`Self::resource`]: a part of it that a graph was last found to refer to.
    fn captured(&self) -> Option<Arc<Resource>> {
        None
    }

    fn set_captured(&self, _part: &Arc<Resource>) {}
}
