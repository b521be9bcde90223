//! Allocating for a stream that the pool may never touch.
//!
//! A framework's stream can be destroyed, or begin a capture, at any time. So its lane counts on a
//! *proxy* stream. Frees are stamped ahead of the proxy's count, which *withholds* them from other
//! lanes, until a fence puts the proxy behind the real stream and the count catches up.

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{Mutex, Ordering};
use custrata_driver::plumbing::{Block, Pending, Raw};
use custrata_driver::sys::{CUstream, CUstream_st};
use custrata_driver::{Error, ErrorKind, Result, Stream};

use super::client::Client;
use super::heap::STITCHED;
use super::lanes::Lane;
use super::stitch::Stitch;
use super::{DevicePool, Pool};

/// A lane that withholds more stitches than this fences itself, so that old ones can be unmapped.
const STITCHES_WITHHELD: usize = 16;

/// Makes a stream wait for all work that may use the blocks freed so far, or says that it cannot
/// now. Any thread may call it, with no lock of the pool held.
type Fence = dyn Fn(CUstream) -> bool + Send + Sync;

/// Untyped blocks for work that only a fence can see. Freed blocks serve this allocator at once,
/// and the rest of the pool after the next fence.
pub struct FencedAllocator {
    client: Client,
}

struct Proxy {
    /// Locked to count, so that two threads cannot overshoot.
    stream: Mutex<Stream>,
    raw: Raw<CUstream_st>,
    fence: Box<Fence>,
}

/// What a fenced lane keeps from the others.
pub(super) struct Withheld {
    proxy: Arc<Proxy>,
    /// The stamp of frees from now on, which no fence in progress covers.
    next: u64,
    /// The highest stamp given out.
    highest: u64,
    /// The stitches of freed blocks, which stay mapped up to their stamp.
    stitches: Vec<(Arc<Stitch>, u64)>,
}

impl Withheld {
    #[inline]
    pub(super) fn stamp(&mut self) -> u64 {
        self.highest = self.next;
        self.next
    }

    pub(super) fn keep_mapped(&mut self, stitch: Arc<Stitch>) {
        let stamp = self.stamp();
        self.stitches.retain(|(known, _)| !Arc::ptr_eq(known, &stitch));
        self.stitches.push((stitch, stamp));
    }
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
        let next = stream.timeline().submitted() + 1;
        let proxy = Arc::new(Proxy { stream: Mutex::new(stream), raw, fence: Box::new(fence) });
        let withheld = Withheld { proxy, next, highest: 0, stitches: Vec::new() };
        client.lane.heap.lock().withheld = Some(Box::new(withheld));
        Ok(FencedAllocator { client })
    }

    /// As in [`DevicePool::stats`], without its walk.
    #[doc(hidden)]
    pub fn reserved_bytes(&self) -> usize {
        self.pool.memory.reserved.load(Ordering::SeqCst) as usize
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
        let others = pending.into_iter().filter(|point| point.timeline().id() != client.lane.id);
        let others: Pending = others.collect();
        let waited = if others.is_empty() { Ok(()) } else { wait(&others) };
        waited.inspect_err(|_| client.free_slowly(&client.lane, &block, others))?;
        Ok(block)
    }

    /// Frees a block. It neither waits nor calls the driver.
    ///
    /// # Safety
    /// The block came from this allocator. All its work has been submitted, the fence sees it, and
    /// the work of this allocator's later blocks follows it.
    #[inline]
    pub unsafe fn free(&self, block: &Block) {
        let Client { lane, pool, .. } = &self.client;
        if pool.hooks.any() || block.token == STITCHED {
            return self.client.free_slowly(lane, block, Pending::new());
        }
        let mut heap = lane.heap.lock();
        let stamp = heap.withheld.as_mut().map_or(u64::MAX, |withheld| withheld.stamp());
        heap.free(block, stamp);
        drop(heap);
        // A waiter that came meanwhile may have looked at the lane just before.
        if pool.hooks.any() {
            pool.after_free();
        }
    }

    /// Fences the blocks freed so far, and says whether none is withheld any more.
    pub fn publish(&self) -> bool {
        self.client.lane.publish(Proxy::fence)
    }

    /// As [`FencedAllocator::publish`], with a wait on the host in place of the fence. It is
    /// called only if a block is withheld.
    ///
    /// # Safety
    /// When `wait` returns true, all work on the blocks freed before the call is done.
    pub unsafe fn publish_after(&self, wait: impl FnOnce() -> bool) -> bool {
        self.client.lane.publish(|_| wait())
    }

    /// Blocks until the work behind all fences so far is done.
    pub fn wait_for_fences(&self) -> Result<()> {
        self.client.timeline.last_point().wait()
    }
}

impl Proxy {
    fn fence(&self) -> bool {
        (self.fence)(self.raw.get())
    }
}

impl Lane {
    fn publish(&self, fence: impl FnOnce(&Proxy) -> bool) -> bool {
        let mut heap = self.heap.lock();
        let published = heap.timeline.as_ref().map_or(0, |timeline| timeline.submitted());
        let Some(withheld) = heap.withheld.as_mut().filter(|w| w.highest > published) else {
            return true;
        };
        let (proxy, target) = (withheld.proxy.clone(), withheld.highest);
        withheld.next = target + 1;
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
        let mut heap = self.heap.lock();
        let stitches = heap.withheld.iter_mut().map(|withheld| &mut withheld.stitches);
        let covered = stitches.flat_map(|all| all.extract_if(.., |(_, stamp)| *stamp <= target));
        // The supply lists every stitch that is not idle, so none is unmapped here.
        covered.for_each(|(stitch, _)| stitch.note_use(&fenced));
        true
    }

    fn withholds_many_stitches(&self) -> bool {
        self.heap.lock().withheld.as_ref().is_some_and(|w| w.stitches.len() > STITCHES_WITHHELD)
    }
}

impl Pool {
    /// Fences what the lanes withhold from `seeker`, or with none from a trim.
    pub(super) fn publish_for(&self, seeker: Option<&Lane>) {
        let lanes = self.lanes.lock().all.clone();
        for lane in lanes {
            if seeker.is_none_or(|seeker| seeker.id != lane.id) || lane.withholds_many_stitches() {
                lane.publish(Proxy::fence);
            }
        }
    }
}

impl Drop for FencedAllocator {
    fn drop(&mut self) {
        let Client { driver, lane, pool, .. } = &self.client;
        if driver.is_usable() && self.publish() && lane.heap.lock().blocks == 0 {
            // The fence goes outside the lock.
            let withheld = lane.heap.lock().withheld.take();
            drop(withheld);
        } else {
            // Nothing stands for the work, so its memory has to stay mapped.
            std::mem::forget(pool.clone());
        }
    }
}

impl fmt::Debug for FencedAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FencedAllocator({})", self.client.lane.id)
    }
}
