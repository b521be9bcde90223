//! Small objects leave host memory for the disk in batches, however little capacity is asked for.

use super::planner::Planner;
use super::{Memory, Op, Source, TierId};

/// Evicting an object of at most this size alone takes longer for the call than for the bytes.
const SMALL: usize = 256 << 10;
/// A batch has this many bytes, if that is at most this fraction of what the tier holds.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_FRACTION: usize = 16;

impl<M: Memory> Planner<'_, M> {
    /// The least to evict from `tier`, given the operations that a search has started from `first`
    /// on.
    ///
    /// A full disk gives up its spare copies in batches too, or it would take each batch one by
    /// one.
    pub(super) fn least_batch(&self, tier: TierId, first: usize) -> usize {
        let is_small_spill = |op: &Op<M>| match op {
            Op::Copy(it) => {
                it.from == Source::Tier(tier) && it.to == TierId::DISK && it.bytes <= SMALL
            }
            Op::Free(it) => tier == TierId::DISK && it.bytes <= SMALL,
            Op::Upload(_) | Op::Verify(..) | Op::Measure(..) | Op::SwapOut(..) => false,
        };
        match !tier.is_device() && self.ops[first..].iter().any(is_small_spill) {
            true => BATCH_BYTES.min(self.table.tiers[tier].stats.bytes / BATCH_FRACTION),
            false => 0,
        }
    }
}
