//! Making room. Everything here is a mover's work, and may leave the lock.

use std::sync::Arc;

use custrata_driver::plumbing::Pending;
use custrata_driver::{Error, ErrorKind, Result};

use super::entry::writing_replays;
use super::{DISK, Detached, HOST, LevelId, Locked, PINNED, tier_of};
use crate::policy::{Hint, Id};
use crate::transfer::Origin;
use crate::{NoRoom, Tier};

/// A horizon at which anything may be evicted.
pub(super) const ANYTHING: u64 = 0;
/// A horizon at which only copies that are not worth keeping may be.
pub(super) const ONLY_SPENT: u64 = u64::MAX;

/// How much to evict.
#[derive(Clone, Copy)]
pub(super) enum Amount {
    /// If that much cannot be found, evicting less is no use.
    All(usize),
    UpTo(usize),
}

#[derive(Default)]
pub(super) struct Evicted {
    pub(super) objects: usize,
    /// Why the last object that could not be saved could not.
    pub(super) failure: Option<Error>,
}

/// One search for victims.
#[derive(Default)]
struct Search {
    failed: Vec<Id>,
    /// The size and lowest tier of buffers that could not be saved; larger ones would fare alike.
    hopeless: Vec<(usize, Tier)>,
    /// Passed over for this search only.
    passed: Vec<Id>,
}

impl Locked<'_> {
    /// Takes room for `bytes`, evicting only what is not expected within `horizon` accesses.
    /// Returns the work that still uses the room.
    pub(super) fn reserve(
        &mut self,
        level: LevelId,
        bytes: usize,
        horizon: u64,
    ) -> Result<Pending> {
        if bytes > self.levels[level].stats.budget {
            return Err(self.levels[level].no_room(bytes, None));
        }
        while let shortfall @ 1.. = self.levels[level].shortfall(bytes) {
            let evicted = self.evict(level, Amount::All(shortfall), horizon);
            if evicted.objects == 0 && self.levels[level].shortfall(bytes) > 0 {
                return Err(self.levels[level].no_room(bytes, evicted.failure));
            }
        }
        Ok(self.levels[level].debit(bytes))
    }

    pub(super) fn evict(&mut self, level: LevelId, amount: Amount, horizon: u64) -> Evicted {
        let (Amount::All(mut wanted) | Amount::UpTo(mut wanted)) = amount;
        let (mut search, mut evicted) = (Search::default(), Evicted::default());
        while wanted > 0 {
            let (victims, bytes) = self.choose_victims(level, wanted, horizon, &mut search);
            if victims.is_empty() || (bytes < wanted && matches!(amount, Amount::All(_))) {
                search.passed.extend(victims);
                break;
            }
            victims.iter().for_each(|&id| self[id].is_moving = true);
            victims.iter().for_each(|&id| self.drop_outdated(id));
            self.save_in_one_batch(level, &victims);
            let mut copies = Detached::new();
            for &id in &victims {
                match self.give_up_copy(id, level, &mut copies) {
                    Ok(()) => {
                        evicted.objects += 1;
                        wanted = wanted.saturating_sub(self[id].bytes_at(level));
                    }
                    Err(error) => {
                        search.failed.push(id);
                        if !matches!(self[id].origin, Origin::Value(_)) {
                            search.hopeless.push((self[id].bytes, self.lowest_tier(id)));
                        }
                        evicted.failure = Some(error);
                    }
                }
            }
            self.discard(copies);
            self.settle(&victims);
        }
        // An id may stand for another object by now, for which this does no harm.
        search.passed.into_iter().for_each(|id| self.levels[level].policy.restore(id));
        evicted
    }

    /// Those that cannot go stay aside, until whatever holds them lets go.
    fn choose_victims(
        &mut self,
        level: LevelId,
        wanted: usize,
        horizon: u64,
        search: &mut Search,
    ) -> (Vec<Id>, usize) {
        let (mut victims, mut bytes, now) = (Vec::new(), 0, self.now);
        while bytes < wanted
            && let Some(id) = self.levels[level].policy.next_victim(now, horizon)
        {
            let (lowest, must_save) = (self.lowest_tier(id), !self[id].can_spare(level));
            let fares_alike =
                |&(least, tier): &(usize, Tier)| self[id].bytes >= least && lowest <= tier;
            let is_hopeless =
                search.hopeless.iter().any(fares_alike) || search.failed.contains(&id);
            if self.is_in_use(id, level) || (must_save && lowest <= tier_of(level)) {
                continue;
            }
            if must_save && is_hopeless {
                search.passed.push(id);
            } else {
                bytes += self[id].bytes_at(level);
                victims.push(id);
            }
        }
        (victims, bytes)
    }

    fn is_in_use(&mut self, id: Id, level: LevelId) -> bool {
        let entry = &self[id];
        entry.is_moving
            || entry.has_writer
            || entry.at(level).is_none_or(|copy| copy.holds > 0)
            || (level > DISK && entry.pins > 0)
            || (level == DISK && entry.keeps_its_file())
            || self.watch_graphs(id, level)
            // Asked last: once no graph holds the copy, no replay can change the answer.
            || self[id].has_outdated_holder()
    }

    /// Whether a graph holds the copy. It then counts as a holder until the last graph goes.
    fn watch_graphs(&mut self, id: Id, level: LevelId) -> bool {
        let manager = Arc::downgrade(self.manager);
        let Some(copy) = self[id].at_mut(level).filter(|copy| copy.is_in_graph()) else {
            return false;
        };
        if copy.is_watched {
            return true;
        }
        let let_go = move || {
            let Some(manager) = manager.upgrade() else { return };
            let Ok(mut state) = manager.lock() else { return };
            state[id].at_mut(level).into_iter().for_each(|copy| copy.is_watched = false);
            state.let_go(id, level);
        };
        copy.is_watched = copy.data.resource().is_some_and(|used| used.when_out_of_graphs(let_go));
        let is_watched = copy.is_watched;
        self.levels[level].holders += usize::from(is_watched);
        is_watched
    }

    /// The lowest tier that the object may go to, of those that there are.
    fn lowest_tier(&self, id: Id) -> Tier {
        let has_budget = |&level: &LevelId| self.levels[level].stats.budget > 0;
        let deepest = [DISK, HOST, PINNED].into_iter().find(has_budget);
        deepest.map_or(Tier::Device, tier_of).min(self[id].lowest.unwrap_or(Tier::Disk))
    }

    /// Drops the copies of a moving object that a graph's replay has put out of date.
    pub(super) fn drop_outdated(&mut self, id: Id) {
        let Some(current) = self[id].replayed() else { return };
        // The replay came after the caller looked, so the caller's work counts as before it.
        if self[id].has_outdated_holder() {
            return;
        }
        let mut copies = Detached::new();
        self.detach(id, |level| level != current, &mut copies);
        self[id].is_written = true;
        self[id].copies.iter_mut().for_each(|copy| copy.replays = writing_replays(&copy.data));
        self.discard(copies);
    }

    /// An object displaces only what is needed later than itself.
    fn own_horizon(&self, id: Id) -> u64 {
        match self[id].next_use {
            Hint::At(time) => time.saturating_sub(self.now),
            Hint::Unknown | Hint::Spent => ANYTHING,
        }
    }

    /// Where it fails, each object is still tried by itself.
    fn save_in_one_batch(&mut self, level: LevelId, victims: &[Id]) {
        let needs_saving =
            |id: &Id| level > DISK && !self[*id].can_spare(level) && !self.is_on(*id, PINNED);
        let unsaved: Vec<Id> = victims.iter().copied().filter(needs_saving).collect();
        if unsaved.len() > 1 {
            let horizon = unsaved.iter().map(|&id| self.own_horizon(id)).max();
            _ = self.copy_to(PINNED, &unsaved, horizon.unwrap_or(ANYTHING));
        }
    }

    /// Detaches a moving object's copy, having saved it lower down if it must be.
    pub(super) fn give_up_copy(
        &mut self,
        id: Id,
        level: LevelId,
        into: &mut Detached,
    ) -> Result<()> {
        if !self[id].can_spare(level) {
            let (own, lowest) = (self.own_horizon(id), self.lowest_tier(id));
            let is_lower = |&to: &LevelId| tier_of(level) < tier_of(to) && tier_of(to) <= lowest;
            let lower = [PINNED, HOST, DISK].into_iter().filter(is_lower);
            // The disk is last anyway, so it may as well drop any spare file.
            let first = lower.clone().map(|to| (to, if to == DISK { ANYTHING } else { own }));
            let again = lower.filter(|&to| own != ANYTHING && to != DISK).map(|to| (to, ANYTHING));
            self.copy_to_first(id, first.chain(again))?;
        }
        self.detach(id, |other| other == level, into);
        self.levels[level].stats.evictions += 1;
        self.rehint(id, None);
        let entry = &mut self[id];
        if entry.copies.is_empty() {
            entry.was_discarded |= std::mem::take(&mut entry.is_written);
        }
        Ok(())
    }

    /// Copies a moving object to the first of these levels that has room within its horizon.
    pub(super) fn copy_to_first(
        &mut self,
        id: Id,
        attempts: impl IntoIterator<Item = (LevelId, u64)>,
    ) -> Result<()> {
        let telling = |error: &Error| match error.detail::<NoRoom>() {
            Some(no_room) if no_room.asked_bytes > no_room.budget => (0, no_room.budget),
            Some(no_room) if no_room.cause.is_none() => (1, 0),
            _ => (2, 0),
        };
        let mut failure: Option<Error> = None;
        for (level, horizon) in attempts {
            let Err(error) = self.copy_to(level, &[id], horizon) else { return Ok(()) };
            // Pageable memory needs no driver, so it may work where pinned memory did not.
            let kinds = [ErrorKind::OutOfMemory, ErrorKind::DeviceFault, ErrorKind::Driver];
            if !kinds.contains(&error.kind()) {
                return Err(error);
            }
            failure = failure.into_iter().chain([error]).max_by_key(telling);
        }
        Err(failure.unwrap_or_else(|| {
            let message = format!("object {} has no lower tier to go to", self[id].number);
            Error::new(ErrorKind::InvalidInput, message)
        }))
    }
}
