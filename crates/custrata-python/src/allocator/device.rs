//! A framework's blocks on one device.

use std::sync::Arc;

use custrata::plumbing::Block;
use custrata::plumbing::sync::Mutex;
use custrata::pool::{DevicePool, SegmentState};
use custrata::{Context, Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::deferred::{Collect, DeferredFrees, LiveBlock};
use super::graphs::{Captures, Graphs, PoolId};
use super::private::{PrivatePool, range_of};
use super::snapshot::{BlockInfo, MemoryLayout, merged};
use super::stats::AllocatorStats;
use super::stream_cache::{CacheKey, StreamCache, StreamName};
use super::streams::{ForeignStream, Keeper, KeptStreams, StreamHandle, capture_of, id_of};
use crate::gpu::Gpu;

/// Both frameworks' own allocators align blocks to this and round them up to it.
const BLOCK_ALIGNMENT: usize = 512;
/// Idle caches are closed, and their streams let go, once there are this many caches.
const CACHES_KEPT: usize = 32;

pub(super) struct DeviceAllocator {
    /// Never held across a driver call.
    accounting: Mutex<Accounting>,
    deferred: DeferredFrees,
    pub(super) captures: Captures,
    kept: Arc<KeptStreams>,
    aligned_pool: DevicePool,
    pool: Arc<DevicePool>,
    /// The runtime that shares the pool.
    gpu: Option<Arc<Gpu>>,
}

#[derive(Default)]
struct Accounting {
    /// The live blocks, by address.
    live: FxHashMap<u64, LiveBlock>,
    caches: FxHashMap<CacheKey, Arc<StreamCache>>,
    /// How many caches were left when idle ones were last closed.
    busy_caches: usize,
    stats: AllocatorStats,
}

impl Accounting {
    #[inline]
    fn admit(
        &mut self,
        (cache, block): (Arc<StreamCache>, Block),
        asked_bytes: usize,
        private: Option<Arc<PrivatePool>>,
    ) -> u64 {
        self.stats.count_in(asked_bytes, block.bytes);
        let live = LiveBlock { block, asked_bytes, cache, private, others: Vec::new() };
        self.live.insert(block.address, live);
        block.address
    }
}

fn is_refusal<T>(taken: &Result<T>) -> bool {
    taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

#[inline]
fn rounded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(BLOCK_ALIGNMENT).unwrap_or(bytes)
}

impl DeviceAllocator {
    pub(super) fn new(pool: Arc<DevicePool>, gpu: Option<Arc<Gpu>>) -> Result<Self> {
        Ok(Self {
            accounting: Mutex::default(),
            deferred: DeferredFrees::default(),
            captures: Captures::default(),
            kept: Arc::new(KeptStreams::new(pool.context())),
            aligned_pool: pool.aligned(BLOCK_ALIGNMENT)?,
            pool,
            gpu,
        })
    }

    pub(super) fn pool(&self) -> &DevicePool {
        &self.pool
    }

    #[inline]
    pub(super) fn context(&self) -> &Context {
        self.pool.context()
    }

    pub(super) fn ordinal(&self) -> usize {
        self.context().device().ordinal()
    }

    /// The graphs that the stream's work goes into, if it is being captured.
    ///
    /// # Safety
    /// The stream is alive.
    #[inline]
    unsafe fn graphs_of(&self, stream: StreamHandle) -> Result<Option<Graphs>> {
        if stream == StreamHandle::LEGACY {
            return Ok(None);
        }
        // SAFETY: by the caller's promise.
        let capture = unsafe { capture_of(self.context(), stream) }?;
        capture.map(|capture| self.captures.graphs_of(self.context(), &capture)).transpose()
    }

    /// The key of a stream that nothing keeps alive.
    ///
    /// # Safety
    /// The stream is alive, and is not being captured.
    unsafe fn key_by_id(&self, stream: StreamHandle) -> Result<CacheKey> {
        // SAFETY: by the caller's promise.
        let id = unsafe { id_of(self.context(), stream) }?;
        Ok(CacheKey { stream: StreamName::Id(id), graphs: None })
    }

    /// Allocates from the stream's own free blocks, which never waits. `bytes` is not 0.
    ///
    /// # Safety
    /// The stream is alive, and is of this device.
    #[inline]
    pub(super) unsafe fn hit(&self, stream: StreamHandle, bytes: usize) -> Option<u64> {
        self.deferred.collect(Collect::UpToFirstBusy);
        // SAFETY: by the caller's promise.
        let graphs = unsafe { self.graphs_of(stream) }.ok()?;
        if let Some(private) = self.captures.private_pool_for(graphs.as_ref()) {
            let taken = private.take(stream, rounded(bytes))?;
            return Some(self.accounting.lock().admit(taken, bytes, Some(private)));
        }
        if graphs.is_none() && self.captures.any_ended() {
            return None;
        }
        let key = CacheKey::of(stream, graphs.as_ref());
        let hit_in = |key| {
            let mut accounting = self.accounting.lock();
            let cache = accounting.caches.get(&key)?.clone();
            let block = cache.allocator.hit(rounded(bytes));
            Some(block.map(|block| accounting.admit((cache, block), bytes, None)))
        };
        match hit_in(key) {
            Some(hit) => hit,
            None if graphs.is_some() || stream.is_default() => None,
            // SAFETY: the stream is alive, and has just been seen to run.
            None => hit_in(unsafe { self.key_by_id(stream) }.ok()?)?,
        }
    }

    /// Allocates from anywhere in the pool. `bytes` is not 0.
    ///
    /// # Safety
    /// The stream is alive, and is of this device. It lives as long as its keeper.
    pub(super) unsafe fn miss(
        &self,
        stream: StreamHandle,
        keeper: Option<Keeper>,
        bytes: usize,
    ) -> Result<u64> {
        self.deferred.collect(Collect::All);
        // SAFETY: by the caller's promise.
        let graphs = unsafe { self.graphs_of(stream) }?;
        let is_capturing = graphs.is_some();
        if !is_capturing && self.captures.any_ended() {
            self.release_ended_graphs();
        }
        let private = self.captures.private_pool_for(graphs.as_ref());
        // Inductor's warm-up runs eagerly, in memory that its graphs will use.
        let graphs = graphs.or_else(|| Some(private.as_ref()?.graphs.clone()));
        let is_for_graphs = graphs.is_some();
        // SAFETY: by the caller's promise.
        let cache = unsafe { self.cache(stream, keeper, graphs) }?;
        let take = |bytes| {
            cache.allocator.miss(bytes, |pending| match is_for_graphs {
                true => pending.wait(),
                // SAFETY: the framework is about to submit to the stream.
                false => unsafe {
                    ForeignStream::new(self.context(), stream).wait_for_pending(pending)
                },
            })
        };
        let least = rounded(bytes);
        let mut taken =
            take(if private.is_some() { PrivatePool::segment_bytes(least) } else { least });
        let retries = is_refusal(&taken);
        if retries {
            self.deferred.collect(Collect::Wait);
            self.release_caches(is_capturing);
            if !is_capturing {
                self.release_dropped_views();
            }
            taken = take(least);
        }
        if let Some(private) = &private {
            taken = taken.map(|segment| private.grow(cache.clone(), segment, least));
        }
        let mut accounting = self.accounting.lock();
        accounting.stats.retries += u64::from(retries);
        accounting.stats.refusals += u64::from(is_refusal(&taken));
        accounting.stats.see_reserved(self.pool.reserved_bytes());
        Ok(accounting.admit((cache, taken?), bytes, private))
    }

    /// The address and the requested size of each live block of a private pool.
    pub(super) fn private_blocks(&self, pool: PoolId) -> Vec<(u64, usize)> {
        let Some(pool) = self.captures.private_pool(pool) else { return Vec::new() };
        let is_its =
            |live: &&LiveBlock| live.private.as_ref().is_some_and(|p| Arc::ptr_eq(p, &pool));
        let accounting = self.accounting.lock();
        accounting.live.values().filter(is_its).map(|l| (l.block.address, l.asked_bytes)).collect()
    }

    /// Allocates exactly these blocks of a private pool, or none of them.
    pub(super) fn restore(&self, pool: PoolId, blocks: &[(u64, usize)]) -> Result<()> {
        self.deferred.collect(Collect::Wait);
        let private = self.captures.private_pool(pool);
        for (index, &(address, bytes)) in blocks.iter().enumerate() {
            let taken = private.as_ref().and_then(|pool| pool.take_at(address, rounded(bytes)));
            let Some(taken) = taken else {
                // SAFETY: nothing has used them.
                blocks[..index].iter().for_each(|(address, _)| unsafe { self.free(*address) });
                let message = "a tensor that is no output of a compiled function still lives in \
                               its graphs' memory; drop it, or compile without CUDA graphs";
                return Err(Error::new(ErrorKind::Busy, message));
            };
            self.accounting.lock().admit(taken, bytes, private.clone());
        }
        Ok(())
    }

    /// # Safety
    /// As for [`DeviceAllocator::miss`]. The stream is being captured only if there are graphs.
    unsafe fn cache(
        &self,
        stream: StreamHandle,
        keeper: Option<Keeper>,
        graphs: Option<Graphs>,
    ) -> Result<Arc<StreamCache>> {
        let find = |key| self.accounting.lock().caches.get(&key).cloned();
        let mut key = CacheKey::of(stream, graphs.as_ref());
        if let Some(cache) = find(key) {
            return Ok(cache);
        }
        // SAFETY: by the caller's promise.
        let kept = unsafe { self.kept.keep(stream, keeper) };
        if kept.is_none() && graphs.is_none() {
            // SAFETY: by the caller's promise.
            key = unsafe { self.key_by_id(stream) }?;
            if let Some(cache) = find(key) {
                return Ok(cache);
            }
        }
        let accounting = self.accounting.lock();
        let is_crowded = accounting.caches.len() >= CACHES_KEPT.max(2 * accounting.busy_caches);
        drop(accounting);
        if is_crowded {
            self.release_caches(graphs.is_some());
        }
        let new = Arc::new(StreamCache::new(&self.aligned_pool, stream, kept, graphs, &self.kept)?);
        // If another thread was quicker, ours is dropped after the lock.
        let cache = self.accounting.lock().caches.entry(key).or_insert_with(|| new.clone()).clone();
        Ok(cache)
    }

    /// Whether no known stream is being captured. Waiting for the device would ruin a capture.
    fn sees_no_capture(&self) -> bool {
        !self.captures.any_announced() && self.kept.all().iter().all(|stream| stream.is_running())
    }

    /// Releases the runtime's memory whose views have been dropped.
    fn release_dropped_views(&self) {
        self.gpu.iter().filter(|_| self.sees_no_capture()).for_each(|gpu| gpu.fence_ended_loans());
    }

    /// Lets the whole pool have what the caches have freed, and closes the idle ones.
    fn release_caches(&self, is_capturing: bool) {
        let wait_for_device =
            || !is_capturing && self.sees_no_capture() && self.context().synchronize().is_ok();
        // SAFETY: synchronizing the context waits for all its work.
        self.caches().into_iter().for_each(|cache| unsafe { cache.release(wait_for_device) });
        let left = self.close_idle_caches(|_| true);
        self.accounting.lock().busy_caches = left;
    }

    /// Lets the whole pool have the memory of graphs that have ended. That takes a fence on every
    /// stream, so it cannot wait until a capture needs the memory.
    pub(super) fn release_ended_graphs(&self) {
        self.captures.acknowledge_ends();
        for cache in self.caches().into_iter().filter(|cache| cache.has_outlived_its_graphs()) {
            cache.allocator.flush();
        }
        self.close_idle_caches(StreamCache::has_outlived_its_graphs);
    }

    /// Closes the idle caches that `may_close` allows, and returns how many caches are left.
    fn close_idle_caches(&self, may_close: impl Fn(&StreamCache) -> bool) -> usize {
        let mut accounting = self.accounting.lock();
        let idle: Vec<_> =
            accounting.caches.extract_if(|_, l| may_close(l) && l.is_idle()).collect();
        let left = accounting.caches.len();
        drop(accounting);
        drop(idle);
        left
    }

    fn caches(&self) -> Vec<Arc<StreamCache>> {
        self.accounting.lock().caches.values().cloned().collect()
    }

    /// Frees a block. It never waits.
    ///
    /// # Safety
    /// Only its own stream and the recorded ones have used it, and no later work does.
    #[inline]
    pub(super) unsafe fn free(&self, address: u64) {
        let mut accounting = self.accounting.lock();
        let Some(live) = accounting.live.remove(&address) else { return };
        accounting.stats.count_out(live.asked_bytes, live.block.bytes);
        drop(accounting);
        // SAFETY: by the caller's promise.
        unsafe { self.deferred.free(live) };
    }

    pub(super) fn block_at(&self, address: u64) -> Option<BlockInfo> {
        self.accounting.lock().live.get(&address).map(BlockInfo::of)
    }

    /// The bytes of the framework's live blocks, rounded up.
    pub(super) fn used_bytes(&self) -> usize {
        self.accounting.lock().stats.used_bytes()
    }

    /// The framework's blocks and the pool's free memory, without the pool's other users.
    pub(super) fn layout(&self) -> MemoryLayout {
        let free = self.pool.layout().into_iter().filter_map(|run| {
            let is_free = matches!(run.state, SegmentState::Free | SegmentState::Pending);
            is_free.then(|| run.address..run.address + run.bytes as u64)
        });
        let mut ranges: Vec<_> = free.chain(self.deferred.ranges()).collect();
        let mut private_segments = Vec::new();
        for (id, pool) in self.captures.private_pools() {
            private_segments.extend(pool.segments().into_iter().map(|range| (range, id)));
        }
        ranges.extend(private_segments.iter().map(|(range, _)| range.clone()));
        let accounting = self.accounting.lock();
        ranges.extend(accounting.live.values().map(|live| range_of(&live.block)));
        let mut blocks: Vec<_> = accounting.live.values().map(BlockInfo::of).collect();
        drop(accounting);
        blocks.sort_unstable_by_key(|block| block.address);
        MemoryLayout { segments: merged(ranges), private_segments, blocks }
    }

    /// Notes that `stream` uses a block too.
    pub(super) fn record_stream(&self, address: u64, stream: ForeignStream) {
        if let Some(live) = self.accounting.lock().live.get_mut(&address)
            && (stream.handle != live.cache.handle || stream.context != *self.context())
            && !live.others.contains(&stream)
        {
            live.others.push(stream);
        }
    }

    /// Waits for the work on freed memory, gives that back to the driver, and returns its size.
    pub(super) fn trim(&self) -> usize {
        self.release_dropped_views();
        self.deferred.collect(Collect::Wait);
        for cache in self.caches() {
            // A failure only puts the return off.
            cache.allocator.flush();
            _ = cache.allocator.wait_for_fences();
        }
        self.release_caches(false);
        self.pool.trim()
    }

    pub(super) fn with_stats<R>(&self, look: impl FnOnce(&mut AllocatorStats) -> R) -> R {
        let stats = &mut self.accounting.lock().stats;
        stats.see_reserved(self.pool.reserved_bytes());
        look(stats)
    }

    /// About the largest block that could be had without spilling.
    pub(super) fn available_bytes(&self) -> Result<usize> {
        let stats = self.pool.stats();
        let reachable = stats.reserved_bytes + self.context().memory_info()?.free_bytes;
        let ceiling = self.pool.limit().map_or(reachable, |limit| limit.min(reachable));
        Ok(ceiling.saturating_sub(stats.requested_bytes))
    }
}
