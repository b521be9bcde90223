//! The table of objects, and every decision about them. It has no threads, does no I/O and makes
//! no driver call.
//!
//! Each object has an [`Entry`], with a *replica* for each tier that has a copy. A replica is
//! current if its version is the object's, and *clean* if it can be dropped without being saved. A
//! hit locks the object at once. Anything else is a *request*: a [`Goal`] for some objects, its
//! *members*, with a *ticket* that gives its place in the order of arrival. [`Table::advance`]
//! plans the request, and answers with a [`Step`]: the goal holds, the request sleeps or is
//! refused, or these operations lead towards the goal. The engine runs them, hands each outcome to
//! [`Table::commit`], and advances the request again.
//!
//! Policies measure time in *accesses*: a counter that each acquire of an object increments.

mod accounting;
mod barrier;
mod bulk;
mod capacity;
mod commit;
mod count;
mod entry;
mod evict;
mod fetch;
mod flush;
mod grant;
mod listing;
mod member;
mod op;
mod packing;
mod packing_state;
mod planner;
pub(crate) mod policy;
mod queues;
mod relocation;
mod replicas;
mod request;
mod route;
mod schedule;
mod shortage;
mod spill;
#[cfg(test)]
mod tests;
mod tier;
mod transfer;
mod victims;
mod wait;

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use custrata_driver::{Error, ErrorKind, Result};

pub(crate) use self::barrier::FIRST_GRACE;
pub(crate) use self::entry::{BackingKind, Encoding, Entry, PossibleWrite, Serial};
use self::entry::{Replica, ReplicaState};
pub(crate) use self::grant::{Hold, Pin, Reuse};
pub(crate) use self::member::{ANY_DISTANCE, Member, Members, NO_TICKET, Ticket};
pub(crate) use self::op::{BulkUpload, Failure, Garbage, Op, Outcome, Transfer, Upload};
pub(crate) use self::packing_state::Measure;
pub(crate) use self::policy::Id;
use self::queues::Queues;
use self::replicas::SpareNodes;
pub(crate) use self::request::{Goal, Prefetch, Step, WaitPolicy};
pub(crate) use self::route::{Cost, Purpose, Recode, Route, Source};
pub(crate) use self::shortage::{Cause, Outlook, Shortage};
pub(crate) use self::tier::{Place, TierId, TierState, Tiers};
use self::wait::Blocker;
pub(crate) use self::wait::{Refusal, Wait};
use crate::Tier;

/// A replica's memory or file, as far as decisions depend on it. The default value stands for no
/// memory.
pub(crate) trait Memory: Clone + Default {
    /// What the engine needs to make an object's replicas.
    type Attributes: Default;
    /// Tells the engine whether a write was made.
    type Check: Clone + PartialEq;

    /// How many graph replays have written it.
    fn replays(&self) -> u64;
    /// Whether a graph refers to it, so that it must stay where it is.
    fn is_in_graph(&self) -> bool;
    /// Whether its device has faulted.
    fn is_lost(&self) -> bool;
    /// Whether it is a file that was written under a key.
    fn has_key(&self) -> bool;
    /// Whether it is pageable memory. A device's replica is that only after an [`Op::SwapOut`].
    fn is_pageable(&self) -> bool;
    /// Whether it is pinned memory that a [`BulkUpload`] can read.
    fn suits_bulk(&self) -> bool;
}

/// Work that the engine must do outside the lock, apart from the requests' operations.
pub(crate) struct DeferredWork<M: Memory> {
    /// To be freed, and then given to [`Table::credit`].
    pub(crate) garbage: Vec<Garbage<M>>,
    /// Objects that are gone. A loader may own anything, so they are dropped outside the lock.
    pub(crate) removed: Vec<Entry<M>>,
    /// Write checks that have been answered. They too are users' code, and are dropped outside the
    /// lock.
    pub(crate) checks: Vec<M::Check>,
    /// Replicas that graphs hold, each to be given to [`Table::unwatch`] when its last graph has
    /// gone.
    pub(crate) watched: Vec<(Id, TierId, Serial)>,
}

impl<M: Memory> Default for DeferredWork<M> {
    fn default() -> Self {
        Self { garbage: Vec::new(), removed: Vec::new(), checks: Vec::new(), watched: Vec::new() }
    }
}

/// A request that was not granted at once, and whose guards live.
#[derive(Debug)]
struct Granted {
    place: Place,
    /// The count of accesses at the grant.
    at: u64,
    time: Duration,
    guards: usize,
}

pub(crate) struct Table<M: Memory> {
    entries: Vec<Entry<M>>,
    vacant: Vec<Id>,
    spare_nodes: SpareNodes<Replica<M>>,
    pub(crate) tiers: Tiers,
    /// The policies' clock.
    pub(crate) accesses: u64,
    /// Counts the changes after which a failed search for victims may succeed.
    pub(crate) changes: u64,
    /// The total of all bytes ever released, freed or loaded. A shortage cannot end before this has
    /// grown by what it lacks.
    changed_bytes: u128,
    /// How many objects were ever made.
    made: u64,
    /// The bytes of the objects that exist.
    total_bytes: u128,
    is_closed: bool,
    queues: Queues,
    granted: BTreeMap<Ticket, Granted>,
    pub(crate) deferred: DeferredWork<M>,
    pub(crate) pinned_declines: relocation::Declines,
    /// The size of the smallest object that may be packed.
    pub(crate) least_packed: usize,
    /// The objects that the latest grants have found worth packing.
    due: Members,
    /// Counts the changes to what objects take of a device between uses.
    pub(crate) packings: u64,
}

impl<M: Memory> Index<Id> for Table<M> {
    type Output = Entry<M>;

    #[inline]
    fn index(&self, id: Id) -> &Entry<M> {
        &self.entries[id as usize]
    }
}

impl<M: Memory> IndexMut<Id> for Table<M> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Entry<M> {
        &mut self.entries[id as usize]
    }
}

impl<M: Memory> Table<M> {
    pub(crate) fn new(tiers: Tiers) -> Self {
        Self {
            entries: Vec::new(),
            vacant: Vec::new(),
            spare_nodes: SpareNodes::default(),
            tiers,
            accesses: 0,
            changes: 0,
            changed_bytes: 0,
            made: 0,
            total_bytes: 0,
            is_closed: false,
            queues: Queues::default(),
            granted: BTreeMap::new(),
            deferred: DeferredWork::default(),
            pinned_declines: Box::new(|_| false),
            least_packed: usize::MAX,
            due: Members::new(),
            packings: 0,
        }
    }

    pub(crate) fn objects(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    #[inline]
    pub(crate) fn has_requests(&self) -> bool {
        !self.queues.requests.is_empty()
    }

    /// Whether there is deferred work that others may wait for, or a sleeping request to advance.
    #[inline]
    pub(crate) fn has_deferred_work(&self) -> bool {
        let DeferredWork { garbage, checks, watched, .. } = &self.deferred;
        self.queues.has_changes() || garbage.len() + checks.len() + watched.len() > 0
    }

    /// The engine calls this only while there are requests, as nothing else needs the time.
    pub(crate) fn set_time(&mut self, time: Duration) {
        self.queues.time = time;
    }

    pub(crate) fn insert(&mut self, entry: Entry<M>) -> Result<Id> {
        if let Err(error) = self.check_open() {
            self.deferred.removed.push(entry);
            return Err(error);
        }
        let id = self.vacant.pop().unwrap_or(self.entries.len() as Id);
        if id == Id::MAX {
            self.deferred.removed.push(entry);
            let message = format!("a storage holds at most {id} objects; use larger parts");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        if id as usize == self.entries.len() {
            self.entries.push(Entry::default());
        }
        self.accesses += 1;
        self.made += 1;
        self.total_bytes += entry.device_bytes() as u128;
        let is_allowed = entry.is_packable() && entry.bytes >= self.least_packed;
        self[id] = Entry { number: self.made, ..entry };
        self[id].packing.is_allowed = is_allowed;
        Ok(id)
    }

    /// Makes `memory` the first replica of a new object, whose [`Goal::Adopt`] holds.
    pub(crate) fn adopt(&mut self, id: Id, tier: TierId, memory: M) {
        let bytes = self[id].bytes_in(tier);
        self.tiers[tier].take(bytes);
        let encoding = self[id].encoding;
        let entry = &mut self.entries[id as usize];
        let serial = entry.add_replica(&mut self.spare_nodes, tier, (encoding, bytes), 0, 0);
        entry.set_written(serial);
        entry.set_known_replays(serial, memory.replays());
        self.install(id, serial, memory);
    }

    /// The object's last handle has gone.
    pub(crate) fn remove(&mut self, id: Id) {
        if self[id].is_busy() {
            self[id].is_orphan = true;
            return;
        }
        self.discard_all_but(id, None);
        for tier in self.tiers.ids() {
            self.tiers[tier].policy.forget(id);
            self.tiers[tier].decoded.forget(id);
        }
        let entry = mem::take(&mut self[id]);
        self.total_bytes -= entry.device_bytes() as u128;
        self.vacant.push(id);
        self.deferred.removed.push(entry);
    }

    /// Gives up every object that nothing holds, and refuses all requests from now on.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
        for id in self.ids() {
            let entry = &self[id];
            if !(entry.is_busy() || entry.excludes(Member::new(id, true)) || entry.pins() > 0) {
                self.discard_all_but(id, None);
            }
        }
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        if self.is_closed {
            return Err(Error::new(ErrorKind::ShutDown, "the storage has been closed"));
        }
        Ok(())
    }

    /// Makes a loading replica ready.
    #[inline]
    fn install(&mut self, id: Id, serial: Serial, memory: M) {
        let Some(replica) = self[id].replica_mut(serial) else { return };
        (replica.memory, replica.state) = (memory, ReplicaState::Ready);
        self.list(id, serial);
        self.note_change(self[id].device_bytes());
    }

    /// As [`Self::detach`] for a listed replica. If guards hold the replica, it goes with the last
    /// of them.
    fn retire(&mut self, id: Id, serial: Serial) -> Option<Garbage<M>> {
        let replica = self[id].replica_mut(serial)?;
        if replica.holds.is_none() {
            return self.detach(id, serial);
        }
        replica.state = ReplicaState::Retired;
        let (tier, was_decoded) = (replica.tier, mem::take(&mut replica.is_decoded));
        self.unlist(id, tier, was_decoded);
        None
    }

    /// Takes a replica out of the table.
    #[inline]
    fn detach(&mut self, id: Id, serial: Serial) -> Option<Garbage<M>> {
        let replicas = &mut self.entries[id as usize].replicas;
        let replica =
            replicas.remove(|it| it.serial == serial, mem::take, &mut self.spare_nodes)?;
        if replica.is_listed() {
            self.unlist(id, replica.tier, replica.is_decoded);
        }
        let tier = &mut self.tiers[replica.tier];
        match replica.state {
            ReplicaState::Evicting => {}
            ReplicaState::Ready | ReplicaState::Retired => tier.leaving += replica.bytes,
            ReplicaState::Loading => {
                tier.arriving -= replica.bytes;
                tier.stats.bytes -= replica.bytes;
                return None;
            }
        }
        self.packings += u64::from(replica.encoding == Encoding::Packed && !self[id].has_packed());
        let Replica { tier, bytes, memory, .. } = replica;
        Some(Garbage { tier, bytes, memory, is_handed_over: false })
    }

    fn discard(&mut self, id: Id, serial: Serial) {
        let garbage = self.detach(id, serial);
        self.deferred.garbage.extend(garbage);
    }

    #[inline]
    fn discard_all_but(&mut self, id: Id, kept: Option<Serial>) {
        let other = |entry: &Entry<M>| {
            entry.replicas.iter().map(|it| it.serial).find(|&serial| Some(serial) != kept)
        };
        while let Some(serial) = other(&self[id]) {
            self.discard(id, serial);
        }
    }

    /// Returns freed garbage's bytes to the tier's budget.
    pub(crate) fn credit(&mut self, tier: TierId, bytes: usize) {
        let tier = &mut self.tiers[tier];
        tier.leaving -= bytes;
        tier.stats.bytes -= bytes;
        tier.frees += 1;
        self.note_change(bytes);
        self.queues.notify(Blocker::Capacity);
    }

    /// Notes that up to `bytes` more may now be free or evictable.
    #[inline]
    fn note_change(&mut self, bytes: usize) {
        self.changes += 1;
        self.changed_bytes += bytes as u128;
    }

    pub(crate) fn set_lowest_tier(&mut self, id: Id, tier: Tier) {
        self[id].extras_mut().lowest = Some(tier);
        self.note_change(usize::MAX);
        self.restore(id);
        self.queues.notify(Blocker::Capacity);
    }

    /// The memory of each replica of the object, for the engine to change its representation.
    #[inline]
    pub(crate) fn memories(&mut self, id: Id) -> impl Iterator<Item = &mut M> {
        self[id].replicas.iter_mut().map(|replica| &mut replica.memory)
    }

    /// Every id that has been used.
    pub(crate) fn ids(&self) -> impl Iterator<Item = Id> + use<M> {
        0..self.entries.len() as Id
    }

    /// The tiers that have the object's value.
    pub(crate) fn tiers_of(&mut self, id: Id) -> impl Iterator<Item = TierId> {
        self[id].observe();
        self[id].current().map(|replica| replica.tier)
    }
}
