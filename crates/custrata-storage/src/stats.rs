//! The tiers, and their counters.

use std::fmt;

/// Where an object's bytes can be, from the fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Tier {
    /// A GPU's own memory.
    Device,
    /// Page-locked host memory.
    Pinned,
    /// Pageable host memory only; page-locked memory is [`Pinned`](Self::Pinned).
    Host,
    /// Files in the cache folder.
    Disk,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Host => "host",
            Self::Disk => "disk",
        })
    }
}

/// One tier's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TierStats {
    /// What counts against the budget now, with objects that are on their way in.
    pub bytes: usize,
    /// What the objects here would take if none were compressed.
    pub logical_bytes: usize,
    /// The most that `bytes` has been.
    pub peak_bytes: usize,
    /// The hard limit.
    pub budget: usize,
    /// Times that an object was wanted from this tier, and was there.
    pub hits: u64,
    /// Times that an object was wanted from this tier, and was not there. A prefetched object
    /// counts as one miss and no hit.
    pub misses: u64,
    /// Acquires that had to wait for a holder, another thread's transfer, or capacity.
    pub waits: u64,
    /// Copies evicted to make room, or on request.
    pub evictions: u64,
    /// Bytes copied here from other tiers.
    pub bytes_in: u64,
    /// Bytes copied from here to other tiers.
    pub bytes_out: u64,
}

impl TierStats {
    /// The hits' share of hits and misses; 0 if there are none.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / (self.hits + self.misses).max(1) as f64
    }
}

/// The counters of a [`Storage`](crate::Storage), as they were at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The device of the handle that was asked.
    pub device: TierStats,
    /// Pinned memory.
    pub pinned: TierStats,
    /// Pageable memory.
    pub host: TierStats,
    /// The disk. Its sizes are those of the files, with all persistent objects in the folder.
    pub disk: TierStats,
    /// The bytes that crossed the link to the device, compressed or not: its `bytes_in`.
    pub uploaded_bytes: u64,
    /// The objects that exist.
    pub objects: usize,
}

impl Stats {
    /// The counters of `tier`.
    pub fn tier(&self, tier: Tier) -> &TierStats {
        match tier {
            Tier::Device => &self.device,
            Tier::Pinned => &self.pinned,
            Tier::Host => &self.host,
            Tier::Disk => &self.disk,
        }
    }
}
