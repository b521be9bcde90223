//! Requests, and what the table answers to them.

use std::collections::{BTreeMap, BTreeSet};

use custrata_driver::Error;
use smallvec::SmallVec;

use super::entry::Wanted;
use super::packing::Stage;
use super::policy::Id;
use super::queues::{Barrier, Blocker};
use super::{
    BulkUpload, Measure, Memory, Outlook, Place, Recode, Route, Serial, Shortage, Source,
    Suspicion, TierId,
};
use crate::Tier;

/// A request's place in the order of arrival, from 1.
pub(crate) type Ticket = u64;
/// The ticket of a hit, which counts as later than every request.
pub(crate) const NO_TICKET: Ticket = Ticket::MAX;

/// A reuse distance at which anything may be evicted.
pub(crate) const ANY_DISTANCE: u64 = 0;
/// A reuse distance at which only replicas that are not worth keeping may be evicted.
pub(super) const NEVER_REUSED: u64 = u64::MAX;

/// One object of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub(crate) id: Id,
    pub(crate) is_unique: bool,
    /// Its holder replaces all of it, so its value need not be fetched.
    pub(crate) overwrites: bool,
}

impl Member {
    #[inline]
    pub(crate) fn new(id: Id, is_unique: bool) -> Self {
        Self { id, is_unique, overwrites: false }
    }

    #[inline]
    pub(super) fn wanted(self) -> Wanted {
        match (self.overwrites, self.is_unique) {
            (true, _) => Wanted::Overwriting,
            (_, true) => Wanted::Unique,
            _ => Wanted::Shared,
        }
    }
}

/// Sorted, and each object once.
pub(crate) type Members = SmallVec<[Member; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// The members are at `place`, and free to be locked. On their way from the disk they displace
    /// from host memory only what is not expected within `reuse` accesses.
    Acquire { place: Place, reuse: u64 },
    /// The members are on the device.
    Prefetch(Prefetch),
    /// The tier has room for the member.
    Adopt(TierId),
    /// The member is on no device, and in no tier above this one.
    Evict(Option<Tier>),
    /// Each member's key holds it. Unless `is_forced`, a file that was flushed earlier will do.
    Flush { is_forced: bool },
    /// Some of the tier's memory has gone back to its pool.
    Reclaim { tier: TierId, bytes: usize },
    /// The tier is within its soft limit.
    Trim(TierId),
    /// The members, which are on this device, are packed if that can be done.
    Pack(TierId),
}

impl Goal {
    /// The device that the members are wanted on.
    #[inline]
    pub(super) fn device(&self) -> Option<TierId> {
        match *self {
            Self::Acquire { place: Place::Device(tier), .. }
            | Self::Prefetch(Prefetch { tier, .. })
            | Self::Pack(tier) => Some(tier),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Prefetch {
    pub(crate) tier: TierId,
    /// Accesses until the last member is needed. Nothing that is needed sooner makes way.
    pub(crate) needed_in: u64,
    /// Accesses from that use to the next.
    pub(crate) reuse: u64,
    /// For a scan, the count of accesses at its first step.
    pub(crate) scanning_since: Option<u64>,
    /// Whether to decode packed members too. Left packed, they take less of the budget.
    pub(crate) decodes: bool,
}

/// What a request will wait for. Each kind includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Patience {
    Nothing,
    /// Its turn, transfers, and the holders of its objects.
    Locks,
    /// Also capacity that guards hold.
    Room,
}

/// Why a request cannot go on.
#[derive(Clone, Debug)]
pub(crate) enum Wait {
    /// A guard holds the object.
    Held(Member),
    /// Another request is moving the object.
    Moving(Member),
    /// An earlier request waits for the object.
    Behind(Member),
    /// An earlier request waits for room there.
    Turn(Place),
    Room(Shortage),
}

impl Wait {
    /// Whether only an earlier request is in the way.
    pub(crate) fn is_for_turn(&self) -> bool {
        matches!(
            self,
            Self::Behind(_) | Self::Turn(_) | Self::Room(Shortage { outlook: Outlook::Behind, .. })
        )
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Refusal {
    /// The request would have to wait for something that its policy does not wait for.
    Blocked(Wait),
    Failed(Error),
}

/// What the engine has to do for a request.
pub(crate) enum Step<M: Memory> {
    /// Its goal holds for as long as the table stays locked.
    Ready,
    Refused(Refusal),
    /// Run these, commit each, and advance the request after the last.
    Start(Vec<Op<M>>),
    /// Nothing: it sleeps, or has operations in flight.
    Pending,
}

/// Work that is done outside the lock.
pub(crate) enum Op<M: Memory> {
    Copy(Transfer),
    Upload(Box<BulkUpload<M>>),
    Free(Garbage<M>),
    /// Find out whether these writes were made.
    Verify(Id, Vec<Suspicion<M>>),
    /// Find out how well this replica on a device packs.
    Measure(Id, Serial),
    /// Copy this packed replica from its device to a host buffer, which then takes the place of its
    /// memory. It still counts on the device, and goes when it is decoded there.
    SwapOut(Id, Serial),
}

/// A copy that makes one replica.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) id: Id,
    pub(crate) from: Source,
    pub(crate) source: Option<Serial>,
    pub(crate) to: TierId,
    pub(crate) target: Serial,
    /// The target's size.
    pub(crate) bytes: usize,
    /// Whether the target is packed.
    pub(crate) is_packed: bool,
    pub(crate) recode: Option<Recode>,
    pub(crate) route: Route,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Brings a member nearer.
    Fetch,
    /// Moves a member down.
    Save,
    /// Saves the object so that this replica can go.
    Evict(Serial),
    Flush,
    /// Encodes a member on its device.
    Pack,
    /// Saves a member that has just been encoded, in place of a raw copy.
    Repack,
}

/// Memory that has left the table, and counts against its tier until it is freed.
#[derive(Debug)]
pub(crate) struct Garbage<M> {
    pub(crate) tier: TierId,
    pub(crate) bytes: usize,
    pub(crate) memory: M,
    /// The plan's uploads have taken over its share of the budget, and must wait for its last uses. `bytes` is the rest of that share.
    pub(crate) is_handed_over: bool,
}

/// Why a transfer failed, as the step that failed knows it.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The tier's pool, or the disk, has no room now.
    Full(TierId, Error),
    /// The tier's pool could not hold the object even if it were empty.
    TooLarge(TierId, Error),
    /// The tier cannot be written.
    Unusable(TierId, Error),
    /// The object could not be read, saved or rebuilt.
    Object(Error),
    /// A graph turned out to hold the source.
    InGraph(Error),
}

/// An operation that has ended.
pub(crate) enum Outcome<M: Memory> {
    Copied(Transfer, Result<M, Failure>),
    /// The failure is that of the uploads from this index on.
    Uploaded(Box<BulkUpload<M>>, Result<(), (usize, Failure)>),
    Freed(TierId, usize),
    /// Each check, and whether it found a write.
    Verified(Id, Vec<(Suspicion<M>, bool)>),
    Measured(Id, Measure),
    SwappedOut(Id, Serial, Result<M, Error>),
}

/// A tier that has refused a request's transfer.
#[derive(Debug)]
pub(super) struct TierFailure {
    pub(super) tier: TierId,
    /// Smaller transfers may still work.
    pub(super) bytes: usize,
    /// The tier's count of frees before the transfer.
    pub(super) frees: u64,
    pub(super) failure: Failure,
}

#[derive(Clone, Debug, Default)]
pub(super) enum Status {
    /// It is about to be planned.
    #[default]
    New,
    /// This many operations are in flight. It is planned again when none is left.
    Running(usize),
    Asleep(Blocker, Wait),
    /// Its owner has been told that its goal holds.
    Ready,
    Refused(Refusal),
}

#[derive(Debug)]
pub(super) struct Request {
    pub(super) goal: Goal,
    pub(super) members: Members,
    pub(super) patience: Patience,
    pub(super) status: Status,
    pub(super) barrier: Barrier,
    /// The table's count of accesses at its arrival.
    pub(super) arrival: u64,
    pub(super) has_waited: bool,
    /// It has let an earlier request go first.
    pub(super) has_queued: bool,
    /// It may pass the barrier on its place.
    pub(super) has_free_pass: bool,
    /// Its time is up, and it passes earlier requests if it can.
    pub(super) may_pass: bool,
    /// It is among those that are planned again from time to time.
    pub(super) is_polling: bool,
    /// It has no owner, and ends with its operations.
    pub(super) is_cancelled: bool,
    /// Its reclaim has freed something.
    pub(super) is_done: bool,
    /// The members that its flush has written.
    pub(super) flushed: BTreeSet<Id>,
    /// The members that it has begun to pack.
    pub(super) stages: BTreeMap<Id, Stage>,
    /// There is no capacity for both forms of a packed member, so only the raw form comes to the device.
    pub(super) is_cramped: bool,
    /// Its last plan found too little capacity, even if that plan started operations.
    pub(super) lacks_room: bool,

    /// The members that it has marked as being fetched.
    pub(super) fetching: Vec<Id>,
    /// The free room that is kept for it while it runs.
    pub(super) reserved: SmallVec<[(TierId, usize); 2]>,
    /// Each tier's count of frees when it last began to run.
    pub(super) frees: SmallVec<[u64; 4]>,
    pub(super) failed_tiers: Vec<TierFailure>,
    /// By the objects' numbers.
    pub(super) failed_objects: BTreeMap<u64, Error>,
    /// How many failed objects are plain bytes. Their failures usually have a common cause.
    pub(super) failed_buffers: usize,
}

impl Request {
    pub(super) fn new(goal: Goal, members: Members, patience: Patience, barrier: Barrier) -> Self {
        Self {
            goal,
            members,
            patience,
            status: Status::New,
            barrier,
            arrival: 0,
            has_waited: false,
            has_queued: false,
            has_free_pass: false,
            may_pass: false,
            is_polling: false,
            is_cancelled: false,
            is_done: false,
            flushed: BTreeSet::new(),
            stages: BTreeMap::new(),
            is_cramped: false,
            lacks_room: false,
            fetching: Vec::new(),
            reserved: SmallVec::new(),
            frees: SmallVec::new(),
            failed_tiers: Vec::new(),
            failed_objects: BTreeMap::new(),
            failed_buffers: 0,
        }
    }

    pub(super) fn has_member(&self, id: Id) -> bool {
        self.members.binary_search_by_key(&id, |member| member.id).is_ok()
    }

    /// Reserves free capacity for the request until it is next planned.
    pub(super) fn reserve(&mut self, tier: TierId, bytes: usize) {
        match self.reserved.iter_mut().find(|(reserved, _)| *reserved == tier) {
            Some((_, reserved)) => *reserved += bytes,
            None => self.reserved.push((tier, bytes)),
        }
    }

    /// Lets the next plan try the pools again that were full.
    pub(super) fn forget_full(&mut self, chosen: impl Fn(TierId) -> bool) {
        self.failed_tiers
            .retain(|it| !(matches!(it.failure, Failure::Full(..)) && chosen(it.tier)));
    }
}
