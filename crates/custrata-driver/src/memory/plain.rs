//! Memory straight from the driver, with no pool.

use std::ptr;
use std::sync::Arc;

use custrata_sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CallError};

use crate::tracking::{Allocator, Block, Owner, Pending};
use crate::{Buffer, Context, Driver, Error, ErrorKind, PinnedBuffer, Pod, Result};

#[derive(Debug, thiserror::Error)]
#[error(
    "the driver has no room for {bytes} bytes of {kind} memory; free buffers, or trim the pools"
)]
struct NoRoom {
    bytes: usize,
    kind: &'static str,
    source: Error,
}

impl Context {
    /// Makes an allocating driver call. If there is no room, it tries again once everything
    /// dropped has been freed.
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
            ErrorKind::OutOfMemory => Error::new(source.kind(), NoRoom { bytes, kind, source }),
            _ => source,
        })
    }

    /// Allocates zeroed pinned memory from the driver, which is slow; a pinned pool is not.
    /// Streams of every context can use it.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let allocator: Arc<dyn Allocator> = Arc::new(PlainPinned(self.clone()));
        // SAFETY: that allocator hands out pinned memory.
        unsafe { Buffer::allocate(&allocator, len) }
    }
}

/// Allocates with `cuMemAlloc`.
#[derive(Debug)]
pub struct PlainDevice(pub Context);

// SAFETY: a block is freed only after its work, and only this context reaches it.
unsafe impl Owner for PlainDevice {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: the block came from `cuMemAlloc`, and its work is done by then.
        self.0.destroy_after(pending, move |driver| unsafe { driver.cuMemFree(block.address) });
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

/// Allocates with `cuMemHostAlloc`.
#[derive(Debug)]
pub struct PlainPinned(pub Context);

// SAFETY: a block is freed only after its work, and is portable to every context of its driver.
unsafe impl Owner for PlainPinned {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: the block came from `cuMemHostAlloc`, and its work is done by then.
        self.0.destroy_after(pending, move |driver| unsafe {
            driver.cuMemFreeHost(ptr::with_exposed_provenance_mut(block.address as usize))
        });
    }

    fn reach(&self, from: &Context) -> bool {
        from.driver() == self.0.driver()
    }
}

// SAFETY: the driver's allocations are fresh and aligned, and are zeroed here.
unsafe impl Allocator for PlainPinned {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        self.0.allocating(bytes, "pinned", |driver| unsafe {
            driver.cuMemHostAlloc(&raw mut start, bytes, flags)
        })?;
        // SAFETY: the allocation has `bytes`, and nothing else refers to it.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok((Block::new(start.expose_provenance() as u64, bytes, 0), Pending::new()))
    }
}
