//! The order of requests: which sleep on what, and which hold later requests back.
//!
//! A waiting request puts a *barrier* on each of its objects, and on the place where it lacks
//! capacity. Later requests that conflict with it queue behind the barrier. But a later request may
//! come from the very holder that the first waits for, and queueing it would then deadlock. Guards
//! move between threads, so this cannot be detected. Instead, a barrier that sees no progress for a
//! *grace* period is lowered. It is raised again after a back-off, and its grace grows each time
//! that waiting longer would have helped.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::policy::Id;
use super::request::{Request, Status};
use super::wait::Blocker;
use super::{Goal, Member, Place, Ticket};

/// If a guard is released within this fraction of the grace after a barrier is lowered, its holder
/// was waiting for the barrier, so a longer grace would not have helped.
const PROMPT_FRACTION: u32 = 8;
/// The longest back-off, for a barrier whose objects are never released.
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Queues {
    /// Every request except that being planned.
    pub(super) requests: BTreeMap<Ticket, Box<Request>>,
    pub(super) last_ticket: Ticket,
    /// The time since the storage was made.
    pub(super) time: Duration,
    barriers: BTreeSet<(Blocker, Ticket)>,
    /// The only request, if its barrier has not been entered yet. That is put off until anything
    /// else happens, as for a large set it takes longer than all the planning.
    lone: Option<Ticket>,
    sleepers: BTreeSet<(Blocker, Ticket)>,
    /// Each blocker that has changed, with the first of its sleepers that has not been planned
    /// since.
    changed: BTreeMap<Blocker, Ticket>,
    /// Where a sleeper waits for a barrier, which time alone may bring down.
    timed: BTreeSet<Blocker>,
    /// Requests that are planned again from time to time. They wait for a limited time, or for a
    /// full pool, which does not tell the table of its other users' frees.
    pub(super) polling: VecDeque<Ticket>,
    /// The oldest guard that has been released since the sleepers were last planned.
    oldest_released: Option<u64>,
}

#[inline]
fn first(set: &BTreeSet<(Blocker, Ticket)>, blocker: Blocker, from: Ticket) -> Option<Ticket> {
    if set.is_empty() {
        return None;
    }
    set.range((blocker, from)..=(blocker, Ticket::MAX)).next().map(|&(_, ticket)| ticket)
}

/// Where a request's barrier stands. Only guards and flushes are granted in order.
fn barred_by(request: &Request) -> impl Iterator<Item = Blocker> {
    let is_ordered = matches!(request.goal, Goal::Acquire { .. } | Goal::Flush { .. });
    let objects = request.members.iter().filter(move |_| is_ordered);
    let places = request.barrier.places.iter().copied().map(Blocker::Turn);
    objects.copied().map(Blocker::of).chain(places)
}

impl Queues {
    #[inline]
    pub(super) fn has_barriers(&self) -> bool {
        !self.barriers.is_empty()
    }

    /// Call it before anything that a barrier could affect, or be affected by, other than its own
    /// request's planning.
    #[inline]
    pub(super) fn enter_lone_barrier(&mut self) {
        if let Some(ticket) = self.lone.take()
            && let Some(request) = self.requests.get_mut(&ticket)
        {
            request.barrier.is_entered = true;
            self.barriers.extend(barred_by(request).map(|blocker| (blocker, ticket)));
        }
    }

    #[inline]
    pub(super) fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    #[inline]
    pub(super) fn needs_ticks(&self) -> bool {
        !self.timed.is_empty() || !self.polling.is_empty()
    }

    /// Whether an earlier request's barrier keeps this request from the object.
    #[inline]
    pub(super) fn is_behind(&mut self, member: Member, ticket: Ticket, accesses: u64) -> bool {
        if !self.has_barriers() {
            return false;
        }
        let [writers, readers] = Blocker::both(member.id);
        self.is_barred(writers, ticket, accesses)
            || (member.is_unique && self.is_barred(readers, ticket, accesses))
    }

    /// Whether an earlier barrier stands there, once those whose time is up have fallen.
    pub(super) fn is_barred(&mut self, blocker: Blocker, ticket: Ticket, accesses: u64) -> bool {
        while let Some(earlier) = first(&self.barriers, blocker, 0).filter(|&it| it < ticket) {
            let Request { status, barrier, .. } = &*self.requests[&earlier];
            if matches!(status, Status::Running(_)) || self.time < barrier.since + barrier.grace {
                return true;
            }
            self.lower(earlier, accesses);
        }
        false
    }

    /// Whether the first barrier at `place` lets one more blocking request pass.
    pub(super) fn take_free_pass(&mut self, place: Place, ticket: Ticket) -> bool {
        let earlier = first(&self.barriers, Blocker::Turn(place), 0).filter(|&it| it < ticket);
        let Some(request) = earlier.and_then(|it| self.requests.get_mut(&it)) else { return false };
        let left = &mut request.barrier.free_passes;
        left.checked_sub(1).map(|fewer| *left = fewer).is_some()
    }

    fn lower(&mut self, ticket: Ticket, accesses: u64) {
        let Some(mut request) = self.requests.remove(&ticket) else { return };
        self.remove_barriers(ticket, &mut request);
        let barrier = &mut request.barrier;
        (barrier.is_up, barrier.since, barrier.fell_at) = (false, self.time, Some(accesses));
        barrier.backoff = (2 * barrier.backoff).min(LONGEST_BACKOFF).max(2 * barrier.grace);
        self.requests.insert(ticket, request);
    }

    /// Lowers every barrier, for when no thread can be started to keep the time.
    pub(super) fn lower_all(&mut self, accesses: u64) {
        self.enter_lone_barrier();
        while let Some(&(_, ticket)) = self.barriers.first() {
            self.lower(ticket, accesses);
        }
        self.polling.clear();
        self.tick();
    }

    /// Takes a request that has ended out of the way, which is progress for those behind it.
    pub(super) fn withdraw(&mut self, ticket: Ticket, request: &mut Request) {
        self.lone.take_if(|lone| *lone == ticket);
        if let Status::Asleep(blocker, _) = request.status {
            self.wake(ticket, blocker);
        }
        if request.barrier.is_entered {
            self.remove_barriers(ticket, request);
            barred_by(request).for_each(|blocker| self.note_progress(blocker));
        }
    }

    fn remove_barriers(&mut self, ticket: Ticket, request: &mut Request) {
        if std::mem::take(&mut request.barrier.is_entered) {
            barred_by(request).for_each(|blocker| self.remove_barrier(blocker, ticket));
            self.notify(Blocker::Capacity);
        }
    }

    fn remove_barrier(&mut self, blocker: Blocker, ticket: Ticket) {
        self.barriers.remove(&(blocker, ticket));
        match blocker {
            Blocker::Object(id, _) => self.notify_object(id),
            _ => self.notify(blocker),
        }
    }

    /// Puts the barrier of a request that stays in the table where it now belongs.
    pub(super) fn update_barrier(&mut self, ticket: Ticket, request: &mut Request, at: &[Place]) {
        let barrier = &mut request.barrier;
        if barrier.fell_at.zip(self.oldest_released).is_some_and(|(fell, guard)| guard <= fell)
            && self.time >= barrier.since + barrier.grace / PROMPT_FRACTION
        {
            barrier.lengthen();
        }
        if !barrier.is_up && self.time >= barrier.since + barrier.backoff {
            self.note_own_progress(request);
        }
        let barrier = &mut request.barrier;
        let before = std::mem::replace(&mut barrier.places, at.into());
        if barrier.is_entered {
            for place in before.into_iter().filter(|place| !at.contains(place)) {
                self.remove_barrier(Blocker::Turn(place), ticket);
                self.note_progress(Blocker::Turn(place));
            }
            self.barriers.extend(at.iter().map(|&place| (Blocker::Turn(place), ticket)));
        } else if barrier.is_up && self.requests.is_empty() {
            self.lone = Some(ticket);
        } else if barrier.is_up {
            barrier.is_entered = true;
            self.barriers.extend(barred_by(request).map(|blocker| (blocker, ticket)));
        }
    }

    /// The request was ready, and others passed it before its owner came.
    pub(super) fn note_missed_turn(&self, request: &mut Request) {
        request.barrier.lengthen();
        self.note_own_progress(request);
    }

    /// Raises the barrier for as long as the request runs. The grace does not restart, as the run
    /// may achieve nothing.
    pub(super) fn raise(&self, request: &mut Request) {
        request.barrier.is_up = true;
    }

    /// The request has come nearer to its goal, so its barrier's grace restarts.
    pub(super) fn note_own_progress(&self, request: &mut Request) {
        let barrier = &mut request.barrier;
        (barrier.is_up, barrier.since, barrier.fell_at) = (true, self.time, None);
    }

    /// A queue has moved, so the grace of its first barrier restarts.
    fn note_progress(&mut self, blocker: Blocker) {
        if let Some(ticket) = first(&self.barriers, blocker, 0)
            && let Some(request) = self.requests.get_mut(&ticket)
        {
            request.barrier.since = self.time;
        }
    }

    /// A hold on the object has ended, which began at this count of accesses.
    pub(super) fn note_release(&mut self, id: Id, place: Place, began: u64) {
        self.enter_lone_barrier();
        let queues = Blocker::both(id).into_iter().chain([Blocker::Turn(place)]);
        queues.for_each(|blocker| self.note_progress(blocker));
        self.notify_object(id);
        self.notify(Blocker::Capacity);
        if self.has_changes() {
            self.oldest_released = Some(self.oldest_released.map_or(began, |it| it.min(began)));
        }
    }

    pub(super) fn sleep(&mut self, ticket: Ticket, blocker: Blocker, is_timed: bool) {
        self.sleepers.insert((blocker, ticket));
        if is_timed {
            self.timed.insert(blocker);
        }
    }

    pub(super) fn wake(&mut self, ticket: Ticket, blocker: Blocker) {
        self.sleepers.remove(&(blocker, ticket));
    }

    /// Marks the blocker's sleepers to be planned again.
    #[inline]
    pub(super) fn notify(&mut self, blocker: Blocker) {
        if let Some(ticket) = first(&self.sleepers, blocker, 0) {
            self.changed.insert(blocker, ticket);
        }
    }

    #[inline]
    pub(super) fn notify_object(&mut self, id: Id) {
        if !self.sleepers.is_empty() {
            Blocker::both(id).into_iter().for_each(|blocker| self.notify(blocker));
        }
    }

    pub(super) fn tick(&mut self) {
        std::mem::take(&mut self.timed).into_iter().for_each(|blocker| self.notify(blocker));
    }

    /// The next sleeper to plan again, with what it sleeps on.
    pub(super) fn next_changed(&mut self) -> Option<(Blocker, Ticket)> {
        while let Some((blocker, from)) = self.changed.pop_first() {
            if let Some(ticket) = first(&self.sleepers, blocker, from) {
                self.changed.insert(blocker, ticket + 1);
                return Some((blocker, ticket));
            }
        }
        self.oldest_released = None;
        None
    }

    /// The sleeper that [`Self::next_changed`] gave is still blocked, and so are those after it.
    pub(super) fn skip_rest(&mut self, blocker: Blocker, ticket: Ticket) {
        if self.changed.get(&blocker) == Some(&(ticket + 1)) {
            self.changed.remove(&blocker);
        }
    }
}
