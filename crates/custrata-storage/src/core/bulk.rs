//! Uploads of whole sets from pinned memory, planned and committed as one operation.
//!
//! A set can have thousands of small objects, and then the work for each, not the link, limits its
//! rate. Most such objects are in the simplest state: raw bytes, with nothing stale, suspected or in
//! flight. A set whose missing members are all like that skips the general planner's choice of source,
//! encoding and route. The table ends up exactly as it would after a transfer for each member.

use std::mem;

use super::entry::{Entry, Replica, ReplicaState, Wanted};
use super::planner::Planner;
use super::request::Request;
use super::room::Room;
use super::route::route;
use super::{
    Encoding, Failure, Garbage, Id, Member, Memory, Op, Outcome, Purpose, Serial, Shortage, Source,
    Table, TierId, Transfer,
};

/// One object of a [`BulkUpload`].
#[derive(Debug)]
pub(crate) struct Upload<M> {
    pub(crate) id: Id,
    pub(crate) bytes: usize,
    pub(crate) source: Serial,
    target: Serial,
    /// The target's memory, which the engine fills in.
    pub(crate) made: M,
}

/// Until the commit each object is busy, so its source is neither written, moved nor freed.
#[derive(Debug)]
pub(crate) struct BulkUpload<M> {
    pub(crate) to: TierId,
    pub(crate) uploads: Vec<Upload<M>>,
    /// The victims whose room the uploads have taken.
    pub(crate) victims: Vec<Garbage<M>>,
    /// What the victims free beyond that room, if there are any.
    surplus: Option<usize>,
}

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

    /// Whether the member waits for nothing but an upload from pinned memory.
    #[inline]
    pub(super) fn is_plain_miss(&self, member: Member) -> bool {
        self.bulk_source().is_some()
            && !(member.is_unique && (self.readers.is_some() || self.is_immutable()))
    }

    /// The replica on the device `tier`, if nothing holds or wants it and a lower tier has its value.
    #[inline]
    pub(super) fn plain_victim(&self, tier: TierId) -> Option<&Replica<M>> {
        let (mut victim, mut is_saved) = (None, false);
        for replica in self.replicas.iter() {
            match replica.tier.is_device() {
                _ if !self.is_plain(replica) => return None,
                true if replica.tier == tier => victim = Some(replica),
                true => return None,
                false => is_saved = true,
            }
        }
        let is_free = self.is_quiet_buffer()
            && (self.wanted, self.victim_in, self.lowest(), self.pins()) == (None, None, None, 0);
        // In this order, as a replay could come at any time while a graph holds the replica.
        let is_unwritten = |memory: &M| !memory.is_in_graph() && memory.replays() == 0;
        victim.filter(|it| is_free && is_saved && it.holds.is_none() && is_unwritten(&it.memory))
    }
}

impl<M: Memory> Planner<'_, M> {
    /// The size of the objects, if one bulk upload can bring all of them.
    pub(super) fn bulk_bytes(&self, ids: &[Id]) -> Option<usize> {
        if ids.is_empty() || !self.request.failed_tiers.is_empty() || self.request.is_cramped {
            return None;
        }
        ids.iter().try_fold(0, |sum: usize, &id| {
            let entry = &self.table[id];
            let source = entry.bulk_source().filter(|_| entry.wanted != Some(Wanted::Overwriting));
            source.map(|_| sum.saturating_add(entry.bytes))
        })
    }

    /// Starts the upload, or else the evictions that must end before it.
    pub(super) fn upload_in_bulk(
        &mut self,
        ids: &[Id],
        bytes: usize,
        to: TierId,
        distance: u64,
    ) -> Result<(), Shortage> {
        if self.make_room(to, bytes, distance)? == Room::Coming && !self.hand_over(to, bytes) {
            return Ok(());
        }
        let mut victims = Vec::with_capacity(self.ops.len());
        for op in mem::take(&mut self.ops) {
            match op {
                Op::Free(garbage) if garbage.is_handed_over => victims.push(garbage),
                other => self.ops.push(other),
            }
        }
        let Table { entries, spare_nodes, queues, tiers, .. } = &mut *self.table;
        let start = |&id: &Id| {
            let entry = &mut entries[id as usize];
            let Some(source) = entry.listed_in(TierId::PINNED).map(|replica| replica.serial) else {
                unreachable!("a member's source is no victim");
            };
            let (bytes, version) = (entry.bytes, entry.version);
            let form = (Encoding::Bytes, bytes);
            let target = entry.add_replica(spare_nodes, to, form, version, queues.last_ticket);
            entry.moves += 1;
            Upload { id, bytes, source, target, made: M::default() }
        };
        let uploads = ids.iter().map(start).collect();
        tiers[to].take(bytes);
        tiers[to].arriving += bytes;
        let surplus = victims.iter().map(|victim| victim.bytes).reduce(|sum, it| sum + it);
        self.ops.push(Op::Upload(Box::new(BulkUpload { to, uploads, victims, surplus })));
        Ok(())
    }
}

impl<M: Memory> Table<M> {
    /// The objects stay marked as being fetched, so their waiters are woken when the request is next
    /// advanced.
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
        let (count, now, mut total) = (uploads.len() as u64, self.accesses, 0);
        for Upload { id, bytes, source, target, made } in uploads {
            self.note_upload(id, to);
            let (entry, mut is_hit) = (&mut self.entries[id as usize], false);
            entry
                .replica_mut(source)
                .into_iter()
                .for_each(|it| is_hit = !mem::take(&mut it.is_fresh));
            if let Some(it) = entry.replica_mut(target) {
                (it.memory, it.state, it.is_fresh) = (made, ReplicaState::Ready, true);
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
    pub(super) fn transfer(&self, to: TierId) -> Transfer {
        let (&Self { id, bytes, source, target, .. }, from) = (self, Source::Tier(TierId::PINNED));
        let (recode, purpose) = (None, Purpose::Fetch);
        let route = route(from, to, Encoding::Bytes, recode, purpose);
        let source = Some(source);
        Transfer { id, from, source, to, target, bytes, is_packed: false, recode, route, purpose }
    }
}
