//! The chunks that a pool has, and how the pool gets more.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use custrata_driver::plumbing::sync::Ordering;
use custrata_driver::{Context, Error, ErrorKind, Result};

use super::memory::{Chunk, Memory, is_too_small_for_pages};
use super::request::Request;
use super::stitch::StitchCache;
use crate::placement::UNIT;

/// A chunk costs the driver about the same whatever its size, so large ones grow a pool faster.
const LARGEST_CHUNK: u64 = 32 << 20;
/// Only whole chunks can be stitched, so a pool that has to fit a limit needs this many or more.
const CHUNKS_PER_LIMIT: u64 = 512;
/// A gap that a block leaves can be stitched only in whole chunks, so under a limit a block is made
/// of this many or more.
const CHUNKS_PER_BLOCK: u64 = 4;
/// A block above this fraction of the limit fits again only if little of its memory is lost around
/// the smaller blocks that use it in between. So its chunks are finer, down to a size below which
/// stitching it takes too many driver calls.
const HUGE_FRACTION: u64 = 32;
const HUGE_CHUNKS_PER_LIMIT: u64 = 2048;
const SMALLEST_HUGE_CHUNK: u64 = 4 << 20;
/// A reuse-first block of mixed sizes is made of this many chunks or more, each at most
/// [`LARGEST_MIXED_CHUNK`]. The pool then stays within 3% of the sum of such blocks.
const CHUNKS_PER_MIXED_BLOCK: u64 = 8;
const LARGEST_MIXED_CHUNK: u64 = 8 << 20;
/// Growth is rounded up by at most this fraction of what the pool has reserved.
const STEPS_PER_POOL: u64 = 64;
/// Growth is rounded up by at most this fraction of what the heap has live.
const STEPS_PER_HEAP: u64 = 32;
/// Before more chunks than this are made, the driver is asked whether it has the memory.
const CHUNKS_UNCHECKED: u64 = 16;

/// Memory that a pool lacks.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    /// The length of the free run that is wanted.
    pub(super) len: u64,
    pub(super) alignment: u64,
    /// Free extents, by address. The new run extends one of them if that saves memory.
    pub(super) free: &'a [Range<u64>],
    /// Chunks are no larger than this, unless a page is.
    pub(super) chunk_size: u64,
    /// Whether to leave other heaps the addresses that they would grow into. A heap that grows in
    /// one piece packs as tightly as a pool with one stream.
    pub(super) stays_apart: bool,
}

pub(super) struct ChunkAllocator {
    pub(super) memory: Arc<Memory>,
    pub(super) limit: Option<usize>,
    /// The chunks whose memory the heaps own, by address. Other chunks may still be on their way
    /// back.
    pub(super) chunks: BTreeMap<u64, Arc<Chunk>>,
    pub(super) stitches: StitchCache,
    /// For the end of each growth, the heap that it was for.
    frontiers: BTreeMap<u64, u64>,
    /// The length of the reuse-first heap's last miss.
    last_reuse_first_len: u64,
}

/// Turns the driver's refusal for lack of memory into `None`.
pub(super) fn unless_full<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        other => other.map(Some),
    }
}

impl ChunkAllocator {
    pub(super) fn new(memory: Arc<Memory>, limit: Option<usize>) -> Self {
        Self {
            memory,
            limit,
            chunks: BTreeMap::new(),
            stitches: StitchCache::default(),
            frontiers: BTreeMap::new(),
            last_reuse_first_len: 0,
        }
    }

    pub(super) fn reserved(&self) -> u64 {
        self.memory.reserved()
    }

    /// What chunks are multiples of.
    fn unit(&self) -> u64 {
        if self.memory.is_virtual { self.memory.page } else { UNIT }
    }

    /// The most that the pool can ever hold.
    pub(super) fn ceiling(&self) -> u64 {
        let bytes = self.limit.map_or(u64::MAX, |limit| limit as u64).min(self.memory.capacity);
        bytes / self.unit() * self.unit()
    }

    /// Whether the pool could serve a request if the pool were empty.
    pub(super) fn could_hold(&self, request: &Request) -> bool {
        let padding = if self.memory.is_virtual { 0 } else { request.alignment - UNIT };
        request.len + padding <= self.ceiling()
    }

    /// How much more the pool may reserve.
    pub(super) fn remaining(&self) -> u64 {
        self.ceiling().saturating_sub(self.reserved())
    }

    /// The largest power of two up to `bytes`, from a page to the largest chunk.
    fn round_chunk(&self, bytes: u64) -> u64 {
        (1 << bytes.max(1).ilog2()).min(LARGEST_CHUNK).max(self.memory.page)
    }

    /// Memory for a request, wherever the least of it is needed.
    pub(super) fn need(&self, &Request { len, alignment, .. }: &Request) -> Need<'static> {
        let chunk_size = match self.limit {
            None => u64::MAX,
            Some(_) if len > self.ceiling() / HUGE_FRACTION => {
                SMALLEST_HUGE_CHUNK.max(self.ceiling() / HUGE_CHUNKS_PER_LIMIT)
            }
            Some(_) => len / CHUNKS_PER_BLOCK,
        };
        Need { len, alignment, free: &[], chunk_size, stays_apart: false }
    }

    pub(super) fn need_apart(&self, request: &Request) -> Need<'static> {
        Need { stays_apart: true, ..self.need(request) }
    }

    /// The chunk size for a block of the reuse-first heap. Blocks of one size fill each other's
    /// gaps, but mixed sizes leave gaps that only small chunks can be stitched from.
    pub(super) fn reuse_first_chunk_size(&mut self, len: u64) -> u64 {
        let is_mixed = std::mem::replace(&mut self.last_reuse_first_len, len) != len;
        if is_mixed { (len / CHUNKS_PER_MIXED_BLOCK).min(LARGEST_MIXED_CHUNK) } else { u64::MAX }
    }

    /// The chunks that lie wholly within `range`.
    pub(super) fn chunks_within(&self, range: &Range<u64>) -> impl Iterator<Item = &Arc<Chunk>> {
        let chunks = self.chunks.range(range.clone()).map(|(_, chunk)| chunk);
        chunks.take_while(|chunk| chunk.primary.end <= range.end)
    }

    /// Adds memory for a heap that has `live` bytes, if the limit and the device allow, and returns
    /// its addresses.
    pub(super) fn grow(
        &mut self,
        need: Need<'_>,
        heap: u64,
        live: u64,
    ) -> Result<Option<Range<u64>>> {
        if need.len > self.ceiling() || self.remaining() == 0 {
            return Ok(None);
        }
        let chunk_size = self.round_chunk(need.chunk_size.min(self.ceiling() / CHUNKS_PER_LIMIT));
        let step = (self.reserved() / STEPS_PER_POOL).min((live + need.len) / STEPS_PER_HEAP);
        let (step, least_step) = (self.round_chunk(step).min(chunk_size), self.unit());
        for step in [step, least_step] {
            let chunks = if self.memory.is_virtual {
                self.map_chunks(Need { chunk_size, ..need }, step, heap)
            } else {
                self.allocate_chunk(need.len + need.alignment - UNIT, step)
            };
            let Some(chunks) = unless_full(chunks)? else { continue };
            let (Some(first), Some(last)) = (chunks.first(), chunks.last()) else { break };
            let (added, reserved) = (first.primary.start..last.primary.end, self.reserved());
            self.chunks
                .extend(chunks.into_iter().map(|chunk| (chunk.primary.start, Arc::new(chunk))));
            if self.memory.is_virtual {
                self.frontiers.remove(&added.start);
                self.frontiers.insert(added.end, heap);
            }
            self.memory.peak_reserved.fetch_max(reserved, Ordering::Relaxed);
            tracing::debug!(bytes = added.end - added.start, reserved, "the device pool grew");
            return Ok(Some(added));
        }
        Ok(None)
    }

    /// Unlists a chunk, whose memory no heap has any more.
    pub(super) fn remove(&mut self, chunk: &Range<u64>) {
        self.chunks.remove(&chunk.start);
        self.frontiers.remove(&chunk.end);
    }

    /// Makes one plain allocation, or none if the limit is in the way.
    fn allocate_chunk(&self, len: u64, step: u64) -> Result<Vec<Chunk>> {
        let wanted = if is_too_small_for_pages(self.ceiling()) {
            u64::MAX
        } else {
            len.next_multiple_of(step)
        };
        let amount = wanted.min(self.remaining());
        (amount >= len).then(|| Chunk::plain(&self.memory, amount)).into_iter().collect()
    }

    /// Maps new chunks side by side, or none if the limit or the device is in the way.
    fn map_chunks(&self, need: Need<'_>, step: u64, heap: u64) -> Result<Vec<Chunk>> {
        let (Need { len, alignment, free, chunk_size, stays_apart }, memory, remaining) =
            (need, &self.memory, self.remaining());
        let deficit_at = |gap_start: u64| {
            let below = free.binary_search_by_key(&gap_start, |extent| extent.end);
            let start = below.map_or(gap_start, |index| free[index].start);
            (start.next_multiple_of(alignment) + len).saturating_sub(gap_start).max(1)
        };
        let range = memory.take_addresses(len, |mut gap| {
            let is_foreign = self.frontiers.get(&gap.start).is_some_and(|&owner| owner != heap);
            let middle = gap.start.midpoint(gap.end).next_multiple_of(memory.page);
            // Among gaps that need as much memory, the lowest is taken, and failing that the
            // longest is halved.
            let mut rank = 0;
            if stays_apart
                && is_foreign
                && deficit_at(gap.start) > len / 2
                && middle + len <= gap.end
            {
                (rank, gap.start) = (u64::MAX - (gap.end - gap.start), middle);
            }
            let (deficit, gap_len) = (deficit_at(gap.start), gap.end - gap.start);
            let amount =
                deficit.next_multiple_of(step).min(remaining.max(memory.page)).min(gap_len);
            (deficit <= gap_len).then_some(((deficit, rank), gap.start..gap.start + amount))
        })?;
        let deficit = deficit_at(range.start);
        let mut rest = range.clone();
        let mut map = || {
            let is_large = deficit > CHUNKS_UNCHECKED * chunk_size;
            if deficit > remaining || is_large && deficit > memory.unallocated()? {
                return Ok(Vec::new());
            }
            let mut chunks = Vec::new();
            while !rest.is_empty() {
                let end = rest.end.min(rest.start + chunk_size);
                chunks.push(Chunk::mapped(memory, rest.start..end)?);
                rest.start = end;
            }
            memory.open(&range, None).map(|()| chunks)
        };
        let chunks = map();
        memory.return_addresses(rest);
        chunks
    }

    pub(super) fn allow_peer(&mut self, peer: &Context) -> Result<()> {
        let memory = &self.memory;
        let (from, to) = (peer.device(), memory.context.device());
        if memory.is_peer(peer) {
            return Ok(());
        }
        if !memory.is_virtual {
            let access = peer.enable_peer_access(&memory.context)?;
            memory.peers.lock().push((peer.clone(), Some(access)));
            return Ok(());
        }
        if from != to && !from.can_access(to)? {
            let message = format!(
                "{from:?} cannot access the memory of {to:?}; copy with `copy_peer` instead"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let primary = self.chunks.values().map(|chunk| chunk.primary.clone());
        let mut mapped = primary.chain(self.stitches.iter().flat_map(|stitch| stitch.mapped()));
        mapped.try_for_each(|range| memory.open(&range, Some(peer)))?;
        memory.peers.lock().push((peer.clone(), None));
        Ok(())
    }
}
