//! The GPU work that a future or a closure waits for, and the ways to act when it is done.

use super::{Completion, Promise};
use crate::base::panics::{catch_panic, contain_panic};
use crate::core::cleanup::{Fences, boxed};
use crate::core::tracking::Pending;
use crate::{Context, Result};

/// The condition that some fences are all reached.
pub(super) struct WaitCondition<'a> {
    context: &'a Context,
    fences: Fences,
}

impl<'a> WaitCondition<'a> {
    /// `fences` is not called where the driver cannot be, or the context is known to be lost.
    pub(super) fn new(
        context: &'a Context,
        fences: impl FnOnce() -> Result<Fences>,
    ) -> Result<Self> {
        let _entered = context.enter()?;
        match context.fault() {
            Some(fault) => Err(fault.clone()),
            None => Ok(Self { context, fences: fences()? }),
        }
    }

    /// Records the events now, so that later work does not delay the condition.
    pub(super) fn after(
        context: &'a Context,
        work: impl FnOnce() -> Result<Pending>,
    ) -> Result<Self> {
        Self::new(context, || {
            let pending = work()?;
            pending.record_events()?;
            Ok(boxed(pending))
        })
    }

    /// Completes when the condition holds, with no thread between the poller and the waiter.
    pub(super) fn done(condition: Result<Self>) -> Completion<()> {
        Completion::started_by(|| {
            let Self { context, fences } = condition?;
            if fences.is_empty() {
                return Ok(Completion::ready(Ok(())));
            }
            let (promise, completion) = Promise::new();
            context.device().cleanup().when_reached(fences, |outcome| promise.settle(outcome))?;
            Ok(completion)
        })
    }

    /// Runs the user's closure, whether or not its result is still wanted.
    pub(super) fn then<T: Send + 'static>(
        self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Completion<T>> {
        self.run(|_| Ok(closure()))
    }

    /// Runs `job` on the blocking pool. If the work fails, the job is dropped there too, as what it
    /// owns may block or call the driver on drop.
    pub(super) fn run<T: Send + 'static>(
        self,
        job: impl FnOnce(&Promise<T>) -> Result<T> + Send + 'static,
    ) -> Result<Completion<T>> {
        let cleanup = self.context.device().cleanup();
        let (reservation, (promise, completion)) =
            (cleanup.closure_pool().reserve()?, Promise::new());
        cleanup.when_reached(self.fences, move |reached| {
            reservation.spawn(move || {
                let outcome = match reached {
                    Ok(()) => catch_panic("the closure", || job(&promise)).flatten(),
                    Err(error) => {
                        contain_panic(|| drop(job));
                        Err(error)
                    }
                };
                promise.settle(outcome);
            });
        })?;
        Ok(completion)
    }
}
