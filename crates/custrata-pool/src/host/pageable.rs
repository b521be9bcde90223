//! The pool of ordinary host memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, ptr};

use custrata_driver::plumbing::{Block, Pages, Pending, bytes_of};
use custrata_driver::sys::process;
use custrata_driver::{Pod, Result};

use super::arena::SegmentMemory;
use super::handle::{PoolHandle, builder_methods, pool_methods};
use super::pool::{Core, Settings, Source};

/// A pool of ordinary, pageable host memory. It needs no GPU. Clones are cheap, and are the same
/// pool.
///
/// Its memory is resident, in huge pages where the system has them, so that a new buffer costs no
/// page faults and the limit is what the process really holds.
///
/// ```
/// let pool = custrata_pool::HostPool::builder().limit(1 << 30).build();
/// let mut values = pool.alloc::<u32>(1000)?;
/// values.fill(7);
/// assert_eq!(pool.stats().requested_bytes, 4000);
/// # Ok::<(), custrata_driver::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct HostPool(pub(super) PoolHandle<System>);

/// Configures a [`HostPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct HostPoolBuilder {
    settings: Settings,
}

impl HostPoolBuilder {
    builder_methods!();

    /// Makes the pool, which is empty until it is first used.
    pub fn build(self) -> HostPool {
        HostPool(PoolHandle::new(System { epoch: process::watch() }, self.settings))
    }
}

impl Default for HostPool {
    fn default() -> Self {
        Self::new()
    }
}

impl HostPool {
    /// A pool with no limit.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts from the defaults of [`HostPool::new`].
    pub fn builder() -> HostPoolBuilder {
        HostPoolBuilder { settings: Settings::default() }
    }

    /// Allocates elements with unspecified values.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        let block = match bytes_of::<T>(len)? {
            // Not null, and aligned, as an empty slice must be.
            0 => Block::new(align_of::<T>() as u64, 0, 0),
            bytes => self.0.client.allocate_block(bytes)?.0,
        };
        // SAFETY: the block was just allocated for that many elements.
        Ok(unsafe { self.wrap(block, len) })
    }

    /// # Safety
    /// The block is this pool's, holds `len` elements, and nothing else uses it.
    pub(super) unsafe fn wrap<T: Pod>(&self, block: Block, len: usize) -> HostBuffer<T> {
        HostBuffer { core: self.0.client.core.clone(), block, len, _elements: PhantomData }
    }

    pool_methods!();

    /// Gives free pages back to the system, and returns their bytes. Up to 256 KiB stays on each
    /// side of a live block.
    pub fn trim(&self) -> usize {
        self.0.core().trim()
    }
}

/// Elements in a [`HostPool`], which are used as a slice. Dropping it gives them back.
pub struct HostBuffer<T> {
    core: Arc<Core<System>>,
    block: Block,
    len: usize,
    _elements: PhantomData<T>,
}

impl<T> HostBuffer<T> {
    fn elements(&self) -> *mut [T] {
        let start = ptr::with_exposed_provenance_mut(self.block.address as usize);
        ptr::slice_from_raw_parts_mut(start, self.len)
    }
}

impl<T> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is ours, aligned and initialised, and any bytes are a valid `T`.
        unsafe { &*self.elements() }
    }
}

impl<T> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is unique.
        unsafe { &mut *self.elements() }
    }
}

impl<T> Drop for HostBuffer<T> {
    fn drop(&mut self) {
        if self.block.bytes > 0 && self.core.source.is_usable() {
            // SAFETY: the block is the pool's, and no copy of a slice outlasts its borrow.
            unsafe { self.core.release(self.block, Pending::new()) };
        }
    }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (element, address) = (std::any::type_name::<T>(), self.block.address);
        write!(f, "HostBuffer([{element}; {}] at {address:#x})", self.len)
    }
}

pub(super) struct System {
    /// Tells the process that made the pool from a forked child.
    epoch: u64,
}

impl SegmentMemory for Pages {
    const SPLIT_OFF: Option<fn(&mut Self, usize) -> Self> = Some(Self::split_off);

    fn address(&self) -> u64 {
        self.as_ptr().addr() as u64
    }

    fn device_address(&self) -> u64 {
        self.address()
    }
}

// SAFETY: pages are fresh and zeroed, and last until they are dropped. GPU work never outlasts a
// borrow of pageable memory, so none is ever pending.
unsafe impl Source for System {
    const NAME: &str = "host";
    type SegmentMemory = Pages;

    fn is_usable(&self) -> bool {
        self.epoch == process::epoch()
    }

    fn obtain(&self, bytes: usize) -> Result<Pages> {
        Pages::new(bytes)
    }

    fn defer(&self, _: Pending, job: impl FnOnce() + Send + 'static) {
        job();
    }

    fn wait_for_deferred(&self) {}

    unsafe fn free_now(&self, segments: Vec<Pages>) {
        drop(segments);
    }

    unsafe fn free_after(&self, _: Pending, segments: Vec<Pages>) {
        drop(segments);
    }
}
