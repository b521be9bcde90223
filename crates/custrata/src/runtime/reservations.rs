//! The host budgets of a process's runtimes, so that their defaults fit the machine together.
//!
//! A runtime takes no memory until objects are stored, so the system's figures do not show what it
//! has been promised. Each runtime therefore records a reservation, and later defaults leave
//! room for it.

use custrata_driver::plumbing::available_memory;
use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::sys::process;

use super::settings::{HOST, PINNED, Settings};
use crate::storage::Storage;
use crate::{GIB, MIB};

/// The host's free memory, where the system does not say.
const ASSUMED_HOST_MEMORY: usize = GIB;
/// What a tier may take of the process's memory, in percent of its budget.
const RESIDENT_PERCENT: usize = 115;
/// Defaults are taken from at least this much, so that any number of runtimes can store a little.
const MIN_SHARE: usize = 64 * MIB;

/// Lock order: take this lock before a storage's.
static RESERVATIONS: Mutex<Reservations> =
    Mutex::new(Reservations { entries: Vec::new(), next_id: 0 });

struct Reservations {
    entries: Vec<Entry>,
    next_id: u64,
}

struct Entry {
    id: u64,
    /// The fork epoch of the process that made the entry. A forked child ignores its parent's.
    epoch: u64,
    /// The pinned and the pageable budget together.
    budget: usize,
    has_default: bool,
    /// `None` while the runtime is starting.
    storage: Option<Storage>,
}

impl Entry {
    /// The memory that the runtime may still take.
    fn outstanding(&self) -> usize {
        let stats = self.storage.as_ref().map(Storage::stats);
        let stored = stats.map_or(0, |stats| stats.pinned.bytes + stats.host.bytes);
        (self.budget / 100).saturating_mul(RESIDENT_PERCENT).saturating_sub(stored)
    }
}

/// A runtime's reservation of host memory, which is withdrawn when this is dropped.
pub(super) struct Reservation {
    id: u64,
    epoch: u64,
}

impl Reservation {
    /// Gives `settings` its default budgets, and reserves its host budgets.
    pub(super) fn new(settings: &mut Settings, free_device: usize) -> Self {
        let (epoch, mut reservations) = (process::watch(), RESERVATIONS.lock());
        let available = available_memory().unwrap_or(ASSUMED_HOST_MEMORY);
        let others = reservations.entries.iter().filter(|entry| entry.epoch == epoch);
        let reserved = others.clone().map(Entry::outstanding).fold(0, usize::saturating_add);
        let runtimes_with_defaults = others.filter(|entry| entry.has_default).count();

        let has_default = [PINNED, HOST].iter().any(|&tier| settings.tiers[tier].budget.is_none());
        settings.add_defaults(free_device, share(available, reserved, runtimes_with_defaults));
        // A budget that the machine cannot hold stands for "no limit", and promises nothing.
        let budgets = [PINNED, HOST].into_iter().filter_map(|tier| settings.tiers[tier].budget);
        let budget = budgets.filter(|&bytes| bytes <= available).fold(0, usize::saturating_add);

        let id = reservations.next_id;
        reservations.next_id += 1;
        reservations.entries.push(Entry { id, epoch, budget, has_default, storage: None });
        Self { id, epoch }
    }

    /// From now on, what this storage holds counts as taken rather than as reserved.
    pub(super) fn attach(&self, storage: &Storage) {
        if let Some(entry) =
            RESERVATIONS.lock().entries.iter_mut().find(|entry| entry.id == self.id)
        {
            entry.storage = Some(storage.clone());
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if self.epoch == process::watch() {
            let mut reservations = RESERVATIONS.lock();
            let index = reservations.entries.iter().position(|entry| entry.id == self.id);
            let entry = index.map(|index| reservations.entries.swap_remove(index));
            // Dropping a storage can run a user's destructors, which may drop another runtime.
            drop(reservations);
            drop(entry);
        }
    }
}

/// The memory that a new runtime takes its default budgets from. The more runtimes have taken
/// defaults, the more are likely to follow, so what is left is divided by their number. Shares
/// then shrink slowly rather than geometrically.
fn share(available: usize, reserved: usize, runtimes_with_defaults: usize) -> usize {
    (available.saturating_sub(reserved) / (runtimes_with_defaults + 1))
        .max(MIN_SHARE.min(available))
}
