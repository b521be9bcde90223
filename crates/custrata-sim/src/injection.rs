//! Counts driver calls, and fails the ones that a test has picked.

use std::collections::HashMap;

use custrata_sys::{CUresult, Function};

use crate::Simulator;

type Hook = Box<dyn FnMut(&'static str) -> Option<CUresult> + Send>;

#[derive(Default)]
pub(crate) struct FailureInjector {
    pub(crate) total_calls: u64,
    pub(crate) calls: HashMap<&'static str, u64>,
    pub(crate) planned: Vec<PlannedFailure>,
    hook: Option<Hook>,
}

#[derive(Debug)]
pub(crate) struct PlannedFailure {
    /// `None` matches any function.
    pub(crate) function: Option<&'static str>,
    /// Matching calls to let through first.
    pub(crate) skip: u64,
    pub(crate) status: CUresult,
}

impl FailureInjector {
    /// Counts a call, and returns the status that the call must fail with, if any.
    pub(crate) fn admit(&mut self, function: Function) -> Option<CUresult> {
        let name = function.name();
        self.total_calls += 1;
        *self.calls.entry(name).or_default() += 1;
        let mut failure = None;
        self.planned.retain_mut(|plan| {
            if plan.function.is_some_and(|wanted| wanted != name) {
                return true;
            }
            if plan.skip == 0 && failure.is_none() {
                failure = Some(plan.status);
                return false;
            }
            plan.skip = plan.skip.saturating_sub(1);
            true
        });
        failure.or_else(|| self.hook.as_mut()?(name))
    }
}

impl Simulator {
    /// Shows each call's function to `decide`, on the calling thread, and fails the call as
    /// [`Simulator::fail_call`] does if it gives a status. It must not call the simulator.
    #[doc(hidden)]
    pub fn fail_when(&self, decide: impl FnMut(&'static str) -> Option<CUresult> + Send + 'static) {
        self.state().injector.hook = Some(Box::new(decide));
    }
}
