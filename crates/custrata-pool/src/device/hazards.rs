//! Other streams' work on a heap's free memory.

use std::collections::BTreeMap;
use std::ops::Range;

use custrata_driver::plumbing::{Pending, Point};

/// Disjoint ranges, each with the work that its next user has to wait for. They stay apart when
/// free runs merge, so a block waits only for what touched its own bytes.
#[derive(Debug, Default)]
pub(super) struct Hazards(BTreeMap<u64, (u64, Pending)>);

impl Hazards {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, range: Range<u64>, mut pending: Pending) {
        pending.prune();
        if !pending.is_empty() && !range.is_empty() {
            self.0.insert(range.start, (range.end, pending));
        }
    }

    /// The hazards that overlap `range`.
    pub(super) fn over(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, &Pending)> {
        let below = self.0.range(..range.end).rev();
        let hazards = below.map(|(&start, (end, pending))| (start..*end, pending));
        hazards.take_while(move |(hazard, _)| hazard.end > range.start)
    }

    /// Forgets the hazards of memory that is no longer free.
    pub(super) fn clear(&mut self, range: &Range<u64>) {
        let starts: Vec<_> = self.over(range).map(|(hazard, _)| hazard.start).collect();
        for start in starts {
            if let Some((end, pending)) = self.0.remove(&start) {
                self.add(start..range.start, pending.clone());
                self.add(range.end..end, pending);
            }
        }
        // Any hazard sends a heap's allocations to the slow path, so finished hazards go early.
        while let Some(first) = self.0.first_entry()
            && first.get().1.points().iter().all(Point::is_known_done)
        {
            first.remove();
        }
    }

    /// Forgets the hazards whose work is known to be done.
    pub(super) fn prune(&mut self) {
        self.0.retain(|_, (_, pending)| {
            pending.prune();
            !pending.is_empty()
        });
    }
}
