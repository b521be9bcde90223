//! Requests that no acquire waits for: prefetching, keeping to soft limits, and giving way to
//! pools.

use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use custrata_driver::plumbing::in_host_function;
use custrata_driver::plumbing::sync::thread;
use custrata_pool::Reclaim;

use super::executor::Requester;
use super::reentrancy::{check_may_wait, is_in_job};
use super::{Engine, EngineState, LockedState};
use crate::core::{
    Cause, Cost, Goal, Members, Prefetch, Refusal, Ticket, TierId, Wait, WaitPolicy,
};

/// How often the table is told the time, while any request depends on it.
const TICK: Duration = Duration::from_millis(5);
/// Full pools are tried again once in this many ticks.
const TICKS_PER_POLL: u64 = 4;
/// The pause after a trim that could evict nothing, as its search takes time under the lock.
const TRIM_PAUSE: Duration = Duration::from_millis(100);
/// How long an allocation waits for transfers while a user's code runs in one. That code may be
/// waiting for the allocation, on a thread of its own.
const RECLAIM_BESIDE_USER_CODE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Trim {
    #[default]
    Idle,
    Running,
    /// It starts again once the table's count of changes has moved, and not before this time.
    Stuck {
        changes: u64,
        until: Duration,
    },
}

impl LockedState<'_> {
    /// Brings objects, each named once, to a device before they are asked for. A caller that
    /// `may_block` queues copies, and all else is left to workers.
    ///
    /// False if it is known at once that there is no capacity. Other errors are ignored, as the
    /// acquire will meet them again.
    pub(crate) fn prefetch(&mut self, mut members: Members, it: Prefetch, may_block: bool) -> bool {
        members.sort_unstable();
        let (goal, may_run) = (Goal::Prefetch(it), may_block && check_may_wait().is_ok());
        let ticket = self.submit(goal, members, WaitPolicy::Nothing, Requester::Thread);
        loop {
            if let Poll::Ready(outcome) = self.advance(ticket) {
                self.end(ticket);
                return outcome.is_ok();
            }
            let Some(job) = self.take_job(ticket, |cost| may_run && cost == Cost::Queued) else {
                self.tasks.entry(ticket).and_modify(|task| task.requester = Requester::Nobody);
                self.spawn_jobs(ticket);
                return true;
            };
            self.run(ticket, job);
        }
    }

    /// Starts to trim each tier that is above its soft limit, and ticks while anything needs it.
    pub(super) fn start_background_work(&mut self) {
        let mut needs_ticks = false;
        for tier in self.table.tiers.ids() {
            match self.tiers[tier.index()].trim {
                _ if self.table.tiers[tier].excess() == 0 => continue,
                Trim::Running => continue,
                Trim::Stuck { changes, .. } if changes == self.table.changes => continue,
                Trim::Stuck { until, .. } if self.engine.began.elapsed() < until => {
                    needs_ticks = true
                }
                Trim::Idle | Trim::Stuck { .. } => {
                    self.tiers[tier.index()].trim = Trim::Running;
                    let (goal, members) = (Goal::Trim(tier), Members::new());
                    let ticket = self.submit(goal, members, WaitPolicy::Nothing, Requester::Nobody);
                    self.drive(ticket);
                }
            }
        }
        if !self.is_ticking && (needs_ticks || self.table.needs_ticks()) {
            let engine = Arc::downgrade(self.engine);
            let tick = move || {
                thread::sleep(TICK);
                Engine::visit(&engine, |state| state.tick());
            };
            self.is_ticking = self.engine.ticker.spawn(tick).is_ok();
            if !self.is_ticking {
                self.table.stop_ticks();
            }
        }
    }

    pub(super) fn end_in_background(&mut self, ticket: Ticket, outcome: Result<(), Refusal>) {
        let goal = self.tasks.get(&ticket).map(|task| task.goal);
        self.end(ticket);
        let Some(Goal::Trim(tier)) = goal else { return };
        let rest = match outcome {
            Ok(()) => return self.tiers[tier.index()].trim = Trim::Idle,
            Err(Refusal::Blocked(Wait::Capacity(it))) if matches!(it.cause, Cause::InUse) => {
                Duration::ZERO
            }
            Err(refusal) => {
                let error = self.explain(refusal, false);
                tracing::debug!(%error, "a tier stays above its soft limit");
                TRIM_PAUSE
            }
        };
        let (changes, until) = (self.table.changes, self.engine.began.elapsed() + rest);
        self.tiers[tier.index()].trim = Trim::Stuck { changes, until };
    }

    /// A reclaimer that evicts from the tier when its pool is full. The pool should hold the result
    /// weakly.
    pub(crate) fn reclaimer(&mut self, tier: TierId) -> Weak<dyn Reclaim> {
        let reclaimer: Arc<dyn Reclaim> = Arc::new(Reclaimer(Arc::downgrade(self.engine), tier));
        self.reclaimers.push(reclaimer.clone());
        Arc::downgrade(&reclaimer)
    }
}

impl EngineState {
    fn tick(&mut self) {
        self.is_ticking = false;
        self.ticks += 1;
        self.table.tick(self.ticks.is_multiple_of(TICKS_PER_POLL));
    }
}

struct Reclaimer(Weak<Engine>, TierId);

impl Reclaim for Reclaimer {
    fn reclaim(&self, bytes: usize) -> bool {
        let Some(engine) = self.0.upgrade().filter(|_| !in_host_function()) else { return false };
        let Ok(mut state) = engine.lock() else { return false };
        let (goal, before) =
            (Goal::Reclaim { tier: self.1, bytes }, state.table.tiers[self.1].stats);
        // A job that waited for transfers could be waiting for itself.
        let wait_policy = if is_in_job() { WaitPolicy::Nothing } else { WaitPolicy::Locks };
        let ticket = state.submit(goal, Members::new(), wait_policy, Requester::Thread);
        let limit = |state: &EngineState, _: &Wait| {
            (state.user_jobs > 0).then_some(RECLAIM_BESIDE_USER_CODE)
        };
        let has_freed = state.block(ticket, Some(&limit)).is_ok();
        if has_freed {
            state.end(ticket);
        }
        // Another thread may have freed the memory.
        has_freed || state.table.tiers[self.1].stats.bytes < before.bytes
    }
}
