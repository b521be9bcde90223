//! One object, and its replicas.

use std::num::NonZeroU32;

use custrata_driver::{Error, ErrorKind};

use super::count::Count;
use super::member::AccessMode;
use super::packing_state::Packing;
use super::policy::{Hint, Priority};
use super::replicas::{Replicas, SpareNodes};
use super::{Member, Memory, NO_TICKET, Place, Ticket, TierId};
use crate::{ElementType, Tier};

/// The version that an object's backing has.
pub(super) const UNWRITTEN: u64 = 0;
/// The version of a replica that was made to be overwritten, and never held the object.
pub(super) const BLANK: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ReplicaState {
    /// Its capacity is taken, and a transfer is filling it.
    #[default]
    Loading,
    Ready,
    /// It goes once the transfer that saves the object has ended.
    Evicting,
    /// It is out of date and guards still lend it. It goes with the last of them.
    Retired,
}

/// How a replica holds its object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// Plain bytes, which a copy moves.
    #[default]
    Bytes,
    /// A CUDA array, which a codec turns into bytes.
    Array,
    /// A user's type, which its own code saves and loads.
    Value,
    /// Plain bytes, compressed. A guard cannot lend it.
    Packed,
}

/// Where the bytes of an object that was never written come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum BackingKind {
    /// Nowhere: its first holder fills it.
    #[default]
    None,
    Zeros,
    /// Zeros, even after a write if the object is evicted.
    Scratch,
    Loader,
    /// A range of a user's file.
    File,
}

/// Tells an object's replicas apart.
pub(crate) type Serial = u32;

/// One copy of an object. It is current if its version is the object's.
#[derive(Debug, Default)]
pub(crate) struct Replica<M> {
    pub(crate) tier: TierId,
    pub(crate) memory: M,
    pub(super) state: ReplicaState,
    pub(super) version: u64,
    pub(super) encoding: Encoding,
    /// The bytes that it takes of its tier's budget.
    pub(crate) bytes: usize,
    pub(super) serial: Serial,
    /// The replica was current when all requests up to this ticket had arrived. They may read it
    /// even if it is out of date, so that a graph that is replayed without pause cannot starve
    /// them.
    pub(super) current_for: Ticket,
    /// The guards that lend it.
    pub(super) holds: Count,
    /// Its device also has the object packed.
    pub(super) is_decoded: bool,
    /// The replica was fetched, which counted as a miss, and has not been used since.
    pub(super) is_fresh: bool,
    /// The table will hear when graphs release it.
    pub(super) is_watched: bool,
}

impl<M: Memory> Replica<M> {
    /// Whether it counts on a device, but its bytes have been moved to a host buffer.
    #[inline]
    pub(crate) fn is_swapped_out(&self) -> bool {
        self.encoding == Encoding::Packed && self.tier.is_device() && self.memory.is_pageable()
    }

    /// Whether the replica is in its tier's eviction policy.
    #[inline]
    pub(super) fn is_listed(&self) -> bool {
        matches!(self.state, ReplicaState::Ready | ReplicaState::Evicting)
    }
}

/// A write that another library may have made to a replica.
pub(crate) type PossibleWrite<M> = (Serial, <M as Memory>::Check);

/// The state that most objects lack. It is boxed, as a storage can have millions of entries.
#[derive(Default)]
pub(crate) struct Extras<M: Memory> {
    pub(crate) attributes: M::Attributes,
    /// What a device takes beyond the object's bytes.
    pub(crate) padding: usize,
    /// Until these are checked, no replica's version can be trusted.
    pub(super) possible_writes: Vec<PossibleWrite<M>>,
    /// For each replica that graphs have written, the replays that its version accounts for.
    replays: Vec<(Serial, u64)>,
    pub(super) pins: usize,
    pub(super) lowest: Option<Tier>,
    pub(crate) is_immutable: bool,
    /// The object's file has been read before.
    pub(super) was_loaded: bool,
    /// A replica was written after another had replaced it, and nobody has been told.
    pub(super) has_lost_write: bool,
    pub(super) was_discarded: bool,
}

#[derive(Default)]
pub(crate) struct Entry<M: Memory> {
    /// Unique for the storage's lifetime. Ids are reused; this number is not.
    pub(crate) number: u64,
    pub(crate) bytes: usize,
    /// The encoding on a device. Below, it is always bytes.
    pub(crate) encoding: Encoding,
    pub(crate) backing: BackingKind,
    pub(crate) element_type: Option<ElementType>,
    pub(super) extras: Option<Box<Extras<M>>>,

    pub(super) replicas: Replicas<Replica<M>>,
    pub(super) next_serial: Serial,
    pub(super) version: u64,

    pub(super) readers: Count,
    pub(super) has_writer: bool,
    /// The engine's number for the thread that last acquired the object uniquely.
    pub(crate) writer_thread: u32,
    /// The operations in flight that may change its replicas, other than a flush.
    pub(super) moves: u16,
    /// The low bits of the ticket of the request that is fetching the object, or making room to.
    pub(super) fetcher: Option<NonZeroU32>,
    /// Its last handle went while it was busy.
    pub(super) is_orphan: bool,
    /// Set while a request for the object is being planned, so that no search of its members is
    /// needed.
    pub(super) wanted: Option<AccessMode>,
    /// The plan that is being made has picked it as a victim in this tier.
    pub(super) victim_in: Option<TierId>,
    pub(super) packing: Packing,

    pub(super) next_use: Hint,
    pub(super) priority: Priority,
}

/// Declares getters for fields of [`Extras`], which give the default if the object has none.
macro_rules! extras {
    ($($field:ident: $type:ty),*) => {$(
        #[inline]
        pub(crate) fn $field(&self) -> $type {
            self.extras.as_ref().map_or_else(Default::default, |extras| extras.$field)
        }
    )*};
}

impl<M: Memory> Entry<M> {
    pub(crate) fn new(bytes: usize, backing: BackingKind) -> Self {
        Self { bytes, backing, ..Self::default() }
    }

    extras!(
        padding: usize,
        pins: usize,
        lowest: Option<Tier>,
        is_immutable: bool,
        was_loaded: bool,
        has_lost_write: bool,
        was_discarded: bool
    );

    pub(crate) fn extras_mut(&mut self) -> &mut Extras<M> {
        self.extras.get_or_insert_default()
    }

    pub(crate) fn attributes(&self) -> Option<&M::Attributes> {
        self.extras.as_ref().map(|extras| &extras.attributes)
    }

    #[inline]
    pub(super) fn possible_writes(&self) -> &[PossibleWrite<M>] {
        self.extras.as_ref().map_or(&[], |extras| &extras.possible_writes)
    }

    #[inline]
    pub(crate) fn device_bytes(&self) -> usize {
        self.bytes + self.padding()
    }

    #[inline]
    pub(super) fn bytes_in(&self, tier: TierId) -> usize {
        if tier.is_device() { self.device_bytes() } else { self.bytes }
    }

    pub(super) fn encoding_in(&self, tier: TierId) -> Encoding {
        if tier.is_device() { self.encoding } else { Encoding::Bytes }
    }

    /// Adds a loading replica, whose capacity has been taken.
    #[inline]
    pub(super) fn add_replica(
        &mut self,
        spare: &mut SpareNodes<Replica<M>>,
        tier: TierId,
        (encoding, bytes): (Encoding, usize),
        version: u64,
        current_for: Ticket,
    ) -> Serial {
        let mut serial = self.next_serial;
        while self.replica(serial).is_some() {
            serial = serial.wrapping_add(1);
        }
        self.next_serial = serial.wrapping_add(1);
        let replica =
            Replica { tier, version, encoding, bytes, serial, current_for, ..Replica::default() };
        self.replicas.push(replica, spare);
        serial
    }

    #[inline]
    pub(crate) fn replica(&self, serial: Serial) -> Option<&Replica<M>> {
        self.replicas.iter().find(|replica| replica.serial == serial)
    }

    #[inline]
    pub(super) fn replica_mut(&mut self, serial: Serial) -> Option<&mut Replica<M>> {
        self.replicas.iter_mut().find(|replica| replica.serial == serial)
    }

    /// The replica that the tier's policy knows, of which there is at most one.
    #[inline]
    pub(crate) fn listed_in(&self, tier: TierId) -> Option<&Replica<M>> {
        self.listed_as(tier, false)
    }

    #[inline]
    pub(super) fn listed_as(&self, tier: TierId, is_decoded: bool) -> Option<&Replica<M>> {
        let is_it = |it: &&Replica<M>| it.tier == tier && it.is_decoded == is_decoded;
        self.replicas.iter().filter(is_it).find(|replica| replica.is_listed())
    }

    #[inline]
    pub(super) fn has_packed(&self) -> bool {
        self.packing.is_allowed && self.replicas.iter().any(|it| it.encoding == Encoding::Packed)
    }

    /// The tier's packed replica, if the request with this ticket may read it.
    #[inline]
    pub(super) fn packed_in(&self, tier: TierId, ticket: Ticket) -> Option<&Replica<M>> {
        let replica = self.packing.is_allowed.then(|| self.listed_in(tier))??;
        (replica.encoding == Encoding::Packed && self.can_serve(replica, ticket)).then_some(replica)
    }

    /// The replicas that hold the object's value.
    pub(crate) fn current(&self) -> impl Iterator<Item = &Replica<M>> {
        self.replicas.iter().filter(|replica| replica.is_listed() && self.is_current(replica))
    }

    #[inline]
    pub(crate) fn is_current(&self, replica: &Replica<M>) -> bool {
        replica.version == self.version
    }

    /// Whether the request with this ticket may read the replica.
    #[inline]
    pub(super) fn can_serve(&self, replica: &Replica<M>, ticket: Ticket) -> bool {
        replica.state == ReplicaState::Ready
            && (self.is_current(replica) || replica.current_for >= ticket)
    }

    /// The replica that a guard at `place` would lend.
    #[inline]
    pub(super) fn resident(&self, place: Place, ticket: Ticket) -> Option<&Replica<M>> {
        let serves = |it: &&Replica<M>| {
            place.includes(it.tier) && it.encoding != Encoding::Packed && self.can_serve(it, ticket)
        };
        self.replicas.iter().find(serves)
    }

    /// The replica that a guard at `place` would overwrite, if no replica is resident there.
    pub(super) fn blank(&self, place: Place) -> Option<&Replica<M>> {
        let is_blank = |it: &&Replica<M>| it.version == BLANK && it.state == ReplicaState::Ready;
        self.replicas.iter().filter(is_blank).find(|replica| place.includes(replica.tier))
    }

    /// The replica that is cheapest to copy. It avoids the link, and any faulted device.
    pub(super) fn source(&self, ticket: Ticket) -> Option<&Replica<M>> {
        let sources = self.replicas.iter().filter(|replica| self.can_serve(replica, ticket));
        sources.min_by_key(|replica| match replica.tier.kind() {
            Tier::Pinned => 0,
            Tier::Host => 1,
            // Saving a value again would give a layout that its saved bytes may not have.
            Tier::Device if replica.encoding == Encoding::Value || replica.memory.is_lost() => 4,
            Tier::Device => 2,
            Tier::Disk => 3,
        })
    }

    /// Makes a replica's contents the object's value.
    #[inline]
    pub(super) fn set_written(&mut self, serial: Serial) {
        self.version += 1;
        self.packing.note_write();
        let version = self.version;
        self.replica_mut(serial).into_iter().for_each(|replica| replica.version = version);
    }

    /// Updates the versions for what graph replays have written. Call it before relying on any
    /// version.
    #[inline]
    pub(crate) fn observe(&mut self) {
        if self.replicas.iter().any(|it| it.tier.is_device() && it.memory.replays() > 0) {
            self.observe_replays();
        }
    }

    #[cold]
    fn observe_replays(&mut self) {
        let known = &mut self.extras.get_or_insert_default().replays;
        known.retain(|&(serial, _)| self.replicas.iter().any(|it| it.serial == serial));
        for replica in self.replicas.iter_mut().filter(|replica| replica.tier.is_device()) {
            let (_, known) = match known.iter().position(|&(it, _)| it == replica.serial) {
                Some(place) => &mut known[place],
                None => known.push_mut((replica.serial, 0)),
            };
            let replays = replica.memory.replays();
            if replays != *known {
                self.version += 1;
                self.packing.note_write();
                (*known, replica.version) = (replays, self.version);
            }
        }
    }

    /// The graph replays that the replica's version accounts for.
    pub(crate) fn known_replays(&self, replica: &Replica<M>) -> u64 {
        let mut known = self.extras.iter().flat_map(|extras| &extras.replays);
        known.find(|(serial, _)| *serial == replica.serial).map_or(0, |&(_, replays)| replays)
    }

    /// Counts the replays that the replica has had so far as part of its version.
    pub(super) fn set_known_replays(&mut self, serial: Serial, replays: u64) {
        if replays > 0 {
            self.extras_mut().replays.push((serial, replays));
        }
    }

    /// Whether another library may have written the object, or such a write has been lost.
    #[inline]
    pub(super) fn is_in_doubt(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.has_lost_write || !it.possible_writes.is_empty())
    }

    /// A value can change through `&self`, and nothing shows whether it has.
    #[inline]
    pub(super) fn changes_when_shared(&self) -> bool {
        self.encoding == Encoding::Value && !self.is_immutable()
    }

    /// The commonest case of a resident member, found with the least work: a buffer that is read.
    #[inline]
    pub(super) fn is_plain_hit(&mut self, member: Member, place: Place) -> bool {
        self.observe();
        !(member.is_unique || self.has_writer || self.is_in_doubt() || self.changes_when_shared())
            && self.resident(place, NO_TICKET).is_some()
    }

    /// Whether the object's guards conflict with the access that `member` wants.
    #[inline]
    pub(super) fn excludes(&self, member: Member) -> bool {
        self.has_writer || (member.is_unique && self.readers.is_some())
    }

    #[inline]
    pub(super) fn is_moving(&self) -> bool {
        self.moves > 0 || self.fetcher.is_some()
    }

    /// Whether any operation in flight depends on it.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.is_moving() || self.replicas.iter().any(|it| it.state == ReplicaState::Loading)
    }

    /// Whether the backing has the object's value, so that no replica is needed.
    #[inline]
    pub(super) fn is_backed(&self) -> bool {
        match self.backing {
            BackingKind::None => false,
            BackingKind::Zeros | BackingKind::Loader | BackingKind::File => {
                self.version == UNWRITTEN
            }
            BackingKind::Scratch => true,
        }
    }

    /// Whether the object is all zeros, so that a device clears it instead of uploading it.
    pub(super) fn is_zeros(&self) -> bool {
        matches!(self.backing, BackingKind::Zeros | BackingKind::Scratch)
            && self.version == UNWRITTEN
    }

    /// Whether the replica can go without being saved.
    #[inline]
    pub(super) fn is_clean(&self, replica: &Replica<M>) -> bool {
        let lowest = self.lowest().unwrap_or(Tier::Disk);
        let stands_in = |other: &Replica<M>| {
            other.serial != replica.serial
                && other.state == ReplicaState::Ready
                && other.tier.kind() <= lowest
                && !other.memory.is_lost()
        };
        !self.is_current(replica)
            || (self.is_backed() && lowest == Tier::Disk)
            || self.current().any(stands_in)
    }

    /// The file that was written under its key, if it has not changed since.
    pub(crate) fn flushed(&self) -> Option<&M> {
        self.current().map(|replica| &replica.memory).find(|memory| memory.has_key())
    }

    #[cold]
    pub(crate) fn error(&self, kind: ErrorKind, reason: &str) -> Error {
        Error::new(kind, format!("object {} {reason}", self.number))
    }
}
