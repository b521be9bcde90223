//! Requests, and what the table answers to them.

use std::collections::{BTreeMap, BTreeSet};

use custrata_driver::Error;
use smallvec::SmallVec;

use super::barrier::Barrier;
use super::member::Members;
use super::op::{Failure, Op};
use super::packing_state::Stage;
use super::policy::Id;
use super::wait::{Blocker, Refusal, Wait};
use super::{Memory, Place, TierId};
use crate::Tier;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// The members are at `place`, and free to be locked. On their way from the disk they displace
    /// from host memory only what is not expected within `reuse` accesses.
    Acquire { place: Place, reuse: u64 },
    /// The members are on the device.
    Prefetch(Prefetch),
    /// The tier has capacity for the member.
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
pub(crate) enum WaitPolicy {
    Nothing,
    /// Its turn, transfers, and the holders of its objects.
    Locks,
    /// Also capacity that guards hold.
    Capacity,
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
    pub(super) wait_policy: WaitPolicy,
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
    /// There is no capacity for both forms of a packed member, so only the raw form comes to the
    /// device.
    pub(super) wants_only_raw: bool,
    /// Its last plan found too little capacity, even if that plan started operations.
    pub(super) lacks_capacity: bool,

    /// The members that it has marked as being fetched.
    pub(super) fetching: Vec<Id>,
    /// The free capacity that is kept for it while it runs.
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
    pub(super) fn new(
        goal: Goal,
        members: Members,
        wait_policy: WaitPolicy,
        barrier: Barrier,
    ) -> Self {
        Self {
            goal,
            members,
            wait_policy,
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
            wants_only_raw: false,
            lacks_capacity: false,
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
