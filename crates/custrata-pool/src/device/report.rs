//! What the pool holds, as figures, as a map, in an error, and at the end.

use std::sync::Arc;

use custrata_driver::Error;
use custrata_driver::plumbing::sync::Ordering;

use super::heap::{Heap, Tag};
use super::request::Request;
use super::steal::Accept;
use super::{DevicePool, Pool};
use crate::hooks::report_leaks;
use crate::placement::Run;
use crate::{LabelUsage, OutOfMemory, Stats};

/// A stretch of a pool's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Segment {
    /// Where the segment starts.
    pub address: u64,
    /// Its size. A block's is rounded up to 256 bytes.
    pub bytes: usize,
    /// What is there.
    pub state: SegmentState,
    /// A live block's label, or empty.
    pub label: String,
}

/// What a [`Segment`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum SegmentState {
    /// A block, or one piece of a block that was put together from scattered memory.
    Live,
    /// Free memory.
    Free,
    /// Free memory whose last work has not been seen to finish.
    Pending,
    /// Addresses between two segments that have no memory.
    Unmapped,
}

impl DevicePool {
    /// The pool's figures. It makes no driver call, and takes time in proportion to the number of
    /// free runs.
    pub fn stats(&self) -> Stats {
        self.pool.enter().map(Pool::stats).unwrap_or_default()
    }

    /// The live blocks, summed by label, largest first.
    pub fn labels(&self) -> Vec<LabelUsage> {
        self.pool.enter().map(Pool::label_usage).unwrap_or_default()
    }

    /// All the pool's memory at one moment, by address.
    pub fn layout(&self) -> Vec<Segment> {
        let Ok(pool) = self.pool.enter() else { return Vec::new() };
        let mut runs = Vec::new();
        for heap in &pool.heaps.lock().lock_for_report() {
            runs.extend(heap.placement.free_runs().map(|run| (run, free_state(heap, &run), 0)));
            runs.extend(heap.placement.blocks().map(|run| match Tag::of(&run) {
                Tag::Block { label } | Tag::Piece { label } => (run, SegmentState::Live, label),
                Tag::Held => (run, SegmentState::Pending, 0),
            }));
        }
        runs.sort_unstable_by_key(|(run, ..)| run.offset);
        let labels = pool.labels.lock();
        let segment = |address, len: u64, state, label| Segment {
            address,
            bytes: len as usize,
            state,
            label: labels.name(label).to_owned(),
        };
        let (mut segments, mut end) = (Vec::new(), u64::MAX);
        for (run, state, label) in runs {
            if end < run.offset {
                segments.push(segment(end, run.offset - end, SegmentState::Unmapped, 0));
            }
            segments.push(segment(run.offset, run.len, state, label));
            end = run.end();
        }
        segments
    }
}

fn free_state(heap: &Heap, run: &Run) -> SegmentState {
    if heap.is_finished(run) { SegmentState::Free } else { SegmentState::Pending }
}

impl Pool {
    fn stats(&self) -> Stats {
        let heaps = self.heaps.lock();
        heaps.recall_loans(Accept::Finished);
        let locked = heaps.lock_runs(|_, heap| heap.placement.outer_runs().collect());
        let extents = locked.extents().into_iter().map(|extent| extent.end - extent.start);
        let runs = locked.heaps.iter().map(|heap| heap.placement.largest_free());
        let reserved_bytes = self.memory.reserved() as usize;
        let peak_reserved = self.memory.peak_reserved.load(Ordering::Relaxed) as usize;
        let mut stats = Stats {
            reserved_bytes,
            peak_reserved_bytes: peak_reserved.max(reserved_bytes),
            largest_free_bytes: extents.chain(runs).max().unwrap_or(0) as usize,
            driver_calls: self.memory.driver_calls.load(Ordering::Relaxed),
            ..Stats::default()
        };
        for heap in &locked.heaps {
            stats.requested_bytes += heap.account.requested;
            stats.live_blocks += heap.account.blocks;
            let held = heap.held.iter().map(|(slot, pending)| {
                let is_finished = pending.points().iter().all(|point| point.is_known_done());
                (heap.placement.run(*slot).len, is_finished)
            });
            let free = heap.free_runs().map(|run| (run.len, heap.is_finished(&run)));
            for (len, is_finished) in free.chain(held) {
                *if is_finished { &mut stats.cached_bytes } else { &mut stats.pending_bytes } +=
                    len as usize;
            }
        }
        stats.peak_requested_bytes = heaps.totals.peak().max(stats.requested_bytes);
        stats
    }

    fn label_usage(&self) -> Vec<LabelUsage> {
        let mut blocks = Vec::new();
        for heap in &self.heaps.lock().lock_for_report() {
            blocks.extend(heap.stitched.values().map(|s| (s.request.label, s.request.len)));
            blocks.extend(heap.placement.blocks().filter_map(|run| match Tag::of(&run) {
                Tag::Block { label } => Some((label, run.len)),
                Tag::Piece { .. } | Tag::Held => None,
            }));
        }
        let labels = self.labels.lock();
        LabelUsage::tally(blocks.into_iter().map(|(label, len)| (labels.name(label), len as usize)))
    }

    #[cold]
    pub(super) fn out_of_memory(&self, request: &Request) -> Error {
        let allocator = self.chunks.lock();
        let (ceiling, is_over_limit) = (allocator.ceiling(), request.len > allocator.remaining());
        let in_the_way = |&limit: &usize| limit as u64 <= self.memory.capacity && is_over_limit;
        let limit = allocator.limit.filter(in_the_way);
        drop(allocator);
        let (stats, labels) = (self.stats(), self.label_usage());
        let refusal = OutOfMemory::new("device", request.bytes, limit, stats, labels);
        let is_paged = self.memory.is_virtual;
        if is_paged { refusal.with_usable_limit(ceiling as usize) } else { refusal }.into_error()
    }
}

/// Shared by a pool's handles, so that it is dropped with the last.
pub(super) struct LeakReport(pub(super) Arc<Pool>);

impl Drop for LeakReport {
    fn drop(&mut self) {
        if self.0.context.driver().is_usable() {
            report_leaks("device", &self.0.label_usage());
        }
    }
}
