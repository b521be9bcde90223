//! The allocator of a stream that has no pool, which goes straight to the driver.

use custrata_sys::CallError;

use crate::base::error::Reworded;
use crate::core::tracking::{Allocator, Block, Owner, Pending};
use crate::{Context, Driver, Error, ErrorKind, Result};

impl Context {
    /// Makes an allocating driver call. If there is no room, it tries again after pending cleanup
    /// has finished.
    pub(crate) fn allocating<R>(
        &self,
        bytes: usize,
        kind: &'static str,
        mut allocate: impl FnMut(&Driver) -> Result<R, CallError>,
    ) -> Result<R> {
        match self.call_relaxed(&mut allocate) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.device().wait_for_cleanup()
            }
            outcome => return outcome,
        }
        self.call_relaxed(allocate).map_err(|source| match source.kind() {
            ErrorKind::OutOfMemory => {
                let message = format!(
                    "the driver has no room for {bytes} bytes of {kind} memory; free buffers, or \
                     trim the pools"
                );
                Error::new(source.kind(), Reworded { message, source })
            }
            _ => source,
        })
    }

    /// A block from `cuMemAlloc`, of at least one byte. If the device is full it fails at once,
    /// where [`Self::alloc`] would wait for the work on dropped buffers.
    pub(crate) fn alloc_without_waiting(&self, bytes: usize) -> Result<Block> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        self.call_relaxed(|driver| unsafe { driver.cuMemAlloc(&raw mut address, bytes) })?;
        Ok(Block::new(address, bytes, 0))
    }
}

/// Allocates with `cuMemAlloc`.
#[derive(Debug)]
pub(crate) struct PlainDevice(pub(crate) Context);

// SAFETY: a block is freed only after its work, and peer access exposes such memory.
unsafe impl Owner for PlainDevice {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: the block came from `cuMemAlloc`, and its work is done by then.
        self.0.destroy_after(pending, move |driver| unsafe { driver.cuMemFree(block.address) });
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        from.has_peer_access(&self.0)
    }

    fn access_remedy(&self) -> &'static str {
        "enable peer access with `Context::enable_peer_access`, and keep its guard"
    }
}

// SAFETY: the driver's allocations are fresh, and aligned to at least 256 bytes.
unsafe impl Allocator for PlainDevice {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        self.0.allocating(bytes, "device", |driver| unsafe {
            driver.cuMemAlloc(&raw mut address, bytes)
        })?;
        Ok((Block::new(address, bytes, 0), Pending::new()))
    }
}
