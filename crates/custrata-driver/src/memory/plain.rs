//! Device buffers straight from the driver, with no pool.

use std::sync::Arc;

use crate::core::plain_allocator::PlainDevice;
use crate::core::tracking::Allocator;
use crate::{Buffer, Context, DeviceBuffer, Pod, Result};

impl Context {
    /// Allocates device memory with unspecified values from the driver, which is slow; a pool is
    /// not. Such a buffer can be exported to another process.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let allocator: Arc<dyn Allocator> = Arc::new(PlainDevice(self.clone()));
        // SAFETY: that allocator hands out device memory.
        unsafe { Buffer::allocate(&allocator, len) }
    }
}
