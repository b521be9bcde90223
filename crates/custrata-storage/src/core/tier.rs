//! Tiers, and the accounting of each.

use std::num::NonZeroU16;
use std::ops::{Index, IndexMut};

use custrata_driver::{Error, ErrorKind, Result};

use super::packing_state::Reload;
use super::policy::Policy;
use crate::{Tier, TierStats};

/// One of the three tiers that all devices share, or one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TierId(NonZeroU16);

impl Default for TierId {
    #[inline]
    fn default() -> Self {
        Self::PINNED
    }
}

impl TierId {
    pub(crate) const PINNED: Self = Self::at(0);
    pub(crate) const HOST: Self = Self::at(1);
    pub(crate) const DISK: Self = Self::at(2);
    /// From the fastest to the slowest.
    pub(super) const SHARED: [Self; 3] = [Self::PINNED, Self::HOST, Self::DISK];

    #[inline]
    pub(crate) const fn at(index: usize) -> Self {
        Self(NonZeroU16::MIN.saturating_add(index as u16))
    }

    #[inline]
    pub(crate) fn kind(self) -> Tier {
        match self {
            Self::PINNED => Tier::Pinned,
            Self::HOST => Tier::Host,
            Self::DISK => Tier::Disk,
            _ => Tier::Device,
        }
    }

    #[inline]
    pub(crate) fn is_device(self) -> bool {
        self > Self::DISK
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        usize::from(self.0.get() - 1)
    }

    #[inline]
    pub(super) fn place(self) -> Place {
        if self.is_device() { Place::Device(self) } else { Place::Host }
    }
}

/// Where an object can be acquired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Device(TierId),
    /// Pinned or pageable memory.
    Host,
}

impl Place {
    #[inline]
    pub(super) fn includes(self, tier: TierId) -> bool {
        match self {
            Self::Device(device) => tier == device,
            Self::Host => tier < TierId::DISK,
        }
    }
}

#[derive(Debug)]
pub(crate) struct TierState {
    kind: Tier,
    /// The size of the device's or the machine's memory.
    pub(super) physical_bytes: usize,
    pub(crate) soft_limit: usize,
    pub(crate) stats: TierStats,
    pub(super) policy: Policy,
    /// A second policy, for the raw replicas of objects that the tier also has packed.
    pub(super) decoded: Policy,
    pub(super) reload: Reload,
    /// The guards, pins and graphs that hold its replicas.
    pub(super) holders: usize,
    /// The part of `stats.bytes` that is loading.
    pub(super) arriving: usize,
    /// The part of `stats.bytes` that is being evicted or freed.
    pub(super) leaving: usize,
    /// Free capacity that is reserved for requests which are evicting to get more.
    pub(super) reserved: usize,
    /// How often memory has gone back to its pool.
    pub(super) frees: u64,
}

impl TierState {
    pub(crate) fn new(
        kind: Tier,
        budget: usize,
        soft_limit: Option<usize>,
        physical_bytes: usize,
    ) -> Result<Self> {
        let mut tier = Self {
            kind,
            physical_bytes,
            soft_limit: budget,
            stats: TierStats { budget, ..TierStats::default() },
            policy: Policy::default(),
            decoded: Policy::default(),
            reload: Reload::default(),
            holders: 0,
            arriving: 0,
            leaving: 0,
            reserved: 0,
            frees: 0,
        };
        tier.set_soft_limit(soft_limit.unwrap_or(budget)).map(|()| tier)
    }

    pub(crate) fn set_soft_limit(&mut self, limit: usize) -> Result<()> {
        let (tier, budget) = (self.kind, self.stats.budget);
        if limit > budget {
            let message = format!(
                "`{tier}_soft_limit` is {limit}, above `{tier}_budget` of {budget}; lower it"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.soft_limit = limit;
        Ok(())
    }

    /// What will be above the soft limit once the evictions in flight have ended.
    #[inline]
    pub(crate) fn excess(&self) -> usize {
        (self.stats.bytes - self.leaving).saturating_sub(self.soft_limit)
    }

    pub(super) fn free(&self) -> usize {
        self.stats.budget.saturating_sub(self.stats.bytes + self.reserved)
    }

    /// The capacity that will be free or evictable, or held by a guard, once transfers have ended.
    pub(super) fn in_transit(&self) -> usize {
        self.arriving + self.leaving + self.reserved
    }

    #[inline]
    pub(super) fn take(&mut self, bytes: usize) {
        self.stats.bytes += bytes;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.bytes);
    }
}

#[derive(Debug)]
pub(crate) struct Tiers(Vec<TierState>);

impl Tiers {
    pub(crate) fn new(pinned: TierState, host: TierState, disk: TierState) -> Self {
        Self(vec![pinned, host, disk])
    }

    pub(crate) fn add_device(&mut self, device: TierState) -> TierId {
        self.0.push(device);
        TierId::at(self.0.len() - 1)
    }

    pub(crate) fn have_soft_limits(&self) -> bool {
        self.0.iter().any(|tier| tier.soft_limit < tier.stats.budget)
    }

    #[inline]
    pub(crate) fn ids(&self) -> impl Iterator<Item = TierId> + use<> {
        (0..self.0.len()).map(TierId::at)
    }

    /// The lowest tier that has a budget.
    pub(super) fn lowest(&self) -> Tier {
        let has_budget = |&tier: &TierId| self[tier].stats.budget > 0;
        TierId::SHARED.into_iter().rfind(has_budget).map_or(Tier::Device, TierId::kind)
    }
}

impl Index<TierId> for Tiers {
    type Output = TierState;

    #[inline]
    fn index(&self, tier: TierId) -> &TierState {
        &self.0[tier.index()]
    }
}

impl IndexMut<TierId> for Tiers {
    #[inline]
    fn index_mut(&mut self, tier: TierId) -> &mut TierState {
        &mut self.0[tier.index()]
    }
}
