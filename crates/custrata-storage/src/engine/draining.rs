//! Capacity that was freed while the GPU was still using its memory.

use std::collections::VecDeque;

use custrata_driver::plumbing::Pending;

use crate::TierStats;

/// If the GPU is still using an evicted replica, the transfer that takes its capacity waits for
/// that work on the GPU. So a budget holds however far the host runs ahead.
#[derive(Default)]
pub(super) struct Draining {
    /// Oldest first.
    freed: VecDeque<(usize, Pending)>,
    bytes: usize,
}

impl Draining {
    /// The work that must end before the tier's replicas, those just added included, all fit.
    pub(super) fn take(&mut self, tier: &TierStats) -> Pending {
        let mut after = Pending::new();
        while let Some((bytes, pending)) = self.freed.front_mut() {
            pending.prune();
            let excess = self.bytes.saturating_sub(tier.budget.saturating_sub(tier.bytes));
            let taken = if pending.is_empty() { *bytes } else { excess.min(*bytes) };
            if taken > 0 {
                after.extend(pending.clone());
            }
            self.bytes -= taken;
            *bytes -= taken;
            if *bytes > 0 {
                break;
            }
            self.freed.pop_front();
        }
        after
    }

    pub(super) fn give(&mut self, tier: &TierStats, bytes: usize, pending: Pending) {
        if bytes > 0 && !pending.is_empty() && tier.budget != usize::MAX {
            self.bytes += bytes;
            self.freed.push_back((bytes, pending));
        }
    }
}
