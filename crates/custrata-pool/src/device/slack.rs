//! How far a pool grows past its peak of live bytes, so that streams need not steal.

use super::heaps::Heaps;
use super::memory::Memory;
use super::request::Request;

/// For any request, the slack is this fraction of the peak.
const SLACK_FRACTION: u64 = 8;
/// Small heaps swing widely for their size, so requests up to this size get as much again for each
/// stream, as far as all slack together stays within two thirds of the peak.
const SLACK_PER_STREAM: u64 = 4 << 20;
/// The part of that which a stream gets however low the peak is.
const LEAST_SLACK_PER_STREAM: u64 = 1 << 20;
/// Up to this many heaps, looking through all of them costs about as much as a steal.
const FEW_HEAPS: u64 = 4;

impl Request {
    pub(super) fn is_small(&self) -> bool {
        self.len <= SLACK_PER_STREAM
    }
}

impl Heaps {
    pub(super) fn are_many(&self) -> bool {
        self.count() > FEW_HEAPS
    }

    /// Whether the pool would still be near its peak of live bytes after growing for a request.
    pub(super) fn have_slack_for(&self, request: &Request, memory: &Memory) -> bool {
        let (streams, peak) = (self.count(), self.totals.recent_peak() as u64);
        let mut slack = peak / SLACK_FRACTION;
        if request.is_small() {
            slack = (slack + streams * SLACK_PER_STREAM)
                .min(peak * 2 / 3)
                .max(streams * LEAST_SLACK_PER_STREAM);
        }
        let room = (peak + slack).saturating_sub(memory.reserved());
        room >= request.len.max(memory.page) && !self.is_cramped()
    }

    /// Whether the heaps are so many and so small that their slack serves best if it is shared.
    pub(super) fn share_slack(&self) -> bool {
        let small_slack = self.count() * SLACK_PER_STREAM;
        let is_mostly_small = small_slack > self.totals.recent_peak() as u64 / SLACK_FRACTION;
        self.are_many() && is_mostly_small && !self.is_cramped()
    }

    /// Whether the heaps, which own `owned` bytes between them, could only grow into the slack.
    pub(super) fn own_enough(&self, owned: u64, memory: &Memory) -> bool {
        let peak = self.totals.recent_peak() as u64;
        owned + memory.page > peak.max(self.count() * LEAST_SLACK_PER_STREAM)
    }
}
