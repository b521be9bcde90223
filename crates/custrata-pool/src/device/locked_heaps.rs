//! The free memory of all heaps at once, in which neighbours merge across streams.

use std::ops::Range;

use super::heap::{Heap, StreamHeap};
use super::heaps::Heaps;
use super::last_use::LastUse;
use super::spin_lock::SpinGuard;
use super::steal::Accept;
use crate::placement::{Run, Slot};

/// Holds every heap's lock.
pub(super) struct LockedHeaps<'a> {
    list: &'a Heaps,
    pub(super) heaps: Vec<SpinGuard<'a, Heap>>,
    /// By address, each with the index of its heap.
    runs: Vec<(usize, Run)>,
}

impl Heaps {
    /// Locks the heaps, and notes the free runs that `select` gives for each.
    pub(super) fn lock_runs(
        &self,
        select: impl Fn(&StreamHeap, &Heap) -> Vec<Run>,
    ) -> LockedHeaps<'_> {
        let heaps = self.lock_all();
        let mut runs = Vec::new();
        for (index, (listed, heap)) in self.all.iter().zip(&heaps).enumerate() {
            runs.extend(select(listed, heap).into_iter().map(|run| (index, run)));
        }
        runs.sort_unstable_by_key(|(_, run)| run.offset);
        runs.dedup_by_key(|(_, run)| run.offset);
        LockedHeaps { list: self, heaps, runs }
    }

    /// Makes free runs of all held blocks and freed loans, whoever may still use them.
    pub(super) fn expose_pending(&self) {
        self.recall_loans(Accept::Pending);
        self.all.iter().for_each(|heap| heap.lock().release_all_held());
    }

    /// Frees all held blocks, and notes every run that is or could be part of `len` free bytes,
    /// for `requester`. A trim passes `None`.
    pub(super) fn lock_long_runs(
        &self,
        len: u64,
        requester: Option<&StreamHeap>,
    ) -> LockedHeaps<'_> {
        self.expose_pending();
        self.lock_runs(|listed, heap| {
            let is_own = requester.is_some_and(|requester| requester.id == listed.id);
            let runs = heap.placement.outer_runs().chain(heap.placement.long_runs(len));
            runs.filter(|run| is_own || !heap.order.is_unfenced(run.stamp)).collect()
        })
    }

    /// Whether free runs that meet at `address` can be one block.
    pub(super) fn joins_at(&self, address: u64) -> bool {
        !self.segment_starts.contains(&address)
    }

    fn touch(&self, (_, below): &(usize, Run), (_, above): &(usize, Run)) -> bool {
        below.end() == above.offset && self.joins_at(above.offset)
    }

    /// Gives each stretch of finished runs to the heap that has the longest of them, which undoes
    /// the cuts that steals have made.
    pub(super) fn coalesce(&mut self) {
        self.searches = 0;
        let mut locked = self.lock_runs(|_, heap| {
            heap.placement.outer_runs().filter(|run| heap.is_finished(run)).collect()
        });
        let LockedHeaps { heaps, runs, .. } = &mut locked;
        for stretch in runs.chunk_by(|below, above| self.touch(below, above)) {
            let Some(&(owner, _)) = stretch.iter().max_by_key(|(_, run)| run.len) else { continue };
            for (index, run) in stretch.iter().filter(|(index, _)| *index != owner) {
                let _finished = heaps[*index].remove(run, run.range());
                heaps[owner].add_finished(run.range(), |at| self.joins_at(at));
            }
        }
    }

    /// Where two heaps' free runs meet, the work on those of them that `coalesce` cannot use yet.
    pub(super) fn work_between_heaps(&self) -> Vec<Vec<LastUse>> {
        let locked = self.lock_runs(|_, heap| heap.placement.outer_runs().collect());
        let mut work: Vec<_> = self.all.iter().map(|_| Vec::new()).collect();
        let stretches = locked.runs.chunk_by(|below, above| self.touch(below, above));
        for (index, run) in stretches.filter(|stretch| stretch.len() > 1).flatten() {
            if !locked.heaps[*index].is_finished(run) {
                work[*index].push(locked.heaps[*index].last_use(&run.range(), run.stamp));
            }
        }
        work
    }
}

impl LockedHeaps<'_> {
    /// The stretches of free addresses that the runs make up, by address.
    pub(super) fn extents(&self) -> Vec<Range<u64>> {
        let stretches = self.runs.chunk_by(|below, above| self.list.touch(below, above));
        stretches.map(|runs| runs[0].1.offset..runs[runs.len() - 1].1.end()).collect()
    }

    pub(super) fn heap(&mut self, heap: &StreamHeap) -> &mut Heap {
        &mut self.heaps[self.list.position(heap.id).expect("a heap with a user is listed")]
    }

    /// Takes part of an extent out of the heaps. Parts are taken by rising address.
    pub(super) fn remove(&mut self, range: &Range<u64>) -> LastUse {
        let first = self.runs.partition_point(|(_, run)| run.end() <= range.start);
        let mut last_use = LastUse::default();
        for (index, run) in self.runs[first..].iter().take_while(|(_, run)| run.offset < range.end)
        {
            let part = range.start.max(run.offset)..range.end.min(run.end());
            last_use.add(self.heaps[*index].remove(run, part));
        }
        last_use
    }

    /// As [`LockedHeaps::remove`], and makes the part a live run of `heap`.
    pub(super) fn transfer(&mut self, range: Range<u64>, heap: &StreamHeap) -> (Slot, LastUse) {
        let (was_stolen_from, list) = (self.heap(heap).was_stolen_from, self.list);
        let last_use = self.remove(&range);
        let heap = self.heap(heap);
        heap.was_stolen_from = was_stolen_from;
        (heap.placement.add_block(range, |at| list.joins_at(at)), last_use)
    }
}
