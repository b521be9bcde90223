//! Sparing a library that keeps to one stream the wait for all the others.
//!
//! A borrower's work is known only through a fence on the whole context. A new view on the stream
//! that all earlier ones named already follows that work, so it need not wait for such fences.

use custrata::Result;
use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Access, Pending, Point};

use crate::memory::Memory;

/// It belongs to a buffer, or to a stored object across all its views.
#[derive(Default)]
pub(crate) struct SoleBorrower(Mutex<Option<Known>>);

struct Known {
    /// The driver's id of the stream.
    stream: u64,
    /// The work on record that the stream has no need to wait for.
    behind_it: Pending,
}

impl Known {
    fn has_passed(&self, point: &Point) -> bool {
        let is_it =
            |p: &Point| p.timeline().id() == point.timeline().id() && p.count() == point.count();
        self.behind_it.points().iter().any(is_it)
    }
}

impl SoleBorrower {
    /// Runs `lend`, which is told whether other streams may have borrowed `memory`, and then gives
    /// `follow` the work that the borrower has to wait for. `stream` is its id, if it has one.
    pub(crate) fn admit<T>(
        &self,
        memory: &Memory,
        access: Access,
        stream: Option<u64>,
        lend: impl FnOnce(bool) -> Result<T>,
        follow: impl FnOnce(&Pending) -> Result<()>,
    ) -> Result<T> {
        let mut sole = self.0.lock();
        let known = sole.take().filter(|known| Some(known.stream) == stream);
        let is_alone = known.is_some() || !memory.is_shared();
        let loan = lend(known.is_none())?;
        // These now include the loan's hash.
        let conflicts = memory.conflicts(access);
        let is_new = |point: &&Point| !known.as_ref().is_some_and(|known| known.has_passed(point));
        follow(&conflicts.points().iter().filter(is_new).cloned().collect())?;
        *sole = stream.filter(|_| is_alone).map(|stream| Known { stream, behind_it: conflicts });
        Ok(loan)
    }

    /// Runs a fence for the borrowers' work on `memory`.
    pub(crate) fn fence(&self, memory: &Memory, fence: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut sole = self.0.lock();
        // The fence takes the place of all work on record, so it may stand for work of ours too.
        let earlier = memory.conflicts(Access::Write);
        let known =
            sole.take().filter(|known| earlier.points().iter().all(|p| known.has_passed(p)));
        fence()?;
        let fences = memory.conflicts(Access::Read).into_iter();
        let behind_it = fences.filter(|p| p.timeline().id() == memory.gpu.fences.id()).collect();
        *sole = known.map(|known| Known { behind_it, ..known });
        Ok(())
    }
}
