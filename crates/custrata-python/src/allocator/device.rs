//! A framework's blocks on one device.

use std::sync::Arc;

use custrata::plumbing::Block;
use custrata::plumbing::sync::Mutex;
use custrata::pool::{DevicePool, SegmentState};
use custrata::{Context, Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::figures::Figures;
use super::graphs::{Captures, Graphs, PoolId};
use super::lanes::{Key, Lane, Name};
use super::private::{PrivatePool, range_of};
use super::snapshot::{BlockFacts, Survey, merged};
use super::streams::{ForeignStream, Handle, Keeper, KeptStreams, capture_of, id_of};
use super::waiting::{Effort, Live, Waiting};
use crate::gpu::Gpu;

/// Both frameworks' own allocators align blocks to this and round them up to it.
const GRAIN: usize = 512;
/// Idle lanes are closed, and their streams let go, once there are this many lanes.
const LANES_KEPT: usize = 32;

pub(super) struct OnDevice {
    /// Never held across a driver call.
    books: Mutex<Books>,
    waiting: Waiting,
    pub(super) captures: Captures,
    kept: Arc<KeptStreams>,
    aligned_pool: DevicePool,
    pool: Arc<DevicePool>,
    /// The runtime that shares the pool.
    gpu: Option<Arc<Gpu>>,
}

#[derive(Default)]
struct Books {
    /// By address.
    live: FxHashMap<u64, Live>,
    lanes: FxHashMap<Key, Arc<Lane>>,
    /// How many lanes were left when idle ones were last closed.
    busy_lanes: usize,
    figures: Figures,
}

impl Books {
    #[inline]
    fn admit(
        &mut self,
        (lane, block): (Arc<Lane>, Block),
        asked_bytes: usize,
        private: Option<Arc<PrivatePool>>,
    ) -> u64 {
        self.figures.count_in(asked_bytes, block.bytes);
        let live = Live { block, asked_bytes, lane, private, others: Vec::new() };
        self.live.insert(block.address, live);
        block.address
    }
}

fn is_refusal<T>(taken: &Result<T>) -> bool {
    taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

#[inline]
fn rounded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(GRAIN).unwrap_or(bytes)
}

impl OnDevice {
    pub(super) fn new(pool: Arc<DevicePool>, gpu: Option<Arc<Gpu>>) -> Result<Self> {
        Ok(Self {
            books: Mutex::default(),
            waiting: Waiting::default(),
            captures: Captures::default(),
            kept: Arc::new(KeptStreams::new(pool.context())),
            aligned_pool: pool.aligned(GRAIN)?,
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
    unsafe fn graphs_of(&self, stream: Handle) -> Result<Option<Graphs>> {
        if stream == Handle::LEGACY {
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
    unsafe fn key_by_id(&self, stream: Handle) -> Result<Key> {
        // SAFETY: by the caller's promise.
        Ok(Key { stream: Name::Id(unsafe { id_of(self.context(), stream) }?), graphs: None })
    }

    /// Allocates from the stream's own free blocks, which never waits. `bytes` is not 0.
    ///
    /// # Safety
    /// The stream is alive, and is of this device.
    #[inline]
    pub(super) unsafe fn hit(&self, stream: Handle, bytes: usize) -> Option<u64> {
        self.waiting.collect(Effort::UpToFirstBusy);
        // SAFETY: by the caller's promise.
        let graphs = unsafe { self.graphs_of(stream) }.ok()?;
        if let Some(private) = self.captures.private_pool_for(graphs.as_ref()) {
            let taken = private.take(stream, rounded(bytes))?;
            return Some(self.books.lock().admit(taken, bytes, Some(private)));
        }
        if graphs.is_none() && self.captures.any_ended() {
            return None;
        }
        let key = Key::of(stream, graphs.as_ref());
        let hit_in = |key| {
            let mut books = self.books.lock();
            let lane = books.lanes.get(&key)?.clone();
            let block = lane.allocator.hit(rounded(bytes));
            Some(block.map(|block| books.admit((lane, block), bytes, None)))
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
        stream: Handle,
        keeper: Option<Keeper>,
        bytes: usize,
    ) -> Result<u64> {
        self.waiting.collect(Effort::All);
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
        let lane = unsafe { self.lane(stream, keeper, graphs) }?;
        let take = |bytes| {
            lane.allocator.miss(bytes, |pending| match is_for_graphs {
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
            self.waiting.collect(Effort::Wait);
            self.release_lanes(is_capturing);
            if !is_capturing {
                self.settle_views();
            }
            taken = take(least);
        }
        if let Some(private) = &private {
            taken = taken.map(|segment| private.grow(lane.clone(), segment, least));
        }
        let mut books = self.books.lock();
        books.figures.retries += u64::from(retries);
        books.figures.refusals += u64::from(is_refusal(&taken));
        books.figures.see_reserved(self.pool.reserved_bytes());
        Ok(books.admit((lane, taken?), bytes, private))
    }

    /// The address and the requested size of each live block of a private pool.
    pub(super) fn private_blocks(&self, pool: PoolId) -> Vec<(u64, usize)> {
        let Some(pool) = self.captures.private_pool(pool) else { return Vec::new() };
        let is_its = |live: &&Live| live.private.as_ref().is_some_and(|p| Arc::ptr_eq(p, &pool));
        let books = self.books.lock();
        books.live.values().filter(is_its).map(|l| (l.block.address, l.asked_bytes)).collect()
    }

    /// Allocates exactly these blocks of a private pool, or none of them.
    pub(super) fn restore(&self, pool: PoolId, blocks: &[(u64, usize)]) -> Result<()> {
        self.waiting.collect(Effort::Wait);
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
            self.books.lock().admit(taken, bytes, private.clone());
        }
        Ok(())
    }

    /// # Safety
    /// As for [`OnDevice::miss`]. The stream is being captured only if there are graphs.
    unsafe fn lane(
        &self,
        stream: Handle,
        keeper: Option<Keeper>,
        graphs: Option<Graphs>,
    ) -> Result<Arc<Lane>> {
        let find = |key| self.books.lock().lanes.get(&key).cloned();
        let mut key = Key::of(stream, graphs.as_ref());
        if let Some(lane) = find(key) {
            return Ok(lane);
        }
        // SAFETY: by the caller's promise.
        let kept = unsafe { self.kept.keep(stream, keeper) };
        if kept.is_none() && graphs.is_none() {
            // SAFETY: by the caller's promise.
            key = unsafe { self.key_by_id(stream) }?;
            if let Some(lane) = find(key) {
                return Ok(lane);
            }
        }
        let books = self.books.lock();
        let is_crowded = books.lanes.len() >= LANES_KEPT.max(2 * books.busy_lanes);
        drop(books);
        if is_crowded {
            self.release_lanes(graphs.is_some());
        }
        let new = Arc::new(Lane::new(&self.aligned_pool, stream, kept, graphs, &self.kept)?);
        // If another thread was quicker, ours is dropped after the lock.
        let lane = self.books.lock().lanes.entry(key).or_insert_with(|| new.clone()).clone();
        Ok(lane)
    }

    /// Waiting for the device, or fencing it, would ruin a capture.
    fn sees_no_capture(&self) -> bool {
        !self.captures.any_announced() && self.kept.all().iter().all(|stream| stream.is_running())
    }

    /// Lets go of the runtime's memory whose views have gone.
    fn settle_views(&self) {
        self.gpu.iter().filter(|_| self.sees_no_capture()).for_each(|gpu| gpu.fence_ended_loans());
    }

    /// Lets the whole pool have what the lanes have freed, and closes the idle ones.
    fn release_lanes(&self, is_capturing: bool) {
        let wait_for_device =
            || !is_capturing && self.sees_no_capture() && self.context().synchronize().is_ok();
        // SAFETY: synchronizing the context waits for all its work.
        self.lanes().into_iter().for_each(|lane| unsafe { lane.release(wait_for_device) });
        let left = self.close_idle_lanes(|_| true);
        self.books.lock().busy_lanes = left;
    }

    /// Lets the whole pool have the memory of graphs that have ended. That takes a fence on every
    /// stream, so it cannot wait until a capture needs the memory.
    pub(super) fn release_ended_graphs(&self) {
        self.captures.acknowledge_ends();
        for lane in self.lanes().into_iter().filter(|lane| lane.has_outlived_its_graphs()) {
            lane.allocator.publish();
        }
        self.close_idle_lanes(Lane::has_outlived_its_graphs);
    }

    /// Returns how many lanes are left.
    fn close_idle_lanes(&self, may_close: impl Fn(&Lane) -> bool) -> usize {
        let mut books = self.books.lock();
        let idle: Vec<_> = books.lanes.extract_if(|_, l| may_close(l) && l.is_idle()).collect();
        let left = books.lanes.len();
        drop(books);
        drop(idle);
        left
    }

    fn lanes(&self) -> Vec<Arc<Lane>> {
        self.books.lock().lanes.values().cloned().collect()
    }

    /// Frees a block. It never waits.
    ///
    /// # Safety
    /// Only its own stream and the recorded ones have used it, and no later work does.
    #[inline]
    pub(super) unsafe fn free(&self, address: u64) {
        let mut books = self.books.lock();
        let Some(live) = books.live.remove(&address) else { return };
        books.figures.count_out(live.asked_bytes, live.block.bytes);
        drop(books);
        // SAFETY: by the caller's promise.
        unsafe { self.waiting.free(live) };
    }

    pub(super) fn block_at(&self, address: u64) -> Option<BlockFacts> {
        self.books.lock().live.get(&address).map(BlockFacts::of)
    }

    /// What the framework's live blocks take.
    pub(super) fn used_bytes(&self) -> usize {
        self.books.lock().figures.used_bytes()
    }

    /// It leaves out the pool's other users.
    pub(super) fn survey(&self) -> Survey {
        let free = self.pool.layout().into_iter().filter_map(|run| {
            let is_free = matches!(run.state, SegmentState::Free | SegmentState::Pending);
            is_free.then(|| run.address..run.address + run.bytes as u64)
        });
        let mut ranges: Vec<_> = free.chain(self.waiting.ranges()).collect();
        let mut private_segments = Vec::new();
        for (id, pool) in self.captures.private_pools() {
            private_segments.extend(pool.segments().into_iter().map(|range| (range, id)));
        }
        ranges.extend(private_segments.iter().map(|(range, _)| range.clone()));
        let books = self.books.lock();
        ranges.extend(books.live.values().map(|live| range_of(&live.block)));
        let mut blocks: Vec<_> = books.live.values().map(BlockFacts::of).collect();
        drop(books);
        blocks.sort_unstable_by_key(|block| block.address);
        Survey { segments: merged(ranges), private_segments, blocks }
    }

    /// Notes that `stream` uses a block too.
    pub(super) fn record_stream(&self, address: u64, stream: ForeignStream) {
        if let Some(live) = self.books.lock().live.get_mut(&address)
            && (stream.handle != live.lane.handle || stream.context != *self.context())
            && !live.others.contains(&stream)
        {
            live.others.push(stream);
        }
    }

    /// Waits for the work on freed memory, gives that back to the driver, and returns its size.
    pub(super) fn trim(&self) -> usize {
        self.settle_views();
        self.waiting.collect(Effort::Wait);
        for lane in self.lanes() {
            // A failure only puts the return off.
            lane.allocator.publish();
            _ = lane.allocator.wait_for_fences();
        }
        self.release_lanes(false);
        self.pool.trim()
    }

    pub(super) fn with_figures<R>(&self, look: impl FnOnce(&mut Figures) -> R) -> R {
        let figures = &mut self.books.lock().figures;
        figures.see_reserved(self.pool.reserved_bytes());
        look(figures)
    }

    /// About the largest block that could be had without spilling.
    pub(super) fn room(&self) -> Result<usize> {
        let stats = self.pool.stats();
        let reachable = stats.reserved_bytes + self.context().memory_info()?.free_bytes;
        let ceiling = self.pool.limit().map_or(reachable, |limit| limit.min(reachable));
        Ok(ceiling.saturating_sub(stats.requested_bytes))
    }
}
