//! The path that all work takes onto a stream: wait for conflicting work, call the driver,
//! increment the stream's count, and record that count on each resource used.

use std::sync::Arc;

use custrata_sys::{CUstream, CallError};

use crate::core::tracking::{Pending, Point, ReplayGuard, Timeline, Use};
use crate::{Driver, Result, Stream};

/// Counts a submission and records its uses on drop, since work that failed or panicked may have
/// been queued in part.
struct Submission<'a> {
    timeline: &'a Arc<Timeline>,
    uses: &'a [Use<'a>],
    /// The conflicting work that the stream has waited for.
    waited: Pending,
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        Use::record_all(self.uses, self.timeline, self.timeline.count(), &self.waited);
    }
}

impl Stream {
    /// Orders the stream after the work that conflicts with `uses`, lets `work` submit with the
    /// context current, and records the uses.
    #[doc(hidden)]
    #[inline]
    pub fn submit<R>(
        &self,
        uses: &[Use<'_>],
        work: impl FnOnce(&Driver, CUstream) -> Result<R, CallError>,
    ) -> Result<R> {
        let _guards = self.lock_replays(uses)?;
        self.submit_unlocked(uses, work)
    }

    /// Keeps other threads' conflicting replays from being submitted while the result lives.
    #[inline]
    pub(crate) fn lock_replays<'a>(&self, uses: &[Use<'a>]) -> Result<Vec<ReplayGuard<'a>>> {
        if !uses.iter().any(Use::may_race_replay) || self.is_capturing() {
            return Ok(Vec::new());
        }
        // Entering fails in a forked child or a host function, which must take no replay lock.
        self.context().enter().map(|_entered| Use::lock_replays(uses))
    }

    /// As [`Stream::submit`], for a caller that holds the replay locks, or whose work may take
    /// them.
    #[inline]
    pub(crate) fn submit_unlocked<R>(
        &self,
        uses: &[Use<'_>],
        work: impl FnOnce(&Driver, CUstream) -> Result<R, CallError>,
    ) -> Result<R> {
        let is_local = uses.iter().all(|used| used.resource.belongs_to(self.context()));
        let _peer_access = if is_local { None } else { self.timeline().check_access(uses)? };
        self.submit_unchecked(uses, work)
    }

    /// As [`Stream::submit_unlocked`], for work that needs no access to its resources' contexts.
    #[inline]
    pub(crate) fn submit_unchecked<R>(
        &self,
        uses: &[Use<'_>],
        work: impl FnOnce(&Driver, CUstream) -> Result<R, CallError>,
    ) -> Result<R> {
        let (timeline, context) = (self.timeline(), self.context());
        let _entered = context.enter()?;
        if timeline.is_captured() {
            return self.submit_to_capture(uses, work);
        }
        let may_conflict = uses.iter().any(|used| used.may_conflict(timeline));
        let waited =
            if may_conflict { Use::wait_for_conflicts(uses, timeline)? } else { Pending::new() };
        let _submission = Submission { timeline, uses, waited };
        work(context.driver(), timeline.raw()).map_err(|error| context.failure(error))
    }

    #[cold]
    #[inline(never)]
    fn submit_to_capture<R>(
        &self,
        uses: &[Use<'_>],
        work: impl FnOnce(&Driver, CUstream) -> Result<R, CallError>,
    ) -> Result<R> {
        let (mut work, mut value) = (Some(work), None);
        if let Some(capture) = self.open_capture() {
            capture.submit(self.timeline(), uses, &mut |driver, raw| {
                value = work.take().map(|work| work(driver, raw)).transpose()?;
                Ok(())
            })?;
        }
        Ok(value.expect("a captured stream has a capture, which calls the work or fails"))
    }

    /// As [`Stream::submit`], for a user's closure. No replay lock is held, since the closure may
    /// replay a graph or view a buffer, and would deadlock.
    pub(crate) fn submit_for_user<R>(
        &self,
        uses: &[Use<'_>],
        work: impl FnOnce(CUstream) -> R,
    ) -> Result<R> {
        let _current = self.context().enter_for_user()?;
        Use::report_captured(uses);
        self.submit_unlocked(uses, |_, raw| Ok(work(raw)))
    }

    /// Makes the stream's later work wait for `pending`.
    #[doc(hidden)]
    pub fn wait_for_pending(&self, pending: &Pending) -> Result<()> {
        let timeline = self.timeline();
        for point in pending.points() {
            match self.open_capture() {
                None => timeline.wait_for(point)?,
                Some(capture) if timeline.must_wait_for(point.timeline(), point.count())? => {
                    capture.wait_for(timeline, point)?
                }
                Some(_) => {}
            }
        }
        // Count the wait, so that whoever waits for this stream from now on also waits for
        // `pending`.
        if pending.points().iter().any(|point| point.timeline().id() != self.id()) {
            timeline.count();
        }
        Ok(())
    }

    /// The point after all work on the stream so far, counted or not. On a stream that only we
    /// submit to, it makes no driver call.
    #[doc(hidden)]
    #[inline]
    pub fn now(&self) -> Point {
        let timeline = self.timeline();
        Point::new(timeline.clone(), timeline.count())
    }
}
