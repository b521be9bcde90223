//! The work that last used some free memory.

use custrata_driver::Stream;
use custrata_driver::plumbing::{Pending, Point};
use smallvec::SmallVec;

/// The work that a block's next user must follow. It is gathered under the heaps' locks, and turned
/// into points once those are released.
#[derive(Default)]
pub(super) struct LastUse {
    pub(super) pending: Pending,
    /// Streams whose uncounted work may use the memory, so that all their work so far is needed.
    pub(super) uncounted: SmallVec<[Stream; 1]>,
}

impl LastUse {
    pub(super) fn add(&mut self, other: Self) {
        self.pending.extend(other.pending);
        self.uncounted.extend(other.uncounted);
    }

    /// Counting can call the driver, so no lock may be held.
    pub(super) fn into_pending(mut self) -> Pending {
        self.pending.extend(self.uncounted.iter().map(Stream::now));
        self.pending
    }

    /// The points of several runs of one heap, unmerged. No lock may be held.
    pub(super) fn each_point(last_uses: Vec<Self>) -> Vec<Point> {
        let uncounted = last_uses.iter().find_map(|last_use| last_use.uncounted.first());
        let now = uncounted.map(Stream::now);
        last_uses.into_iter().flat_map(|last_use| last_use.pending).chain(now).collect()
    }
}

/// Asks the driver whether a point is done. If the query fails, the point counts as pending.
pub(super) fn is_done(point: &Point) -> bool {
    point.is_done().unwrap_or(false)
}

/// Asks the driver about each stream's points, up to the first that is pending.
pub(super) fn poll(mut points: Vec<Point>) {
    points.sort_unstable_by_key(|point| (point.timeline().id(), point.count()));
    for points in points.chunk_by(|a, b| a.timeline().id() == b.timeline().id()) {
        _ = points.iter().all(is_done);
    }
}
