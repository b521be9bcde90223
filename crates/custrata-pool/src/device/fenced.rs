//! Allocating for a stream that the pool may never touch.
//!
//! A framework's stream can be destroyed, or begin a capture, at any time. So its heap counts on a
//! *proxy* stream. Frees are stamped ahead of the proxy's count, which keeps them from other
//! heaps until a fence puts the proxy behind the real stream and the count catches up.

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::plumbing::{Block, Pending, Raw};
use custrata_driver::sys::CUstream;
use custrata_driver::{Error, ErrorKind, Result};

use super::client::Client;
use super::heap::{STITCHED, StreamHeap};
use super::order::{Order, Proxy, Unfenced};
use super::{DevicePool, Pool};

/// A heap with more unfenced stitches than this fences itself, so that old ones can be unmapped.
const UNFENCED_STITCHES: usize = 16;

/// Untyped blocks for work that only a fence can see. Freed blocks serve this allocator at once,
/// and the rest of the pool after the next fence.
pub struct FencedAllocator {
    client: Client,
}

impl DevicePool {
    /// An allocator for work that `fence` can see.
    ///
    /// # Safety
    /// When `fence` returns true, it has made the stream that it was given wait for all work that
    /// uses the blocks freed before the call.
    #[doc(hidden)]
    pub unsafe fn fenced_allocator(
        &self,
        fence: impl Fn(CUstream) -> bool + Send + Sync + 'static,
    ) -> Result<FencedAllocator> {
        if self.pool.hooks.is_poisoning() {
            let message = "a pool that poisons cannot serve a framework; turn poisoning off";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let stream = self.context().new_stream()?;
        let (client, raw) = (Client::new(self, &stream)?, stream.with_raw((), Raw::new)?);
        let timeline = stream.timeline().clone();
        let next = timeline.submitted() + 1;
        let proxy = Arc::new(Proxy { stream: Mutex::new(stream), raw, fence: Box::new(fence) });
        let unfenced = Box::new(Unfenced { proxy, next, highest: 0, stitches: Vec::new() });
        client.heap.lock().order = Order::Fenced { timeline, unfenced };
        Ok(FencedAllocator { client })
    }

    /// As in [`DevicePool::stats`], but in constant time.
    #[doc(hidden)]
    pub fn reserved_bytes(&self) -> usize {
        self.pool.memory.reserved() as usize
    }
}

impl FencedAllocator {
    /// A block that needs no wait and no driver call, if there is one. `bytes` is not 0.
    #[inline]
    pub fn hit(&self, bytes: usize) -> Option<Block> {
        self.client.hit(bytes).map(|(block, _)| block)
    }

    /// A block from anywhere in the pool. `wait` orders its work after the block's other users.
    pub fn miss(&self, bytes: usize, wait: impl FnOnce(&Pending) -> Result<()>) -> Result<Block> {
        let Self { client } = self;
        let (block, pending) = client.miss(bytes)?;
        let others = pending.into_iter().filter(|point| point.timeline().id() != client.heap.id);
        let others: Pending = others.collect();
        let waited = if others.is_empty() { Ok(()) } else { wait(&others) };
        waited.inspect_err(|_| client.free_slowly(&client.heap, &block, others))?;
        Ok(block)
    }

    /// Frees a block. It neither waits nor calls the driver.
    ///
    /// # Safety
    /// The block came from this allocator. All its work has been submitted, the fence sees it, and
    /// the work of this allocator's later blocks follows it.
    #[inline]
    pub unsafe fn free(&self, block: &Block) {
        let Client { heap, pool, .. } = &self.client;
        if pool.hooks.any() || block.token == STITCHED {
            return self.client.free_slowly(heap, block, Pending::new());
        }
        let mut heap = heap.lock();
        let stamp = heap.order.unfenced().map_or(u64::MAX, Unfenced::stamp);
        heap.free(block, stamp);
        drop(heap);
        // A waiter that came meanwhile may have looked at the heap just before.
        if pool.hooks.any() {
            pool.after_free();
        }
    }

    /// Fences the blocks freed so far, and says whether all of them now are.
    pub fn flush(&self) -> bool {
        self.client.heap.flush_with(Proxy::fence)
    }

    /// As [`FencedAllocator::flush`], with a wait on the host in place of the fence. `wait` is
    /// called only if a block is unfenced.
    ///
    /// # Safety
    /// When `wait` returns true, all work on the blocks freed before the call is done.
    pub unsafe fn flush_after(&self, wait: impl FnOnce() -> bool) -> bool {
        self.client.heap.flush_with(|_| wait())
    }

    /// Blocks until the work behind all fences so far is done.
    pub fn wait_for_fences(&self) -> Result<()> {
        self.client.timeline.last_point().wait()
    }
}

impl StreamHeap {
    /// Lets other heaps have the blocks freed so far, if this heap is fenced and its fence works.
    pub(super) fn flush(&self) {
        self.flush_with(Proxy::fence);
    }

    fn flush_with(&self, fence: impl FnOnce(&Proxy) -> bool) -> bool {
        let mut heap = self.lock();
        let flushed = heap.order.timeline().map_or(0, |timeline| timeline.submitted());
        let Some(unfenced) = heap.order.unfenced().filter(|u| u.highest > flushed) else {
            return true;
        };
        let (proxy, target) = (unfenced.proxy.clone(), unfenced.highest);
        unfenced.next = target + 1;
        drop(heap);
        if !fence(&proxy) {
            return false;
        }
        let stream = proxy.stream.lock();
        while stream.timeline().submitted() < target {
            stream.now();
        }
        let fenced = Pending::from(stream.timeline().last_point());
        drop(stream);
        let mut heap = self.lock();
        let stitches = heap.order.unfenced().into_iter().map(|unfenced| &mut unfenced.stitches);
        let covered = stitches.flat_map(|all| all.extract_if(.., |(_, stamp)| *stamp <= target));
        // The cache lists every stitch that is not idle, so none is unmapped here.
        covered.for_each(|(stitch, _)| stitch.note_use(&fenced));
        true
    }

    fn has_many_unfenced_stitches(&self) -> bool {
        self.lock().order.unfenced().is_some_and(|u| u.stitches.len() > UNFENCED_STITCHES)
    }
}

impl Pool {
    /// Fences the blocks that `requester` could not take yet. A trim passes `None`.
    pub(super) fn flush_for(&self, requester: Option<&StreamHeap>) {
        let heaps = self.heaps.lock().all.clone();
        for heap in heaps {
            if requester.is_none_or(|requester| requester.id != heap.id)
                || heap.has_many_unfenced_stitches()
            {
                heap.flush();
            }
        }
    }
}

impl Drop for FencedAllocator {
    fn drop(&mut self) {
        let Client { driver, heap, pool, timeline, .. } = &self.client;
        if driver.is_usable() && self.flush() && heap.lock().account.blocks == 0 {
            // The fence closure is dropped outside the lock.
            let fenced = std::mem::replace(&mut heap.lock().order, Order::of(timeline));
            drop(fenced);
        } else {
            // No event covers the stream's work, so the pool's memory has to stay mapped.
            std::mem::forget(pool.clone());
        }
    }
}

impl fmt::Debug for FencedAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FencedAllocator({})", self.client.heap.id)
    }
}
