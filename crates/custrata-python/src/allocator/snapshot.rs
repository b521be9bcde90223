//! A framework's blocks on one device, and the memory around them.

use std::ops::Range;

use super::deferred::LiveBlock;
use super::graphs::PoolId;

#[derive(Clone, Copy)]
pub(super) struct BlockInfo {
    pub(super) address: u64,
    pub(super) bytes: usize,
    pub(super) asked_bytes: usize,
    /// The stream's handle, with 0 for the default one.
    pub(super) stream: usize,
}

pub(super) struct MemoryLayout {
    /// The framework's memory and the pool's free memory, in order and with neighbours merged.
    pub(super) segments: Vec<Range<u64>>,
    pub(super) private_segments: Vec<(Range<u64>, PoolId)>,
    /// The live blocks, in order.
    pub(super) blocks: Vec<BlockInfo>,
}

impl BlockInfo {
    pub(super) fn of(live: &LiveBlock) -> Self {
        let (address, bytes) = (live.block.address, live.block.bytes);
        Self { address, bytes, asked_bytes: live.asked_bytes, stream: live.cache.handle.number() }
    }
}

/// The same addresses as ranges that are in order, and neither overlap nor touch.
pub(super) fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

/// The addresses of `from` that `less` lacks. Both are [merged].
pub(super) fn difference(from: &[Range<u64>], less: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut rest = Vec::new();
    for range in from {
        let (mut start, first) =
            (range.start, less.partition_point(|hole| hole.end <= range.start));
        for hole in less[first..].iter().take_while(|hole| hole.start < range.end) {
            rest.push(start..hole.start);
            start = hole.end;
        }
        rest.push(start..range.end);
    }
    rest.retain(|range| !range.is_empty());
    rest
}
