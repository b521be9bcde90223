//! The path that all work takes onto a stream: wait, submit, count, stamp.

use std::sync::Arc;

use custrata_sys::{CUstream, CallError};

use crate::core::tracking::{Pending, Point, ReplayGuard, Timeline, Use};
use crate::{Arg, ArgList, Driver, Result, Stream};

/// Counts and stamps when dropped: work that failed or panicked may have been queued in part.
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
        // No gate is taken in a forked child or a host function, where this fails.
        self.context().enter().map(|_entered| Use::lock_replays(uses))
    }

    /// As [`Stream::submit`], for a caller that has passed the gates, or whose work may pass them.
    #[inline]
    pub(crate) fn submit_unlocked<R>(
        &self,
        uses: &[Use<'_>],
        work: impl FnOnce(&Driver, CUstream) -> Result<R, CallError>,
    ) -> Result<R> {
        let is_local = uses.iter().all(|used| used.resource.belongs_to(self.context()));
        let _peer_access = if is_local { None } else { self.admit(uses)? };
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
        if let Some(capture) = timeline.capture() {
            return capture.submit(timeline, uses, work);
        }
        let may_conflict = uses.iter().any(|used| used.may_conflict(timeline));
        let waited =
            if may_conflict { Use::wait_for_conflicts(uses, timeline)? } else { Pending::new() };
        let _submission = Submission { timeline, uses, waited };
        work(context.driver(), timeline.raw()).map_err(|error| context.failure(error))
    }

    /// Lends the driver's stream to `work`, for calls to other libraries. The context is current
    /// meanwhile.
    ///
    /// Name every buffer that the work touches in `buffers`, as in a launch: `&x` is a read and
    /// `&mut x` a write. The work is then ordered like our own, except against a replay that
    /// another thread submits while `work` runs. The handle must not be kept.
    pub fn with_raw<'a, M, R>(
        &self,
        buffers: impl Arg<'a, M>,
        work: impl FnOnce(CUstream) -> R,
    ) -> Result<R> {
        let mut list = ArgList::new();
        list.push(buffers);
        self.submit_for_user(list.uses(), work)
    }

    /// As [`Stream::submit`], for a user's closure. That may replay a graph or view a buffer, and
    /// would then wait for ever at a gate held for it.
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
        pending.points().iter().try_for_each(|point| self.timeline().wait_for(point))?;
        // So that whoever waits for this stream from now on also waits for the work.
        if pending.points().iter().any(|point| point.timeline().id() != self.id()) {
            self.timeline().count();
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
