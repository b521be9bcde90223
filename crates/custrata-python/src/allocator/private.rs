//! Memory that PyTorch's graph trees manage as one pool of their own.
//!
//! Inductor records several graphs into one pool, and replays them with no call to the allocator.
//! Before it records another, it restores the set of blocks that were live after some earlier
//! graph, at the same addresses. So this memory is placed here, in segments that stay put.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use custrata::plumbing::Block;
use custrata::plumbing::sync::Mutex;

use super::graphs::{Graphs, GraphsAlive};
use super::stream_cache::StreamCache;
use super::streams::StreamHandle;

/// The sizes are those of PyTorch's allocator, so a program needs no more memory than it did there.
const LARGEST_SMALL_BLOCK: usize = 1 << 20;
const LARGEST_MEDIUM_BLOCK: usize = 10 << 20;
const MEDIUM_SEGMENT: usize = 20 << 20;
const SEGMENT_STEP: usize = 2 << 20;

pub(super) struct PrivatePool {
    pub(super) graphs: Graphs,
    state: Mutex<Segments>,
}

/// A block comes only from segments of its own stream and size class.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SegmentClass {
    stream: StreamHandle,
    is_small: bool,
}

struct PrivateSegment {
    block: Block,
    cache: Arc<StreamCache>,
    class: SegmentClass,
}

#[derive(Default)]
struct Segments {
    /// Keeps the caches from passing the segments on, even before the first graph exists. This is
    /// `None` once PyTorch has released the pool.
    alive: Option<GraphsAlive>,
    segments: BTreeMap<u64, PrivateSegment>,
    /// The end of each free run, by its start. No run spans two segments.
    free: BTreeMap<u64, u64>,
    /// The same runs, as class, length and start.
    by_size: BTreeSet<(SegmentClass, u64, u64)>,
}

impl SegmentClass {
    fn of(stream: StreamHandle, bytes: usize) -> Self {
        Self { stream, is_small: bytes <= LARGEST_SMALL_BLOCK }
    }
}

impl Drop for PrivateSegment {
    fn drop(&mut self) {
        // SAFETY: a segment goes when all of it is free, or with the pool, which every live block
        // holds. The cache's fence waits for the graphs.
        unsafe { self.cache.allocator.free(&self.block) };
    }
}

impl Segments {
    /// Removes the segment that starts at `start`, if all of it is free and the pool is released.
    fn remove_if_unused(&mut self, start: u64) -> Option<PrivateSegment> {
        let segment = self.segments.get(&start).filter(|_| self.alive.is_none())?;
        if self.free.get(&start) != Some(&range_of(&segment.block).end) {
            return None;
        }
        self.remove_run(segment.class, start);
        self.segments.remove(&start)
    }

    fn segment_at(&self, address: u64) -> Option<&PrivateSegment> {
        self.segments.range(..=address).next_back().map(|(_, segment)| segment)
    }

    fn add_run(&mut self, class: SegmentClass, run: Range<u64>) {
        if !run.is_empty() {
            self.free.insert(run.start, run.end);
            self.by_size.insert((class, run.end - run.start, run.start));
        }
    }

    /// Returns the run's end, if one starts there.
    fn remove_run(&mut self, class: SegmentClass, start: u64) -> Option<u64> {
        let end = self.free.remove(&start)?;
        self.by_size.remove(&(class, end - start, start));
        Some(end)
    }

    fn take_at(&mut self, address: u64, bytes: usize) -> Option<(Arc<StreamCache>, Block)> {
        let end = address.checked_add(bytes as u64)?;
        let (&start, _) = self.free.range(..=address).next_back().filter(|(_, to)| end <= **to)?;
        let (cache, class) = self.segment_at(address).map(|s| (s.cache.clone(), s.class))?;
        let run_end = self.remove_run(class, start)?;
        self.add_run(class, start..address);
        self.add_run(class, end..run_end);
        Some((cache, Block { address, device_address: address, bytes, token: 0 }))
    }
}

impl PrivatePool {
    pub(super) fn new(alive: GraphsAlive) -> Self {
        let graphs = alive.graphs();
        Self { graphs, state: Mutex::new(Segments { alive: Some(alive), ..Segments::default() }) }
    }

    /// From now on, each segment goes back to its cache as soon as it has no live block.
    pub(super) fn release(&self) {
        let mut state = self.state.lock();
        state.alive = None;
        let starts = Vec::from_iter(state.segments.keys().copied());
        let unused = Vec::from_iter(starts.into_iter().filter_map(|at| state.remove_if_unused(at)));
        drop(state);
        drop(unused);
    }

    /// The size of the segment to add for a block that does not fit.
    pub(super) fn segment_bytes(bytes: usize) -> usize {
        if bytes > LARGEST_SMALL_BLOCK && bytes < LARGEST_MEDIUM_BLOCK {
            return MEDIUM_SEGMENT;
        }
        bytes.checked_next_multiple_of(SEGMENT_STEP).unwrap_or(bytes)
    }

    /// The best fit, and the cache that it came from.
    pub(super) fn take(
        &self,
        stream: StreamHandle,
        bytes: usize,
    ) -> Option<(Arc<StreamCache>, Block)> {
        let (class, mut state) = (SegmentClass::of(stream, bytes), self.state.lock());
        let fitting = (class, bytes as u64, 0)..=(class, u64::MAX, u64::MAX);
        let &(_, _, start) = state.by_size.range(fitting).next()?;
        state.take_at(start, bytes)
    }

    /// Exactly this block, if all of it is free.
    pub(super) fn take_at(&self, address: u64, bytes: usize) -> Option<(Arc<StreamCache>, Block)> {
        self.state.lock().take_at(address, bytes)
    }

    /// Adds a block of `cache` as a segment, and takes its first `bytes`.
    pub(super) fn grow(&self, cache: Arc<StreamCache>, block: Block, bytes: usize) -> Block {
        let (address, class) = (block.address, SegmentClass::of(cache.handle, bytes));
        let mut state = self.state.lock();
        state.add_run(class, address + bytes as u64..address + block.bytes as u64);
        state.segments.insert(address, PrivateSegment { block, cache, class });
        Block { address, device_address: address, bytes, token: 0 }
    }

    /// Frees one of its blocks for later work on the same stream.
    pub(super) fn free(&self, block: &Block) {
        let mut state = self.state.lock();
        let Some(segment) = state.segment_at(block.address) else { return };
        let (class, whole) = (segment.class, range_of(&segment.block));
        let mut run = range_of(block);
        let below = state.free.range(whole.start..run.start).next_back();
        if let Some((&start, _)) = below.filter(|(_, end)| **end == run.start) {
            state.remove_run(class, start);
            run.start = start;
        }
        if run.end < whole.end {
            run.end = state.remove_run(class, run.end).unwrap_or(run.end);
        }
        state.add_run(class, run);
        let unused = state.remove_if_unused(whole.start);
        drop(state);
        drop(unused);
    }

    pub(super) fn segments(&self) -> Vec<Range<u64>> {
        self.state.lock().segments.values().map(|segment| range_of(&segment.block)).collect()
    }
}

pub(super) fn range_of(block: &Block) -> Range<u64> {
    block.address..block.address + block.bytes as u64
}
