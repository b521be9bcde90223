//! Cleanup that waits for pending work.

use std::mem;

use custrata_sys::CallError;

use super::{Pending, Point};
use crate::core::cleanup::{Cleanup, Fence, boxed};
use crate::core::context::Activity;
use crate::{Context, Driver, Result};

impl Fence for Point {
    fn position(&self) -> (u64, u64) {
        (self.timeline().id(), self.count())
    }

    fn prepare(&self) -> Result<()> {
        self.record_event()
    }

    fn is_reached(&self) -> Result<bool> {
        self.is_done()
    }
}

impl Cleanup {
    /// Runs `job` on the cleanup thread once `pending` is done, or a fault has ended it. It makes
    /// no driver call and never waits, so `Drop` may use it.
    ///
    /// If the work cannot be shown to have ended, the job and all that it owns are leaked.
    pub fn defer(&self, mut pending: Pending, job: impl FnOnce() + Send + 'static) {
        if !self.is_usable() {
            return mem::forget((pending, job));
        }
        pending.prune();
        if pending.is_empty() { self.spawn(job) } else { self.spawn_after(pending, job) }
    }

    /// Calls `notify` on the poller once `pending` is done or has failed. `notify` must be quick,
    /// and make no driver call. Record the points' events first, as recording can block the poller.
    pub fn when_done(&self, pending: Pending, notify: impl FnOnce(Result<()>) + Send + 'static) {
        self.watch(boxed(pending), notify);
    }
}

impl Context {
    /// Frees a driver object on the cleanup thread, once `pending` is done.
    #[doc(hidden)]
    pub fn destroy_after(
        &self,
        pending: Pending,
        destroy: impl Fn(&Driver) -> Result<(), CallError> + Send + 'static,
    ) {
        let context = self.clone();
        self.device().cleanup().defer(pending, move || _ = context.destroy_now(destroy));
    }

    /// As [`Cleanup::defer`], for a job that may synchronize the context, and so must not run
    /// during a graph capture.
    pub(crate) fn defer_between_captures(
        &self,
        pending: Pending,
        job: impl FnOnce(&Self) + Send + 'static,
    ) {
        let (context, job) = (self.clone(), Box::new(job));
        self.device().cleanup().defer(pending, || Activity::run_between_captures(context, job));
    }
}
