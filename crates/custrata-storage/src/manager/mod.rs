//! The table of objects, and every decision about them.
//!
//! All of it is behind one lock, which is never held across a driver call, a file operation or a
//! user's code. A thread that changes an object's copies first marks the object as moving; it
//! may then leave the lock, and others wait for the mark to go.
//!
//! Lock order: the state, then the workers' queue or a resource's record.

mod background;
mod control;
mod entry;
mod evict;
mod fetch;
mod lease;
mod level;
mod turn;
mod workers;

use std::collections::HashMap;
use std::mem;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use custrata_driver::plumbing::sync::{Condvar, Mutex, MutexGuard};
use custrata_driver::plumbing::{Access, Pending, Resource, require_usable};
use custrata_driver::{Context, Driver, Error, ErrorKind, Result};
use custrata_pool::Reclaim;

pub(crate) use self::background::Prefetch;
pub(crate) use self::entry::Entry;
use self::entry::Replica;
pub use self::lease::{Lease, Want};
pub(crate) use self::lease::{Leases, Place, Request, Reuse};
pub(crate) use self::level::{DISK, HOST, Level, LevelId, PINNED, tier_of};
pub(crate) use self::turn::{Outcome, Patience};
use self::turn::{Turns, within_a_move};
use self::workers::Workers;
use crate::error::contain_panic;
use crate::policy::Id;
use crate::transfer::{Data, Target, Transfers};

pub(crate) struct Manager {
    state: Mutex<State>,
    /// A holder or a mover has let go of something.
    changed: Condvar,
    pub(crate) transfers: Transfers,
    pub(crate) workers: Workers,
    pub(crate) driver: Driver,
}

#[derive(Default)]
pub(crate) struct State {
    entries: Vec<Entry>,
    vacant: Vec<Id>,
    pub(crate) levels: Vec<Level>,
    /// The policies' clock, which counts accesses.
    pub(crate) now: u64,
    /// The objects ever made.
    made: u64,
    /// The bytes of those that exist.
    total_bytes: u128,
    turns: Turns,
    /// How often a holder has let go, or room has been freed for good.
    pub(crate) releases: u64,
    /// Futures that wait for the next release.
    pub(crate) wakers: HashMap<u64, Waker>,
    /// The pools only have them weakly.
    reclaimers: Vec<Arc<dyn Reclaim>>,
}

impl Index<Id> for State {
    type Output = Entry;

    #[inline]
    fn index(&self, id: Id) -> &Entry {
        &self.entries[id as usize]
    }
}

impl IndexMut<Id> for State {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Entry {
        &mut self.entries[id as usize]
    }
}

/// The state, locked.
pub(crate) struct Locked<'a> {
    manager: &'a Arc<Manager>,
    state: MutexGuard<'a, State>,
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// Owns one entry of the table.
pub(crate) struct Handle {
    pub(crate) manager: Arc<Manager>,
    pub(crate) id: Id,
    /// A buffer's elements.
    pub(crate) len: usize,
    pub(crate) device_bytes: usize,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Ok(mut state) = self.manager.lock() else { return };
        match state[self.id].is_moving {
            true => state[self.id].is_orphan = true,
            false => state.remove(self.id),
        }
    }
}

/// Copies that are out of the table and still count against their budgets.
type Detached = Vec<(LevelId, usize, Data)>;

impl Manager {
    pub(crate) fn new(driver: &Driver, transfers: Transfers, levels: Vec<Level>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { levels, ..State::default() }),
            changed: Condvar::new(),
            transfers,
            workers: Workers::new(driver),
            driver: driver.clone(),
        })
    }

    /// Fails in a forked child, where the lock may be held for ever.
    #[inline]
    pub(crate) fn lock(self: &Arc<Self>) -> Result<Locked<'_>> {
        require_usable(self.driver.is_usable())?;
        Ok(Locked { manager: self, state: self.state.lock() })
    }

    pub(crate) fn create(self: &Arc<Self>, entry: Entry, len: usize) -> Result<Arc<Handle>> {
        let mut state = self.lock()?;
        let id = state.vacant.pop().unwrap_or(state.entries.len() as Id);
        if id == Id::MAX {
            let message = format!("a storage holds at most {id} objects; use larger parts");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        if id as usize == state.entries.len() {
            state.entries.push(Entry::default());
        }
        state.now += 1;
        state.made += 1;
        let device_bytes = entry.device_bytes;
        state.total_bytes += device_bytes as u128;
        state[id] = Entry { number: state.made, stamp: state.now, ..entry };
        Ok(Arc::new(Handle { manager: self.clone(), id, len, device_bytes }))
    }
}

impl State {
    pub(crate) fn objects(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    #[inline]
    pub(crate) fn level_of(&self, context: &Context) -> Result<LevelId> {
        let serves = |level: &Level| match &level.target {
            Target::Device(link) => link.context().device() == context.device(),
            _ => false,
        };
        self.levels.iter().position(serves).ok_or_else(|| {
            let message =
                format!("the storage has no budget on {:?}; use `add_device`", context.device());
            Error::new(ErrorKind::ContextMismatch, message)
        })
    }

    /// The level for a device's resource, which its streams must be able to copy.
    pub(crate) fn level_for(&self, resource: &Resource) -> Result<LevelId> {
        let level = self.level_of(resource.context())?;
        match &self.levels[level].target {
            Target::Device(link) => resource.check_reach(link.context()).map(|()| level),
            _ => Ok(level),
        }
    }

    /// Enters a copy whose room has been taken.
    fn install(&mut self, id: Id, level: LevelId, data: Data) {
        let entry = &mut self.entries[id as usize];
        let (bytes, policy) = (entry.bytes_at(level), &mut self.levels[level].policy);
        policy.admit(id, bytes, entry.priority, entry.next_use, self.now);
        entry.copies.push(Replica::new(level, data));
    }

    /// Takes the object's copies on the chosen levels out of the table.
    fn detach(&mut self, id: Id, chosen: impl Fn(LevelId) -> bool, into: &mut Detached) {
        let entry = &mut self.entries[id as usize];
        while let Some(place) = entry.copies.iter().position(|copy| chosen(copy.level)) {
            let Replica { level, data, .. } = entry.copies.swap_remove(place);
            self.levels[level].policy.remove(id);
            into.push((level, entry.bytes_at(level), data));
        }
    }

    /// Offers the object's copies for eviction again.
    #[inline]
    fn restore(&mut self, id: Id) {
        for copy in &self.entries[id as usize].copies {
            self.levels[copy.level].policy.restore(id);
        }
    }
}

impl Locked<'_> {
    /// Leaves the lock while `code` runs.
    fn outside<R>(&mut self, code: impl FnOnce(&Transfers) -> R) -> Result<R> {
        let transfers = &self.manager.transfers;
        MutexGuard::unlocked(&mut self.state, || contain_panic(|| code(transfers)))
    }

    /// Frees the copies, and only then their room. It leaves the lock meanwhile.
    fn discard(&mut self, copies: Detached) {
        if copies.is_empty() {
            return;
        }
        let rooms: Vec<(LevelId, usize, Pending)> = copies
            .iter()
            .map(|(level, bytes, data)| (*level, *bytes, data.conflicts(Access::Write)))
            .collect();
        self.turns.discarding += 1;
        if let Err(error) = within_a_move(|| self.outside(|_| drop(copies))) {
            tracing::error!(%error, "a stored object could not be dropped");
        }
        self.turns.discarding -= 1;
        for (level, bytes, pending) in rooms {
            self.levels[level].credit(bytes, pending);
        }
        self.manager.changed.notify_all();
    }

    fn remove(&mut self, id: Id) {
        let mut copies = Detached::new();
        self.detach(id, |_| true, &mut copies);
        self.levels.iter_mut().for_each(|level| level.policy.forget(id));
        let entry = mem::take(&mut self[id]);
        self.total_bytes -= entry.device_bytes as u128;
        self.vacant.push(id);
        self.discard(copies);
        self.announce_release();
        // A loader may own other objects.
        _ = self.outside(|_| drop(entry));
    }

    /// Ends the moves of these objects. It leaves the lock only if one has lost its last handle.
    fn settle(&mut self, ids: &[Id]) {
        let orphans: Vec<Id> = ids.iter().copied().filter(|&id| self[id].is_orphan).collect();
        for &id in ids {
            self[id].is_moving = self[id].is_orphan;
            self.restore(id);
        }
        self.manager.changed.notify_all();
        orphans.into_iter().for_each(|id| self.remove(id));
    }

    /// Wakes all that wait for a holder or for room. It may leave the lock.
    #[inline]
    fn announce_release(&mut self) {
        self.releases += 1;
        self.manager.changed.notify_all();
        if !self.wakers.is_empty() {
            let wakers = mem::take(&mut self.wakers);
            // One waker's panic must not leave the others asleep.
            let wake = |waker: Waker| _ = contain_panic(|| waker.wake());
            _ = self.outside(|_| wakers.into_values().for_each(wake));
        }
    }
}
