//! Uploads of whole sets from pinned memory, planned and committed as one operation.
//!
//! A set can have thousands of small objects, and then the work for each, not the link, limits its
//! rate. Most such objects are in the simplest state: raw bytes, with nothing stale, suspected or
//! in flight. A set whose missing members are all like that skips the general planner's choice of
//! source, encoding and route. The table ends up exactly as it would after a transfer for each
//! member.

use std::mem;

use super::entry::{Entry, Replica, ReplicaState};
use super::op::{BulkUpload, Upload};
use super::planner::Planner;
use super::request::Request;
use super::route::route;
use super::{
    Encoding, Failure, Id, Member, Memory, Op, Outcome, Purpose, Source, Table, TierId, Transfer,
};

impl<M: Memory> Entry<M> {
    /// Whether the object is a buffer that no writer, request or other library is changing.
    #[inline]
    fn is_quiet_buffer(&self) -> bool {
        self.encoding == Encoding::Bytes
            && !(self.has_writer || self.is_moving() || self.is_in_doubt())
    }

    #[inline]
    fn is_plain(&self, replica: &Replica<M>) -> bool {
        (replica.state, replica.encoding) == (ReplicaState::Ready, Encoding::Bytes)
            && self.is_current(replica)
    }

    /// The pinned replica, if a bulk upload can bring the object to a device.
    #[inline]
    fn bulk_source(&self) -> Option<&Replica<M>> {
        let mut source = None;
        for replica in self.replicas.iter() {
            if replica.tier.is_device() || !self.is_plain(replica) {
                return None;
            }
            source = if replica.tier == TierId::PINNED { Some(replica) } else { source };
        }
        source.filter(|it| self.is_quiet_buffer() && it.memory.suits_bulk())
    }

    /// Whether the member needs an upload from pinned memory, and nothing else.
    #[inline]
    pub(super) fn is_plain_miss(&self, member: Member) -> bool {
        let is_locked = member.is_unique && (self.readers.is_some() || self.is_immutable());
        self.bulk_source().is_some() && !(is_locked || member.overwrites)
    }

    /// Whether nothing holds or wants the replica on the device `tier`, and a lower tier has its
    /// value.
    #[inline]
    fn is_plain_victim(&self, tier: TierId) -> bool {
        let (mut victim, mut is_saved) = (None, false);
        for replica in self.replicas.iter() {
            match replica.tier.is_device() {
                _ if !self.is_plain(replica) => return false,
                true if replica.tier == tier => victim = Some(replica),
                true => return false,
                false => is_saved = true,
            }
        }
        let is_free =
            self.is_quiet_buffer() && (self.wanted, self.lowest(), self.pins()) == (None, None, 0);
        // In this order, as a replay could come at any time while a graph holds the replica.
        let is_unwritten = |memory: &M| !memory.is_in_graph() && memory.replays() == 0;
        victim
            .is_some_and(|it| is_free && is_saved && it.holds.is_none() && is_unwritten(&it.memory))
    }
}

impl<M: Memory> Planner<'_, M> {
    /// Starts to upload objects that are all [plain misses](Entry::is_plain_miss). False, with the
    /// table unchanged, if their capacity takes more than dropping plain replicas.
    pub(super) fn upload_in_bulk(&mut self, ids: &[Id], to: TierId, distance: u64) -> bool {
        if ids.is_empty() || !self.request.failed_tiers.is_empty() || self.request.wants_only_raw {
            return false;
        }
        let bytes = ids.iter().fold(0, |sum: usize, &id| sum.saturating_add(self.table[id].bytes));
        let lacking = bytes.saturating_sub(self.table.tiers[to].free());
        let Some(victims) = self.take_plain_victims(to, lacking, distance) else { return false };
        let (victims, freed) = self.table.evict_plain(&victims, to);

        let Table { entries, spare_nodes, queues, tiers, .. } = &mut *self.table;
        let start = |&id: &Id| {
            let entry = &mut entries[id as usize];
            let (bytes, version) = (entry.bytes, entry.version);
            let form = (Encoding::Bytes, bytes);
            let target = entry.add_replica(spare_nodes, to, form, version, queues.last_ticket);
            entry.moves += 1;
            Upload { id, bytes, target, made: M::default() }
        };
        let uploads = ids.iter().map(start).collect();
        let (device, surplus) = (&mut tiers[to], freed.saturating_sub(bytes));
        device.stats.bytes -= freed - surplus;
        device.leaving += surplus;
        device.take(bytes);
        device.arriving += bytes;
        let surplus = (!victims.is_empty()).then_some(surplus);
        self.ops.push(Op::Upload(Box::new(BulkUpload { to, uploads, victims, surplus })));
        self.mark_as_fetching(ids);
        true
    }

    /// Takes the policy's victims for `lacking` bytes, or none unless they are all plain.
    fn take_plain_victims(
        &mut self,
        tier: TierId,
        lacking: usize,
        distance: u64,
    ) -> Option<Vec<Id>> {
        let (now, period) = (self.table.accesses, self.period(tier));
        let (mut taken, mut found, mut has_passed) = (Vec::new(), 0, false);
        let mut is_plain = lacking == 0 || self.table.tiers[tier].decoded.is_empty();
        while is_plain && found < lacking {
            let (policy, first) = (&mut self.table.tiers[tier].policy, taken.len());
            while found < lacking
                && let Some(victim) = policy.peek(now, distance, period)
            {
                found += policy.take_briefly(victim.id);
                taken.push(victim.id);
            }
            is_plain = found >= lacking;
            // The entries are read in a loop of their own, so that their cache misses overlap.
            for &id in &taken[first..] {
                if is_plain
                    && (!self.table[id].is_plain_victim(tier)
                        || self.table.queues.is_behind(Member::new(id, true), self.ticket, now))
                {
                    found -= self.table.tiers[tier].policy.take(id);
                    (is_plain, has_passed) = (self.is_passed_over(id, tier), true);
                }
            }
        }
        let policy = &mut self.table.tiers[tier].policy;
        if !is_plain {
            self.accounting.take_passed().for_each(|id| _ = policy.take_briefly(id));
        }
        if has_passed {
            taken.retain(|&id| policy.is_taken_briefly(id));
        }
        if !is_plain {
            taken.drain(..).rev().for_each(|id| policy.put_back(id));
        }
        is_plain.then_some(taken)
    }
}

impl<M: Memory> Table<M> {
    /// Takes plain victims out of the table, and returns their memory and its size.
    fn evict_plain(&mut self, ids: &[Id], tier: TierId) -> (Vec<M>, usize) {
        self.tiers[TierId::PINNED].policy.preload(ids.iter().copied());
        let (mut memories, mut freed) = (Vec::with_capacity(ids.len()), 0);
        for &id in ids {
            let entry = &mut self.entries[id as usize];
            let take_memory = |replica: &mut Replica<M>| mem::take(&mut replica.memory);
            let is_victim = |replica: &Replica<M>| replica.tier == tier;
            memories.extend(entry.replicas.remove(is_victim, take_memory, &mut self.spare_nodes));
            freed += entry.bytes;
            self.tiers[tier].policy.remove(id);
            // Its other replicas are no longer spare.
            for replica in entry.replicas.iter() {
                self.tiers[replica.tier].policy.set_hint(id, entry.next_use);
            }
        }
        let stats = &mut self.tiers[tier].stats;
        stats.logical_bytes -= freed;
        stats.evictions += ids.len() as u64;
        (memories, freed)
    }

    /// The objects stay marked as being fetched, so their waiters are woken when the request is
    /// next advanced.
    pub(super) fn commit_bulk(
        &mut self,
        request: &mut Request,
        BulkUpload { to, mut uploads, surplus, .. }: BulkUpload<M>,
        outcome: Result<(), (usize, Failure)>,
    ) {
        if let Some(surplus) = surplus {
            self.commit_one(request, Outcome::Freed(to, surplus));
        }
        if let Err((first, failure)) = outcome {
            for upload in uploads.split_off(first) {
                self.commit_one(
                    request,
                    Outcome::Copied(upload.transfer(to), Err(failure.clone())),
                );
            }
        }
        if !uploads.is_empty() {
            self.queues.note_own_progress(request);
        }
        for tier in [to, TierId::PINNED] {
            self.tiers[tier].policy.preload(uploads.iter().map(|upload| upload.id));
        }
        let (count, now, mut total) = (uploads.len() as u64, self.accesses, 0);
        for Upload { id, bytes, target, mut made } in uploads {
            self.note_upload(id, to);
            let (entry, mut is_hit) = (&mut self.entries[id as usize], false);
            for replica in entry.replicas.iter_mut() {
                if replica.tier == TierId::PINNED {
                    is_hit = !mem::take(&mut replica.is_fresh);
                } else if replica.serial == target {
                    replica.memory = mem::take(&mut made);
                    (replica.state, replica.is_fresh) = (ReplicaState::Ready, true);
                }
            }
            entry.moves -= 1;
            self.tiers[to].policy.admit(id, bytes, entry.priority, entry.next_use, now);
            if is_hit {
                let pinned = &mut self.tiers[TierId::PINNED];
                pinned.stats.hits += 1;
                pinned.policy.touch(id, entry.next_use, now, false);
            }
            total += bytes;
        }
        self.note_change(total);
        self.tiers[TierId::PINNED].stats.bytes_out += total as u64;
        let device = &mut self.tiers[to];
        device.arriving -= total;
        device.stats.logical_bytes += total;
        device.stats.bytes_in += total as u64;
        device.stats.misses += count;
    }
}

impl<M> Upload<M> {
    /// The same copy, as the general planner describes it.
    fn transfer(&self, to: TierId) -> Transfer {
        let (&Self { id, bytes, target, .. }, from) = (self, Source::Tier(TierId::PINNED));
        let (recode, purpose) = (None, Purpose::Fetch);
        let route = route(from, to, Encoding::Bytes, recode, purpose);
        // Only a lost source matters to a failure, and pinned memory is never lost.
        let source = None;
        Transfer { id, from, source, to, target, bytes, is_packed: false, recode, route, purpose }
    }
}
