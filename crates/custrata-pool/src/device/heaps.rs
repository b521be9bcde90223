//! The list of a pool's heaps.

use std::collections::BTreeSet;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use custrata_driver::plumbing::Timeline;

use super::accounting::{Account, Totals};
use super::heap::{Heap, SHARED, StreamHeap};
use super::order::Order;
use super::spin_lock::SpinGuard;

/// A pool is *tight* if its limit or device holds no more than this for each heap.
const TIGHT_BYTES_PER_HEAP: u64 = 32 << 20;
/// Beyond this many heaps, unused heaps are looked for only once in this many new heaps.
const HEAPS_PER_SWEEP: usize = 64;

#[derive(Default)]
pub(super) struct Heaps {
    /// By id.
    pub(super) all: Vec<Arc<StreamHeap>>,
    /// The starts of plain allocations, across which free runs never merge.
    pub(super) segment_starts: BTreeSet<u64>,
    /// Padded, to keep its writes away from what every hit reads.
    pub(super) totals: Arc<CachePadded<Totals>>,
    /// The chunk allocator's ceiling, copied so that a steal need not wait for that lock.
    pub(super) ceiling: u64,
    /// Where the next search for a heap to steal from begins.
    pub(super) cursor: usize,
    /// The id of the heap that last grew or was stolen from, which is likely to have memory to
    /// spare.
    pub(super) likely_victim: u64,
    /// The searches since the free runs of all heaps were last merged.
    pub(super) searches: usize,
}

impl Heaps {
    /// Whether heaps that each kept pages of their own would leave too few for a large block. They
    /// then take no more memory than a request needs, and grow in one piece.
    pub(super) fn is_tight(&self) -> bool {
        self.ceiling <= self.count() * TIGHT_BYTES_PER_HEAP
    }

    /// The number of heaps, without the shared heap.
    pub(super) fn count(&self) -> u64 {
        (self.all.len() - usize::from(self.shared().is_some())) as u64
    }

    /// Where the heap is listed, or else where it belongs.
    pub(super) fn position(&self, id: u64) -> Result<usize, usize> {
        self.all.binary_search_by_key(&id, |heap| heap.id)
    }

    pub(super) fn find(&self, id: u64) -> Option<Arc<StreamHeap>> {
        self.position(id).ok().map(|index| self.all[index].clone())
    }

    /// The heap of a stream, or for `None` the reuse-first heap.
    pub(super) fn open(&mut self, timeline: Option<&Arc<Timeline>>) -> Arc<StreamHeap> {
        self.open_as(timeline.map_or(0, |timeline| timeline.id()), timeline)
    }

    pub(super) fn open_shared(&mut self) -> Arc<StreamHeap> {
        self.open_as(SHARED, None)
    }

    pub(super) fn shared(&self) -> Option<&Arc<StreamHeap>> {
        self.all.last().filter(|heap| heap.is_shared())
    }

    /// The index of the next heap around the list.
    pub(super) fn advance_cursor(&mut self) -> usize {
        self.cursor = if self.cursor + 1 < self.all.len() { self.cursor + 1 } else { 0 };
        self.cursor
    }

    fn open_as(&mut self, id: u64, timeline: Option<&Arc<Timeline>>) -> Arc<StreamHeap> {
        self.find(id).unwrap_or_else(|| {
            if self.all.len() < HEAPS_PER_SWEEP || self.all.len().is_multiple_of(HEAPS_PER_SWEEP) {
                self.close_unused();
            }
            let order = timeline.map_or(Order::Unordered, Order::of);
            let heap = Arc::new(StreamHeap::new(id, order, Account::new(self.totals.clone())));
            self.all.insert(self.all.partition_point(|other| other.id < id), heap.clone());
            heap
        })
    }

    /// Drops the heaps that have neither users nor memory.
    pub(super) fn close_unused(&mut self) {
        self.all.retain_mut(|heap| {
            Arc::get_mut(heap).is_none_or(|unused| !unused.get_mut().is_empty())
        });
    }

    pub(super) fn lock_all(&self) -> Vec<SpinGuard<'_, Heap>> {
        self.all.iter().map(|heap| heap.lock()).collect()
    }

    /// Raises the peak to the bytes requested now, after `heap` has charged more than the peak.
    #[cold]
    pub(super) fn update_peak(&mut self, heap: &StreamHeap) {
        let exact = heap.lock().account.exact_total();
        self.totals.raise_peak(exact.unwrap_or_else(|| {
            let mut heaps = self.lock_all();
            heaps.iter_mut().for_each(|heap| heap.account.revoke_credit());
            self.totals.charged()
        }));
    }
}
