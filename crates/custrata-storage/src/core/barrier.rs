//! The state of one request's barrier. `queues` explains barriers, and raises and lowers them.

use std::time::Duration;

use smallvec::SmallVec;

use super::Place;

/// How long a barrier first stands without progress.
pub(crate) const FIRST_GRACE: Duration = Duration::from_millis(10);
const GRACE_GROWTH: u32 = 4;
pub(super) const LONGEST_GRACE: Duration = Duration::from_secs(10);
/// A barrier on a place lets this many blocking requests pass before any queues. A request that
/// queues may find the capacity taken, by guards whose holders wait for its caller's guards.
const FREE_PASSES: u8 = 8;

#[derive(Debug)]
pub(super) struct Barrier {
    pub(super) is_up: bool,
    /// Whether the barrier is in the queues. A request that is served at once never needs that.
    pub(super) is_entered: bool,
    /// Where the request lacks capacity.
    pub(super) places: SmallVec<[Place; 2]>,
    /// While the barrier is up, the time of its last progress; otherwise the time when it was
    /// lowered.
    pub(super) since: Duration,
    pub(super) grace: Duration,
    /// How long the barrier stays down.
    pub(super) backoff: Duration,
    /// The count of accesses when it was lowered, until a guard from before then is released.
    pub(super) fell_at: Option<u64>,
    pub(super) free_passes: u8,
}

impl Barrier {
    pub(super) fn new(time: Duration) -> Self {
        Self {
            is_up: true,
            is_entered: false,
            places: SmallVec::new(),
            since: time,
            grace: FIRST_GRACE,
            backoff: Duration::ZERO,
            fell_at: None,
            free_passes: FREE_PASSES,
        }
    }

    pub(super) fn lengthen(&mut self) {
        (self.backoff, self.fell_at) = (2 * self.grace, None);
        self.grace = (GRACE_GROWTH * self.grace).min(LONGEST_GRACE);
    }
}
