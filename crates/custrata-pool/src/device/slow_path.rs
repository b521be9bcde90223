//! What a miss falls back on: the steps below, then the driver's cleanup queue, reclaimers, and an
//! error.

use std::ops::{ControlFlow, Range};

use custrata_driver::Result;
use custrata_driver::plumbing::{Block, Pending};

use super::Pool;
use super::chunk_allocator::{ChunkAllocator, Need, unless_full};
use super::heap::{Found, Heap, Pieces, Stitched, StreamHeap};
use super::last_use::{LastUse, poll};
use super::request::Request;
use super::steal::{Accept, RUNS_CHECKED, SMALLEST_STEAL};
use super::stitch::{Stitch, plan};
use crate::placement::Run;

/// The reuse-first heap stitches rather than grows once this fraction of the pool is not in use.
const REUSE_FIRST_UNUSED_FRACTION: u64 = 64;
/// The heaps' free runs are coalesced after this many searches for each heap, so that visiting
/// all of them adds a constant to the cost of a steal. A tight pool coalesces after one
/// search for each heap.
const SEARCHES_PER_HEAP: usize = 8;
/// Under pressure, this fraction of a heap's held blocks is freed at once, so that a long queue
/// is not polled again for each of them.
const HELD_FRACTION: usize = 8;
/// Free runs below this fraction of a page are not worth looking through for the ends of a stitch.
const SMALLEST_PIECE_FRACTION: u64 = 4;

/// One way to serve a request that waits for nothing on the host.
#[derive(Clone, Copy)]
enum Step {
    /// The heap's free runs, with the held blocks whose work on other streams is done.
    Own,
    /// The heap's held blocks, behind a wait on the GPU.
    OwnHeld,
    /// A loan from the shared heap.
    Borrow,
    /// New memory for a heap that has lost some to others, and now turns out to need it.
    Replace,
    /// One run of one other heap.
    Steal(Accept),
    /// The finished runs of all heaps, merged, and else new memory.
    MergeOrGrow,
    /// Anything that can serve: pending runs of all heaps, merged, extended or stitched. Only this
    /// step overlooks nothing, so it comes last.
    Pack,
}

const STREAM_STEPS: &[Step] = &[
    Step::Own,
    Step::Borrow,
    Step::Replace,
    Step::Steal(Accept::Finished),
    Step::MergeOrGrow,
    Step::OwnHeld,
    Step::Steal(Accept::Pending),
    Step::Pack,
];
const REUSE_FIRST_STEPS: &[Step] = &[Step::OwnHeld, Step::Pack];

/// A block, or what is missing for one.
type Outcome<Lack> = ControlFlow<Found, Lack>;

/// The runs of a heap that could serve a request: alone, or merged with another heap's. The search
/// for the former goes `depth` runs into each size class.
fn candidates(heap: &Heap, request: &Request, depth: usize) -> impl Iterator<Item = Run> {
    let fitting = heap.placement.fitting(request.len, request.alignment, depth);
    heap.placement.outer_runs().chain(fitting.take(RUNS_CHECKED))
}

impl Pool {
    /// Serves any request, and returns the work that the block's first use must wait for.
    #[inline(never)]
    pub(super) fn allocate(
        &self,
        heap: &StreamHeap,
        request: &Request,
    ) -> Result<(Block, Pending)> {
        self.enter()?;
        if self.hooks.is_over_limit() {
            self.trim_to_limit();
        }
        let Found { block, last_use } = self.find_or_reclaim(heap, request)?;
        let may_be_peak = heap.lock().account.charge();
        if may_be_peak {
            self.heaps.lock().update_peak(heap);
        }
        Ok((block, last_use.into_pending()))
    }

    fn find_or_reclaim(&self, heap: &StreamHeap, request: &Request) -> Result<Found> {
        loop {
            if let Some(found) = self.find(heap, request)? {
                return Ok(found);
            }
            if !self.chunks.lock().could_hold(request) {
                return Err(self.out_of_memory(request));
            }
            if !self.memory.is_virtual {
                // Idle plain allocations can only be joined by way of the driver.
                self.trim(0);
            }
            self.wait_for_returns();
            if let Some(found) = self.find(heap, request)? {
                return Ok(found);
            }
            if heap.reuses_first() {
                return Err(self.out_of_memory(request));
            }
            if !self.hooks.reclaimers.reclaim(request.bytes) {
                // Another thread may have just spilled what the reclaimers had.
                return self.find(heap, request)?.ok_or_else(|| self.out_of_memory(request));
            }
        }
    }

    fn find(&self, heap: &StreamHeap, request: &Request) -> Result<Option<Found>> {
        for step in if heap.reuses_first() { REUSE_FIRST_STEPS } else { STREAM_STEPS } {
            let found = match *step {
                Step::Own => take_own(heap, request),
                Step::OwnHeld => take_held(heap, request),
                Step::Borrow => self.borrow(heap, request)?,
                Step::Replace => self.replace(heap, request)?,
                Step::Steal(accept) => self
                    .coalesce_if_due(heap, request)
                    .or_else(|| self.steal(heap, request, accept)),
                Step::MergeOrGrow => self.merge_or_grow(heap, request)?,
                Step::Pack => self.pack(heap, request)?,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Grows a heap that was stolen from. Streams that take turns at the same memory would
    /// otherwise steal it back and forth for ever. The headroom is bounded, so memory that is large
    /// or long idle is still shared.
    fn replace(&self, heap: &StreamHeap, request: &Request) -> Result<Option<Found>> {
        let was_stolen_from = heap.lock().was_stolen_from;
        let may_grow = was_stolen_from && self.has_headroom_for(request);
        let grew = may_grow && self.extend(heap, request)?;
        Ok(grew.then(|| heap.lock().take(request)).flatten())
    }

    fn has_headroom_for(&self, request: &Request) -> bool {
        self.heaps.lock().have_headroom_for(request, &self.memory)
    }

    /// Gives a heap new memory for a request, if there is any, without a look at other heaps.
    pub(super) fn extend(&self, heap: &StreamHeap, request: &Request) -> Result<bool> {
        let allocator = &mut *self.chunks.lock();
        let mut free: Vec<_> = heap.lock().placement.outer_runs().map(|run| run.range()).collect();
        free.sort_unstable_by_key(|extent| extent.start);
        let need = Need { free: &free, ..allocator.need_apart(request) };
        self.grow(allocator, heap, need)
    }

    /// Coalesces the heaps' free runs if enough steals have cut them up, and looks in `heap` again.
    fn coalesce_if_due(&self, heap: &StreamHeap, request: &Request) -> Option<Found> {
        let mut list = self.heaps.lock();
        let searches_per_heap = if list.is_tight() { 1 } else { SEARCHES_PER_HEAP };
        if list.all.len() == 1 || list.searches < list.all.len() * searches_per_heap {
            return None;
        }
        list.searches = 0;
        let (heaps, work) = (list.all.clone(), list.work_between_heaps());
        drop(list);
        let meeting = heaps.iter().zip(&work).filter(|(_, work)| !work.is_empty());
        meeting.for_each(|(heap, _)| heap.flush());
        poll(work.into_iter().flat_map(LastUse::each_point).collect());
        self.heaps.lock().coalesce();
        heap.lock().take(request)
    }

    fn merge_or_grow(&self, heap: &StreamHeap, request: &Request) -> Result<Option<Found>> {
        // With many heaps, a look through all pays only if it saves a large pool from growing by
        // more than a small block. A full pool goes on to pending memory, which costs less to find.
        if self.heaps.lock().are_many() {
            if self.chunks.lock().remaining() == 0 {
                return Ok(None);
            }
            let is_small = request.len < SMALLEST_STEAL && !self.heaps.lock().is_tight();
            if (is_small || self.has_headroom_for(request))
                && self.extend(heap, request)?
                && let Some(found) = heap.lock().take(request)
            {
                return Ok(Some(found));
            }
        }
        self.poll_all(heap, request);
        let allocator = &mut *self.chunks.lock();
        loop {
            let free = match self.merge(heap, request, Accept::Finished) {
                ControlFlow::Break(found) => return Ok(Some(found)),
                ControlFlow::Continue(free) => free,
            };
            let need = Need { free: &free, ..allocator.need_apart(request) };
            if !self.grow(allocator, heap, need)? {
                return Ok(None);
            }
            if let Some(found) = heap.lock().take(request) {
                return Ok(Some(found));
            }
        }
    }

    fn pack(&self, heap: &StreamHeap, request: &Request) -> Result<Option<Found>> {
        let reuses_first = heap.reuses_first();
        if reuses_first {
            self.poll_all(heap, request);
        } else {
            self.flush_for(Some(heap));
        }
        let allocator = &mut *self.chunks.lock();
        if request.len > allocator.ceiling() {
            return Ok(None);
        }
        let mut need = allocator.need(request);
        if reuses_first {
            need.chunk_size = allocator.reuse_first_chunk_size(request.len);
        }
        loop {
            if reuses_first
                && let ControlFlow::Break(found) = self.merge(heap, request, Accept::Finished)
            {
                return Ok(Some(found));
            }
            if let Some(found) = take_held(heap, request) {
                return Ok(Some(found));
            }
            let free = match self.merge(heap, request, Accept::Pending) {
                ControlFlow::Break(found) => return Ok(Some(found)),
                ControlFlow::Continue(free) => free,
            };
            // Growing a pending run can cost less than growing a finished one.
            let may_grow = !reuses_first
                || self.unused(allocator) <= allocator.reserved() / REUSE_FIRST_UNUSED_FRACTION;
            if may_grow && self.grow(allocator, heap, Need { free: &free, ..need })? {
                continue;
            }
            let missing = match self.stitch(allocator, heap, request)? {
                ControlFlow::Break(found) => return Ok(Some(found)),
                ControlFlow::Continue(missing) => missing,
            };
            if !self.grow(allocator, heap, Need { len: missing, ..need })? {
                return Ok(None);
            }
        }
    }

    /// What is reserved but not requested.
    fn unused(&self, allocator: &ChunkAllocator) -> u64 {
        let list = self.heaps.lock();
        let requested: usize = list.all.iter().map(|heap| heap.lock().account.requested).sum();
        allocator.reserved().saturating_sub(requested as u64)
    }

    /// Asks the driver about the work on all memory that could serve the request.
    fn poll_all(&self, requester: &StreamHeap, request: &Request) {
        self.flush_for(Some(requester));
        let heaps = self.heaps.lock().all.clone();
        let mut points = Vec::new();
        for other in &heaps {
            let heap = other.lock();
            points.extend(heap.held_points().cloned());
            let runs =
                candidates(&heap, request, RUNS_CHECKED).take_while(|_| other.id != requester.id);
            let last_uses = runs.map(|run| heap.last_use(&run.range(), run.stamp));
            let last_uses: Vec<_> = last_uses.chain(heap.work_on_loans()).collect();
            drop(heap);
            points.extend(LastUse::each_point(last_uses));
        }
        poll(points);
        heaps.iter().for_each(|heap| heap.lock().release_finished_held());
    }

    /// Takes the best-fitting extent of all heaps. If none fits, it gives the extents that it saw.
    fn merge(
        &self,
        requester: &StreamHeap,
        request: &Request,
        accept: Accept,
    ) -> Outcome<Vec<Range<u64>>> {
        let list = self.heaps.lock();
        match accept {
            Accept::Finished => list.recall_loans(accept),
            Accept::Pending => list.expose_pending(),
        }
        let mut locked = list.lock_runs(|other, heap| match accept {
            Accept::Pending => candidates(heap, request, usize::MAX)
                .filter(|run| other.id == requester.id || accept.allows(heap, run))
                .collect(),
            Accept::Finished if other.id == requester.id => heap.placement.outer_runs().collect(),
            Accept::Finished => candidates(heap, request, RUNS_CHECKED)
                .filter(|run| accept.allows(heap, run))
                .collect(),
        });
        if let Some(found) = locked.heap(requester).take(request) {
            return ControlFlow::Break(found);
        }
        let free = locked.extents();
        let start_in = |extent: &Range<u64>| extent.start.next_multiple_of(request.alignment);
        let fitting = free.iter().filter(|extent| start_in(extent) + request.len <= extent.end);
        let Some(start) = fitting.min_by_key(|extent| extent.end - extent.start).map(start_in)
        else {
            return ControlFlow::Continue(free);
        };
        let (slot, last_use) = locked.transfer(start..start + request.len, requester);
        ControlFlow::Break(Found {
            block: locked.heap(requester).admit(slot, start, request),
            last_use,
        })
    }

    /// Gives a heap new memory, if there is any to be had.
    fn grow(
        &self,
        allocator: &mut ChunkAllocator,
        heap: &StreamHeap,
        need: Need<'_>,
    ) -> Result<bool> {
        let live = heap.lock().account.requested as u64;
        let need = Need { stays_apart: need.stays_apart && !self.heaps.lock().is_tight(), ..need };
        let Some(added) = allocator.grow(need, heap.id, live)? else { return Ok(false) };
        let mut list = self.heaps.lock();
        list.likely_victim = heap.id;
        let mut heap = heap.lock();
        heap.add_finished(added.clone(), |_| self.memory.is_virtual);
        if self.memory.is_virtual {
            heap.placement.set_frontier(added.end);
        } else {
            list.segment_starts.insert(added.start);
        }
        Ok(true)
    }

    /// Serves a request from chunks that lie apart, or says how many bytes are missing.
    fn stitch(
        &self,
        allocator: &mut ChunkAllocator,
        heap: &StreamHeap,
        request: &Request,
    ) -> Result<Outcome<u64>> {
        if !self.memory.is_virtual || request.len <= self.memory.page {
            return Ok(ControlFlow::Continue(request.len));
        }
        let list = self.heaps.lock();
        let mut locked =
            list.lock_long_runs(self.memory.page / SMALLEST_PIECE_FRACTION, Some(heap));
        let free = locked.extents();
        let (stitch, mut window) = match allocator.stitches.reuse(&free, request) {
            Some((stitch, window)) => (Ok(stitch), window),
            None => {
                let chunks: Vec<_> = allocator.chunks.values().map(|c| c.primary.clone()).collect();
                match plan::choose(&chunks, &free, request) {
                    Ok((chosen, window)) => (Err(chosen), window),
                    Err(missing) => return Ok(ControlFlow::Continue(missing.max(1))),
                }
            }
        };
        let (mut pieces, mut last_use) = (Pieces::new(), LastUse::default());
        window.pieces.sort_unstable_by_key(|piece| piece.start);
        for piece in window.pieces {
            let (slot, used) = locked.transfer(piece, heap);
            locked.heap(heap).hold(slot);
            pieces.push(slot);
            last_use.add(used);
        }
        drop(locked);
        drop(list);
        let map = |chosen: Vec<Range<u64>>| {
            let chunks = chosen.iter().map(|chunk| allocator.chunks[&chunk.start].clone());
            Stitch::new(&self.memory, chunks.collect()).map(|new| allocator.stitches.insert(new))
        };
        match stitch.or_else(map) {
            Ok(stitch) => {
                let address = stitch.start() + window.offset;
                let stitched = Stitched { stitch, pieces, request: *request };
                let block = heap.lock().admit_stitched(address, stitched);
                Ok(ControlFlow::Break(Found { block, last_use }))
            }
            Err(error) => {
                let pending = last_use.into_pending();
                heap.lock().give_back(&pieces, &pending);
                unless_full::<()>(Err(error)).map(|_| ControlFlow::Continue(request.len))
            }
        }
    }
}

/// Takes a free run, after asking the driver about the held blocks if none fits.
fn take_own(heap: &StreamHeap, request: &Request) -> Option<Found> {
    let mut locked = heap.lock();
    let found = locked.take(request);
    if found.is_some() || locked.held.is_empty() {
        return found;
    }
    let points = locked.held_points().cloned().collect();
    drop(locked);
    poll(points);
    let mut locked = heap.lock();
    locked.release_finished_held();
    locked.take(request)
}

/// Frees a heap's held blocks, oldest first, until the request fits.
fn take_held(heap: &StreamHeap, request: &Request) -> Option<Found> {
    let mut locked = heap.lock();
    loop {
        if let Some(found) = locked.take(request) {
            return Some(found);
        }
        let batch = if heap.reuses_first() { 1 } else { locked.held.len() / HELD_FRACTION + 1 };
        if !(0..batch).all(|_| locked.release_oldest_held()) {
            return None;
        }
    }
}
