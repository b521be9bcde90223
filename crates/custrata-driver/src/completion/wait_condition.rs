//! What every future and closure is made of: a moment on the GPU, and what to do at it.

use super::{Completion, Promise};
use crate::base::panics::{catch_panic, contain_panic};
use crate::core::cleanup::{Fences, boxed};
use crate::core::tracking::Pending;
use crate::{Context, Result};

/// The moment at which some work is done.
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

    /// It is marked now, so that later work does not put it off.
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

    /// Completes at the moment, with no thread between the poller and the waiter.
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

    /// Runs `job` on a runner. It is dropped there too if the work fails, as what it owns may do
    /// anything when dropped.
    pub(super) fn run<T: Send + 'static>(
        self,
        job: impl FnOnce(&Promise<T>) -> Result<T> + Send + 'static,
    ) -> Result<Completion<T>> {
        let cleanup = self.context.device().cleanup();
        let (runner, (promise, completion)) = (cleanup.runners().reserve()?, Promise::new());
        cleanup.when_reached(self.fences, move |reached| {
            runner.spawn(move || {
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
