//! Making copies of objects. Everything here is a mover's work, and may leave the lock.

use std::cmp::Reverse;

use custrata_driver::{Error, ErrorKind, Result};
use custrata_pool::OutOfMemory;

use super::evict::{ANYTHING, Amount, ONLY_SPENT};
use super::{DISK, Detached, HOST, LevelId, Locked, PINNED, Place, State, tier_of};
use crate::policy::Id;
use crate::transfer::{Data, Job, Origin, Target};
use crate::{DiskFull, NoRoom, TierStats};

fn eviction_may_help(error: &Error) -> bool {
    let is_too_large =
        |full: &OutOfMemory| full.limit.is_some_and(|limit| full.asked_bytes > limit);
    error.kind() == ErrorKind::OutOfMemory && !error.detail().is_some_and(is_too_large)
}

impl State {
    /// Whether a holder's release could end this shortage at `level`, or one already may have.
    pub(super) fn may_pass(&self, error: &Error, level: LevelId, after_a_release: bool) -> bool {
        let holders = match level {
            PINNED | HOST => self.levels[PINNED].holders + self.levels[HOST].holders,
            _ => self.levels[level].holders,
        };
        let is_held = holders > 0 || after_a_release;
        match error.detail::<NoRoom>() {
            Some(no_room) if no_room.asked_bytes > no_room.budget => false,
            Some(NoRoom { cause: None, .. }) => is_held,
            Some(NoRoom { cause: Some(cause), .. }) => {
                // A held object may need no saving, unlike the one that found no room below.
                (is_held && cause.detail::<DiskFull>().is_none())
                    || self.may_pass(cause, PINNED, after_a_release)
            }
            None => is_held && eviction_may_help(error) && error.detail::<DiskFull>().is_none(),
        }
    }

    fn bytes_at(&self, level: LevelId, ids: &[Id]) -> usize {
        ids.iter().fold(0, |sum: usize, &id| sum.saturating_add(self[id].bytes_at(level)))
    }

    /// Refuses a set that is too large even with nothing else there, resident members included.
    fn check_fit(&self, ids: &[Id], place: Place) -> Result<()> {
        let (level, beside) = match place {
            Place::Device(level) => (level, TierStats::default()),
            Place::Host => (HOST, self.levels[PINNED].stats),
        };
        let (own, asked_bytes) = (self.levels[level].stats, self.bytes_at(level, ids));
        let (budget, used_bytes) =
            (own.budget.saturating_add(beside.budget), own.bytes + beside.bytes);
        let capacity = self.levels[level].target.capacity();
        let is_physical = asked_bytes > capacity;
        if is_physical || asked_bytes > budget {
            let (tier, budget) = (tier_of(level), if is_physical { capacity } else { budget });
            let no_room =
                NoRoom { tier, asked_bytes, budget, used_bytes, cause: None, is_physical };
            return Err(no_room.into());
        }
        Ok(())
    }

    fn job(&self, id: Id) -> Job {
        let (entry, source) = (&self[id], self[id].source());
        let link = source.and_then(|source| match &self.levels[source.level].target {
            Target::Device(link) => Some(link.clone()),
            _ => None,
        });
        let source = source.map_or(Data::Nothing, |source| source.data.clone());
        Job { number: entry.number, bytes: entry.bytes, source, link, origin: entry.origin.clone() }
    }

    /// Counts a miss on each level that was asked in vain, and a hit on the one that had it.
    fn count_fetch(&mut self, id: Id, place: Place, source: Option<LevelId>) {
        let Some(arrived) = self.copy_for(id, place) else { return };
        self[id].at_mut(arrived).into_iter().for_each(|copy| copy.is_unclaimed = true);
        if source.is_none() && matches!(self[id].origin, Origin::Unfilled) {
            return;
        }
        let device = (arrived > DISK).then_some(arrived);
        let missed = [PINNED, HOST].into_iter().take_while(|&level| Some(level) != source);
        device.into_iter().chain(missed).for_each(|level| self.levels[level].stats.misses += 1);
        if let Some(source) = source.filter(|&source| self[id].at(source).is_some()) {
            let (hint, now) = (self[id].next_use, self.now);
            self.levels[source].stats.hits += 1;
            self.levels[source].policy.touch(id, hint, now);
        }
    }
}

impl Locked<'_> {
    /// Brings idle objects, each named once, to `place`. They displace only what is not expected
    /// within `horizon` accesses, and are cached on their way only in place of what is not
    /// expected within `reuse`.
    pub(super) fn fetch(
        &mut self,
        ids: &[Id],
        place: Place,
        horizon: u64,
        reuse: u64,
    ) -> Result<()> {
        self.check_fit(ids, place)?;
        ids.iter().for_each(|&id| self[id].is_moving = true);
        ids.iter().for_each(|&id| self.drop_outdated(id));
        let is_missing = |id: &Id| self.copy_for(*id, place).is_none();
        let missing: Vec<Id> = ids.iter().copied().filter(is_missing).collect();
        let source = |&id: &Id| self[id].source().map(|copy| copy.level);
        let sources: Vec<_> = missing.iter().map(source).collect();
        let outcome = match place {
            Place::Device(level) => self.copy_to_device(level, &missing, horizon, reuse),
            Place::Host => self.copy_all_to_host(&missing),
        };
        missing.iter().zip(sources).for_each(|(&id, source)| self.count_fetch(id, place, source));
        self.settle(ids);
        outcome
    }

    fn copy_to_device(
        &mut self,
        level: LevelId,
        ids: &[Id],
        horizon: u64,
        reuse: u64,
    ) -> Result<()> {
        for &id in ids {
            let horizon = match (self[id].source().map(|copy| copy.level), &self[id].origin) {
                (Some(DISK), _) => reuse,
                (Some(PINNED | HOST), _) => continue,
                (Some(_), _) | (None, Origin::Loader(_)) => ANYTHING,
                (None, _) => continue,
            };
            // Without room on the host it passes through staging buffers instead.
            match self.copy_to_host(id, horizon) {
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                _ => {}
            }
        }
        self.copy_to(level, ids, horizon)
    }

    fn copy_all_to_host(&mut self, ids: &[Id]) -> Result<()> {
        let is_on_device = |id: &Id| self[*id].source().is_some_and(|copy| copy.level > DISK);
        let on_device: Vec<Id> = ids.iter().copied().filter(is_on_device).collect();
        if on_device.len() > 1 {
            // Where it fails, each object is still tried by itself.
            _ = self.copy_to(PINNED, &on_device, ONLY_SPENT);
        }
        ids.iter().try_for_each(|&id| match self.copy_for(id, Place::Host) {
            Some(_) => Ok(()),
            None => self.copy_to_host(id, ANYTHING),
        })
    }

    /// Into free room if there is any; otherwise the larger tier makes some.
    fn copy_to_host(&mut self, id: Id, horizon: u64) -> Result<()> {
        let mut by_size = [PINNED, HOST];
        by_size.sort_by_key(|&level| Reverse(self.levels[level].stats.budget));
        let free = [(PINNED, ONLY_SPENT), (HOST, ONLY_SPENT)];
        self.copy_to_first(id, free.into_iter().chain(by_size.map(|level| (level, horizon))))
    }

    /// Gives each of these moving objects a copy at `level`. After an error some may have one.
    pub(super) fn copy_to(&mut self, level: LevelId, ids: &[Id], horizon: u64) -> Result<()> {
        self.copy_to_target(level, &self.levels[level].target.clone(), ids, horizon)
    }

    pub(super) fn copy_to_target(
        &mut self,
        level: LevelId,
        target: &Target,
        mut ids: &[Id],
        horizon: u64,
    ) -> Result<()> {
        let after = self.reserve(level, self.bytes_at(level, ids), horizon)?;
        let outcome = loop {
            let jobs: Vec<Job> = ids.iter().map(|&id| self.job(id)).collect();
            let mut made = Vec::with_capacity(jobs.len());
            let outcome =
                self.outside(|transfers| transfers.run(&{ jobs }, target, &after, &mut made));
            let done;
            (done, ids) = ids.split_at(made.len());
            done.iter().zip(made).for_each(|(&id, data)| self.enter_copy(id, level, data));
            match outcome.flatten() {
                // The pool or the disk is fuller than the budget knows.
                Err(error) if eviction_may_help(&error) => {
                    let wanted = self.bytes_at(level, &ids[..ids.len().min(1)]);
                    if self.evict(level, Amount::UpTo(wanted), horizon).objects == 0 {
                        break Err(error);
                    }
                }
                outcome => break outcome,
            }
        };
        let unused = self.bytes_at(level, ids);
        self.levels[level].credit(unused, after);
        outcome
    }

    fn enter_copy(&mut self, id: Id, level: LevelId, data: Data) {
        let bytes = self[id].bytes as u64;
        if let Some(source) = self[id].source().map(|copy| copy.level) {
            self.levels[source].stats.bytes_out += bytes;
            self.levels[level].stats.bytes_in += bytes;
        }
        let mut replaced = Detached::new();
        self.detach(id, |other| other == level, &mut replaced);
        self.install(id, level, data);
        self.discard(replaced);
    }
}
