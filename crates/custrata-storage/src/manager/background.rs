//! Moves that no acquire waits for: prefetching, keeping to soft limits, and giving way to pools.

use std::sync::{Arc, Weak};

use custrata_driver::plumbing::in_host_function;
use custrata_driver::{Error, ErrorKind};
use custrata_pool::Reclaim;

use super::evict::{ANYTHING, Amount};
use super::turn::is_within_a_move;
use super::{DISK, HOST, LevelId, Locked, Manager, PINNED, Place, State};
use crate::policy::{Hint, Id};
use crate::transfer::Origin;

/// Objects to bring to a device before they are asked for.
pub(crate) struct Prefetch {
    pub(crate) level: LevelId,
    pub(crate) ids: Vec<Id>,
    /// Accesses until the last of them is needed. Nothing that is needed sooner makes way.
    pub(crate) needed_in: u64,
    /// Accesses from that use to the next.
    pub(crate) reuse: u64,
}

impl State {
    pub(crate) fn is_on(&self, id: Id, level: LevelId) -> bool {
        self[id].at(level).is_some()
    }

    /// The object will be used after this many other accesses.
    pub(crate) fn expect(&mut self, id: Id, in_accesses: u64) {
        self[id].next_use = Hint::At(self.now.saturating_add(in_accesses));
        self.rehint(id, None);
    }

    /// Whether the host would only have to queue copies, as far as can be told.
    fn is_quick(&self, ids: &[Id]) -> bool {
        let is_quick = |&id: &Id| match (self[id].source(), &self[id].origin) {
            (_, Origin::Value(_)) | (None, Origin::Loader(_)) => false,
            (source, _) => source.is_none_or(|copy| copy.level == PINNED),
        };
        self.levels[HOST].stats.bytes + self.levels[DISK].stats.bytes == 0
            && ids.iter().all(is_quick)
    }
}

impl Locked<'_> {
    /// Queues the copies, or leaves them to a worker if the host would have to wait. False if it
    /// is known at once that they found no room. Any error is left for the acquire to meet.
    pub(crate) fn prefetch(&mut self, mut prefetch: Prefetch) -> bool {
        prefetch.ids.sort_unstable();
        prefetch.ids.dedup();
        if self.is_quick(&prefetch.ids) && !in_host_function() && !is_within_a_move() {
            return self.prefetch_now(prefetch);
        }
        let stamps: Vec<u64> = prefetch.ids.iter().map(|&id| self[id].stamp).collect();
        self.in_background(move |state| {
            // An object that has been acquired or dropped meanwhile is no longer wanted.
            let mut stamps = stamps.into_iter();
            prefetch.ids.retain(|&id| stamps.next() == Some(state[id].stamp));
            state.prefetch_now(prefetch);
        })
    }

    fn prefetch_now(&mut self, Prefetch { level, mut ids, needed_in, reuse }: Prefetch) -> bool {
        ids.retain(|&id| {
            let entry = &self[id];
            let is_busy = entry.is_moving || entry.has_writer || entry.has_outdated_holder();
            !is_busy && entry.at(level).is_none()
        });
        if ids.is_empty() || !self.turns.is_open() {
            return true;
        }
        let horizon = needed_in.saturating_add(1);
        let (outcome, _) =
            self.take_turn(|state| state.fetch(&ids, Place::Device(level), horizon, reuse));
        self.trim_in_background();
        outcome.is_ok()
    }

    /// Whether a worker will run `job`, unless the storage is dropped first.
    fn in_background(&self, job: impl FnOnce(&mut Locked) + Send + 'static) -> bool {
        let manager = Arc::downgrade(self.manager);
        let job =
            move || _ = manager.upgrade().map(|manager| manager.lock().map(|mut s| job(&mut s)));
        self.manager.workers.run(job).is_ok()
    }

    /// Starts to evict from each tier that is above its soft limit.
    #[inline]
    pub(crate) fn trim_in_background(&mut self) {
        for level in 0..self.levels.len() {
            let books = &self.levels[level];
            if books.stats.bytes > books.soft_limit && !books.is_trimming {
                self.levels[level].is_trimming = self.in_background(move |state| state.trim(level));
            }
        }
    }

    fn trim(&mut self, level: LevelId) {
        // It goes on while it gets anywhere, or a holder has let go since it looked.
        _ = self.move_now(level, |state| {
            loop {
                let (books, releases) = (&state.levels[level], state.releases);
                let excess = books.stats.bytes.saturating_sub(books.soft_limit);
                let evicted = state.evict(level, Amount::UpTo(excess), ANYTHING);
                if let Some(error) = &evicted.failure {
                    tracing::debug!(%error, "a tier stays above its soft limit");
                }
                if evicted.objects == 0 && (evicted.failure.is_some() || state.releases == releases)
                {
                    return Ok(());
                }
            }
        });
        self.levels[level].is_trimming = false;
    }

    /// Makes the tier give way when its pool is short. The pool should hold the result weakly.
    pub(crate) fn reclaimer(&mut self, level: LevelId) -> Weak<dyn Reclaim> {
        let reclaimer: Arc<dyn Reclaim> = Arc::new(Reclaimer(Arc::downgrade(self.manager), level));
        self.reclaimers.push(reclaimer.clone());
        Arc::downgrade(&reclaimer)
    }
}

struct Reclaimer(Weak<Manager>, LevelId);

impl Reclaim for Reclaimer {
    fn reclaim(&self, bytes: usize) -> bool {
        let Some(manager) = self.0.upgrade() else { return false };
        let Ok(mut state) = manager.lock() else { return false };
        let (level, before) = (self.1, state.levels[self.1].stats.bytes);
        let spill = |state: &mut Locked| {
            let evicted = state.evict(level, Amount::UpTo(bytes.max(1)), ANYTHING);
            // Another thread may have made the room.
            match evicted.objects > 0 || state.levels[level].stats.bytes < before {
                true => Ok(()),
                false => Err(Error::new(ErrorKind::OutOfMemory, "nothing can be spilled")),
            }
        };
        match is_within_a_move() {
            true => state.take_turn(spill).0.is_ok(),
            false => state.move_now(level, spill).is_ok(),
        }
    }
}
