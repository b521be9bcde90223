//! The books of one tier: its limits, what is in it, and what is still leaving.

use std::collections::VecDeque;

use custrata_driver::plumbing::Pending;
use custrata_driver::{Error, ErrorKind, Result};

use crate::policy::Policy;
use crate::transfer::Target;
use crate::{NoRoom, Tier, TierStats};

/// A place in the list of levels: these three, and then one for each device.
pub(crate) type LevelId = usize;
pub(crate) const PINNED: LevelId = 0;
pub(crate) const HOST: LevelId = 1;
pub(crate) const DISK: LevelId = 2;

#[inline]
pub(crate) fn tier_of(level: LevelId) -> Tier {
    match level {
        PINNED => Tier::Pinned,
        HOST => Tier::Host,
        DISK => Tier::Disk,
        _ => Tier::Device,
    }
}

pub(crate) struct Level {
    pub(crate) target: Target,
    pub(crate) soft_limit: usize,
    pub(crate) stats: TierStats,
    pub(crate) policy: Policy,
    pub(crate) is_trimming: bool,
    /// The guards, pins and graphs that hold its copies.
    pub(super) holders: usize,
    /// Room that was given up while the GPU still had work on it, oldest first.
    draining: VecDeque<(usize, Pending)>,
    draining_bytes: usize,
}

impl Level {
    pub(crate) fn new(target: Target, budget: usize, soft_limit: Option<usize>) -> Result<Self> {
        let mut level = Self {
            target,
            soft_limit: budget,
            stats: TierStats { budget, ..TierStats::default() },
            policy: Policy::default(),
            is_trimming: false,
            holders: 0,
            draining: VecDeque::new(),
            draining_bytes: 0,
        };
        level.set_soft_limit(soft_limit.unwrap_or(budget)).map(|()| level)
    }

    pub(crate) fn set_soft_limit(&mut self, limit: usize) -> Result<()> {
        let (tier, budget) = (self.target.tier(), self.stats.budget);
        if limit > budget {
            let message = format!(
                "`{tier}_soft_limit` is {limit}, above `{tier}_budget` of {budget}; lower it"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.soft_limit = limit;
        Ok(())
    }

    /// How much has to go before `bytes` more fit.
    pub(super) fn shortfall(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.stats.budget - self.stats.bytes)
    }

    pub(super) fn no_room(&self, asked_bytes: usize, cause: Option<Error>) -> Error {
        let (tier, TierStats { budget, bytes: used_bytes, .. }) = (self.target.tier(), self.stats);
        match cause {
            Some(cause) if cause.kind() != ErrorKind::OutOfMemory => cause,
            cause => {
                NoRoom { tier, asked_bytes, budget, used_bytes, cause, is_physical: false }.into()
            }
        }
    }

    /// Takes room that is there, and returns the work that must end before it is used. So the
    /// budget holds on the GPU's clock too, however far ahead the host is.
    pub(super) fn debit(&mut self, bytes: usize) -> Pending {
        self.stats.bytes += bytes;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.bytes);
        let mut after = Pending::new();
        while let Some((bytes, pending)) = self.draining.front_mut() {
            pending.prune();
            let excess = self.draining_bytes.saturating_sub(self.stats.budget - self.stats.bytes);
            let taken = if pending.is_empty() { *bytes } else { excess.min(*bytes) };
            if taken > 0 {
                after.extend(pending.clone());
            }
            self.draining_bytes -= taken;
            *bytes -= taken;
            if *bytes > 0 {
                break;
            }
            self.draining.pop_front();
        }
        after
    }

    /// Gives room back, which `pending` still uses.
    pub(super) fn credit(&mut self, bytes: usize, pending: Pending) {
        self.stats.bytes -= bytes;
        if bytes > 0 && !pending.is_empty() && self.stats.budget != usize::MAX {
            self.draining_bytes += bytes;
            self.draining.push_back((bytes, pending));
        }
    }
}
