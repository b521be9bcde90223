//! One stream's way into the pool, and the hit that it serves under its heap's lock alone.

use std::sync::Arc;

use custrata_driver::plumbing::{Allocator, Block, Owner, Pending, Point, Timeline};
use custrata_driver::{Context, Driver, Error, ErrorKind, Result, Stream};

use super::heap::STITCHED;
use super::heaps::StreamHeap;
use super::request::Request;
use super::{DevicePool, Pool};
use crate::placement::UNIT;

#[repr(align(128))] // Buffers count references to it, and threads should not share that line.
pub(super) struct Client {
    pub(super) heap: Arc<StreamHeap>,
    pub(super) pool: Arc<Pool>,
    /// The pool's, kept here to spare a hit three loads.
    pub(super) driver: Driver,
    pub(super) timeline: Arc<Timeline>,
    label: u32,
    alignment: u64,
}

impl Client {
    pub(super) fn new(handle: &DevicePool, stream: &Stream) -> Result<Self> {
        Self::in_heap(handle, stream, Some(stream.timeline()))
    }

    pub(super) fn reusing_first(handle: &DevicePool, stream: &Stream) -> Result<Self> {
        Self::in_heap(handle, stream, None)
    }

    fn in_heap(handle: &DevicePool, stream: &Stream, heap: Option<&Arc<Timeline>>) -> Result<Self> {
        let DevicePool { pool, label, alignment, .. } = handle.clone();
        pool.enter()?;
        stream.forbid_in_capture("attaching a pool", "attach it before the capture")?;
        let (own, other) = (&pool.context, stream.context());
        if own.device() != other.device() && !pool.memory.is_peer(other) {
            let message = format!(
                "a pool of {own:?} cannot serve a stream of {other:?}; use a stream of its own \
                 context, or allow that one as a peer"
            );
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        let heap = pool.heaps.lock().open(heap);
        let (driver, timeline) = (own.driver().clone(), stream.timeline().clone());
        Ok(Self { pool, heap, driver, timeline, label, alignment })
    }

    #[inline]
    fn request(&self, bytes: usize) -> Request {
        let len = (bytes as u64).clamp(1, i64::MAX as u64).next_multiple_of(UNIT);
        Request { bytes, len, alignment: self.alignment, label: self.label }
    }

    /// A block that only the heap's own stream may still use, up to the stamp.
    #[inline(always)]
    pub(super) fn hit(&self, bytes: usize) -> Option<(Block, u64)> {
        if self.pool.hooks.any() || !self.driver.is_usable() {
            return None;
        }
        let request = self.request(bytes);
        let mut heap = self.heap.lock();
        if !heap.hazards.is_empty() {
            return None;
        }
        let run = heap.placement.allocate(request.len, request.alignment)?;
        let block = heap.admit(run.slot, run.offset, &request);
        let may_be_peak = heap.account.charge();
        drop(heap);
        if may_be_peak {
            self.update_peak();
        }
        Some((block, run.stamp))
    }

    #[cold]
    fn update_peak(&self) {
        self.pool.heaps.lock().update_peak(&self.heap);
    }

    #[inline(never)]
    pub(super) fn miss(&self, bytes: usize) -> Result<(Block, Pending)> {
        let (block, pending) = self.pool.allocate(&self.heap, &self.request(bytes))?;
        self.pool.hooks.record(|recorder| {
            let labels = self.pool.labels.lock();
            recorder.allocated(&self.pool, &block, self.timeline.id(), labels.name(self.label));
        });
        Ok((block, pending))
    }

    /// Frees a block of this heap that only its own stream uses, up to `stamp`, unless that takes
    /// more than the heap.
    #[inline(always)]
    pub(super) fn free_quickly(&self, block: &Block, stamp: u64) -> bool {
        if self.pool.hooks.any() || block.token == STITCHED {
            return false;
        }
        self.heap.lock().free(block, stamp);
        // A waiter that came meanwhile may have looked at the heap just before.
        if self.pool.hooks.any() {
            self.pool.after_free();
        }
        true
    }

    pub(super) fn free_slowly(&self, heap: &Arc<StreamHeap>, block: &Block, pending: Pending) {
        // First, as the address may be handed out again at once.
        self.pool.hooks.record(|recorder| recorder.freed(&self.pool, block, self.timeline.id()));
        self.pool.release(heap, block, pending);
    }

    /// The work up to a stamp that a raw allocator left ahead of the timeline.
    #[cold]
    fn count_up_to(&self, stamp: u64) -> Pending {
        let last_use = self.heap.lock().last_use(&(0..0), stamp);
        last_use.into_pending()
    }
}

// SAFETY: a block's memory is in no other block, and stays mapped until it is released and its
// work is done; its next user is given that work. Peers are listed only once they have access.
unsafe impl Owner for Client {
    #[inline]
    fn context(&self) -> &Context {
        &self.pool.context
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        let stamp = match pending.points() {
            [] => Some(0),
            [only] if only.timeline().id() == self.heap.id => Some(only.count()),
            _ => None,
        };
        if !stamp.is_some_and(|stamp| self.free_quickly(&block, stamp)) {
            self.free_slowly(&self.heap, &block, pending);
        }
    }

    fn reach(&self, from: &Context) -> bool {
        self.pool.memory.is_peer(from)
    }
}

// SAFETY: as above; placement aligns every block, and rounds its length up.
unsafe impl Allocator for Client {
    #[inline(always)]
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        let Some((block, stamp)) = self.hit(bytes) else { return self.miss(bytes) };
        let pending = match stamp {
            _ if stamp <= self.timeline.completed() => Pending::new(),
            _ if stamp > self.timeline.submitted() => self.count_up_to(stamp),
            _ => Point::new(self.timeline.clone(), stamp).into(),
        };
        Ok((block, pending))
    }
}
