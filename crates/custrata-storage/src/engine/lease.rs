//! Acquiring and releasing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{fmt, mem};

use custrata_driver::plumbing::sync::{Instant, thread};
use custrata_driver::plumbing::{Access, Pending};
use custrata_driver::{Context, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::reentrancy::check_may_wait;
use super::{Data, Engine, EngineState, LockedState, ObjectHandle, Timeout};
use crate::core::{
    ANY_DISTANCE, Goal, Hold, Member, Members, NO_TICKET, Place, Reuse, Ticket, TierId,
};

/// How often an acquire with a timeout asks whether the GPU is done.
const POLL: Duration = Duration::from_micros(100);

/// One object of a request, and how it is wanted.
#[derive(Clone, Copy)]
pub struct AccessRequest<'a> {
    pub(crate) handle: &'a Arc<ObjectHandle>,
    pub(crate) member: Member,
    pub(crate) reuse: Option<Reuse>,
}

impl<'a> AccessRequest<'a> {
    #[inline]
    pub(crate) fn new(handle: &'a Arc<ObjectHandle>, is_unique: bool) -> Self {
        Self { handle, member: Member::new(handle.id, is_unique), reuse: None }
    }
}

pub(super) fn goal(wanted: &[AccessRequest], place: Place) -> Goal {
    let reuse = wanted.first().and_then(|first| first.reuse);
    Goal::Acquire { place, reuse: reuse.map_or(ANY_DISTANCE, |reuse| reuse.in_accesses) }
}

impl fmt::Debug for AccessRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AccessRequest").field("member", &self.member).finish_non_exhaustive()
    }
}

/// A hold on one replica of an object, which stays where it is meanwhile.
pub struct Lease {
    pub(crate) handle: Arc<ObjectHandle>,
    pub(crate) data: Data,
    hold: Hold,
    /// Evictions are likely. An event recorded at the release lets them wait for just this holder's
    /// work.
    records_event: bool,
    pub(crate) was_discarded: bool,
}

pub(crate) type Leases = SmallVec<[Lease; 1]>;

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        let engine = &self.handle.engine;
        if self.records_event && engine.driver.is_usable() {
            // Without the event, only overlap is lost.
            _ = self.data.resource().map(|resource| resource.uses_without_event().record_events());
        }
        // The table's reference must be the last, or an eviction would free nothing.
        drop(mem::take(&mut self.data));
        if let Ok(mut state) = engine.lock() {
            state.table.release(self.hold);
            if self.hold.tier == TierId::PINNED {
                state.deflate(self.hold.id);
            }
        }
    }
}

impl Lease {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.handle.len
    }

    pub(crate) fn tier(&self) -> TierId {
        self.hold.tier
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.hold.is_unique { "unique" } else { "shared" };
        write!(f, "{access} in {} memory", self.hold.tier.kind())
    }
}

pub(super) fn access(is_unique: bool) -> Access {
    if is_unique { Access::Write } else { Access::Read }
}

/// A number for the calling thread. It repeats only after 2^32 threads.
#[inline]
pub(super) fn this_thread() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    thread_local!(static NUMBER: u32 = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

impl Engine {
    /// Blocks the calling thread; on the host if there is no device.
    #[inline]
    pub(crate) fn acquire(
        self: &Arc<Self>,
        wanted: &[AccessRequest],
        device: Option<&Context>,
        timeout: Timeout,
    ) -> Result<Leases> {
        let began = matches!(timeout, Timeout::After(_)).then(Instant::now);
        let (mut state, place, ticket) = self.make_ready(wanted, device, timeout)?;
        let leases = state.lend(wanted, place, ticket);
        state.pack_due(place, timeout == Timeout::Never);
        drop(state);
        match (place, timeout) {
            (Place::Device(_), _) => return Ok(leases),
            (_, Timeout::Now) => poll_gpu(&leases, ErrorKind::Busy, || true)?,
            (_, Timeout::After(most)) => {
                let is_late = || began.is_some_and(|began| began.elapsed() >= most);
                poll_gpu(&leases, ErrorKind::TimedOut, is_late)?;
            }
            (_, Timeout::Never) => {}
        }
        self.open_on_host(leases)
    }

    /// Acquires one object on a device. Moving its lease through a list would cost a fifth more.
    #[inline]
    pub(crate) fn acquire_one(
        self: &Arc<Self>,
        wanted: AccessRequest,
        device: &Context,
    ) -> Result<Lease> {
        let (mut state, place, ticket) =
            self.make_ready(&[wanted], Some(device), Timeout::Never)?;
        state.table.begin_grant(ticket, place, 1);
        let lease = state.lend_one(&wanted, place, ticket);
        if ticket != NO_TICKET {
            state.end(ticket);
        }
        state.pack_due(place, true);
        drop(state);
        Ok(lease)
    }

    /// Blocks until the objects can be lent. A hit has no ticket.
    #[inline(always)]
    fn make_ready(
        self: &Arc<Self>,
        wanted: &[AccessRequest],
        device: Option<&Context>,
        timeout: Timeout,
    ) -> Result<(LockedState<'_>, Place, Ticket)> {
        let members = self.members(wanted)?;
        let mut state = self.lock()?;
        let place = state.place_of(device)?;
        check_may_wait()?;
        let ticket = match state.table.is_hit(&members, place)? {
            true => NO_TICKET,
            false if timeout == Timeout::Now => {
                state.try_to_acquire(goal(wanted, place), members)?
            }
            false => state.block_to_acquire(goal(wanted, place), members, timeout)?,
        };
        Ok((state, place, ticket))
    }

    #[inline]
    pub(super) fn members(self: &Arc<Self>, wanted: &[AccessRequest]) -> Result<Members> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        if !wanted.iter().all(|one| Arc::ptr_eq(&one.handle.engine, self)) {
            return invalid("an object belongs to another storage; ask that one for it");
        }
        if let [only] = wanted {
            return Ok(SmallVec::from_buf_and_len([only.member; 2], 1));
        }
        let mut members = Members::from_iter(wanted.iter().map(|one| one.member));
        members.sort_unstable_by_key(|member| member.id);
        let conflict =
            |[one, other]: &[Member; 2]| one.id == other.id && (one.is_unique || other.is_unique);
        if members.array_windows().any(conflict) {
            return invalid("a working set names an object twice, once as unique; name it once");
        }
        members.dedup();
        Ok(members)
    }

    /// Waits for the GPU's work on the replicas. Until then a writer has changed nothing.
    pub(super) fn open_on_host(self: &Arc<Self>, leases: Leases) -> Result<Leases> {
        leases.iter().try_for_each(|lease| lease.data.wait(access(lease.hold.is_unique)))?;
        if leases.iter().any(|lease| lease.hold.is_unique) {
            let mut state = self.lock()?;
            leases.iter().for_each(|lease| state.table.open(lease.hold));
        }
        Ok(leases)
    }
}

/// Fails with `kind` if the GPU has work on the replicas when it `is_late`.
fn poll_gpu(leases: &[Lease], kind: ErrorKind, is_late: impl Fn() -> bool) -> Result<()> {
    let conflicts = |lease: &Lease| lease.data.conflicts(access(lease.hold.is_unique));
    let pending: Pending = leases.iter().flat_map(conflicts).collect();
    // A failed query is left to the wait, which knows which failures matter.
    while matches!(pending.is_done(), Ok(false)) {
        if is_late() {
            return Err(Error::new(kind, "the GPU still has work on the object; wait for it"));
        }
        thread::sleep(POLL);
    }
    Ok(())
}

impl EngineState {
    /// Grants a hit, or grants and ends a request that is ready. Leases on the host are of use only
    /// after [`Engine::open_on_host`].
    #[inline]
    pub(super) fn lend(
        &mut self,
        wanted: &[AccessRequest],
        place: Place,
        ticket: Ticket,
    ) -> Leases {
        self.table.begin_grant(ticket, place, wanted.len());
        let leases = match wanted {
            [only] => Leases::from_buf([self.lend_one(only, place, ticket)]),
            _ => Vec::from_iter(wanted.iter().map(|one| self.lend_one(one, place, ticket))).into(),
        };
        if ticket != NO_TICKET {
            self.end(ticket);
        }
        leases
    }

    #[inline(always)]
    fn lend_one(&mut self, one: &AccessRequest, place: Place, ticket: Ticket) -> Lease {
        if place == Place::Host {
            self.inflate(one.member.id);
        }
        let (hold, data) = self.table.grant(one.member, place, ticket, one.reuse);
        let was_discarded = self.table.was_discarded(hold.id);
        if hold.is_unique {
            self.table[hold.id].writer_thread = this_thread();
        }
        if place != Place::Host {
            self.table.open(hold);
        }
        let records_event = hold.tier.is_device() && self.table.is_under_pressure(hold.tier);
        Lease { handle: one.handle.clone(), data, hold, records_event, was_discarded }
    }
}
