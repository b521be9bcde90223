//! Choosing which replicas a tier evicts.
//!
//! A search takes objects from the tier's policy, best victim first, and skips those that are held,
//! busy or needed. It evicts nothing unless it finds enough. What it skipped is counted by cause,
//! so that a failed search can say whether waiting would help.

use smallvec::SmallVec;

use super::entry::{BLANK, Replica, ReplicaState};
use super::packing_state::Stage;
use super::planner::Planner;
use super::policy::Id;
use super::{
    Cause, Encoding, Goal, Member, Memory, NO_TICKET, Op, Outlook, Place, Serial, Shortage, Table,
    TierId,
};

/// A request tries to save no more buffers once this many have failed, as after a device fault.
const MOST_FAILED_BUFFERS: usize = 8;
/// An object that was last used more than this many passes ago is not taken to be in a loop.
const MOST_PASSES: u64 = 4;

/// One search for victims.
#[derive(Default)]
pub(super) struct Search {
    /// The bytes that are being evicted.
    pub(super) evicted: usize,
    pub(super) evicted_objects: usize,
    /// The bytes that could be evicted, but are too few to help.
    evictable: usize,
    /// The bytes that other requests' operations are using.
    busy: usize,
    /// The bytes of the objects that earlier requests wait for.
    wanted: usize,
    /// Why victims could not go.
    stuck: Option<Shortage>,
}

impl Search {
    fn note(&mut self, shortage: Shortage) {
        self.stuck = Some(self.stuck.take().into_iter().fold(shortage, Shortage::or));
    }
}

impl<M: Memory> Planner<'_, M> {
    /// Starts to evict `wanted` bytes, unless fewer than `least` can be found.
    pub(super) fn search(
        &mut self,
        tier: TierId,
        mut wanted: usize,
        least: usize,
        distance: u64,
    ) -> Search {
        let (mut search, period) = (Search::default(), self.period(tier));
        while search.evicted < wanted {
            let (mut victims, mut found) = (SmallVec::<[_; 4]>::new(), search.evicted);
            while found < wanted
                && let Some((id, is_decoded)) =
                    self.table.tiers[tier].next_victim(self.table.accesses, distance, period)
            {
                if let Some((serial, bytes)) = self.as_victim(id, tier, is_decoded, &mut search) {
                    self.table[id].victim_in = Some(tier);
                    found += bytes;
                    victims.push((id, serial, bytes));
                }
            }
            let (is_enough, first) = (found >= least && !victims.is_empty(), self.ops.len());
            for &(id, serial, bytes) in &victims {
                match is_enough.then(|| self.evict_replica(id, serial)) {
                    None => search.evictable += bytes,
                    Some(Err(shortage)) => search.note(shortage),
                    Some(Ok(())) => {
                        search.evicted += bytes;
                        search.evicted_objects += 1;
                        self.accounting.expect(tier, bytes);
                    }
                }
            }
            victims.iter().for_each(|&(id, ..)| self.table[id].victim_in = None);
            if !is_enough {
                break;
            }
            wanted = wanted.max(self.least_batch(tier, first));
        }
        search
    }

    /// Evicts a decoded replica of this size that a scan has finished with, if there is one.
    pub(super) fn evict_decoded(&mut self, tier: TierId, bytes: usize) -> bool {
        let Some(id) = self.table.tiers[tier].decoded.spare_of_size(bytes) else { return false };
        self.table.tiers[tier].decoded.take(id);
        let victim = self.as_victim(id, tier, true, &mut Search::default());
        let is_clean = |&serial: &Serial| {
            let entry = &self.table[id];
            !self.has_possible_writes(id)
                && entry.replica(serial).is_some_and(|it| entry.is_clean(it))
        };
        let serial = victim.map(|(serial, _)| serial).filter(is_clean);
        let Some(garbage) = serial.and_then(|it| self.table.evict(id, it)) else { return false };
        self.accounting.expect(tier, garbage.bytes);
        self.ops.push(Op::Free(garbage));
        true
    }

    /// For a scan's prefetch, the accesses between two uses of its objects; otherwise 0. Objects
    /// that are used as often are not evicted, so that scans which share a tier do not prefetch at
    /// each other's cost.
    pub(super) fn period(&self, tier: TierId) -> u64 {
        let (Goal::Prefetch(prefetch), Some(member)) =
            (self.request.goal, self.request.members.first())
        else {
            return 0;
        };
        let Some(since) = prefetch.scanning_since.filter(|_| prefetch.tier == tier) else {
            return 0;
        };
        match self.table.tiers[tier].policy.period(member.id, self.table.accesses) {
            Some(period) => period.min(prefetch.reuse.saturating_mul(MOST_PASSES)),
            // What has been used since the scan began may be another's first pass.
            None => (self.table.accesses - since).div_ceil(2),
        }
    }

    /// Whether a search would go past this object, which the policy has given up.
    pub(super) fn is_passed_over(&mut self, id: Id, tier: TierId) -> bool {
        self.as_victim(id, tier, false, &mut Search::default()).is_none()
    }

    /// Examines an object that was taken from the policy. If something holds the object, it stays
    /// unevictable until it is released. Otherwise it goes back into the policy when the plan ends.
    ///
    /// Returns the replica and its size, if it can go.
    fn as_victim(
        &mut self,
        id: Id,
        tier: TierId,
        is_decoded: bool,
        search: &mut Search,
    ) -> Option<(Serial, usize)> {
        if self.table.is_held(id, tier, is_decoded) {
            return None;
        }
        // No graph holds the replica, so no replay can make it dirty after this.
        self.table[id].observe();
        let (entry, lowest) = (&self.table[id], self.table.lowest_tier(id));
        let replica = entry.listed_as(tier, is_decoded)?;
        let is_dirty = !entry.is_clean(replica);
        if is_dirty && lowest <= tier.kind() && !entry.is_busy() {
            return None;
        }
        self.accounting.passed.push((tier, id, is_decoded));
        if entry.victim_in.is_some_and(|other| other != tier) || self.needs(id, replica) {
            return None;
        }
        if entry.is_busy() {
            search.busy += if replica.state == ReplicaState::Ready { replica.bytes } else { 0 };
            return None;
        }
        let failed = &self.request.failed_objects;
        let is_hopeless = self.request.failed_buffers >= MOST_FAILED_BUFFERS;
        let failure = || failed.get(&entry.number).or(failed.values().find(|_| is_hopeless));
        let (serial, bytes) = (replica.serial, replica.bytes);
        if is_dirty && let Some(error) = failure() {
            let state = &self.table.tiers[tier];
            search.note(Shortage::new(tier, state, bytes, Cause::Failed(error.clone())));
            return None;
        }
        // An ordinary allocation cannot queue.
        let may_pass = self.request.may_pass || matches!(self.request.goal, Goal::Reclaim { .. });
        let (writer, accesses) = (Member::new(id, true), self.table.accesses);
        let is_wanted = !may_pass && self.table.queues.is_behind(writer, self.ticket, accesses);
        search.wanted += if is_wanted { bytes } else { 0 };
        (!is_wanted).then_some((serial, bytes))
    }

    /// Whether the request's own goal depends on this replica.
    fn needs(&self, id: Id, replica: &Replica<M>) -> bool {
        let (entry, tier) = (&self.table[id], replica.tier);
        let is_packed = replica.encoding == Encoding::Packed;
        let is_spare = |place: Place| {
            let makes_way = self.request.wants_only_raw && !self.decodes_in_place;
            (is_packed && makes_way && place == Place::Device(tier))
                || ((is_packed || replica.version == BLANK || !place.includes(tier))
                    && entry.resident(place, NO_TICKET).is_some())
        };
        entry.wanted.is_some()
            && !match self.request.goal {
                Goal::Acquire { place, .. } => is_spare(place),
                Goal::Flush { .. } => {
                    tier == TierId::DISK
                        && entry.source(NO_TICKET).is_some_and(|it| it.tier != tier)
                }
                Goal::Pack(device) => {
                    tier != device && self.request.stages.get(&id) == Some(&Stage::Encoded)
                }
                _ => false,
            }
    }

    /// Why a search did not find the `lacking` bytes.
    pub(super) fn explain(
        &self,
        tier: TierId,
        asked: usize,
        lacking: usize,
        search: Search,
    ) -> Shortage {
        let state = &self.table.tiers[tier];
        let soon = [search.evicted, search.evictable, search.busy, state.in_transit()];
        let soon = soon.into_iter().fold(0, usize::saturating_add);
        // The release of a replica that is clean would help even where dirty ones have no capacity.
        let is_stuck_for_good = search.stuck.as_ref().map(Shortage::root).is_some_and(|root| {
            matches!(root.cause, Cause::Failed(_))
                || (root.tier == TierId::DISK && matches!(root.cause, Cause::Full(_)))
        });
        let own = match () {
            () if soon >= lacking => Outlook::InTransit,
            () if soon.saturating_add(search.wanted) >= lacking => Outlook::Behind,
            () if state.holders > 0 && !is_stuck_for_good => Outlook::Held,
            () => Outlook::Hopeless,
        };
        let outlook = search.stuck.as_ref().map_or(own, |below| own.max(below.outlook));
        let missing = lacking.saturating_sub(soon).saturating_sub(search.wanted);
        let until_changed_bytes =
            if search.stuck.is_none() { self.table.changed_bytes + missing as u128 } else { 0 };
        let cause = search.stuck.map_or(Cause::InUse, |below| Cause::Below(Box::new(below)));
        Shortage { outlook, until_changed_bytes, ..Shortage::new(tier, state, asked, cause) }
    }
}

impl<M: Memory> Table<M> {
    /// Whether a guard, a pin, a key or a graph keeps the object in the tier. A graph counts as a
    /// holder from the moment that it is found here.
    fn is_held(&mut self, id: Id, tier: TierId, is_decoded: bool) -> bool {
        let entry = &mut self.entries[id as usize];
        let Some(replica) = entry.listed_as(tier, is_decoded) else { return true };
        let keeps_its_file =
            entry.is_immutable() || (replica.memory.has_key() && entry.is_current(replica));
        let is_held = entry.has_writer
            || replica.holds.is_some()
            || (tier.is_device() && entry.pins() > 0 && replica.encoding != Encoding::Packed)
            || (tier == TierId::DISK && keeps_its_file);
        if is_held || !replica.memory.is_in_graph() {
            return is_held;
        }
        let serial = replica.serial;
        if let Some(replica) = entry.replica_mut(serial).filter(|replica| !replica.is_watched) {
            replica.is_watched = true;
            self.tiers[tier].holders += 1;
            self.deferred.watched.push((id, tier, serial));
        }
        true
    }
}
