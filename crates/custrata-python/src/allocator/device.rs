//! A framework's blocks on one device.

use std::sync::Arc;

use custrata::plumbing::Block;
use custrata::plumbing::sync::Mutex;
use custrata::pool::DevicePool;
use custrata::{Context, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::figures::Figures;
use super::graphs::{Captures, Graphs};
use super::lanes::{Key, Lane, Name};
use super::streams::{ForeignStream, Handle, Keeper, KeptStreams, capture_of, id_of};
use super::waiting::{Effort, Live, Waiting};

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
    fn admit(&mut self, lane: Arc<Lane>, block: Block, asked_bytes: usize) -> u64 {
        self.figures.count_in(asked_bytes, block.bytes);
        self.live.insert(block.address, Live { block, asked_bytes, lane, others: Vec::new() });
        block.address
    }
}

#[inline]
fn rounded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(GRAIN).unwrap_or(bytes)
}

impl OnDevice {
    pub(super) fn new(pool: Arc<DevicePool>) -> Result<Self> {
        Ok(Self {
            books: Mutex::default(),
            waiting: Waiting::default(),
            captures: Captures::default(),
            kept: Arc::new(KeptStreams::new(pool.context())),
            aligned_pool: pool.aligned(GRAIN)?,
            pool,
        })
    }

    pub(super) fn pool(&self) -> &DevicePool {
        &self.pool
    }

    #[inline]
    pub(super) fn context(&self) -> &Context {
        self.pool.context()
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
        let key = Key::of(stream, graphs.as_ref());
        let hit_in = |key| {
            let mut books = self.books.lock();
            let lane = books.lanes.get(&key)?.clone();
            Some(lane.allocator.hit(rounded(bytes)).map(|block| books.admit(lane, block, bytes)))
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
        // SAFETY: by the caller's promise.
        let lane = unsafe { self.lane(stream, keeper, graphs) }?;
        let take = || {
            lane.allocator.miss(rounded(bytes), |pending| match is_capturing {
                true => pending.wait(),
                // SAFETY: the framework is about to submit to the stream.
                false => unsafe { ForeignStream::new(self.context(), stream).follow(pending) },
            })
        };
        let is_refusal = |taken: &Result<Block>| {
            taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        let mut taken = take();
        let retries = is_refusal(&taken);
        if retries {
            self.waiting.collect(Effort::Wait);
            self.release_lanes(is_capturing);
            taken = take();
        }
        let mut books = self.books.lock();
        books.figures.retries += u64::from(retries);
        books.figures.refusals += u64::from(is_refusal(&taken));
        books.figures.see_reserved(self.pool.reserved_bytes());
        Ok(books.admit(lane, taken?, bytes))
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

    /// Lets the whole pool have what the lanes have freed, and closes the idle ones.
    fn release_lanes(&self, is_capturing: bool) {
        let wait_for_device = || {
            // Waiting would ruin a capture.
            !is_capturing
                && !self.captures.any_announced()
                && self.kept.all().iter().all(|stream| stream.is_running())
                && self.context().synchronize().is_ok()
        };
        // SAFETY: synchronizing the context waits for all its work.
        self.lanes().into_iter().for_each(|lane| unsafe { lane.release(wait_for_device) });
        let mut books = self.books.lock();
        let idle: Vec<_> = books.lanes.extract_if(|_, lane| lane.is_idle()).collect();
        books.busy_lanes = books.lanes.len();
        drop(books);
        drop(idle);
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

    pub(super) fn size_of(&self, address: u64) -> Option<usize> {
        self.books.lock().live.get(&address).map(|live| live.block.bytes)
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
