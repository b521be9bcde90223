//! The chunks that a pool has, and how it gets more.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use custrata_driver::plumbing::sync::Ordering;
use custrata_driver::{Context, Error, ErrorKind, Result};

use super::memory::{Chunk, Memory, is_too_small_for_pages};
use super::stitch::Stitch;
use crate::placement::UNIT;

/// A chunk costs the driver about the same whatever its size, so large ones grow a pool faster.
const LARGEST_CHUNK: u64 = 32 << 20;
/// Only whole chunks can be stitched, so a pool that has to fit a limit needs this many or more.
const CHUNKS_PER_LIMIT: u64 = 512;
/// With these two, frugal blocks of mixed sizes stay within 3% of their sum.
const CHUNKS_PER_MIXED_BLOCK: u64 = 8;
const LARGEST_MIXED_CHUNK: u64 = 8 << 20;
/// Growth is rounded up by at most this fraction of what the pool has.
const STEPS_PER_POOL: u64 = 64;
/// Before more chunks than this are made, the driver is asked whether it has the memory.
const CHUNKS_ON_TRUST: u64 = 16;

/// Memory that a pool lacks.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    /// The length of the free run that is wanted.
    pub(super) len: u64,
    pub(super) alignment: u64,
    /// Free extents, by address. The run builds on one where that saves memory.
    pub(super) free: &'a [Range<u64>],
    /// Chunks are no larger than this, unless a page is.
    pub(super) grain: u64,
}

pub(super) struct Supply {
    pub(super) memory: Arc<Memory>,
    pub(super) limit: Option<usize>,
    /// By address: those whose memory the lanes own. Others may still be on their way back.
    pub(super) chunks: BTreeMap<u64, Arc<Chunk>>,
    /// Most recently used first.
    pub(super) stitches: VecDeque<Arc<Stitch>>,
    /// The length of the frugal lane's last miss.
    last_frugal_len: u64,
}

/// Turns the driver's refusal for lack of memory into `None`.
pub(super) fn unless_full<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        other => other.map(Some),
    }
}

impl Supply {
    pub(super) fn new(memory: Arc<Memory>, limit: Option<usize>) -> Self {
        Self {
            memory,
            limit,
            chunks: BTreeMap::new(),
            stitches: VecDeque::new(),
            last_frugal_len: 0,
        }
    }

    pub(super) fn reserved(&self) -> u64 {
        self.memory.reserved.load(Ordering::SeqCst)
    }

    /// The most that the pool can ever hold.
    pub(super) fn ceiling(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit as u64).min(self.memory.capacity)
    }

    /// How much more the pool may reserve.
    pub(super) fn room(&self) -> u64 {
        let unit = if self.memory.is_virtual { self.memory.page } else { UNIT };
        self.ceiling().saturating_sub(self.reserved()) / unit * unit
    }

    /// The largest power of two up to `bytes`, from a page to the largest chunk.
    fn chunk_size(&self, bytes: u64) -> u64 {
        (1 << bytes.max(1).ilog2()).min(LARGEST_CHUNK).max(self.memory.page)
    }

    /// The grain for a block of the frugal lane. Blocks of one size fill each other's gaps, but
    /// mixed sizes leave gaps that only small chunks can be stitched from.
    pub(super) fn frugal_grain(&mut self, len: u64) -> u64 {
        let is_mixed = std::mem::replace(&mut self.last_frugal_len, len) != len;
        if is_mixed { (len / CHUNKS_PER_MIXED_BLOCK).min(LARGEST_MIXED_CHUNK) } else { u64::MAX }
    }

    /// The chunks that lie wholly within `range`.
    pub(super) fn chunks_within(&self, range: &Range<u64>) -> impl Iterator<Item = &Arc<Chunk>> {
        let chunks = self.chunks.range(range.clone()).map(|(_, chunk)| chunk);
        chunks.take_while(|chunk| chunk.home.end <= range.end)
    }

    pub(super) fn chunk_at(&self, address: u64) -> Option<&Arc<Chunk>> {
        let (_, chunk) = self.chunks.range(..=address).next_back()?;
        chunk.home.contains(&address).then_some(chunk)
    }

    /// Adds memory, if the limit and the device allow, and returns its addresses.
    pub(super) fn grow(&mut self, need: Need<'_>) -> Result<Option<Range<u64>>> {
        let grain = self.chunk_size(need.grain.min(self.ceiling() / CHUNKS_PER_LIMIT));
        let step = self.chunk_size(self.reserved() / STEPS_PER_POOL).min(grain);
        let least_step = if self.memory.is_virtual { self.memory.page } else { UNIT };
        for step in [step, least_step] {
            let chunks = if self.memory.is_virtual {
                self.map_chunks(Need { grain, ..need }, step)
            } else {
                self.allocate_chunk(need.len + need.alignment - UNIT, step)
            };
            let Some(chunks) = unless_full(chunks)? else { continue };
            let (Some(first), Some(last)) = (chunks.first(), chunks.last()) else { break };
            let (added, reserved) = (first.home.start..last.home.end, self.reserved());
            self.chunks.extend(chunks.into_iter().map(|chunk| (chunk.home.start, Arc::new(chunk))));
            self.memory.peak_reserved.fetch_max(reserved, Ordering::Relaxed);
            tracing::debug!(bytes = added.end - added.start, reserved, "the device pool grew");
            return Ok(Some(added));
        }
        Ok(None)
    }

    /// Gives no chunk if there is no room.
    fn allocate_chunk(&self, len: u64, step: u64) -> Result<Vec<Chunk>> {
        let wanted = if is_too_small_for_pages(self.ceiling()) {
            u64::MAX
        } else {
            len.next_multiple_of(step)
        };
        let amount = wanted.min(self.room());
        (amount >= len).then(|| Chunk::plain(&self.memory, amount)).into_iter().collect()
    }

    /// Gives no chunks if there is no room.
    fn map_chunks(&self, need: Need<'_>, step: u64) -> Result<Vec<Chunk>> {
        let (Need { len, alignment, free, grain }, memory, room) =
            (need, &self.memory, self.room());
        let deficit_at = |gap_start: u64| {
            let below = free.binary_search_by_key(&gap_start, |extent| extent.end);
            let start = below.map_or(gap_start, |index| free[index].start);
            (start.next_multiple_of(alignment) + len).saturating_sub(gap_start).max(1)
        };
        let range = memory.take_addresses(len, |gap| {
            let (deficit, gap_len) = (deficit_at(gap.start), gap.end - gap.start);
            let amount = deficit.next_multiple_of(step).min(room.max(memory.page)).min(gap_len);
            (deficit <= gap_len).then_some((deficit, gap.start..gap.start + amount))
        })?;
        let deficit = deficit_at(range.start);
        let mut rest = range.clone();
        let mut map = || {
            let is_large = deficit > CHUNKS_ON_TRUST * grain;
            if deficit > room || is_large && deficit > memory.unallocated()? {
                return Ok(Vec::new());
            }
            let mut chunks = Vec::new();
            while !rest.is_empty() {
                let end = rest.end.min(rest.start + grain);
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
            let message = format!("{from:?} is no peer of {to:?}; `copy_peer` needs no access");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let homes = self.chunks.values().map(|chunk| &chunk.home);
        let mut mapped = homes.chain(self.stitches.iter().map(|stitch| stitch.addresses()));
        mapped.try_for_each(|range| memory.open(range, Some(peer)))?;
        memory.peers.lock().push((peer.clone(), None));
        Ok(())
    }
}
