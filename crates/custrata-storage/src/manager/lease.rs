//! Acquiring and releasing.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use custrata_driver::plumbing::sync::{Instant, thread};
use custrata_driver::plumbing::{Access, Pending};
use custrata_driver::{Context, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::evict::ANYTHING;
use super::turn::Standing;
use super::{
    DISK, Detached, HOST, Handle, LevelId, Locked, Manager, Outcome, PINNED, Patience, State,
};
use crate::policy::{Hint, Id};
use crate::transfer::Data;

/// How often an acquire with a timeout asks whether the GPU is done.
const POLL: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device(LevelId),
    /// Pinned or pageable memory.
    Host,
}

/// One object of a request.
#[derive(Clone, Copy)]
pub struct Want<'a> {
    pub(crate) handle: &'a Arc<Handle>,
    pub(crate) is_unique: bool,
}

/// What a scan knows of the use after this one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reuse {
    pub(crate) in_accesses: u64,
    pub(crate) keep_on_device: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) wants: &'a [Want<'a>],
    /// `None` for the host.
    pub(crate) device: Option<&'a Context>,
    pub(crate) reuse: Option<Reuse>,
}

/// A hold on one copy of an object, which stays where it is meanwhile.
pub struct Lease {
    handle: Arc<Handle>,
    pub(crate) data: Data,
    level: LevelId,
    is_unique: bool,
    /// Evictions are likely, and will want to wait for just this holder's work.
    marks_its_work: bool,
    pub(crate) was_discarded: bool,
}

pub(crate) type Leases = SmallVec<[Lease; 1]>;

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        let (manager, id) = (&self.handle.manager, self.handle.id);
        if self.marks_its_work && manager.driver.is_usable() {
            // Without the event, only overlap is lost.
            _ = self.data.conflicts(Access::Write).mark();
        }
        // The table's count must be the last, or an eviction would free nothing.
        drop(mem::take(&mut self.data));
        let Ok(mut state) = manager.lock() else { return };
        let entry = &mut state[id];
        entry.at_mut(self.level).into_iter().for_each(|copy| copy.holds -= 1);
        match self.is_unique {
            true => entry.has_writer = false,
            false => entry.readers -= 1,
        }
        state.let_go(id, self.level);
    }
}

impl Lease {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.handle.len
    }

    pub(crate) fn level(&self) -> LevelId {
        self.level
    }

    fn access(&self) -> Access {
        if self.is_unique { Access::Write } else { Access::Read }
    }

    /// The GPU work that the host has to wait for before it uses these.
    pub(crate) fn pending(leases: &[Self]) -> Pending {
        leases.iter().flat_map(|lease| lease.data.conflicts(lease.access())).collect()
    }
}

impl Want<'_> {
    #[inline]
    fn id(&self) -> Id {
        self.handle.id
    }
}

impl fmt::Debug for Want<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Want").field("is_unique", &self.is_unique).finish_non_exhaustive()
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.is_unique { "unique" } else { "shared" };
        write!(f, "{access} in {} memory", super::tier_of(self.level))
    }
}

impl Manager {
    /// For any patience but a future's.
    #[inline]
    pub(crate) fn acquire(
        self: &Arc<Self>,
        request: Request,
        patience: Patience,
    ) -> Result<Leases> {
        let Outcome::Done(leases) = self.claim(request, patience)? else {
            unreachable!("only a future's request is put off");
        };
        match request.device {
            Some(_) => Ok(leases),
            None => self.open_on_host(leases, patience),
        }
    }

    /// Leases on the host are of use only after [`Self::open_on_host`], and a worker's on a device
    /// only after [`Self::open`].
    #[inline]
    pub(crate) fn claim(
        self: &Arc<Self>,
        Request { wants, device, reuse }: Request,
        patience: Patience,
    ) -> Result<Outcome<Leases>> {
        let ids = self.distinct_ids(wants)?;
        let mut state = self.lock()?;
        let level = device.map(|context| state.level_of(context)).transpose()?;
        let place = level.map_or(Place::Host, Place::Device);
        let cache_horizon = reuse.map_or(ANYTHING, |reuse| reuse.in_accesses);
        let outcome = state.pursue(
            level.unwrap_or(PINNED),
            patience,
            |state| state.standing(wants, place),
            |state| state.fetch(&ids, place, ANYTHING, cache_horizon),
        )?;
        if let Outcome::PutOff(releases) = outcome {
            return Ok(Outcome::PutOff(releases));
        }
        let mut leases = Leases::new();
        wants.iter().for_each(|want| leases.push(state.grant(want, place, reuse)));
        // A worker's future may yet be dropped, which must change nothing.
        if device.is_some() && patience != Patience::Worker {
            state.begin_writes(&leases);
        }
        Ok(Outcome::Done(leases))
    }

    #[inline]
    fn distinct_ids(self: &Arc<Self>, wants: &[Want]) -> Result<SmallVec<[Id; 4]>> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        if !wants.iter().all(|want| Arc::ptr_eq(&want.handle.manager, self)) {
            return invalid("an object belongs to another storage; ask that one for it");
        }
        if let [only] = wants {
            return Ok(SmallVec::from_slice(&[only.id()]));
        }
        let mut sorted: Vec<_> = wants.iter().map(|want| (want.id(), want.is_unique)).collect();
        sorted.sort_unstable();
        if sorted.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[1].1) {
            return invalid("a working set names an object twice, once as unique; name it once");
        }
        sorted.dedup();
        Ok(sorted.into_iter().map(|(id, _)| id).collect())
    }

    /// Waits for the GPU's work on the copies.
    pub(crate) fn open_on_host(
        self: &Arc<Self>,
        leases: Leases,
        patience: Patience,
    ) -> Result<Leases> {
        let limit = match patience {
            Patience::None => Some((Instant::now(), ErrorKind::Busy)),
            Patience::Until(deadline) => deadline.map(|deadline| (deadline, ErrorKind::TimedOut)),
            _ => None,
        };
        // A failed query is left to the wait, which knows which failures matter.
        while let Some((deadline, kind)) = limit
            && matches!(Lease::pending(&leases).is_done(), Ok(false))
        {
            if Instant::now() >= deadline {
                return Err(Error::new(kind, "the GPU still has work on the object; wait for it"));
            }
            thread::sleep(POLL);
        }
        leases.iter().try_for_each(|lease| lease.data.wait(lease.access()))?;
        self.open(leases)
    }

    /// The last step before leases become guards.
    pub(crate) fn open(self: &Arc<Self>, leases: Leases) -> Result<Leases> {
        if leases.iter().any(|lease| lease.is_unique) {
            self.lock()?.begin_writes(&leases);
        }
        Ok(leases)
    }
}

impl State {
    /// The level of the object's copy at `place`.
    #[inline]
    pub(super) fn copy_for(&self, id: Id, place: Place) -> Option<LevelId> {
        let has = |&level: &LevelId| self[id].at(level).is_some();
        match place {
            Place::Device(level) => Some(level).filter(has),
            Place::Host => [PINNED, HOST].into_iter().find(has),
        }
    }

    #[inline]
    fn standing(&self, wants: &[Want], place: Place) -> Result<Standing> {
        let mut standing = Standing::Met;
        for want in wants {
            let (entry, here) = (&self[want.id()], self.copy_for(want.id(), place));
            if want.is_unique {
                self.check_writable(want.id(), here)?;
            }
            let is_outdated = entry.replayed().is_some_and(|current| Some(current) != here);
            if entry.has_writer || (want.is_unique && entry.readers > 0) {
                return Ok(Standing::Held(want.id()));
            } else if entry.is_moving {
                standing = Standing::InTransit;
            } else if (here.is_none() || is_outdated) && matches!(standing, Standing::Met) {
                standing = Standing::NeedsMoves;
            }
        }
        let is_stuck = |id: &Id| self[*id].has_outdated_holder();
        Ok(match standing {
            Standing::NeedsMoves => {
                wants.iter().map(Want::id).find(is_stuck).map_or(standing, Standing::Held)
            }
            _ => standing,
        })
    }

    #[inline]
    fn check_writable(&self, id: Id, here: Option<LevelId>) -> Result<()> {
        let entry = &self[id];
        let (kind, reason) = if entry.is_immutable {
            (ErrorKind::NotAllowed, "is immutable; write to a copy of it")
        } else if entry.copies.iter().any(|copy| Some(copy.level) != here && copy.is_in_graph()) {
            (ErrorKind::Busy, "is held on a device by a graph; write it there, or drop the graph")
        } else {
            return Ok(());
        };
        Err(Error::new(kind, format!("object {} {reason}", entry.number)))
    }

    #[inline]
    fn grant(&mut self, want: &Want, place: Place, reuse: Option<Reuse>) -> Lease {
        let (id, is_unique) = (want.id(), want.is_unique);
        self.now += 1;
        let level = self.copy_for(id, place);
        let entry = &mut self.entries[id as usize];
        entry.stamp = self.now;
        entry.has_writer = is_unique;
        entry.readers += usize::from(!is_unique);
        let next_use = reuse.map_or(Hint::Unknown, |reuse| Hint::At(self.now + reuse.in_accesses));
        let had_hint = mem::replace(&mut entry.next_use, next_use) != Hint::Unknown;
        let was_discarded = entry.was_discarded;
        let Some(copy) = level.and_then(|level| entry.at_mut(level)) else {
            unreachable!("the request was met");
        };
        copy.holds += 1;
        let (level, data, books) = (copy.level, copy.data.clone(), &mut self.levels[copy.level]);
        books.holders += 1;
        if !mem::take(&mut copy.is_unclaimed) {
            books.stats.hits += 1;
            books.policy.touch(id, next_use, self.now);
        }
        let is_pressed = books.stats.evictions > 0 || self.total_bytes > books.soft_limit as u128;
        if had_hint || reuse.is_some() {
            self.rehint(id, reuse.map(|reuse| reuse.keep_on_device));
        }
        let (handle, marks_its_work) = (want.handle.clone(), level > DISK && is_pressed);
        Lease { handle, data, level, is_unique, marks_its_work, was_discarded }
    }

    /// Tells each level of the object's next use. If it is known whether the object stays on the
    /// device until then, the copies on the other side are spent.
    pub(super) fn rehint(&mut self, id: Id, keep_on_device: Option<bool>) {
        let entry = &self.entries[id as usize];
        for copy in &entry.copies {
            let is_spent = keep_on_device.is_some_and(|keep| keep != (copy.level > DISK));
            let hint = if is_spent { Hint::Spent } else { entry.next_use };
            self.levels[copy.level].policy.set_hint(id, hint);
        }
    }
}

impl Locked<'_> {
    /// Drops the other copies of the objects that are held uniquely. It may leave the lock.
    #[inline]
    fn begin_writes(&mut self, leases: &[Lease]) {
        let mut outdated = Detached::new();
        for lease in leases.iter().filter(|lease| lease.is_unique) {
            let entry = &mut self[lease.handle.id];
            (entry.is_written, entry.was_discarded) = (true, false);
            self.detach(lease.handle.id, |level| level != lease.level, &mut outdated);
        }
        self.discard(outdated);
    }

    /// A guard, a pin or a graph no longer holds the object. It may leave the lock.
    #[inline]
    pub(super) fn let_go(&mut self, id: Id, level: LevelId) {
        self.levels[level].holders -= 1;
        self.restore(id);
        self.trim_in_background();
        self.announce_release();
    }
}
