//! The list of a pool's lanes, and the peak that they reach together.

use std::collections::BTreeSet;
use std::sync::Arc;

use custrata_driver::plumbing::Timeline;

use super::heap::Heap;
use super::lane_lock::LaneLock;

/// A heap, and the lock that its stream's threads take.
#[repr(align(128))] // Keeps two streams' locks out of one cache line.
pub(super) struct Lane {
    /// The stream's, or 0 for the frugal lane.
    pub(super) id: u64,
    pub(super) heap: LaneLock<Heap>,
}

impl Lane {
    pub(super) fn is_frugal(&self) -> bool {
        self.id == 0
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    pub(super) all: Vec<Arc<Lane>>,
    /// The starts of plain allocations, across which free runs never merge.
    pub(super) walls: BTreeSet<u64>,
    /// The peak of requested bytes: the sum of the lanes' allowances and of `unassigned`. A shared
    /// counter would make all threads' hits fight over one cache line.
    pub(super) peak: usize,
    unassigned: usize,
}

impl Lanes {
    pub(super) fn find(&self, id: u64) -> Option<Arc<Lane>> {
        self.all.iter().find(|lane| lane.id == id).cloned()
    }

    /// The lane of a stream, or with none the frugal lane.
    pub(super) fn open(&mut self, timeline: Option<&Arc<Timeline>>) -> Arc<Lane> {
        let id = timeline.map_or(0, |timeline| timeline.id());
        self.find(id).unwrap_or_else(|| {
            self.close_unused();
            let heap = LaneLock::new(Heap { timeline: timeline.cloned(), ..Heap::default() });
            let lane = Arc::new(Lane { id, heap });
            self.all.push(lane.clone());
            lane
        })
    }

    /// Drops the lanes that have neither users nor memory.
    pub(super) fn close_unused(&mut self) {
        self.all.retain_mut(|lane| match Arc::get_mut(lane).map(|lane| lane.heap.get_mut()) {
            Some(heap) if heap.placement.is_empty() => {
                self.unassigned += heap.allowance;
                false
            }
            _ => true,
        });
    }

    /// Raises a lane's allowance to what it holds: with what the others leave unused, or else by
    /// raising the peak.
    #[cold]
    pub(super) fn cover(&mut self, lane: &Lane) {
        let mut heap = lane.heap.lock();
        heap.allowance += std::mem::take(&mut self.unassigned);
        for other in self.all.iter().filter(|other| other.id != lane.id) {
            if heap.requested <= heap.allowance {
                break;
            }
            let mut other = other.heap.lock();
            let unused = other.allowance.saturating_sub(other.requested);
            let moved = (heap.requested - heap.allowance).max(unused / 2).min(unused);
            other.allowance -= moved;
            heap.allowance += moved;
        }
        let rise = heap.requested.saturating_sub(heap.allowance);
        heap.allowance += rise;
        self.peak += rise;
    }
}
