//! Making room: the part of a plan that picks victims, and finds them a place further down.

use smallvec::{SmallVec, smallvec};

use super::entry::{BLANK, Replica, ReplicaState, UNWRITTEN};
use super::packing::Stage;
use super::planner::Planner;
use super::policy::Id;
use super::request::TierFailure;
use super::transfer::Leg;
use super::{
    ANY_DISTANCE, BackingKind, Cause, Encoding, Failure, Goal, Member, Memory, NO_TICKET, Op,
    Outlook, Place, Purpose, Serial, Shortage, Table, TierId, Tiers,
};
use crate::Tier;

/// A request tries to save no more buffers once this many have failed, as after a device fault.
const MOST_FAILED_BUFFERS: usize = 8;
/// An object that was last used more than this many passes ago is not taken to be in a loop.
const MOST_PASSES: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Free,
    /// Operations have been started that will free it.
    Coming,
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    /// What the plan's evictions will free.
    coming: usize,
    /// What its copies will take, once they can start.
    promised: usize,
}

/// What one plan has counted on, in each tier, beyond what the table records.
pub(super) struct Ledger {
    accounts: SmallVec<[Account; 4]>,
    /// Objects that were taken from a tier's policy, and stay in the tier. True for
    /// decoded replicas.
    passed: Vec<(TierId, Id, bool)>,
    /// The searches that failed, each with its distance. More bytes, or a greater distance, would fail too.
    shortages: Vec<(u64, Shortage)>,
}

impl Ledger {
    pub(super) fn new(tiers: &Tiers) -> Self {
        let accounts = smallvec![Account::default(); tiers.ids().count()];
        Self { accounts, passed: Vec::new(), shortages: Vec::new() }
    }

    /// Leaves the objects that were passed over to the caller, to put back.
    pub(super) fn take_passed(&mut self) -> impl Iterator<Item = Id> {
        self.passed.drain(..).map(|(_, id, _)| id)
    }

    pub(super) fn promise(&mut self, tier: TierId, bytes: usize) {
        self.accounts[tier.index()].promised += bytes;
    }

    pub(super) fn expect(&mut self, tier: TierId, bytes: usize) {
        self.accounts[tier.index()].coming += bytes;
    }
}

/// One search for victims.
#[derive(Default)]
struct Search {
    /// The bytes that are being evicted.
    evicted: usize,
    evicted_objects: usize,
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
    /// Finds `bytes` of capacity in the tier. Evicts only what is not expected within `distance` accesses, and nothing if that would not
    /// be enough.
    pub(super) fn make_room(
        &mut self,
        tier: TierId,
        bytes: usize,
        distance: u64,
    ) -> Result<Room, Shortage> {
        let state = &self.table.tiers[tier];
        if bytes > state.stats.budget {
            return Err(Shortage::new(tier, state, bytes, Cause::Budget));
        }
        if self.relieve_pool(tier, bytes, distance)? == Room::Coming {
            return Ok(Room::Coming);
        }
        let (Account { coming, promised }, free) =
            (self.ledger.accounts[tier.index()], self.table.tiers[tier].free());
        if bytes <= free.saturating_sub(promised.saturating_sub(coming)) {
            return Ok(Room::Free);
        }
        let lacking = promised.saturating_add(bytes).saturating_sub(free.saturating_add(coming));
        if lacking > 0 {
            self.recall(tier, bytes, distance)?;
            let search = self.search(tier, lacking, lacking, distance);
            if search.evicted < lacking {
                let shortage = self.explain(tier, bytes, lacking, search);
                self.ledger.shortages.push((distance, shortage.clone()));
                return Err(shortage);
            }
        }
        self.ledger.promise(tier, bytes);
        Ok(Room::Coming)
    }

    /// Gives the plan's copies the room of its victims at once, if it only has to free memory. One job
    /// then frees and copies, and can overwrite the victims' blocks in place.
    pub(super) fn hand_over(&mut self, tier: TierId, bytes: usize) -> bool {
        let (account, state) =
            (&mut self.ledger.accounts[tier.index()], &mut self.table.tiers[tier]);
        let freed = self.ops.iter().try_fold(0, |freed: usize, op| match op {
            Op::Free(garbage) => Some(freed + if garbage.tier == tier { garbage.bytes } else { 0 }),
            _ => None,
        });
        let is_enough = |&freed: &usize| freed >= bytes.saturating_sub(state.free());
        let is_simple = account.promised <= bytes && self.request.failed_tiers.is_empty();
        let Some(freed) = freed.filter(is_enough).filter(|_| is_simple) else { return false };
        let mut left = freed.min(bytes);
        (state.leaving, state.stats.bytes) = (state.leaving - left, state.stats.bytes - left);
        *account = Account::default();
        for op in &mut self.ops {
            if let Op::Free(garbage) = op
                && garbage.tier == tier
            {
                let taken = garbage.bytes.min(left);
                (garbage.bytes, garbage.is_handed_over) = (garbage.bytes - taken, taken > 0);
                left -= taken;
            }
        }
        true
    }

    /// Evicts a decoded replica of this size that a scan has finished with, if there is one.
    pub(super) fn evict_decoded(&mut self, tier: TierId, bytes: usize) -> bool {
        let Some(id) = self.table.tiers[tier].decoded.spare_of_size(bytes) else { return false };
        self.table.tiers[tier].decoded.take(id);
        let victim = self.as_victim(id, tier, true, &mut Search::default());
        let is_clean = |&serial: &Serial| {
            let entry = &self.table[id];
            !self.is_suspect(id) && entry.replica(serial).is_some_and(|it| entry.is_clean(it))
        };
        let serial = victim.map(|(serial, _)| serial).filter(is_clean);
        let Some(garbage) = serial.and_then(|it| self.table.evict(id, it)) else { return false };
        self.ledger.expect(tier, garbage.bytes);
        self.ops.push(Op::Free(garbage));
        true
    }

    /// Fails if an earlier search of this plan shows that this search would fail.
    fn recall(&self, tier: TierId, asked_bytes: usize, distance: u64) -> Result<(), Shortage> {
        let fares_alike = |(least, shortage): &&(u64, Shortage)| {
            shortage.tier == tier && shortage.asked_bytes <= asked_bytes && *least <= distance
        };
        let known = self.ledger.shortages.iter().rfind(fares_alike);
        known.map_or(Ok(()), |(_, shortage)| Err(Shortage { asked_bytes, ..shortage.clone() }))
    }

    /// Evicts up to `bytes`, and fails only if nothing can go.
    pub(super) fn evict_some(
        &mut self,
        tier: TierId,
        bytes: usize,
        distance: u64,
    ) -> Result<(), Shortage> {
        let search = self.search(tier, bytes.max(1), 0, distance);
        if search.evicted_objects > 0 { Ok(()) } else { Err(self.explain(tier, bytes, 1, search)) }
    }

    /// Makes room for the buffer that the object passes through on its way to `to`, if it needs one.
    pub(super) fn clear_route(
        &mut self,
        id: Id,
        to: TierId,
        purpose: Purpose,
    ) -> Result<Room, Shortage> {
        if self.request.failed_tiers.is_empty() {
            return Ok(Room::Free);
        }
        let Leg { route, recode, .. } = self.leg(id, to, purpose);
        // The CPU's decoder can do without the pool.
        match route.through.filter(|_| recode.is_none()) {
            Some(tier) => self.relieve_pool(tier, self.table[id].bytes, ANY_DISTANCE),
            None => Ok(Room::Free),
        }
    }

    /// If the tier's pool has refused this request, evicts from the tier, whatever its budget says.
    fn relieve_pool(
        &mut self,
        tier: TierId,
        bytes: usize,
        distance: u64,
    ) -> Result<Room, Shortage> {
        let applies = |failed: &&TierFailure| failed.tier == tier && failed.bytes <= bytes;
        let Some(failed) = self.request.failed_tiers.iter().find(applies) else {
            return Ok(Room::Free);
        };
        let shortage = |cause| Err(Shortage::new(tier, &self.table.tiers[tier], bytes, cause));
        let (error, frees) = match &failed.failure {
            Failure::Full(_, error) => (error.clone(), failed.frees),
            Failure::TooLarge(_, error) => return shortage(Cause::Full(error.clone())),
            Failure::Unusable(_, error) | Failure::Object(error) | Failure::InGraph(error) => {
                return shortage(Cause::Failed(error.clone()));
            }
        };
        let evicted = self
            .recall(tier, bytes, distance)
            .and_then(|()| self.evict_some(tier, bytes, distance));
        let Err(mut shortage) = evicted else { return Ok(Room::Coming) };
        if self.table.tiers[tier].frees != frees {
            self.request.forget_full(|full| full == tier);
            return Ok(Room::Free);
        }
        (shortage.cause, shortage.until_turnover) = (Cause::Full(error), 0);
        self.ledger.shortages.push((distance, shortage.clone()));
        Err(shortage)
    }

    /// Starts to evict `wanted` bytes, unless fewer than `least` can be found.
    fn search(&mut self, tier: TierId, mut wanted: usize, least: usize, distance: u64) -> Search {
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
                        self.ledger.expect(tier, bytes);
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

    /// For a scan's prefetch, the accesses between two uses of its objects; otherwise 0. Objects that are used as often are not evicted, so that scans which share a tier do not prefetch at each other's cost.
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

    /// Examines an object that was taken from the policy. If something holds the object, it stays unevictable until it is released. Otherwise it goes back into the policy when the plan ends.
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
        self.ledger.passed.push((tier, id, is_decoded));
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
            let makes_way = self.request.is_cramped && !self.overdraws;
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

    /// Drops the replica if it is clean, or else starts the next step towards that.
    pub(super) fn evict_replica(&mut self, id: Id, serial: Serial) -> Result<(), Shortage> {
        let entry = &self.table[id];
        let Some(replica) = entry.replica(serial).filter(|it| it.is_listed()) else {
            return Ok(());
        };
        let (tier, bytes, is_clean) = (replica.tier, replica.bytes, entry.is_clean(replica));
        let own = entry
            .next_use
            .time()
            .map_or(ANY_DISTANCE, |time| time.saturating_sub(self.table.accesses));
        if self.verify(id) {
            return Ok(());
        }
        if is_clean {
            self.ops.extend(self.table.evict(id, serial).map(Op::Free));
            return Ok(());
        }
        // A blank replica goes only if it must. Its request would make another at once, and so keep
        // the victim busy between this request's plans, without end.
        self.drop_outdated_if(id, |replica| replica.version != BLANK);
        let lowest = self.table.lowest_tier(id);
        let is_lower = |to: &TierId| tier.kind() < to.kind() && to.kind() <= lowest;
        let lower = self.table.targets(id).into_iter().filter(is_lower);
        // At first the object displaces only what is needed later than itself. The disk is the last tier, so it may drop any spare file at once.
        let first =
            lower.clone().map(|to| (to, if to == TierId::DISK { ANY_DISTANCE } else { own }));
        let again = lower.filter(|&to| own != ANY_DISTANCE && to != TierId::DISK);
        let mut attempts = first.chain(again.map(|to| (to, ANY_DISTANCE)));
        match attempts.next() {
            Some(first) => {
                let purpose = Purpose::Evict(serial);
                self.copy_to_first(id, first, attempts.clone(), purpose).or_else(|shortage| {
                    let ops = self.ops.len();
                    self.drop_outdated(id);
                    match self.ops.len() > ops {
                        true => self.copy_to_first(id, first, attempts, purpose),
                        false => Err(shortage),
                    }
                })
            }
            None => {
                let error = self.table[id].error(
                    custrata_driver::ErrorKind::InvalidInput,
                    "has no lower tier to go to; raise a budget, or set a cache folder",
                );
                Err(Shortage::new(tier, &self.table.tiers[tier], bytes, Cause::Failed(error)))
            }
        }
    }

    /// Why a search did not find the `lacking` bytes.
    fn explain(&self, tier: TierId, asked: usize, lacking: usize, search: Search) -> Shortage {
        let state = &self.table.tiers[tier];
        let soon = [search.evicted, search.evictable, search.busy, state.in_transit()];
        let soon = soon.into_iter().fold(0, usize::saturating_add);
        // The release of a replica that is clean would help even where dirty ones have no room.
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
        let until_turnover =
            if search.stuck.is_none() { self.table.turnover + missing as u128 } else { 0 };
        let cause = search.stuck.map_or(Cause::InUse, |below| Cause::Below(Box::new(below)));
        Shortage { outlook, until_turnover, ..Shortage::new(tier, state, asked, cause) }
    }

    /// Lets later searches consider again what earlier searches have skipped.
    pub(super) fn start_afresh(&mut self) {
        self.ledger.shortages.clear();
        for (tier, id, is_decoded) in self.ledger.passed.drain(..).rev() {
            self.table.tiers[tier].policy_for(is_decoded).put_back(id);
        }
    }

    /// Gives the policies their objects back, and keeps the free room that the plan counts on.
    pub(super) fn close_ledger(&mut self) {
        self.start_afresh();
        for (tier, account) in self.table.tiers.ids().zip(&self.ledger.accounts) {
            if account.promised > 0 && !self.ops.is_empty() {
                let state = &mut self.table.tiers[tier];
                let bytes = state.free().min(account.promised);
                state.reserved += bytes;
                self.request.reserve(tier, bytes);
            }
        }
    }
}

impl<M: Memory> Table<M> {
    /// The lowest tier that the object may go to, among the tiers that have a budget.
    fn lowest_tier(&self, id: Id) -> Tier {
        self.tiers.lowest().min(self[id].lowest().unwrap_or(Tier::Disk))
    }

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
            self.leftovers.watched.push((id, tier, serial));
        }
        true
    }

    /// Takes a clean replica out of the table.
    #[inline]
    pub(super) fn evict(&mut self, id: Id, serial: Serial) -> Option<super::Garbage<M>> {
        let garbage = self.detach(id, serial)?;
        if garbage.tier.is_device()
            && self[id].packing.is_allowed
            && self[id].listed_in(garbage.tier).is_some()
        {
            // The device still has it in the other form.
            return Some(garbage);
        }
        self.tiers[garbage.tier].stats.evictions += 1;
        if garbage.tier.is_device() {
            // Its other replicas are no longer spare.
            self.rehint(id, None);
        }
        let entry = &mut self[id];
        if entry.backing == BackingKind::Scratch && entry.current().next().is_none() {
            if entry.version != UNWRITTEN {
                entry.extras_mut().was_discarded = true;
            }
            // Its versions are not used again while an old one may still be about.
            entry.version = if entry.replicas.is_empty() { UNWRITTEN } else { entry.version };
        }
        Some(garbage)
    }
}
