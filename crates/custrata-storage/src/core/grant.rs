//! Locking objects, and releasing them.

use std::mem;

use custrata_driver::{ErrorKind, Result};

use super::entry::{Replica, ReplicaState};
use super::policy::{Hint, Id};
use super::wait::Blocker;
use super::{
    Granted, Member, Memory, NO_TICKET, Place, PossibleWrite, Serial, Table, Ticket, TierId,
    TierState, Wait,
};

/// What a scan knows of an object's next use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reuse {
    pub(crate) in_accesses: u64,
    pub(crate) stays_on_device: bool,
    /// If not, the program may do anything before the next use, so its time is unknown.
    pub(crate) is_in_this_pass: bool,
    /// The device has capacity for all of the scan's objects decoded.
    pub(crate) fits_decoded: bool,
}

impl Reuse {
    /// The hint for one replica. An object that stays on the device does not need its host copies,
    /// and one that streams does not need its device copy.
    pub(super) fn hint(self, tier: TierId, is_decoded: bool, next_use: Hint) -> Hint {
        match tier.is_device() {
            _ if is_decoded && !self.fits_decoded => Hint::EVICT_FIRST,
            is_device if is_device != self.stays_on_device => Hint::EVICT_FIRST,
            true if !self.is_in_this_pass => Hint::UNKNOWN,
            _ => next_use,
        }
    }
}

/// A lock on an object, which keeps one of its replicas where it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    pub(crate) id: Id,
    pub(crate) tier: TierId,
    pub(crate) serial: Serial,
    pub(crate) is_unique: bool,
    /// The count of accesses at its grant.
    began: u64,
    ticket: Ticket,
}

/// Keeps an object on a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pin {
    id: Id,
    tier: TierId,
    /// The replica that was on the device when the pin was made.
    pub(crate) serial: Option<Serial>,
    began: u64,
}

/// Whether one member of an acquire can be granted.
pub(super) enum Readiness {
    Resident,
    /// The place has no replica that is sure to be current.
    Missing,
    Waits(Wait),
}

impl TierState {
    #[inline(always)]
    fn count_use<M>(
        &mut self,
        hold: Hold,
        used: &mut Replica<M>,
        reuse: Option<Reuse>,
        next: Hint,
    ) {
        let is_hit = !mem::take(&mut used.is_fresh);
        self.stats.hits += u64::from(is_hit && !used.is_decoded);
        let policy = self.policy_for(used.is_decoded);
        if is_hit || policy.is_prefetched(hold.id) {
            let hint = reuse.map_or(next, |it| it.hint(hold.tier, used.is_decoded, next));
            policy.touch(hold.id, hint, hold.began, reuse.is_some());
        }
    }
}

impl<M: Memory> Table<M> {
    /// Ignores the order of requests; see [`Self::turn`].
    #[inline(never)]
    pub(super) fn readiness(
        &mut self,
        member: Member,
        at: Place,
        ticket: Ticket,
    ) -> Result<Readiness> {
        let entry = &mut self[member.id];
        entry.observe();
        if entry.has_lost_write() {
            return Err(self.report_lost_write(member.id));
        }
        let writes = member.is_unique || entry.changes_when_shared();
        let here = entry.resident(at, if writes { NO_TICKET } else { ticket });
        let here =
            here.or_else(|| entry.blank(at).filter(|_| member.overwrites)).map(|it| it.serial);
        let mut elsewhere = entry.replicas.iter().filter(|replica| Some(replica.serial) != here);
        if member.is_unique {
            if entry.is_immutable() {
                let reason = "is immutable; write to a copy of it";
                return Err(entry.error(ErrorKind::NotAllowed, reason));
            }
            if elsewhere.any(|replica| replica.memory.is_in_graph()) {
                let reason = "is held on a device by a graph; write it there, or drop the graph";
                return Err(entry.error(ErrorKind::Busy, reason));
            }
        } else if writes && !entry.has_writer && elsewhere.any(|replica| replica.holds.is_some()) {
            let reason = "is lent on another device, and a value can change through any guard; \
                          `freeze` it, or drop that guard";
            return Err(entry.error(ErrorKind::Busy, reason));
        }
        if entry.excludes(member) {
            return Ok(Readiness::Waits(Wait::Held(member)));
        }
        let is_sure = |here: &Serial| entry.possible_writes().iter().all(|(of, _)| of == here);
        let is_resident = here.as_ref().is_some_and(is_sure);
        let is_in_the_way =
            if writes { entry.is_busy() } else { !is_resident && entry.is_moving() };
        Ok(match is_resident {
            _ if is_in_the_way => Readiness::Waits(Wait::Moving(member)),
            true => Readiness::Resident,
            false => Readiness::Missing,
        })
    }

    #[cold]
    pub(super) fn report_lost_write(&mut self, id: Id) -> custrata_driver::Error {
        self[id].extras_mut().has_lost_write = false;
        let reason = "was written through a read view and in another place at once, and only one \
                      change was kept; write in one place at a time";
        self[id].error(ErrorKind::InvalidInput, reason)
    }

    /// Whether an earlier request must go first, because it waits for capacity at the place or for
    /// one of the members.
    pub(super) fn turn(
        &mut self,
        at: Option<Place>,
        members: &[Member],
        ticket: Ticket,
    ) -> Option<Wait> {
        let (queues, accesses) = (&mut self.queues, self.accesses);
        at.filter(|&at| queues.is_barred(Blocker::Turn(at), ticket, accesses))
            .map(Wait::Turn)
            .or_else(|| {
                let members = if queues.has_barriers() { members } else { &[] };
                members
                    .iter()
                    .copied()
                    .find(|&it| queues.is_behind(it, ticket, accesses))
                    .map(Wait::Behind)
            })
    }

    /// Whether the members can be granted at once, with no request made.
    #[inline]
    pub(crate) fn is_hit(&mut self, members: &[Member], at: Place) -> Result<bool> {
        for &member in members {
            if !self[member.id].is_plain_hit(member, at)
                && !matches!(self.readiness(member, at, NO_TICKET)?, Readiness::Resident)
            {
                return Ok(false);
            }
        }
        self.queues.enter_lone_barrier();
        Ok(!self.queues.has_barriers() || self.turn(Some(at), members, NO_TICKET).is_none())
    }

    /// The replica that [`Self::grant`] would lend.
    #[inline(always)]
    pub(crate) fn lendable(
        &self,
        member: Member,
        at: Place,
        ticket: Ticket,
    ) -> Option<&Replica<M>> {
        let entry = &self[member.id];
        entry.resident(at, NO_TICKET).or_else(|| match member.is_unique {
            true => entry.blank(at),
            false => entry.resident(at, ticket),
        })
    }

    /// Notes that a request that is ready is about to be granted, with this many guards.
    #[inline]
    pub(crate) fn begin_grant(&mut self, ticket: Ticket, place: Place, guards: usize) {
        if ticket != NO_TICKET && guards > 0 {
            let (at, time) = (self.accesses + 1, self.queues.time);
            self.granted.insert(ticket, Granted { place, at, time, guards });
        }
    }

    /// Locks a member of a hit, or of a request that is ready.
    #[inline(always)]
    pub(crate) fn grant(
        &mut self,
        member @ Member { id, is_unique, .. }: Member,
        place: Place,
        ticket: Ticket,
        reuse: Option<Reuse>,
    ) -> (Hold, M) {
        let serial = self.lendable(member, place, ticket).map(|replica| replica.serial);
        self.accesses += 1;
        if self[id].packing.is_allowed {
            match place {
                Place::Device(tier) if !is_unique => self.consider_packing(id, tier, reuse),
                Place::Device(_) => {}
                Place::Host => self[id].packing.note_host_use(),
            }
        }
        let (entry, now) = (&mut self.entries[id as usize], self.accesses);
        entry.has_writer = is_unique;
        if !is_unique {
            entry.readers.increment();
        }
        let next_use = reuse.map_or(Hint::UNKNOWN, |reuse| Hint::at(now + reuse.in_accesses));
        let had_hint = mem::replace(&mut entry.next_use, next_use) != Hint::UNKNOWN;
        let Some(replica) = serial.and_then(|it| entry.replica_mut(it)) else {
            unreachable!("the request was ready");
        };
        replica.holds.increment();
        let Replica { tier, serial, is_decoded, .. } = *replica;
        let (hold, memory) =
            (Hold { id, tier, serial, is_unique, began: now, ticket }, replica.memory.clone());
        let state = &mut self.tiers[tier];
        state.holders += 1;
        state.count_use(hold, replica, reuse, next_use);
        if is_decoded {
            let is_packed =
                |it: &&mut Replica<M>| it.tier == tier && it.is_listed() && !it.is_decoded;
            let packed = entry.replicas.iter_mut().filter(is_packed);
            packed.for_each(|replica| state.count_use(hold, replica, reuse, next_use));
        }
        if had_hint || reuse.is_some() {
            self.update_hints(id, reuse);
        }
        (hold, memory)
    }

    /// Whether evictions from the tier are likely.
    #[inline]
    pub(crate) fn is_under_pressure(&self, tier: TierId) -> bool {
        let tier = &self.tiers[tier];
        tier.stats.evictions > 0 || self.total_bytes > tier.soft_limit as u128
    }

    #[inline]
    pub(crate) fn was_discarded(&self, id: Id) -> bool {
        self[id].was_discarded()
    }

    /// The holder is about to use the replica. If it can write, all the others are out of date.
    #[inline(always)]
    pub(crate) fn open(&mut self, hold: Hold) {
        let entry = &mut self[hold.id];
        if hold.is_unique || entry.changes_when_shared() {
            entry.extras.iter_mut().for_each(|extras| extras.was_discarded = false);
            entry.set_written(hold.serial);
            self.discard_all_but(hold.id, Some(hold.serial));
        }
    }

    #[inline]
    pub(crate) fn release(&mut self, Hold { id, tier, serial, is_unique, began, ticket }: Hold) {
        let entry = &mut self[id];
        match is_unique {
            true => entry.has_writer = false,
            false => entry.readers.decrement(),
        }
        if let Some(replica) = entry.replica_mut(serial) {
            replica.holds.decrement();
            if replica.state == ReplicaState::Retired && replica.holds.is_none() {
                self.discard(id, serial);
            }
        }
        if ticket != NO_TICKET
            && let Some(granted) = self.granted.get_mut(&ticket)
        {
            granted.guards -= 1;
            if granted.guards == 0 {
                self.granted.remove(&ticket);
            }
        }
        self.end_hold(id, tier, began);
    }

    pub(crate) fn pin(&mut self, id: Id, tier: TierId) -> Pin {
        self[id].extras_mut().pins += 1;
        self.tiers[tier].holders += 1;
        let raw = self[id].listed_as(tier, true).or(self[id].listed_in(tier));
        let serial = raw.map(|replica| replica.serial);
        Pin { id, tier, serial, began: self.accesses }
    }

    pub(crate) fn unpin(&mut self, Pin { id, tier, began, .. }: Pin) {
        self[id].extras_mut().pins -= 1;
        self.end_hold(id, tier, began);
    }

    /// The last graph has released a watched replica. The id may belong to another object by now,
    /// which this call does not harm.
    pub(crate) fn unwatch(&mut self, id: Id, tier: TierId, serial: Serial) {
        self[id].replica_mut(serial).into_iter().for_each(|replica| replica.is_watched = false);
        self.note_change(usize::MAX);
        self.end_hold(id, tier, u64::MAX);
    }

    #[inline]
    fn end_hold(&mut self, id: Id, tier: TierId, began: u64) {
        self.tiers[tier].holders -= 1;
        self.note_change(self[id].device_bytes());
        self.restore(id);
        if self.has_requests() {
            self.queues.note_release(id, tier.place(), began);
        }
    }

    /// Notes that a replica may have been written. Returns the earlier possible writes that are
    /// still unchecked.
    pub(crate) fn note_possible_write(
        &mut self,
        id: Id,
        possible_write: PossibleWrite<M>,
    ) -> Vec<PossibleWrite<M>> {
        let possible_writes = &mut self[id].extras_mut().possible_writes;
        let earlier = possible_writes.to_vec();
        possible_writes.push(possible_write);
        earlier
    }
}
