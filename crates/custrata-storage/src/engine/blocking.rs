//! Requests that a thread blocks for, running their jobs itself.

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use custrata_driver::Result;
use custrata_driver::plumbing::interrupt;
use custrata_driver::plumbing::sync::{Condvar, Instant, Mutex};
use smallvec::smallvec;

use super::executor::Requester;
use super::reentrancy::check_may_wait;
use super::{Data, EngineState, LockedState};
use crate::Tier;
use crate::core::{
    FIRST_GRACE, Goal, Id, Member, Members, Refusal, Ticket, TierId, Wait, WaitPolicy,
};

/// A request with a time limit checks it at least this often.
const RECHECK: Duration = Duration::from_millis(50);

/// How long an acquire waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    /// Not at all.
    Now,
    /// For as long as it takes, but not for capacity that guards hold.
    Never,
    /// For anything, this long.
    After(Duration),
}

/// A request's time limit, which depends on what it is waiting for.
pub(super) type Limit<'a> = &'a dyn Fn(&EngineState, &Wait) -> Option<Duration>;

#[derive(Default)]
struct Parker(Mutex<bool>, Condvar);

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *self.0.lock() = true;
        self.1.notify_one();
    }
}

impl Parker {
    fn park(&self, limit: Option<Duration>) {
        let mut is_woken = self.0.lock();
        match limit {
            Some(limit) => _ = self.1.wait_while_for(&mut is_woken, |it| !*it, limit),
            None => self.1.wait_while(&mut is_woken, |it| !*it),
        }
    }
}

fn one(id: Id) -> Members {
    smallvec![Member::new(id, false)]
}

impl LockedState<'_> {
    /// Blocks until the request's goal holds; the caller must then end the request. On a refusal,
    /// the request has been ended or left to the workers.
    pub(super) fn block(&mut self, ticket: Ticket, limit: Option<Limit>) -> Result<(), Refusal> {
        let began = Instant::now();
        loop {
            if let Poll::Ready(outcome) = self.advance(ticket) {
                return outcome.inspect_err(|_| self.end(ticket));
            }
            if let Err(error) = interrupt::check_without_asking() {
                self.cancel(ticket);
                self.spawn_jobs(ticket);
                return Err(Refusal::Failed(error));
            }
            if let Some(job) = self.take_job(ticket, |_| true) {
                self.run(ticket, job);
                continue;
            }
            let wait = self.table.wait_of(ticket);
            // If a prefetch of the object still waits for a worker, run its job here.
            if let (Some(Wait::Moving(member)), None) = (wait, limit)
                && let Some(fetcher) = self.table.fetcher_of(member.id)
                && let Some(job) = self.take_job(fetcher, |_| true)
            {
                self.run(fetcher, job);
                self.drive(fetcher);
                continue;
            }
            let most = limit.zip(self.table.wait_of(ticket)).and_then(|(it, wait)| it(self, wait));
            let left = most.map(|most| most.saturating_sub(began.elapsed()));
            if left == Some(Duration::ZERO) {
                self.table.expire(ticket, most >= Some(FIRST_GRACE));
                continue;
            }
            // Other threads may change what the request waits for, and so its limit, without waking
            // it.
            let nap = limit.map(|_| left.map_or(RECHECK, |left| left.min(RECHECK)));
            let nap =
                nap.into_iter().chain(interrupt::is_possible().then_some(interrupt::INTERVAL));
            let parker = Arc::new(Parker::default());
            self.set_waker(ticket, Waker::from(parker.clone()));
            self.unlocked(|| {
                parker.park(nap.min());
                // Checking for an interrupt may take other locks. The next round acts on the
                // answer.
                _ = interrupt::check();
            });
        }
    }

    /// Returns with the members ready to be granted under the ticket, which is then to be ended.
    pub(super) fn block_to_acquire(
        &mut self,
        goal: Goal,
        members: Members,
        timeout: Timeout,
    ) -> Result<Ticket> {
        let (wait_policy, most) = match timeout {
            Timeout::Now => (WaitPolicy::Nothing, None),
            Timeout::Never => (WaitPolicy::Locks, None),
            Timeout::After(most) => {
                (WaitPolicy::Capacity, Instant::now().checked_add(most).map(|_| most))
            }
        };
        let ticket = self.submit(goal, members, wait_policy, Requester::Thread);
        // Queueing alone never times a request out: after its grace, it passes earlier requests.
        let limit = |_: &EngineState, wait: &Wait| {
            if wait.is_for_turn() { most.max(Some(FIRST_GRACE)) } else { most }
        };
        match self.block(ticket, most.map(|_| &limit as Limit)) {
            Ok(()) => Ok(ticket),
            Err(refusal) => Err(self.explain(refusal, most.is_some())),
        }
    }

    /// Blocks until the goal holds.
    fn block_until(&mut self, goal: Goal, id: Id) -> Result<()> {
        check_may_wait()?;
        let ticket = self.submit(goal, one(id), WaitPolicy::Locks, Requester::Thread);
        self.block(ticket, None).map_err(|refusal| self.explain(refusal, false))?;
        self.end(ticket);
        Ok(())
    }

    /// Makes room for a new object, which [`Self::adopt`] must take before the lock is left.
    pub(crate) fn make_room(&mut self, id: Id, tier: TierId) -> Result<()> {
        self.block_until(Goal::Adopt(tier), id)
    }

    pub(crate) fn adopt(&mut self, id: Id, tier: TierId, data: Data) {
        let resource = data.resource().cloned();
        self.table.adopt(id, tier, data);
        let after = self.take_draining(tier);
        resource.into_iter().zip([after]).for_each(|(resource, after)| resource.inherit(after));
    }

    /// Takes the object off every device, and out of all tiers above `tier` if one is named.
    pub(crate) fn evict(&mut self, id: Id, tier: Option<Tier>) -> Result<()> {
        if tier == Some(Tier::Disk) {
            self.engine.copier.folder()?;
        }
        self.block_until(Goal::Evict(tier), id)
    }
}
