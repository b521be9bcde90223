//! Making one block of free chunks that lie apart.
//!
//! The chunks are mapped a second time, side by side, and stay mapped at home, where the block's
//! pieces count as live. Nothing is unmapped, so nothing has to wait on the host, and the home
//! range gets no holes. A stitch is kept after its block: a program that repeats itself finds it
//! again, and calls the driver no more.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::Pending;
use custrata_driver::plumbing::sync::Mutex;

use super::heap::Request;
use super::memory::{Chunk, Memory};
use super::supply::Supply;

/// Beyond this many, the stitch that has been idle longest is unmapped.
const STITCHES_KEPT: usize = 32;
/// A stitch is made longer by this fraction, so that it also fits a slightly larger request.
const SPARE_FRACTION: u64 = 32;

/// Chunks mapped side by side, none of them twice.
///
/// Dropping it calls the driver at once, so whoever owns it first sees its uses done.
pub(super) struct Stitch {
    memory: Arc<Memory>,
    addresses: Range<u64>,
    pub(super) chunks: Vec<Arc<Chunk>>,
    mapped_end: u64,
    uses: Mutex<Pending>,
}

/// Free memory that is contiguous in a stitch.
#[derive(Debug, Default)]
pub(super) struct Window {
    /// From the start of the stitch.
    pub(super) offset: u64,
    /// Where its bytes are at home.
    pub(super) pieces: Vec<Range<u64>>,
}

impl Stitch {
    pub(super) fn new(memory: &Arc<Memory>, chunks: Vec<Arc<Chunk>>) -> Result<Self> {
        let addresses = memory.reserve_addresses(chunks.iter().map(|chunk| chunk.len()).sum())?;
        let (memory, mapped_end) = (memory.clone(), addresses.start);
        let mut stitch = Self { memory, addresses, chunks, mapped_end, uses: Mutex::default() };
        for chunk in &stitch.chunks {
            // SAFETY: the addresses were reserved for these chunks, and are mapped in order.
            unsafe { chunk.map_again(stitch.mapped_end) }?;
            stitch.mapped_end += chunk.len();
        }
        stitch.memory.open(&stitch.addresses, None)?;
        tracing::debug!(chunks = stitch.chunks.len(), "the device pool remapped idle chunks");
        Ok(stitch)
    }

    pub(super) fn addresses(&self) -> &Range<u64> {
        &self.addresses
    }

    /// Notes the work of a block that is being freed.
    pub(super) fn note_use(&self, pending: &Pending) {
        let mut uses = self.uses.lock();
        uses.prune();
        uses.extend(pending.points().iter().cloned());
    }

    /// The work of all its freed blocks.
    pub(super) fn uses(&self) -> Pending {
        self.uses.lock().clone()
    }

    /// Whether no block lives in it. Only the holder of the supply can change that to false.
    pub(super) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
    }
}

impl Drop for Stitch {
    fn drop(&mut self) {
        if self.mapped_end > self.addresses.start {
            // SAFETY: these are the stitch's mappings, and its uses are done.
            unsafe { self.memory.unmap(&(self.addresses.start..self.mapped_end)) };
        }
        // SAFETY: this is the stitch's reservation, which is now unmapped.
        unsafe { self.memory.free_addresses(&self.addresses) };
    }
}

/// The first window for a request in `chunks`, laid side by side. `free` goes by address.
pub(super) fn window(
    chunks: &[Arc<Chunk>],
    free: &[Range<u64>],
    request: &Request,
) -> Option<Window> {
    let (mut window, mut len, mut chunk_offset) = (Window::default(), 0, 0);
    for Range { start, end } in chunks.iter().map(|chunk| chunk.home.clone()) {
        let first = free.partition_point(|extent| extent.end <= start);
        for extent in free[first..].iter().take_while(|extent| extent.start < end) {
            let mut part = extent.start.max(start)..extent.end.min(end);
            if len == 0 || window.offset + len != chunk_offset + (part.start - start) {
                part.start = part.start.next_multiple_of(request.alignment).min(part.end);
                window = Window { offset: chunk_offset + (part.start - start), pieces: Vec::new() };
                len = 0;
            }
            part.end = part.end.min(part.start + request.len - len);
            len += part.end - part.start;
            match window.pieces.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => window.pieces.push(part),
            }
            if len == request.len {
                return Some(window);
            }
        }
        chunk_offset += end - start;
    }
    None
}

impl Supply {
    /// A kept stitch with a free window for the request.
    pub(super) fn reuse_stitch(
        &mut self,
        free: &[Range<u64>],
        request: &Request,
    ) -> Option<(Arc<Stitch>, Window)> {
        let mut kept = self.stitches.iter().enumerate();
        let (index, window) =
            kept.find_map(|(index, stitch)| Some((index, window(&stitch.chunks, free, request)?)))?;
        self.stitches.make_contiguous()[..=index].rotate_right(1);
        Some((self.stitches[0].clone(), window))
    }

    /// Chooses chunks with a window for the request, or says how many bytes are missing.
    pub(super) fn plan_stitch(
        &self,
        free: &[Range<u64>],
        request: &Request,
    ) -> Result<(Vec<Arc<Chunk>>, Window), u64> {
        let mut longest_first: Vec<_> = free.iter().collect();
        longest_first.sort_by_key(|extent| Reverse(extent.end - extent.start));
        let (mut chunks, mut len) = (Vec::new(), 0);
        for chunk in longest_first.into_iter().flat_map(|extent| self.chunks_within(extent)) {
            if len >= request.len + request.len / SPARE_FRACTION {
                break;
            }
            len += chunk.len();
            chunks.push(chunk.clone());
        }
        if len < request.len {
            // A block can start in a chunk whose top is free, and end in one whose bottom is.
            let head = self.largest_part(free, |extent, home| {
                let start = extent.start.next_multiple_of(request.alignment);
                (extent.start > home.start && extent.end >= home.end).then(|| home.end - start)
            });
            let tail = self.largest_part(free, |extent, home| {
                let is_head = head.as_ref().is_some_and(|(_, chunk)| chunk.home == *home);
                let is_tail = extent.start <= home.start && extent.end < home.end;
                (is_tail && !is_head).then(|| extent.end - home.start)
            });
            len += head.iter().chain(&tail).map(|(len, _)| len).sum::<u64>();
            chunks.splice(..0, head.map(|(_, chunk)| chunk));
            chunks.extend(tail.map(|(_, chunk)| chunk));
        }
        let window = window(&chunks, free, request).ok_or(request.len.saturating_sub(len))?;
        Ok((chunks, window))
    }

    /// Of the chunks at the ends of the extents, the one for which `part` gives the most.
    fn largest_part(
        &self,
        free: &[Range<u64>],
        part: impl Fn(&Range<u64>, &Range<u64>) -> Option<u64>,
    ) -> Option<(u64, Arc<Chunk>)> {
        let ends =
            free.iter().flat_map(|extent| [(extent, extent.start), (extent, extent.end - 1)]);
        let parts = ends.filter_map(|(extent, address)| {
            let chunk = self.chunk_at(address)?;
            Some((part(extent, &chunk.home)?, chunk))
        });
        parts.max_by_key(|(len, _)| *len).map(|(len, chunk)| (len, chunk.clone()))
    }

    pub(super) fn keep_stitch(&mut self, stitch: Stitch) -> Arc<Stitch> {
        if self.stitches.len() >= STITCHES_KEPT
            && let Some(oldest) = self.stitches.iter().rposition(Stitch::is_idle)
            && let Some(oldest) = self.stitches.remove(oldest)
        {
            self.memory.context.device().cleanup().defer(oldest.uses(), move || drop(oldest));
        }
        let stitch = Arc::new(stitch);
        self.stitches.push_front(stitch.clone());
        stitch
    }
}
