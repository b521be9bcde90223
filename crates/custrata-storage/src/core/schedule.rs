//! A request's life cycle.
//!
//! A request is planned, and then is ready, is refused, sleeps or runs. A sleeping request is
//! planned again when what blocks it changes, and a running request when its last operation is
//! committed. A ready request stays in the table, keeping its turn, until its owner ends it.

use std::mem;

use smallvec::SmallVec;

use super::barrier::{Barrier, LONGEST_GRACE};
use super::planner::{Obstacle, plan};
use super::policy::Id;
use super::request::{Request, Status};
use super::wait::Blocker;
use super::{
    Failure, Goal, Members, Memory, Outlook, Place, Refusal, Shortage, Step, Table, Ticket, TierId,
    Wait, WaitPolicy,
};

/// How many of the requests that wait for a full pool try it again at one time.
const RETRIES_AT_ONCE: usize = 16;

impl<M: Memory> Table<M> {
    /// The request does nothing until it is advanced, and must be ended.
    pub(crate) fn submit(
        &mut self,
        goal: Goal,
        members: Members,
        wait_policy: WaitPolicy,
    ) -> Ticket {
        self.queues.enter_lone_barrier();
        let request = Request::new(goal, members, wait_policy, Barrier::new(self.queues.time));
        self.queues.last_ticket += 1;
        let request = Box::new(Request { arrival: self.accesses, ..request });
        self.queues.requests.insert(self.queues.last_ticket, request);
        self.queues.last_ticket
    }

    /// Plans the request, unless it has operations in flight.
    pub(crate) fn advance(&mut self, ticket: Ticket) -> Step<M> {
        let Some(mut request) = self.queues.requests.remove(&ticket) else { return Step::Pending };
        let step = match &request.status {
            Status::Running(1..) => Step::Pending,
            Status::Refused(refusal) => Step::Refused(refusal.clone()),
            _ if request.is_cancelled => {
                self.end_run(&mut request);
                request.status = Status::Ready;
                Step::Ready
            }
            _ => self.plan_next(ticket, &mut request),
        };
        self.queues.requests.insert(ticket, request);
        step
    }

    fn plan_next(&mut self, ticket: Ticket, request: &mut Request) -> Step<M> {
        let before = mem::take(&mut request.status);
        match before {
            Status::Asleep(blocker, _) => self.queues.wake(ticket, blocker),
            Status::Running(_) => self.end_run(request),
            _ => {}
        }
        let planned = match self.still_waits(request, &before) {
            Some(wait) => Err(Obstacle::Wait(wait)),
            None => plan(self, ticket, request),
        };
        if matches!(before, Status::Ready) && !planned.as_ref().is_ok_and(Vec::is_empty) {
            self.queues.note_missed_turn(request);
        }
        let wait = match planned {
            Ok(ops) if ops.is_empty() => {
                request.status = Status::Ready;
                // A request that is served at once needs no barrier.
                if !matches!(before, Status::New | Status::Ready) {
                    self.queues.note_own_progress(request);
                    self.queues.update_barrier(ticket, request, &[]);
                }
                return Step::Ready;
            }
            Ok(ops) => {
                request.status = Status::Running(ops.len());
                request.frees = self.tiers.ids().map(|tier| self.tiers[tier].frees).collect();
                // No other request may take what this request has gathered, even if its barrier had
                // fallen.
                self.queues.raise(request);
                // If the request will wait again, it keeps its barrier. Otherwise others would keep
                // fetching objects for it to evict.
                let places = request.barrier.places.clone();
                let kept = if request.lacks_capacity { &places[..] } else { &[] };
                self.queues.update_barrier(ticket, request, kept);
                return Step::Start(ops);
            }
            Err(Obstacle::Error(error)) => {
                return self.refuse(ticket, request, Refusal::Failed(error));
            }
            Err(Obstacle::Wait(wait)) => wait,
        };
        if !self.will_wait(ticket, request, &wait) {
            return self.refuse(ticket, request, Refusal::Blocked(wait));
        }
        self.sleep(ticket, request, wait);
        Step::Pending
    }

    /// The request's wait, if a new plan would surely end in it again. Planning once for each
    /// dropped guard of a large set would take quadratic time.
    fn still_waits(&self, request: &Request, before: &Status) -> Option<Wait> {
        match before {
            _ if request.wait_policy == WaitPolicy::Nothing => None,
            Status::Asleep(_, Wait::Held(held)) => {
                let (earlier, rest) =
                    request.members.split_at(request.members.partition_point(|it| it < held));
                rest.iter()
                    .chain(earlier)
                    .copied()
                    .find(|&it| self[it.id].excludes(it))
                    .map(Wait::Held)
            }
            Status::Asleep(_, wait @ Wait::Capacity(shortage)) => {
                let is_held =
                    shortage.outlook == Outlook::Held && self.tiers[shortage.tier].holders > 0;
                let is_too_little = self.changed_bytes < shortage.until_changed_bytes;
                (is_held && is_too_little && request.wait_policy == WaitPolicy::Capacity)
                    .then(|| wait.clone())
            }
            _ => None,
        }
    }

    fn refuse(&mut self, ticket: Ticket, request: &mut Request, refusal: Refusal) -> Step<M> {
        self.queues.withdraw(ticket, request);
        request.status = Status::Refused(refusal.clone());
        Step::Refused(refusal)
    }

    /// Releases the capacity and the objects that the request held while its operations ran.
    fn end_run(&mut self, request: &mut Request) {
        for (tier, bytes) in request.reserved.drain(..) {
            self.tiers[tier].reserved -= bytes;
            self.queues.notify(Blocker::Capacity);
        }
        // These requests have no handles, so their members may go.
        if matches!(request.goal, Goal::Prefetch(_) | Goal::Pack(_)) {
            request.members.retain(|member| {
                let entry = &self[member.id];
                entry.fetcher.is_some() && !entry.is_orphan
            });
        }
        for id in mem::take(&mut request.fetching) {
            self[id].fetcher = None;
            self.end_operation(id);
        }
    }

    fn will_wait(&self, ticket: Ticket, request: &Request, wait: &Wait) -> bool {
        match (wait, request.wait_policy) {
            (_, WaitPolicy::Nothing)
            | (Wait::Capacity(Shortage { outlook: Outlook::Hopeless, .. }), _) => false,
            // The guards that hold the capacity may be the caller's own, so wait only for those of
            // requests that this request let go first. Their holders may in turn wait for the
            // caller, so the wait is limited.
            (
                Wait::Capacity(shortage @ Shortage { outlook: Outlook::Held, .. }),
                WaitPolicy::Locks,
            ) => {
                let places = [shortage.tier.place(), shortage.root().tier.place()];
                let mut ahead = self.granted.range(..ticket).rev().map(|(_, granted)| granted);
                request.has_queued
                    && ahead.any(|it| {
                        it.at > request.arrival
                            && places.contains(&it.place)
                            && self.queues.time < it.time + LONGEST_GRACE
                    })
            }
            _ => true,
        }
    }

    fn sleep(&mut self, ticket: Ticket, request: &mut Request, wait: Wait) {
        let mut places = SmallVec::<[Place; 2]>::new();
        let (blocker, is_behind) = (Blocker::of_wait(&wait), wait.is_for_turn());
        if let Goal::Acquire { place, .. } = request.goal {
            match &wait {
                Wait::Turn(_) => places.push(place),
                Wait::Capacity(shortage) => places.extend([place, shortage.root().tier.place()]),
                _ => {}
            }
            places.dedup();
            let counted = if let Place::Device(tier) = place { tier } else { TierId::PINNED };
            self.tiers[counted].stats.waits += u64::from(!request.has_waited);
        }
        let is_pool_full =
            request.failed_tiers.iter().any(|it| matches!(it.failure, Failure::Full(..)));
        let is_bounded = request.wait_policy == WaitPolicy::Locks && request.has_queued;
        if blocker == Blocker::Capacity
            && (is_pool_full || is_bounded)
            && !mem::replace(&mut request.is_polling, true)
        {
            self.queues.polling.push_back(ticket);
        }
        request.has_waited = true;
        request.has_queued |= is_behind;
        request.status = Status::Asleep(blocker, wait);
        self.queues.sleep(ticket, blocker, is_behind);
        self.queues.update_barrier(ticket, request, &places);
    }

    /// Advances the next sleeper for which something has changed.
    pub(crate) fn advance_next(&mut self) -> Option<(Ticket, Step<M>)> {
        let (blocker, ticket) = self.queues.next_changed()?;
        let step = self.advance(ticket);
        // Capacity that is too little for this request may be enough for a later request.
        if let Some(Status::Asleep(now, _)) = self.queues.requests.get(&ticket).map(|it| &it.status)
            && *now == blocker
            && blocker != Blocker::Capacity
        {
            self.queues.skip_rest(blocker, ticket);
        }
        Some((ticket, step))
    }

    /// Forgets a request that has no operation in flight.
    pub(crate) fn end(&mut self, ticket: Ticket) {
        if let Some(mut request) = self.queues.requests.remove(&ticket) {
            self.queues.withdraw(ticket, &mut request);
        }
    }

    /// The request's owner has gone. True if it has operations in flight, after which it is ready.
    pub(crate) fn cancel(&mut self, ticket: Ticket) -> bool {
        let Some(mut request) = self.queues.requests.remove(&ticket) else { return false };
        self.queues.withdraw(ticket, &mut request);
        let is_running = matches!(request.status, Status::Running(_));
        if is_running {
            request.is_cancelled = true;
            self.queues.requests.insert(ticket, request);
        }
        is_running
    }

    /// The request will wait no longer. It may go before its turn if it has let others go first
    /// for long enough.
    pub(crate) fn expire(&mut self, ticket: Ticket, may_pass: bool) {
        if let Some(request) = self.queues.requests.get_mut(&ticket) {
            (request.wait_policy, request.may_pass) = (WaitPolicy::Nothing, may_pass);
        }
    }

    /// Keeps a ready request's turn for it while the engine waits for something else.
    pub(crate) fn suspend(&mut self, ticket: Ticket) {
        if let Some(mut request) = self.queues.requests.remove(&ticket) {
            request.status = Status::Running(1);
            self.queues.update_barrier(ticket, &mut request, &[]);
            self.queues.requests.insert(ticket, request);
        }
    }

    pub(crate) fn resume(&mut self, ticket: Ticket) {
        if let Some(request) = self.queues.requests.get_mut(&ticket) {
            request.status = Status::Running(0);
        }
    }

    /// What the request sleeps for, if it does.
    pub(crate) fn wait_of(&self, ticket: Ticket) -> Option<&Wait> {
        match &self.queues.requests.get(&ticket)?.status {
            Status::Asleep(_, wait) => Some(wait),
            _ => None,
        }
    }

    /// The members of a request, unless its owner has gone.
    pub(crate) fn members_of(&self, ticket: Ticket) -> &[super::Member] {
        let request = self.queues.requests.get(&ticket).filter(|request| !request.is_cancelled);
        request.map_or(&[], |request| &request.members)
    }

    /// The request that is fetching the object. It can be wrong once in 2^32 requests, so use it
    /// only to choose a job to help with.
    pub(crate) fn fetcher_of(&self, id: Id) -> Option<Ticket> {
        let last = self.queues.last_ticket;
        last.checked_sub((last as u32).wrapping_sub(self[id].fetcher?.get()).into())
    }

    /// Whether some sleeper could go on for no other reason than that time has passed.
    #[inline]
    pub(crate) fn needs_ticks(&self) -> bool {
        self.queues.needs_ticks()
    }

    /// Lets barriers fall whose time is up, and if `polls`, lets requests try full pools again.
    pub(crate) fn tick(&mut self, polls: bool) {
        self.queues.tick();
        let retries = if polls { self.queues.polling.len().min(RETRIES_AT_ONCE) } else { 0 };
        for ticket in Vec::from_iter(self.queues.polling.drain(..retries)) {
            if let Some(request) = self.queues.requests.get_mut(&ticket) {
                request.is_polling = false;
                request.forget_full(|_| true);
                self.queues.notify(Blocker::Capacity);
            }
        }
    }

    /// For when no thread can tick: gives up the order of requests, so that nothing waits for time.
    pub(crate) fn stop_ticks(&mut self) {
        self.queues.lower_all(self.accesses);
    }
}
