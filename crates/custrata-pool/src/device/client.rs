//! One stream's access to the pool, and the fast path, which takes only that stream's heap lock.

use std::ops::Deref;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use custrata_driver::plumbing::{Allocator, Block, Owner, Pending, Resource, Timeline};
use custrata_driver::{Context, Driver, Error, ErrorKind, Result, Stream};

use super::heap::{Heap, STITCHED, StreamHeap};
use super::request::Request;
use super::{DevicePool, Pool};
use crate::placement::UNIT;

/// A heap keeps at most this many [spare points](Heap::spare_points).
const SPARE_POINTS: usize = 256;

pub(super) struct Client {
    pub(super) heap: Arc<StreamHeap>,
    /// The heap's id, kept here to spare a hit a cache line.
    pub(super) heap_id: u64,
    pub(super) pool: Arc<Pool>,
    /// The pool's driver, kept here to spare a hit three loads.
    pub(super) driver: Driver,
    pub(super) timeline: Arc<Timeline>,
    label: u32,
    alignment: u64,
}

/// The client behind typed buffers. It is padded, as every buffer updates its reference count.
pub(super) struct BufferClient(CachePadded<Client>);

impl BufferClient {
    pub(super) fn new(client: Client) -> Arc<Self> {
        Arc::new(Self(client.into()))
    }
}

impl Deref for BufferClient {
    type Target = Client;

    #[inline]
    fn deref(&self) -> &Client {
        &self.0
    }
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
                "a pool of {own:?} cannot serve a stream of {other:?}; use a stream of the pool's \
                 context, or first call `DevicePool::allow_peer` with the stream's context"
            );
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        let heap = pool.heaps.lock().open(heap);
        let (driver, timeline) = (own.driver().clone(), stream.timeline().clone());
        Ok(Self { pool, heap_id: heap.id, heap, driver, timeline, label, alignment })
    }

    #[inline]
    fn request(&self, bytes: usize) -> Request {
        let len = ((bytes as u64).clamp(1, i64::MAX as u64) + (UNIT - 1)) & !(UNIT - 1);
        Request { bytes, len, alignment: self.alignment, label: self.label }
    }

    /// A block that only the heap's own stream may still use, up to the stamp.
    #[inline(always)]
    pub(super) fn hit(&self, bytes: usize) -> Option<(Block, u64)> {
        self.hit_with(bytes, |_, stamp| stamp)
    }

    /// A hit, and what `look` makes of its stamp while the heap is locked.
    #[inline(always)]
    fn hit_with<R>(
        &self,
        bytes: usize,
        look: impl FnOnce(&mut Heap, u64) -> R,
    ) -> Option<(Block, R)> {
        if self.pool.hooks.any() || !self.driver.is_usable() {
            return None;
        }
        let request = self.request(bytes);
        let mut heap = self.heap.lock();
        if !heap.hazards.is_empty() {
            return None;
        }
        let (block, stamp) = match heap.placement.allocate(request.len, request.alignment) {
            Some(run) => (heap.admit(run.slot, run.offset, &request), run.stamp),
            None => {
                let (block, stamp) = heap.try_to_borrow(&self.request(bytes))?;
                (Block::new(block.address, bytes, block.token), stamp)
            }
        };
        let (may_be_peak, seen) = (heap.account.charge(), look(&mut heap, stamp));
        drop(heap);
        if may_be_peak {
            self.update_peak();
        }
        Some((block, seen))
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

    /// Frees a block of this heap that only its own stream uses, up to `stamp`, and says whether it
    /// did. Hooks and stitched blocks need [`Client::free_slowly`].
    #[inline(always)]
    pub(super) fn free_quickly(&self, block: &Block, stamp: u64) -> bool {
        self.free_quickly_with(block, stamp, |_| {})
    }

    #[inline(always)]
    fn free_quickly_with(&self, block: &Block, stamp: u64, also: impl FnOnce(&mut Heap)) -> bool {
        if self.pool.hooks.any() || block.token == STITCHED {
            return false;
        }
        let mut heap = self.heap.lock();
        heap.free(block, stamp);
        also(&mut heap);
        drop(heap);
        // A waiter that came meanwhile may have looked at the heap just before.
        if self.pool.hooks.any() {
            self.pool.after_free();
        }
        true
    }

    pub(super) fn free_slowly(&self, heap: &Arc<StreamHeap>, block: &Block, pending: Pending) {
        // Record before releasing, as the address may be handed out again at once.
        self.pool.hooks.record(|recorder| recorder.freed(&self.pool, block, self.timeline.id()));
        self.pool.release(heap, block, pending);
    }

    /// The work up to a stamp, which a raw allocator may have left ahead of the timeline.
    #[cold]
    fn work_up_to(&self, stamp: u64) -> Pending {
        let last_use = self.heap.lock().work_up_to(stamp);
        last_use.into_pending()
    }
}

// SAFETY: a block's memory is in no other block, and stays mapped until it is released and its
// work is done; its next user is given that work. Peers are listed only once they have access.
unsafe impl Owner for BufferClient {
    #[inline]
    fn context(&self) -> &Context {
        &self.pool.context
    }

    unsafe fn release(&self, block: Block, mut pending: Pending) {
        let stamp = match pending.points() {
            [] => Some(0),
            [only] if only.timeline().id() == self.heap_id => Some(only.count()),
            _ => None,
        };
        let keep_point = |heap: &mut Heap| {
            if heap.spare_points.len() < SPARE_POINTS
                && let Some(point) = pending.take_only()
            {
                heap.spare_points.push(point);
            }
        };
        if !stamp.is_some_and(|stamp| self.free_quickly_with(&block, stamp, keep_point)) {
            self.free_slowly(&self.heap, &block, pending);
        }
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.pool.memory.is_peer(from)
    }

    fn access_remedy(&self) -> &'static str {
        "give that context peer access to the buffer's pool with `DevicePool::allow_peer`"
    }
}

// SAFETY: blocks are disjoint and come with their work. Placement aligns every block, and rounds
// its length up.
unsafe impl Allocator for BufferClient {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        let Some((block, stamp)) = self.hit(bytes) else { return self.miss(bytes) };
        let is_finished = stamp <= self.timeline.completed();
        Ok((block, if is_finished { Pending::new() } else { self.work_up_to(stamp) }))
    }

    /// Each case builds its resource itself, as passing the work through a `Result` costs time.
    unsafe fn resource(&self, this: Arc<dyn Owner>, bytes: usize) -> Result<Arc<Resource>> {
        let hit = self.hit_with(bytes, |heap, stamp| {
            (stamp > self.timeline.completed()).then(|| (stamp, heap.spare_points.pop()))
        });
        // SAFETY: `this` is the block's owner, and only that work uses the block.
        unsafe {
            Ok(match hit {
                Some((block, None)) => Resource::new(this, block, Pending::new()),
                Some((block, Some((stamp, spare)))) if stamp <= self.timeline.submitted() => {
                    let point = spare.unwrap_or_else(|| self.timeline.last_point());
                    Resource::new(this, block, point.at(stamp).into())
                }
                Some((block, Some((stamp, _)))) => {
                    Resource::new(this, block, self.work_up_to(stamp))
                }
                None => {
                    let (block, pending) = self.miss(bytes)?;
                    Resource::new(this, block, pending)
                }
            })
        }
    }
}
