//! One object, and its replicas.

use std::num::NonZeroU64;

use custrata_driver::{Error, ErrorKind};

use super::packing::Packing;
use super::policy::{Hint, Priority};
use super::replicas::Replicas;
use super::{Member, Memory, NO_TICKET, Place, Ticket, TierId};
use crate::{ElementType, Tier};

/// The version that an object's backing has.
pub(super) const UNWRITTEN: u64 = 0;
/// The version of a replica that was made to be overwritten, and never held the object.
pub(super) const BLANK: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplicaState {
    /// Its room is taken, and a transfer is filling it.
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

/// Where the bytes of an object that was never written can be had again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum BackingKind {
    /// Nowhere: its first holder fills it.
    #[default]
    None,
    Zeros,
    /// Zeros, also in place of what was written.
    Scratch,
    Loader,
    /// A range of a user's file.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wanted {
    Shared,
    Unique,
    Overwriting,
}

/// Tells an object's replicas apart.
pub(crate) type Serial = u32;

/// One copy of an object. It is current if its version is the object's.
#[derive(Debug)]
pub(crate) struct Replica<M> {
    pub(crate) tier: TierId,
    pub(crate) memory: M,
    pub(super) state: ReplicaState,
    pub(super) version: u64,
    pub(super) encoding: Encoding,
    /// What it takes of its tier.
    pub(crate) bytes: usize,
    pub(super) serial: Serial,
    /// It was current when the requests up to this one had arrived. They may read it, so that a
    /// graph that is replayed without pause cannot starve them.
    pub(super) current_for: Ticket,
    /// The graph replays that its version accounts for.
    pub(crate) replays: u64,
    /// The guards that lend it.
    pub(super) holds: usize,
    /// Its device also has the object packed.
    pub(super) is_decoded: bool,
    /// Fetched, which counted as a miss, and not used since.
    pub(super) is_fresh: bool,
    /// The table will hear when graphs release it.
    pub(super) is_watched: bool,
}

impl<M> Replica<M> {
    /// Whether its tier's policy knows it.
    #[inline]
    pub(super) fn is_listed(&self) -> bool {
        matches!(self.state, ReplicaState::Ready | ReplicaState::Evicting)
    }
}

/// A write that another library may have made to a replica.
pub(crate) type Suspicion<M> = (Serial, <M as Memory>::Check);

#[derive(Default)]
pub(crate) struct Entry<M: Memory> {
    /// Never repeats, as an id does.
    pub(crate) number: u64,
    pub(crate) bytes: usize,
    /// More than `bytes` where the device pads it.
    pub(crate) device_bytes: usize,
    /// The encoding on a device. Below, it is always bytes.
    pub(crate) encoding: Encoding,
    pub(crate) backing: BackingKind,
    /// Its backing has been read before.
    pub(super) was_loaded: bool,
    pub(crate) element_type: Option<ElementType>,
    pub(crate) recipe: M::Recipe,

    pub(super) replicas: Replicas<Replica<M>>,
    pub(super) next_serial: Serial,
    pub(super) version: u64,
    /// Until these are settled, no replica's version can be trusted.
    #[expect(clippy::box_collection, reason = "it is rare, and entries are many")]
    pub(super) suspicions: Option<Box<Vec<Suspicion<M>>>>,
    /// A replica was written after another had replaced it, and nobody has been told.
    pub(super) has_lost_write: bool,
    pub(super) was_discarded: bool,

    pub(super) readers: usize,
    pub(super) has_writer: bool,
    /// The operations in flight that may change its replicas, other than a flush.
    pub(super) moves: u32,
    /// The request that is fetching it, or making room to.
    pub(super) fetcher: Option<NonZeroU64>,
    /// Its last handle went while it was busy.
    pub(super) is_orphan: bool,
    /// How the request that is being planned wants it, which spares searching a large set.
    pub(super) wanted: Option<Wanted>,
    /// The plan that is being made has picked it as a victim in this tier.
    pub(super) victim_in: Option<TierId>,
    pub(super) packing: Packing,

    pub(super) next_use: Hint,
    pub(super) priority: Priority,
    pub(super) pins: usize,
    pub(super) lowest: Option<Tier>,
    pub(crate) is_immutable: bool,
}

impl<M: Memory> Entry<M> {
    pub(crate) fn new(bytes: usize, backing: BackingKind, recipe: M::Recipe) -> Self {
        Self { bytes, device_bytes: bytes, backing, recipe, ..Self::default() }
    }

    pub(super) fn bytes_in(&self, tier: TierId) -> usize {
        if tier.is_device() { self.device_bytes } else { self.bytes }
    }

    pub(super) fn encoding_in(&self, tier: TierId) -> Encoding {
        if tier.is_device() { self.encoding } else { Encoding::Bytes }
    }

    /// Adds a loading replica, whose room has been taken.
    pub(super) fn add_replica(
        &mut self,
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
        self.replicas.push(Replica {
            tier,
            memory: M::default(),
            state: ReplicaState::Loading,
            version,
            encoding,
            bytes,
            serial,
            current_for,
            replays: 0,
            holds: 0,
            is_decoded: false,
            is_fresh: false,
            is_watched: false,
        });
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
    pub(super) fn listed_in(&self, tier: TierId) -> Option<&Replica<M>> {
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

    /// The replica that a guard at `place` would overwrite, for want of a resident one.
    pub(super) fn blank(&self, place: Place) -> Option<&Replica<M>> {
        let is_blank = |it: &&Replica<M>| it.version == BLANK && it.state == ReplicaState::Ready;
        self.replicas.iter().filter(is_blank).find(|replica| place.includes(replica.tier))
    }

    /// The replica that is cheapest to copy, sparing the link and any faulted device.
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

    /// Takes note of what graphs have written. Call it before relying on any version.
    #[inline]
    pub(crate) fn observe(&mut self) {
        for replica in self.replicas.iter_mut().filter(|replica| replica.tier.is_device()) {
            let replays = replica.memory.replays();
            if replays != replica.replays {
                self.version += 1;
                self.packing.note_write();
                (replica.replays, replica.version) = (replays, self.version);
            }
        }
    }

    /// A value can change through `&self`, and nothing shows whether it has.
    #[inline]
    pub(super) fn changes_when_shared(&self) -> bool {
        self.encoding == Encoding::Value && !self.is_immutable
    }

    /// The commonest case of a resident member, found with the least work: a buffer that is read.
    #[inline]
    pub(super) fn is_plain_hit(&mut self, member: Member, place: Place) -> bool {
        self.observe();
        let is_in_doubt = self.has_lost_write || self.suspicions.is_some();
        !(member.is_unique || self.has_writer || is_in_doubt || self.changes_when_shared())
            && self.resident(place, NO_TICKET).is_some()
    }

    /// Whether its guards keep this one out.
    #[inline]
    pub(super) fn excludes(&self, member: Member) -> bool {
        self.has_writer || (member.is_unique && self.readers > 0)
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

    /// Whether it can do without any replica.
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

    /// Whether a device clears it instead of uploading it.
    pub(super) fn is_zeros(&self) -> bool {
        matches!(self.backing, BackingKind::Zeros | BackingKind::Scratch)
            && self.version == UNWRITTEN
    }

    /// Whether the replica can go without being saved.
    pub(super) fn is_clean(&self, replica: &Replica<M>) -> bool {
        let lowest = self.lowest.unwrap_or(Tier::Disk);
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
