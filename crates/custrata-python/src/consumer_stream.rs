//! Skips the wait for the whole context when all of a consumer's views name one stream.
//!
//! A consumer's work is known only through a fence on the whole context. A new view on the stream
//! that all earlier views named is already ordered after that work, so it need not wait for such
//! fences.

use custrata::Result;
use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Access, Pending, Point};

use crate::memory::Memory;

/// The only stream that consumers have named so far, if there is just one. A buffer has one of
/// these, and so does a stored object for all its views.
#[derive(Default)]
pub(crate) struct ConsumerStream(Mutex<Option<StreamState>>);

struct StreamState {
    /// The driver's id of the stream.
    stream: u64,
    /// Recorded uses that the stream is already ordered after.
    ordered_after: Pending,
}

impl StreamState {
    fn is_ordered_after(&self, point: &Point) -> bool {
        let is_same =
            |p: &Point| p.timeline().id() == point.timeline().id() && p.count() == point.count();
        self.ordered_after.points().iter().any(is_same)
    }
}

impl ConsumerStream {
    /// Starts a loan by calling `lend`, which is told whether other streams may be using `memory`.
    /// Then passes `wait_for` the work that the consumer must wait for. `stream` is the id of the
    /// consumer's stream, if it has one.
    pub(crate) fn begin_loan<T>(
        &self,
        memory: &Memory,
        access: Access,
        stream: Option<u64>,
        lend: impl FnOnce(bool) -> Result<T>,
        wait_for: impl FnOnce(&Pending) -> Result<()>,
    ) -> Result<T> {
        let mut state = self.0.lock();
        let known = state.take().filter(|known| Some(known.stream) == stream);
        let is_only_consumer = known.is_some() || !memory.is_shared();
        let loan = lend(known.is_none())?;
        // Read the conflicts after `lend`, so that they include the hash that it may have queued.
        let conflicts = memory.conflicts(access);
        let is_new =
            |point: &&Point| !known.as_ref().is_some_and(|known| known.is_ordered_after(point));
        wait_for(&conflicts.points().iter().filter(is_new).cloned().collect())?;
        *state = stream
            .filter(|_| is_only_consumer)
            .map(|stream| StreamState { stream, ordered_after: conflicts });
        Ok(loan)
    }

    /// Runs a fence for the consumers' work on `memory`.
    pub(crate) fn fence(&self, memory: &Memory, fence: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.0.lock();
        // The fence replaces all recorded uses, ours too. The consumer's stream may skip the fence
        // only if it is already ordered after each of those.
        let earlier = memory.conflicts(Access::Write);
        let known =
            state.take().filter(|known| earlier.points().iter().all(|p| known.is_ordered_after(p)));
        fence()?;
        let fences = memory.conflicts(Access::Read).into_iter();
        let ordered_after =
            fences.filter(|p| p.timeline().id() == memory.gpu.fences.id()).collect();
        *state = known.map(|known| StreamState { ordered_after, ..known });
        Ok(())
    }
}
