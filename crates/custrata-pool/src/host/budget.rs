//! The rules that keep the memory reserved for stored objects close to their budget.
//!
//! Free memory between blocks is reserved too, and is bounded in three ways:
//!
//! - The budgeted arena has a *ceiling*. To grow past it, the pool first gives idle memory back.
//! - A pinned segment is given back only as a whole, so a large block gets its own. Such a block
//!   reuses a longer idle segment only while the padding of all blocks stays well under the
//!   ceiling.
//! - Small blocks must share segments, and a few survivors can hold many. Then the pool
//!   [compacts](super::compaction). Only for blocks that cannot move is the ceiling *overdrawn*.

#![forbid(unsafe_code)]

use custrata_driver::plumbing::{ALIGNMENT, HUGE_PAGE};

use super::request::{Fit, GROWTH_FRACTION, HostRequest, PAGE, SHARED_UP_TO};
use crate::stats::Stats;

/// The ceiling is above the budget by this fraction of the budget, plus [`LEAST_HEADROOM`].
const HEADROOM_FRACTION: usize = 8;
/// Lets even a small budget hold two shared segments.
const LEAST_HEADROOM: usize = 2 * SHARED_SEGMENT;
/// Padding may take this fraction of the budget.
const PADDING_FRACTION: usize = 16;
/// At the ceiling, this fraction of the budget goes back beyond need, to stall less often.
const BATCH_FRACTION: usize = 64;
/// About the most blocks that have a segment each, as each is a mapping and a registration.
const MOST_SEGMENTS: usize = 8192;
/// A full-sized shared segment holds this many of the largest blocks that share.
const BLOCKS_PER_SEGMENT: usize = 8;
const SHARED_SEGMENT: usize = BLOCKS_PER_SEGMENT * SHARED_UP_TO;
/// Until they reach [`SHARED_SEGMENT`], new shared segments are this fraction of the arena.
const RAMP_FRACTION: usize = 16;

/// The sum of the budgets on a pool, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Budget(pub(super) usize);

impl Budget {
    /// The most that an arena with these figures may reserve, once it holds `more` bytes more.
    pub(super) fn ceiling(self, arena: &Stats, more: usize) -> usize {
        // An object that only passes through the tier is outside the budget.
        let objects = self.0.max(arena.requested_bytes.saturating_add(more));
        let rounding = arena.live_blocks * ALIGNMENT;
        objects.saturating_add(self.0 / HEADROOM_FRACTION + LEAST_HEADROOM + rounding)
    }

    pub(super) fn batch(self) -> usize {
        self.0 / BATCH_FRACTION
    }

    pub(super) fn shared_up_to(self) -> usize {
        SHARED_UP_TO.max(self.0 / MOST_SEGMENTS / HUGE_PAGE * HUGE_PAGE)
    }

    /// Where a block may go in an arena whose segments cannot be divided.
    #[inline]
    pub(super) fn fit(self, request: &HostRequest, arena: &Stats, limit: usize) -> Fit {
        let least = request.least_segment();
        if request.len <= self.shared_up_to() {
            return Fit::Within(BLOCKS_PER_SEGMENT * self.shared_up_to());
        }
        let live = arena.reserved_bytes - arena.cached_bytes - arena.pending_bytes;
        let allowed = (self.0 / PADDING_FRACTION).min(limit.saturating_sub(self.0) / 2);
        let left = allowed.saturating_sub(live - arena.requested_bytes);
        Fit::Whole(least + left.min(least / 2))
    }

    /// The size of a new segment for the budgeted arena: at most `most`, unless the block needs
    /// more.
    pub(super) fn segment(self, request: &HostRequest, reserved: usize, most: usize) -> usize {
        if request.len > self.shared_up_to() {
            return request.least_segment();
        }
        let step = (reserved / RAMP_FRACTION).min(SHARED_SEGMENT).max(reserved / GROWTH_FRACTION);
        let step = step.clamp(1, BLOCKS_PER_SEGMENT * self.shared_up_to());
        // Whole blocks, so that more of the same size leave no remainder.
        let blocks = step.next_multiple_of(HUGE_PAGE).min(most) / PAGE * PAGE / request.len;
        (blocks * request.len).next_multiple_of(PAGE).max(request.least_segment())
    }
}
