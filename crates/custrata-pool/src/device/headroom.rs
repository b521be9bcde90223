//! How far a pool grows past its peak of live bytes, so that streams need not steal.

use super::heaps::Heaps;
use super::memory::Memory;
use super::request::Request;

/// For any request, the headroom is this fraction of the peak.
const HEADROOM_FRACTION: u64 = 8;
/// The live bytes of small heaps vary widely, so requests up to this size get this much more for
/// each stream, as far as all headroom together stays within two thirds of the peak.
const HEADROOM_PER_STREAM: u64 = 4 << 20;
/// The headroom that each stream gets for small requests, however low the peak is.
const LEAST_HEADROOM_PER_STREAM: u64 = 1 << 20;
/// Up to this many heaps, looking through all of them costs about as much as a steal.
const FEW_HEAPS: u64 = 4;

impl Request {
    pub(super) fn is_small(&self) -> bool {
        self.len <= HEADROOM_PER_STREAM
    }
}

impl Heaps {
    pub(super) fn are_many(&self) -> bool {
        self.count() > FEW_HEAPS
    }

    /// Whether the pool would still be near its peak of live bytes after growing for a request.
    pub(super) fn have_headroom_for(&self, request: &Request, memory: &Memory) -> bool {
        let (streams, peak) = (self.count(), self.totals.recent_peak() as u64);
        let mut headroom = peak / HEADROOM_FRACTION;
        if request.is_small() {
            headroom = (headroom + streams * HEADROOM_PER_STREAM)
                .min(peak * 2 / 3)
                .max(streams * LEAST_HEADROOM_PER_STREAM);
        }
        let left = (peak + headroom).saturating_sub(memory.reserved());
        left >= request.len.max(memory.page) && !self.is_tight()
    }

    /// Whether the heaps are so many and so small that their headroom serves best if it is shared.
    pub(super) fn share_headroom(&self) -> bool {
        let small_headroom = self.count() * HEADROOM_PER_STREAM;
        let is_mostly_small = small_headroom > self.totals.recent_peak() as u64 / HEADROOM_FRACTION;
        self.are_many() && is_mostly_small && !self.is_tight()
    }

    /// Whether the heaps, which own `owned` bytes between them, could only grow into the headroom.
    pub(super) fn own_enough(&self, owned: u64, memory: &Memory) -> bool {
        let peak = self.totals.recent_peak() as u64;
        owned + memory.page > peak.max(self.count() * LEAST_HEADROOM_PER_STREAM)
    }
}
