//! What the manager knows of one object.

use std::sync::Arc;

use custrata_driver::plumbing::Resource;
use smallvec::SmallVec;

use super::level::{DISK, HOST, LevelId, PINNED, tier_of};
use crate::Tier;
use crate::disk::Meta;
use crate::policy::{Hint, Priority};
use crate::transfer::{Data, Origin};

/// One copy of an object. All copies hold the same bytes, unless a graph's replay has written one.
pub(crate) struct Replica {
    pub(crate) level: LevelId,
    pub(crate) data: Data,
    /// The guards that lend this copy.
    pub(super) holds: usize,
    /// Fetched, and not acquired since.
    pub(super) is_unclaimed: bool,
    /// The replays that had written it when the other copies were known to match.
    pub(super) replays: u64,
    /// The manager will hear when graphs let go of it.
    pub(super) is_watched: bool,
}

impl Replica {
    pub(super) fn new(level: LevelId, data: Data) -> Self {
        let replays = writing_replays(&data);
        Self { level, data, holds: 0, is_unclaimed: false, replays, is_watched: false }
    }

    fn is_on_faulted_device(&self) -> bool {
        let is_faulted = |used: &Arc<Resource>| used.context().fault().is_some();
        self.level > DISK && self.data.resource().is_some_and(is_faulted)
    }

    pub(super) fn is_in_graph(&self) -> bool {
        self.data.resource().is_some_and(|resource| resource.is_in_graph())
    }
}

#[inline]
pub(super) fn writing_replays(data: &Data) -> u64 {
    data.resource().map(Arc::as_ref).map_or(0, Resource::writing_replays)
}

#[derive(Default)]
pub(crate) struct Entry {
    /// Never repeats, as an id does.
    pub(crate) number: u64,
    pub(crate) bytes: usize,
    /// More than `bytes` where the device pads it.
    pub(crate) device_bytes: usize,
    pub(crate) origin: Origin,
    pub(crate) copies: SmallVec<[Replica; 2]>,
    pub(crate) key: Option<Arc<(String, Meta)>>,

    pub(super) readers: usize,
    pub(super) has_writer: bool,
    /// One thread is changing its copies, and others wait.
    pub(super) is_moving: bool,
    /// Its last handle went while it was moving.
    pub(super) is_orphan: bool,
    /// It no longer is what its origin would give.
    pub(super) is_written: bool,
    pub(super) was_discarded: bool,
    /// The time of its creation or last acquire, which no other object shares.
    pub(super) stamp: u64,

    pub(super) next_use: Hint,
    pub(super) priority: Priority,
    pub(super) pins: usize,
    pub(crate) lowest: Option<Tier>,
    pub(crate) is_immutable: bool,
}

impl Entry {
    pub(crate) fn new(bytes: usize, device_bytes: usize, origin: Origin) -> Self {
        Self { bytes, device_bytes, origin, ..Self::default() }
    }

    pub(super) fn bytes_at(&self, level: LevelId) -> usize {
        if level > DISK { self.device_bytes } else { self.bytes }
    }

    #[inline]
    pub(super) fn at(&self, level: LevelId) -> Option<&Replica> {
        self.copies.iter().find(|copy| copy.level == level)
    }

    #[inline]
    pub(super) fn at_mut(&mut self, level: LevelId) -> Option<&mut Replica> {
        self.copies.iter_mut().find(|copy| copy.level == level)
    }

    /// The copy that is cheapest to make another from, sparing the link and any faulted device.
    pub(super) fn source(&self) -> Option<&Replica> {
        self.copies.iter().min_by_key(|copy| match copy.level {
            PINNED => 0,
            HOST => 1,
            DISK => 3,
            // Saving a user's value again would give a layout that the saved copy may not have.
            _ if copy.data.resource().is_none() || copy.is_on_faulted_device() => 4,
            _ => 2,
        })
    }

    /// The level of a copy that a replay has written, which puts the others out of date.
    #[inline]
    pub(super) fn replayed(&self) -> Option<LevelId> {
        let written = |copy: &&Replica| copy.replays != writing_replays(&copy.data);
        self.copies.iter().filter(|copy| copy.level > DISK).find(written).map(|copy| copy.level)
    }

    /// Whether a guard still lends a copy that a replay has put out of date.
    #[inline]
    pub(super) fn has_outdated_holder(&self) -> bool {
        let is_held = |current| self.copies.iter().any(|c| c.level != current && c.holds > 0);
        self.replayed().is_some_and(is_held)
    }

    /// Whether the copy at `level` can go without being saved.
    pub(super) fn can_spare(&self, level: LevelId) -> bool {
        let lowest = self.lowest.unwrap_or(Tier::Disk);
        let replayed = self.replayed();
        let stands_in = |copy: &Replica| {
            copy.level != level && tier_of(copy.level) <= lowest && !copy.is_on_faulted_device()
        };
        let can_rebuild = match self.origin {
            Origin::Scratch => true,
            Origin::Zeros | Origin::Loader(_) => !self.is_written && replayed.is_none(),
            Origin::Unfilled | Origin::Value(_) => false,
        };
        (can_rebuild && lowest == Tier::Disk)
            || (replayed != Some(level) && self.copies.iter().any(stands_in))
    }

    /// Whether it has a file that is not to be written a second time.
    pub(super) fn keeps_its_file(&self) -> bool {
        self.is_immutable || self.is_flushed()
    }

    /// Whether its key holds what it holds.
    pub(super) fn is_flushed(&self) -> bool {
        let has_key =
            |copy: &Replica| matches!(&copy.data, Data::Disk(blob) if blob.key().is_some());
        self.replayed().is_none() && self.at(DISK).is_some_and(has_key)
    }
}
