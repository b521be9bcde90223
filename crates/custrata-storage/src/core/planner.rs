//! Plans what a request has to do next.
//!
//! A plan looks at the table and starts only the operations that can run now, such as the evictions
//! that must come before an upload. When they have ended, the request is planned again from the
//! start. No plan is kept: the next finds the same victims, and the capacity that was freed for
//! them. [`Planner`] holds one plan's state; its steps are in `fetch`, `physical_bytes`, `victims`,
//! `transfer`, `flush` and `packing`.

use custrata_driver::{Error, ErrorKind};
use smallvec::SmallVec;

use super::accounting::Accounting;
use super::entry::{Replica, ReplicaState};
use super::grant::Readiness;
use super::member::AccessMode;
use super::policy::Id;
use super::request::Request;
use super::{
    ANY_DISTANCE, BackingKind, Cause, Goal, Member, Memory, NO_TICKET, Op, Place, Prefetch,
    Purpose, Shortage, Table, Ticket, TierId, Wait, WaitPolicy,
};
use crate::Tier;

/// What keeps a plan from its goal.
pub(super) enum Obstacle {
    Wait(Wait),
    Error(Error),
}

impl From<Shortage> for Obstacle {
    fn from(shortage: Shortage) -> Self {
        Self::Wait(Wait::Capacity(shortage))
    }
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub(super) type Planned = Result<(), Obstacle>;

pub(super) struct Planner<'a, M: Memory> {
    pub(super) table: &'a mut Table<M>,
    pub(super) request: &'a mut Request,
    pub(super) ticket: Ticket,
    pub(super) ops: Vec<Op<M>>,
    pub(super) accounting: Accounting,
    /// A member that is decoded on its device takes over its packed replica's share of the budget,
    /// and replaces it.
    pub(super) decodes_in_place: bool,
}

/// Returns the operations to start: none if the goal holds, and an error if something blocks it.
pub(super) fn plan<M: Memory>(
    table: &mut Table<M>,
    ticket: Ticket,
    request: &mut Request,
) -> Result<Vec<Op<M>>, Obstacle> {
    table.check_open()?;
    if let Goal::Acquire { place, .. } = request.goal
        && !table.queues.has_barriers()
        && request.members.iter().all(|&member| table[member.id].is_plain_hit(member, place))
    {
        request.lacks_capacity = false;
        return Ok(Vec::new());
    }
    let (accounting, first) = (Accounting::new(&table.tiers), request.members.first().copied());
    let mut planner =
        Planner { table, request, ticket, ops: Vec::new(), accounting, decodes_in_place: false };
    planner.set_wanted(|member| Some(member.wanted()));
    let planned = match (planner.request.goal, first) {
        (Goal::Acquire { place, reuse }, _) => planner.acquire(place, reuse),
        (Goal::Prefetch(prefetch), _) => planner.prefetch(prefetch),
        (Goal::Adopt(tier), Some(member)) => planner.adopt(member.id, tier),
        (Goal::Evict(tier), Some(member)) => planner.evict(member.id, tier),
        (Goal::Flush { is_forced }, _) => planner.flush(is_forced),
        (Goal::Reclaim { tier, bytes }, _) => planner.reclaim(tier, bytes),
        (Goal::Pack(tier), _) => planner.pack(tier),
        (Goal::Trim(tier), _) => planner.trim(tier),
        (_, None) => Ok(()),
    };
    planner.finish_accounting();
    planner.request.lacks_capacity = matches!(planned, Err(Obstacle::Wait(Wait::Capacity(_))));
    planner.set_wanted(|_| None);
    if planner.ops.is_empty() { planned.map(|()| Vec::new()) } else { Ok(planner.ops) }
}

impl<M: Memory> Planner<'_, M> {
    #[inline]
    fn set_wanted(&mut self, wanted: impl Fn(Member) -> Option<AccessMode>) {
        let entries = &mut self.table.entries[..];
        self.request.members.iter().for_each(|&it| entries[it.id as usize].wanted = wanted(it));
    }

    fn acquire(&mut self, place: Place, reuse: u64) -> Planned {
        self.check_fit(place)?;
        let (mut missing, mut wait) = (SmallVec::<[Id; 4]>::new(), None);
        let mut are_plain = true;
        for &member in &self.request.members {
            let entry = &mut self.table[member.id];
            if place != Place::Host && entry.is_plain_miss(member) {
                missing.push(member.id);
                continue;
            }
            match self.table.readiness(member, place, self.ticket)? {
                Readiness::Resident => {}
                Readiness::Missing => {
                    missing.push(member.id);
                    are_plain = false;
                }
                // A guard is the longer wait, and the one that an error should name.
                Readiness::Waits(next) if !matches!(wait, Some(Wait::Held(_))) => wait = Some(next),
                Readiness::Waits(_) => {}
            }
        }
        let Request { may_pass, has_free_pass, wait_policy, members, .. } = &mut *self.request;
        if wait.is_none() && !*may_pass {
            *has_free_pass = *has_free_pass
                || (*wait_policy == WaitPolicy::Locks
                    && self.table.queues.take_free_pass(place, self.ticket));
            wait = self.table.turn(Some(place).filter(|_| !*has_free_pass), members, self.ticket);
        }
        wait.map_or(Ok(()), |wait| Err(Obstacle::Wait(wait)))?;
        if !self.request.failed_objects.is_empty() {
            missing.iter().try_for_each(|&id| self.check_member(id))?;
        }
        if self.request.wait_policy == WaitPolicy::Nothing && !self.request.has_waited {
            // A request that only tries does not make a second replica beside an outdated one that
            // a guard holds.
            let is_lent = |it: &Replica<M>| it.holds.is_some() && place.includes(it.tier);
            let is_lent = |&&id: &&Id| self.table[id].replicas.iter().any(is_lent);
            if let Some(&id) =
                missing.iter().filter(|&&id| !self.has_possible_writes(id)).find(is_lent)
            {
                return Err(Obstacle::Wait(Wait::Held(Member::new(id, false))));
            }
        }
        match place {
            Place::Device(to) if are_plain && self.upload_in_bulk(&missing, to, ANY_DISTANCE) => {
                Ok(())
            }
            _ => self.fetch(&missing, place, ANY_DISTANCE, reuse),
        }
    }

    fn prefetch(&mut self, prefetch: Prefetch) -> Planned {
        let Prefetch { tier, needed_in, reuse, scanning_since, decodes } = prefetch;
        let (table, place) = (&mut *self.table, Place::Device(tier));
        let failed = &self.request.failed_objects;
        self.request.members.retain(|Member { id, overwrites, .. }| {
            let entry = &mut table[*id];
            entry.observe();
            let may_change =
                entry.has_writer || (entry.changes_when_shared() && entry.readers.is_some());
            let is_left = !(may_change || entry.is_moving() || failed.contains_key(&entry.number))
                && entry.resident(place, NO_TICKET).is_none()
                && (decodes || *overwrites || entry.packed_in(tier, NO_TICKET).is_none())
                && !(*overwrites && entry.blank(place).is_some());
            entry.wanted = entry.wanted.filter(|_| is_left);
            is_left
        });
        if !self.request.members.is_empty()
            && self.table.turn(Some(place), &[], self.ticket).is_some()
        {
            return Err(Obstacle::Wait(Wait::Turn(place)));
        }
        self.check_fit(place)?;
        let missing = Vec::from_iter(self.request.members.iter().map(|member| member.id));
        if scanning_since.is_none() {
            let bytes = self.bytes_in(tier, missing.iter().copied());
            self.table.tiers[tier].policy.expect_prefetch(bytes);
        }
        let distance = needed_in.saturating_add(1);
        let is_plain = |&member: &Member| self.table[member.id].is_plain_miss(member);
        if self.request.members.iter().all(is_plain)
            && self.upload_in_bulk(&missing, tier, distance)
        {
            return Ok(());
        }
        self.fetch(&missing, place, distance, reuse)
    }

    /// Refuses a set that is too large even with nothing else there.
    fn check_fit(&self, place: Place) -> Result<(), Shortage> {
        let tier = if let Place::Device(tier) = place { tier } else { TierId::HOST };
        let asked = self.bytes_in(tier, self.request.members.iter().map(|member| member.id));
        let state = &self.table.tiers[tier];
        let mut shortage = Shortage::new(tier, state, asked, Cause::Budget);
        if place == Place::Host {
            let pinned = &self.table.tiers[TierId::PINNED].stats;
            shortage.limit = shortage.limit.saturating_add(pinned.budget);
            shortage.used_bytes += pinned.bytes;
        }
        if asked > state.physical_bytes {
            return Err(Shortage {
                limit: state.physical_bytes,
                cause: Cause::PhysicalMemory,
                ..shortage
            });
        }
        if asked > shortage.limit { Err(shortage) } else { Ok(()) }
    }

    fn bytes_in(&self, tier: TierId, ids: impl Iterator<Item = Id>) -> usize {
        ids.fold(0, |sum: usize, id| sum.saturating_add(self.table[id].bytes_in(tier)))
    }

    /// A member whose own transfer has failed fails its request.
    pub(super) fn check_member(&self, id: Id) -> Result<(), Error> {
        self.request.failed_objects.get(&self.table[id].number).map_or(Ok(()), |it| Err(it.clone()))
    }

    pub(super) fn has_possible_writes(&self, id: Id) -> bool {
        !self.table[id].possible_writes().is_empty()
    }

    /// Starts to check the object's possible writes, if it has any.
    pub(super) fn verify(&mut self, id: Id) -> bool {
        let entry = &mut self.table[id];
        if entry.possible_writes().is_empty() {
            return false;
        }
        self.ops.push(Op::Verify(id, entry.possible_writes().to_vec()));
        entry.moves += 1;
        true
    }

    /// Frees the object's outdated replicas, except the one that this request would copy from.
    pub(super) fn drop_outdated(&mut self, id: Id) {
        self.drop_outdated_if(id, |_| true);
    }

    pub(super) fn drop_outdated_if(&mut self, id: Id, chosen: impl Fn(&Replica<M>) -> bool) {
        let entry = &self.table[id];
        if entry.replicas.iter().all(|replica| entry.is_current(replica)) {
            return;
        }
        let source = self.source(id, Purpose::Fetch).map(|replica| replica.serial);
        loop {
            let entry = &self.table[id];
            let version = entry.version;
            let is_outdated = |it: &&Replica<M>| {
                it.state == ReplicaState::Ready
                    && it.version != version
                    && Some(it.serial) != source
                    && chosen(it)
            };
            let outdated = entry.replicas.iter().find(is_outdated).map(|replica| replica.serial);
            let Some(serial) = outdated else { return };
            if let Some(garbage) = self.table.retire(id, serial) {
                self.accounting.expect(garbage.tier, garbage.bytes);
                self.ops.push(Op::Free(garbage));
            }
        }
    }

    fn adopt(&mut self, id: Id, tier: TierId) -> Planned {
        self.make_room(tier, self.table[id].bytes_in(tier), ANY_DISTANCE)?;
        Ok(())
    }

    fn evict(&mut self, id: Id, to: Option<Tier>) -> Planned {
        let (entry, highest) = (&mut self.table[id], to.unwrap_or(Tier::Pinned));
        if entry.lowest().is_some_and(|lowest| lowest < highest) {
            let reason = "may not go that low; change its lowest tier first";
            return Err(entry.error(ErrorKind::InvalidInput, reason).into());
        }
        let is_above = |replica: &&Replica<M>| replica.tier.kind() < highest;
        let is_held = |it: &Replica<M>| {
            it.holds.is_some()
                || it.memory.is_in_graph()
                || (it.tier.is_device() && entry.pins() > 0)
        };
        if !entry.replicas.iter().any(|replica| is_above(&replica)) {
            return Ok(());
        }
        if entry.has_writer || entry.replicas.iter().filter(is_above).any(is_held) {
            let reason = "is held by a guard, a pin or a graph; drop that first";
            return Err(entry.error(ErrorKind::Busy, reason).into());
        }
        if entry.is_busy() {
            return Err(Obstacle::Wait(Wait::Moving(Member::new(id, false))));
        }
        entry.observe();
        self.check_member(id)?;
        if self.verify(id) {
            return Ok(());
        }
        self.drop_outdated(id);
        let target = TierId::SHARED.into_iter().find(|tier| Some(tier.kind()) == to);
        let entry = &self.table[id];
        if let Some(target) = target.filter(|&target| entry.listed_in(target).is_none())
            && entry.backing != BackingKind::Scratch
        {
            return Ok(self.copy_to_first(id, (target, ANY_DISTANCE), [], Purpose::Save)?);
        }
        // Evict one replica at a time, as each may be what makes another clean.
        let next = entry.replicas.iter().filter(is_above).min_by_key(|it| !it.is_decoded);
        Ok(next.map(|it| it.serial).map_or(Ok(()), |serial| self.evict_replica(id, serial))?)
    }

    fn reclaim(&mut self, tier: TierId, bytes: usize) -> Planned {
        if self.request.is_done {
            return Ok(());
        }
        Ok(self.evict_some(tier, bytes.max(1), ANY_DISTANCE)?)
    }

    fn trim(&mut self, tier: TierId) -> Planned {
        match self.table.tiers[tier].excess() {
            0 => Ok(()),
            excess => Ok(self.evict_some(tier, excess, ANY_DISTANCE)?),
        }
    }
}
