//! Applying what operations have done.

use std::mem;

use super::entry::{Replica, ReplicaState};
use super::packing_state::{Reload, Stage};
use super::policy::Id;
use super::request::{Request, Status, TierFailure};
use super::wait::Blocker;
use super::{
    BackingKind, Encoding, Failure, Garbage, Goal, Memory, NO_TICKET, Outcome, PossibleWrite,
    Purpose, Source, Table, Ticket, TierId, Transfer,
};

impl<M: Memory> Table<M> {
    /// Ends some of a request's operations. Returns the memory that they leave to be freed; freeing
    /// each is a further operation of the request.
    pub(crate) fn commit(
        &mut self,
        ticket: Ticket,
        outcomes: impl IntoIterator<Item = Outcome<M>>,
    ) -> Vec<Garbage<M>> {
        let Some(mut request) = self.queues.requests.remove(&ticket) else { return Vec::new() };
        let (mut garbage, mut ended) = (Vec::new(), 0);
        for outcome in outcomes {
            garbage.extend(self.commit_one(&mut request, outcome));
            ended += 1;
        }
        if let Status::Running(left) = &mut request.status {
            *left -= ended - garbage.len();
        }
        self.queues.requests.insert(ticket, request);
        garbage
    }

    #[inline]
    pub(super) fn commit_one(
        &mut self,
        request: &mut Request,
        outcome: Outcome<M>,
    ) -> Option<Garbage<M>> {
        let mut garbage = None;
        match outcome {
            Outcome::Copied(transfer, outcome) => {
                match outcome {
                    Ok(memory) => garbage = self.commit_copy(request, transfer, memory),
                    Err(failure) => self.abort_copy(request, transfer, failure),
                }
                self[transfer.id].moves -= u16::from(transfer.purpose != Purpose::Flush);
                self.end_operation(transfer.id);
            }
            Outcome::Uploaded(bulk, outcome) => self.commit_bulk(request, *bulk, outcome),
            Outcome::Freed(tier, bytes) => {
                self.credit(tier, bytes);
                request.forget_full(|full| full == tier);
                request.is_done |=
                    matches!(request.goal, Goal::Reclaim { tier: own, .. } if own == tier);
                // The freed capacity is reserved, or smaller requests could take it all as it
                // comes.
                if request.reserved.iter().any(|&(reserved, _)| reserved == tier) {
                    self.tiers[tier].reserved += bytes;
                    request.reserve(tier, bytes);
                }
            }
            Outcome::Verified(id, answers) => {
                self.resolve_possible_writes(id, &answers);
                self.deferred.checks.extend(answers.into_iter().map(|((_, check), _)| check));
                self[id].moves -= 1;
                self.end_operation(id);
            }
            Outcome::SwappedOut(id, serial, buffer) => {
                match (buffer, self[id].replica_mut(serial)) {
                    (Ok(buffer), Some(replica)) => {
                        let (tier, memory) =
                            (replica.tier, mem::replace(&mut replica.memory, buffer));
                        garbage = Some(Garbage { tier, bytes: 0, memory, is_handed_over: false });
                    }
                    (Ok(_), None) => {}
                    (Err(error), _) => _ = request.failed_objects.insert(self[id].number, error),
                }
                self[id].moves -= 1;
                self.end_operation(id);
            }
            Outcome::Measured(id, measure) => {
                if let Some(&Stage::Measuring { version }) = request.stages.get(&id) {
                    request.stages.insert(id, self.note_measure(id, version, measure));
                }
                self[id].moves -= 1;
                self.end_operation(id);
            }
        }
        garbage
    }

    fn commit_copy(
        &mut self,
        request: &mut Request,
        it: Transfer,
        memory: M,
    ) -> Option<Garbage<M>> {
        let Transfer { id, from, to, target, purpose, .. } = it;
        self.queues.note_own_progress(request);
        self.count_bytes(&it);
        if from == Source::Backing(BackingKind::File) {
            self[id].extras_mut().was_loaded = true;
        }
        self.tiers[to].arriving -= self[id].replica(target).map_or(0, |target| target.bytes);
        self.replace(&it);
        let is_upload = to.is_device()
            && from != Source::Tier(to)
            && from != Source::Backing(BackingKind::Zeros);
        if is_upload {
            self.note_upload(id, to);
        }
        self.install(id, target, memory);
        match purpose {
            Purpose::Fetch => self.count_fetch(it),
            Purpose::Save => {}
            Purpose::Evict(victim) => return self.evict(id, victim),
            Purpose::Flush => _ = request.flushed.insert(id),
            Purpose::Pack => {
                self.packings += 1;
                request.stages.insert(id, Stage::Encoded);
            }
            Purpose::Repack => _ = request.stages.insert(id, Stage::Saved),
        }
        None
    }

    /// Call it before the policy admits the object.
    #[inline]
    pub(super) fn note_upload(&mut self, id: Id, to: TierId) {
        if let (last_use @ 1.., _) = self.tiers[to].policy.recency(id, self.accesses)
            && !self[id].is_zeros()
        {
            self.tiers[to].reload =
                Reload { at: self.accesses, gap: (self.accesses - last_use).max(1) };
        }
    }

    /// Retires the replica that a transfer's target replaces: an earlier file, a packed replica
    /// that was decoded in place or swapped out, or the other form in a tier that keeps only one.
    #[inline]
    fn replace(&mut self, &Transfer { id, source, to, target, bytes, is_packed, .. }: &Transfer) {
        let entry = &mut self[id];
        let borrowed = bytes - entry.replica(target).map_or(bytes, |target| target.bytes);
        let is_replaced = |it: &&mut Replica<M>| {
            let has_the_form = (it.encoding == Encoding::Packed) == (is_packed || borrowed > 0);
            let is_swapped_in = it.is_swapped_out() && source == Some(it.serial);
            it.tier == to && it.is_listed() && (has_the_form || is_swapped_in || !to.is_device())
        };
        let Some(replaced) = entry.replicas.iter_mut().find(is_replaced) else { return };
        // A replica that is decoded in place takes over this replica's share of the budget.
        replaced.bytes -= borrowed;
        let serial = replaced.serial;
        entry.replica_mut(target).into_iter().for_each(|target| target.bytes = bytes);
        let garbage = self.retire(id, serial);
        self.deferred.garbage.extend(garbage);
    }

    fn abort_copy(&mut self, request: &mut Request, transfer: Transfer, failure: Failure) {
        let capacity = self[transfer.id].replica(transfer.target).map_or(0, |target| target.bytes);
        self.detach(transfer.id, transfer.target);
        let entry = &mut self.entries[transfer.id as usize];
        if let Purpose::Evict(victim) = transfer.purpose
            && let Some(victim) = entry.replica_mut(victim)
        {
            victim.state = ReplicaState::Ready;
            self.tiers[victim.tier].leaving -= victim.bytes;
        }
        let is_lost = |replica: &Replica<M>| replica.memory.is_lost();
        let has_better_source = !matches!(transfer.purpose, Purpose::Pack | Purpose::Repack)
            && transfer.source.and_then(|it| entry.replica(it)).is_some_and(is_lost)
            && entry.source(NO_TICKET).is_some_and(|it| !is_lost(it));
        match failure {
            // The copy was the first to meet its device's fault. The next plan reads another
            // replica.
            Failure::Object(_) if has_better_source => {}
            Failure::Full(tier, _) | Failure::TooLarge(tier, _) | Failure::Unusable(tier, _) => {
                let bytes = match tier == transfer.to || transfer.is_packed {
                    true => capacity,
                    false => entry.bytes_in(tier),
                };
                let frees = request.frees[tier.index()];
                if !request.failed_tiers.iter().any(|it| it.tier == tier && it.bytes <= bytes) {
                    request.failed_tiers.push(TierFailure { tier, bytes, frees, failure });
                }
            }
            // The next plan sees the graph, and skips the victim.
            Failure::InGraph(_) if !request.has_member(transfer.id) => {}
            Failure::Object(error) | Failure::InGraph(error) => {
                request.failed_objects.insert(entry.number, error);
                request.failed_buffers += usize::from(entry.encoding == Encoding::Bytes);
            }
        }
    }

    #[inline]
    fn count_bytes(&mut self, it: &Transfer) {
        let (entry, Transfer { from, to, .. }) = (&self[it.id], *it);
        let bytes = if it.is_packed { it.bytes } else { entry.bytes } as u64;
        let source = it.recode.and(it.source).and_then(|serial| entry.replica(serial));
        let read = source.map_or(bytes, |source| source.bytes as u64);
        match from {
            Source::Tier(from) if from == to && it.recode.is_some() => return,
            Source::Tier(from) => self.tiers[from].stats.bytes_out += read,
            Source::Backing(BackingKind::Loader | BackingKind::File) if to.is_device() => {}
            Source::Backing(_) => return,
        }
        self.tiers[to].stats.bytes_in += bytes;
    }

    /// Counts a miss on each tier that was asked in vain, and a hit on the one that had it.
    fn count_fetch(&mut self, Transfer { id, from, source, to, target, .. }: Transfer) {
        let entry = &mut self.entries[id as usize];
        entry.replica_mut(target).into_iter().for_each(|replica| replica.is_fresh = true);
        if from == Source::Backing(BackingKind::None) || from == Source::Tier(to) {
            return;
        }
        self.tiers[to].stats.misses += u64::from(to.is_device());
        let next_use = entry.next_use;
        if let Some(source) =
            source.and_then(|it| entry.replica_mut(it)).filter(|it| it.is_listed())
        {
            if mem::take(&mut source.is_fresh) {
                return;
            }
            self.tiers[source.tier].stats.hits += 1;
            self.tiers[source.tier].policy_for(source.is_decoded).touch(
                id,
                next_use,
                self.accesses,
                false,
            );
        }
        let asked = [TierId::PINNED, TierId::HOST].into_iter();
        let missed = asked.take_while(|&tier| from != Source::Tier(tier));
        missed.for_each(|tier| self.tiers[tier].stats.misses += 1);
    }

    /// Removes the possible writes that have been checked, and makes the writes that were found the
    /// object's value.
    pub(crate) fn resolve_possible_writes(&mut self, id: Id, answers: &[(PossibleWrite<M>, bool)]) {
        let entry = &mut self.entries[id as usize];
        let Some(mut open) = entry.extras.as_mut().map(|it| mem::take(&mut it.possible_writes))
        else {
            return;
        };
        entry.observe();
        for (possible_write @ (serial, _), was_written) in answers {
            let Some(place) = open.iter().position(|open| open == possible_write) else { continue };
            self.deferred.checks.push(open.remove(place).1);
            if !was_written {
                continue;
            }
            match entry.replica(*serial) {
                Some(replica) if replica.is_listed() && entry.is_current(replica) => {
                    entry.set_written(*serial);
                    // No reader may take another replica for current, however early it asked.
                    entry.replicas.iter_mut().for_each(|replica| replica.current_for = 0);
                }
                _ => entry.extras_mut().has_lost_write = true,
            }
        }
        entry.extras_mut().possible_writes = open;
    }

    /// An operation on the object has ended, so other requests may be able to use it.
    #[inline]
    pub(super) fn end_operation(&mut self, id: Id) {
        self.restore(id);
        self.queues.notify_object(id);
        self.queues.notify(Blocker::Capacity);
        if self[id].is_orphan {
            self.remove(id);
        }
    }
}
