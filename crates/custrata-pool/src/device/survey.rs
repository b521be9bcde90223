//! A look at the free memory of all lanes at once, in which neighbours merge across streams.

use std::collections::BTreeSet;
use std::ops::Range;

use super::heap::{Heap, LastUse};
use super::lane_lock::LaneGuard;
use super::lanes::{Lane, Lanes};
use crate::placement::{Run, Slot};

/// Holds every lane's lock.
pub(super) struct Survey<'a> {
    lanes: &'a Lanes,
    pub(super) heaps: Vec<LaneGuard<'a, Heap>>,
    /// By address, each with the index of its lane.
    runs: Vec<(usize, Run)>,
}

impl Lanes {
    pub(super) fn lock_all(&self) -> Vec<LaneGuard<'_, Heap>> {
        self.all.iter().map(|lane| lane.heap.lock()).collect()
    }

    /// Locks the lanes, and notes the free runs that `select` gives for each.
    pub(super) fn survey(&self, select: impl Fn(&Lane, &Heap) -> Vec<Run>) -> Survey<'_> {
        let heaps = self.lock_all();
        let mut runs = Vec::new();
        for (index, (lane, heap)) in self.all.iter().zip(&heaps).enumerate() {
            runs.extend(select(lane, heap).into_iter().map(|run| (index, run)));
        }
        runs.sort_unstable_by_key(|(_, run)| run.offset);
        runs.dedup_by_key(|(_, run)| run.offset);
        Survey { lanes: self, heaps, runs }
    }

    /// Frees all held blocks, and surveys every run that is or could be part of `len` free bytes,
    /// for `seeker` or with none for a trim.
    pub(super) fn survey_all(&self, len: u64, seeker: Option<&Lane>) -> Survey<'_> {
        self.all.iter().for_each(|lane| lane.heap.lock().unhold_all());
        self.survey(|lane, heap| {
            let is_own = seeker.is_some_and(|seeker| seeker.id == lane.id);
            let runs = heap.placement.outer_runs().chain(heap.placement.long_runs(len));
            runs.filter(|run| is_own || !heap.withholds(run)).collect()
        })
    }
}

impl<'a> Survey<'a> {
    /// The stretches of free addresses that the runs make up, by address.
    pub(super) fn extents(&self) -> Vec<Range<u64>> {
        let mut extents: Vec<Range<u64>> = Vec::new();
        for (_, run) in &self.runs {
            match extents.last_mut() {
                Some(last) if last.end == run.offset && !self.walls().contains(&run.offset) => {
                    last.end = run.end();
                }
                _ => extents.push(run.range()),
            }
        }
        extents
    }

    fn walls(&self) -> &'a BTreeSet<u64> {
        &self.lanes.walls
    }

    pub(super) fn heap(&mut self, lane: &Lane) -> &mut Heap {
        let index = self.lanes.all.iter().position(|listed| listed.id == lane.id);
        &mut self.heaps[index.expect("a lane with a user is listed")]
    }

    /// Takes part of an extent out of the lanes. Parts are taken by rising address.
    pub(super) fn remove(&mut self, range: &Range<u64>) -> LastUse {
        let first = self.runs.partition_point(|(_, run)| run.end() <= range.start);
        let mut last_use = LastUse::default();
        for (lane, run) in self.runs[first..].iter().take_while(|(_, run)| run.offset < range.end) {
            let heap = &mut self.heaps[*lane];
            let part = range.start.max(run.offset)..range.end.min(run.end());
            let part = heap.placement.cut(run.slot, part);
            last_use.add(heap.claim(&part));
            heap.placement.remove(part.slot);
        }
        last_use
    }

    /// As [`Survey::remove`], and makes the part a live run of `lane`.
    pub(super) fn transfer(&mut self, range: Range<u64>, lane: &Lane) -> (Slot, LastUse) {
        let (last_use, walls) = (self.remove(&range), self.walls());
        (self.heap(lane).placement.add_block(range, |at| !walls.contains(&at)), last_use)
    }

    /// Where the run that goes on above `address` ends, if it is not `lane`'s.
    pub(super) fn foreign_run_end(&self, address: u64, lane: &Lane) -> Option<u64> {
        let (index, run) =
            self.runs.get(self.runs.partition_point(|(_, run)| run.end() <= address))?;
        (run.offset < address && self.lanes.all[*index].id != lane.id).then(|| run.end())
    }
}
