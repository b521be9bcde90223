//! What a miss falls back on, in order: other streams' finished blocks, growth, pending blocks
//! behind a wait, stitching, the driver's cleanup queue, reclaimers, and an error.

use std::ops::Range;

use custrata_driver::Result;
use custrata_driver::plumbing::{Block, Pending, Point};

use super::Pool;
use super::heap::{Found, Heap, LastUse, Pieces, Request, Stitched};
use super::lanes::Lane;
use super::stitch::Stitch;
use super::supply::{Need, Supply, unless_full};
use crate::placement::Run;

/// How many of another lane's fitting runs are checked for one that is finished.
const RUNS_CHECKED: usize = 16;
/// The frugal lane stitches rather than grows once this fraction of the pool is not in use.
const FRUGAL_SLACK: u64 = 64;
/// Under pressure, this fraction of a lane's held blocks is freed at once, so that a long queue
/// is not polled again for each of them.
const HELD_FRACTION: usize = 8;
/// Free runs below this fraction of a page are not worth looking through for the ends of a stitch.
const SMALLEST_PIECE_FRACTION: u64 = 4;

/// Which free memory of other streams will do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Accept {
    Finished,
    Pending,
}

/// The outcome of one resort.
enum Step<Lack> {
    Found(Found),
    Lacks(Lack),
}

/// The runs of a lane that could serve a request: alone, or merged with another lane's. The search
/// for the former goes `depth` runs into each size class.
fn candidates(heap: &Heap, request: &Request, depth: usize) -> impl Iterator<Item = Run> {
    let fitting = heap.placement.fitting(request.len, request.alignment, depth);
    heap.placement.outer_runs().chain(fitting.take(RUNS_CHECKED))
}

impl Pool {
    /// Serves any request, and returns the work that the block's first use must wait for.
    #[inline(never)]
    pub(super) fn allocate(&self, lane: &Lane, request: &Request) -> Result<(Block, Pending)> {
        self.enter()?;
        if self.hooks.is_over_limit() {
            self.trim_to_limit();
        }
        let Found { block, last_use } = self.find_or_reclaim(lane, request)?;
        let is_covered = lane.heap.lock().is_covered();
        if !is_covered {
            self.lanes.lock().cover(lane);
        }
        Ok((block, last_use.into_pending()))
    }

    fn find_or_reclaim(&self, lane: &Lane, request: &Request) -> Result<Found> {
        loop {
            if let Some(found) = self.find(lane, request)? {
                return Ok(found);
            }
            if request.len > self.supply.lock().ceiling() {
                return Err(self.out_of_memory(request));
            }
            if !self.memory.is_virtual {
                // Idle plain allocations can only be joined by way of the driver.
                self.trim(0);
            }
            self.wait_for_returns();
            if let Some(found) = self.find(lane, request)? {
                return Ok(found);
            }
            if lane.is_frugal() {
                return Err(self.out_of_memory(request));
            }
            if !self.hooks.reclaimers.reclaim(request.bytes) {
                // Another thread may have just spilled what the reclaimers had.
                return self.find(lane, request)?.ok_or_else(|| self.out_of_memory(request));
            }
        }
    }

    /// Tries every resort that waits for nothing on the host.
    fn find(&self, lane: &Lane, request: &Request) -> Result<Option<Found>> {
        let frugal = lane.is_frugal();
        let own = if frugal { take_held(lane, request) } else { lane.heap.lock().take(request) };
        if own.is_some() {
            return Ok(own);
        }
        self.publish_for(Some(lane));
        self.poll(lane, request);
        let supply = &mut *self.supply.lock();
        if request.len > supply.ceiling() {
            return Ok(None);
        }
        let grain = if frugal { supply.frugal_grain(request.len) } else { u64::MAX };
        let need = Need { len: request.len, alignment: request.alignment, free: &[], grain };
        loop {
            let mut free = match self.gather(lane, request, Accept::Finished) {
                Step::Found(found) => return Ok(Some(found)),
                Step::Lacks(free) => free,
            };
            if !frugal && self.grow(supply, lane, Need { free: &free, ..need })? {
                continue;
            }
            if let Some(found) = take_held(lane, request) {
                return Ok(Some(found));
            }
            free = match self.gather(lane, request, Accept::Pending) {
                Step::Found(found) => return Ok(Some(found)),
                Step::Lacks(free) => free,
            };
            // Growing a pending run can cost less than growing a finished one.
            let may_grow = !frugal || self.unused(supply) <= supply.reserved() / FRUGAL_SLACK;
            if may_grow && self.grow(supply, lane, Need { free: &free, ..need })? {
                continue;
            }
            let missing = match self.stitch(supply, lane, request)? {
                Step::Found(found) => return Ok(Some(found)),
                Step::Lacks(missing) => missing,
            };
            if !self.grow(supply, lane, Need { len: missing, ..need })? {
                return Ok(None);
            }
        }
    }

    /// What is reserved but not requested.
    fn unused(&self, supply: &Supply) -> u64 {
        let requested =
            self.lanes.lock().all.iter().map(|l| l.heap.lock().requested).sum::<usize>();
        supply.reserved().saturating_sub(requested as u64)
    }

    /// Asks the driver about the work on the memory that could serve the request.
    fn poll(&self, lane: &Lane, request: &Request) {
        let lanes = self.lanes.lock().all.clone();
        let mut points = Vec::new();
        for other in &lanes {
            let heap = other.heap.lock();
            let held = heap.held.iter().flat_map(|(_, pending)| pending.points());
            points.extend(held.filter(|point| !heap.is_own(point)).cloned());
            let runs = candidates(&heap, request, RUNS_CHECKED).take_while(|_| other.id != lane.id);
            let last_uses: Vec<_> =
                runs.map(|run| heap.last_use(&run.range(), run.stamp)).collect();
            drop(heap);
            points.extend(LastUse::each_point(last_uses));
        }
        points.sort_unstable_by_key(|point| (point.timeline().id(), point.count()));
        for points in points.chunk_by(|a, b| a.timeline().id() == b.timeline().id()) {
            // The first that is not done, or cannot be asked about, answers for the later ones.
            _ = points.iter().all(|point| self.is_done(point));
        }
        lanes.iter().for_each(|lane| lane.heap.lock().unhold_finished());
    }

    pub(super) fn is_done(&self, point: &Point) -> bool {
        point.is_known_done() || {
            self.memory.count_call();
            point.is_done().unwrap_or(false)
        }
    }

    /// Takes the best-fitting extent of all lanes. If none fits, it gives those that it saw.
    fn gather(&self, lane: &Lane, request: &Request, accept: Accept) -> Step<Vec<Range<u64>>> {
        let lanes = self.lanes.lock();
        if accept == Accept::Pending {
            lanes.all.iter().for_each(|lane| lane.heap.lock().unhold_all());
        }
        let mut survey = lanes.survey(|other, heap| match accept {
            Accept::Pending => candidates(heap, request, usize::MAX)
                .filter(|run| other.id == lane.id || !heap.withholds(run))
                .collect(),
            Accept::Finished if other.id == lane.id => heap.placement.outer_runs().collect(),
            Accept::Finished => candidates(heap, request, RUNS_CHECKED)
                .filter(|run| heap.is_finished(run))
                .collect(),
        });
        if let Some(found) = survey.heap(lane).take(request) {
            return Step::Found(found);
        }
        let free = survey.extents();
        let start_in = |extent: &Range<u64>| extent.start.next_multiple_of(request.alignment);
        let fitting = free.iter().filter(|extent| start_in(extent) + request.len <= extent.end);
        let Some(start) = fitting.min_by_key(|extent| extent.end - extent.start).map(start_in)
        else {
            return Step::Lacks(free);
        };
        let end = start + request.len;
        // The rest of a finished page comes along, so that small blocks do not miss one by one.
        let surplus_end = survey.foreign_run_end(end, lane).filter(|_| accept == Accept::Finished);
        let surplus = end..surplus_end.unwrap_or(end).min(end.next_multiple_of(self.memory.page));
        let (slot, last_use) = survey.transfer(start..end, lane);
        if !surplus.is_empty() {
            let (slot, _finished) = survey.transfer(surplus, lane);
            survey.heap(lane).placement.free(slot, 0);
        }
        Step::Found(Found { block: survey.heap(lane).admit(slot, start, request), last_use })
    }

    /// Gives a lane new memory, if there is any to be had.
    fn grow(&self, supply: &mut Supply, lane: &Lane, need: Need<'_>) -> Result<bool> {
        let Some(added) = supply.grow(need)? else { return Ok(false) };
        let mut lanes = self.lanes.lock();
        let placement = &mut lane.heap.lock().placement;
        let slot = placement.add_block(added.clone(), |_| self.memory.is_virtual);
        placement.free(slot, 0);
        if self.memory.is_virtual {
            placement.set_frontier(added.end);
        } else {
            lanes.walls.insert(added.start);
        }
        Ok(true)
    }

    /// Serves a request from chunks that lie apart, or says how many bytes are missing.
    fn stitch(&self, supply: &mut Supply, lane: &Lane, request: &Request) -> Result<Step<u64>> {
        if !self.memory.is_virtual || request.len <= self.memory.page {
            return Ok(Step::Lacks(request.len));
        }
        let lanes = self.lanes.lock();
        let mut survey = lanes.survey_all(self.memory.page / SMALLEST_PIECE_FRACTION, Some(lane));
        let free = survey.extents();
        let (stitch, mut window) = match supply.reuse_stitch(&free, request) {
            Some((stitch, window)) => (Ok(stitch), window),
            None => match supply.plan_stitch(&free, request) {
                Ok((chunks, window)) => (Err(chunks), window),
                Err(missing) => return Ok(Step::Lacks(missing.max(1))),
            },
        };
        let (mut pieces, mut last_use) = (Pieces::new(), LastUse::default());
        window.pieces.sort_unstable_by_key(|piece| piece.start);
        for piece in window.pieces {
            let (slot, used) = survey.transfer(piece, lane);
            survey.heap(lane).hold(slot);
            pieces.push(slot);
            last_use.add(used);
        }
        drop(survey);
        drop(lanes);
        let map = |chunks| Stitch::new(&self.memory, chunks).map(|new| supply.keep_stitch(new));
        match stitch.or_else(map) {
            Ok(stitch) => {
                let address = stitch.addresses().start + window.offset;
                let stitched = Stitched { stitch, pieces, request: *request };
                let block = lane.heap.lock().admit_stitched(address, stitched);
                Ok(Step::Found(Found { block, last_use }))
            }
            Err(error) => {
                let pending = last_use.into_pending();
                lane.heap.lock().give_back(&pieces, &pending);
                unless_full::<()>(Err(error)).map(|_| Step::Lacks(request.len))
            }
        }
    }
}

/// Frees a lane's held blocks, oldest first, until the request fits.
fn take_held(lane: &Lane, request: &Request) -> Option<Found> {
    let mut heap = lane.heap.lock();
    loop {
        if let Some(found) = heap.take(request) {
            return Some(found);
        }
        let batch = if lane.is_frugal() { 1 } else { heap.held.len() / HELD_FRACTION + 1 };
        if !(0..batch).all(|_| heap.unhold_oldest()) {
            return None;
        }
    }
}
