//! Segments of host memory, the blocks in them, and the freed blocks that work still uses. An
//! arena makes no call to the driver or the system.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;

use custrata_driver::plumbing::{Block, Pending, Point, page_size};

use super::request::{ArenaKind, Fit, HostRequest, PAGE};
use crate::placement::{Placement, Run, Slot};
use crate::stats::Stats;

/// Parts of ordinary segments are given back in multiples of this, which every page size divides.
const DIVISION: u64 = 256 << 10;

/// Idle memory is stale after this many frees for each segment.
const STALE_AFTER: u64 = 32;

/// The stamp of free memory that compaction keeps empty. The placement counts it as live.
const CLOSED: u64 = u64::MAX;

/// The memory of one segment, which starts on a page.
pub(super) trait SegmentMemory: Send + Sized {
    /// Splits off what follows a number of bytes, where the parts can be given back separately.
    const SPLIT_OFF: Option<fn(&mut Self, usize) -> Self>;

    fn address(&self) -> u64;

    fn device_address(&self) -> u64;
}

struct HostSegment<M> {
    memory: M,
    end: u64,
}

pub(super) struct Arena<M> {
    kind: ArenaKind,
    /// Its offsets are addresses. A live block's stamp is its label, and a free run's is the value
    /// of `frees` when it was last freed into.
    placement: Placement,
    /// By address.
    segments: BTreeMap<u64, HostSegment<M>>,
    /// Freed blocks that work may still use, oldest first. The placement counts them as live.
    pending: VecDeque<(Run, Pending)>,
    /// The clock by which idle memory ages. Frees advance it, and so do declined requests.
    frees: u64,
    /// The value of `frees` when the arena last grew.
    grown_at: u64,
    /// All but `largest_free_bytes` and `peak_reserved_bytes`.
    stats: Stats,
}

/// The kind of the arena that handed a block out.
#[inline]
pub(super) fn kind_of(block: &Block) -> ArenaKind {
    ArenaKind::ALL[(block.token & 1) as usize]
}

impl<M: SegmentMemory> Arena<M> {
    pub(super) fn new(kind: ArenaKind) -> Self {
        Self {
            kind,
            placement: Placement::default(),
            segments: BTreeMap::new(),
            pending: VecDeque::new(),
            frees: 0,
            grown_at: 0,
            stats: Stats::default(),
        }
    }

    /// All figures but `largest_free_bytes` and `peak_reserved_bytes`.
    pub(super) fn stats(&self) -> &Stats {
        &self.stats
    }

    pub(super) fn largest_free(&self) -> usize {
        self.placement.largest_free() as usize
    }

    /// The label and the length of each live block.
    pub(super) fn live_blocks(&self) -> impl Iterator<Item = (u32, usize)> {
        let mut waiting: Vec<_> = self.pending.iter().map(|(run, _)| run.offset).collect();
        waiting.sort_unstable();
        let is_live =
            move |run: &Run| run.stamp != CLOSED && waiting.binary_search(&run.offset).is_err();
        self.placement.blocks().filter(is_live).map(|run| (run.stamp as u32, run.len as usize))
    }

    /// Every run by address, and whether it is a live block.
    pub(super) fn layout(&self) -> Vec<(Run, bool)> {
        let waiting: BTreeSet<_> = self.pending.iter().map(|(run, _)| run.offset).collect();
        let blocks = self.placement.blocks().map(|run| (run, !waiting.contains(&run.offset)));
        let free = self.placement.free_runs().map(|run| (run, false));
        let mut runs = Vec::from_iter(blocks.chain(free));
        runs.sort_unstable_by_key(|(run, _)| run.offset);
        runs
    }

    pub(super) fn starts_segment(&self, address: u64) -> bool {
        self.segments.contains_key(&address)
    }

    /// Keeps new blocks out of the free runs that overlap these ranges, each given as its end by
    /// its start. Returns the runs of each range.
    pub(super) fn close(&mut self, ranges: &BTreeMap<u64, u64>) -> BTreeMap<u64, Vec<Slot>> {
        let mut closed = BTreeMap::<_, Vec<_>>::new();
        for run in Vec::from_iter(self.placement.free_runs()) {
            let range = ranges.range(..run.end()).next_back();
            if let Some((&start, _)) = range.filter(|(_, end)| run.offset < **end) {
                let slot = self.placement.cut(run.slot, run.range()).slot;
                self.placement.set_stamp(slot, CLOSED);
                closed.entry(start).or_default().push(slot);
            }
        }
        closed
    }

    pub(super) fn reopen(&mut self, closed: Vec<Slot>) {
        closed.into_iter().for_each(|slot| _ = self.placement.free(slot, self.frees));
    }

    /// Adds a new segment, and takes the block that it was made for.
    pub(super) fn grow(&mut self, memory: M, bytes: usize, request: &HostRequest) -> Option<Block> {
        let (start, end) = (memory.address(), memory.address() + bytes as u64);
        self.segments.insert(start, HostSegment { memory, end });
        self.grown_at = self.frees;
        self.stats.driver_calls += 1;
        self.stats.reserved_bytes += bytes;
        self.stats.cached_bytes += bytes;
        let free = self.placement.add_span(start..end).slot;
        let run = self.placement.cut(free, request.within(start, end)?);
        Some(self.hand_out(run, request))
    }

    /// A block that no work uses.
    #[inline(always)]
    pub(super) fn take_free(&mut self, request: &HostRequest) -> Option<Block> {
        let (len, alignment) = (request.len as u64, request.alignment as u64);
        let run = match request.fit {
            Fit::Any => (self.placement.allocate(len, alignment))
                .or_else(|| self.placement.allocate_thoroughly(len, alignment))?,
            Fit::Within(most) | Fit::Whole(most) => {
                let run = self.placement.best_fit(len, alignment, most as u64)?;
                self.placement.cut(run.slot, request.within(run.offset, run.end())?)
            }
        };
        Some(self.hand_out(run, request))
    }

    /// A free block, or else a block made of the oldest pending blocks that suffice, with their
    /// work.
    pub(super) fn take_any(&mut self, request: &HostRequest) -> Option<(Block, Pending)> {
        if let Some(block) = self.take_free(request) {
            return Some((block, Pending::new()));
        }
        let range = self.place_among_pending(request)?;
        let overlaps = |run: &Run| run.offset < range.end && range.start < run.end();
        let (mut taken, kept): (VecDeque<_>, _) =
            mem::take(&mut self.pending).into_iter().partition(|(run, _)| overlaps(run));
        self.pending = kept;
        let taken = taken.make_contiguous();
        taken.sort_by_key(|(run, _)| run.offset);
        // No free run holds the range, so it overlaps at least one pending block.
        let free = taken.iter().fold(None, |_, (run, _)| Some(self.free_pending(run)))?;

        // Cutting from the bottom up leaves what remains in the same slot.
        let ((first, before), (last, after)) = (taken.first()?, taken.last()?);
        self.keep_pending(free, first.offset..range.start, before);
        let run = self.placement.cut(free, range.clone());
        self.keep_pending(free, range.end..last.end(), after);
        let pending = taken.iter().flat_map(|(_, pending)| pending.points()).cloned().collect();
        Some((self.hand_out(run, request), pending))
    }

    /// Whether serving the request would take giving back memory that is in steady use. Each such
    /// answer ages that memory, so the arena adapts to sizes that have changed for good.
    pub(super) fn declines(&mut self, request: &HostRequest) -> bool {
        let (Fit::Within(most) | Fit::Whole(most)) = request.fit else { return false };
        let free =
            self.placement.best_fit(request.len as u64, request.alignment as u64, most as u64);
        if free.is_some() || self.place_among_pending(request).is_some() {
            return false;
        }
        let oldest = self.idle().map(|(run, _)| run.stamp).min().unwrap_or(self.grown_at);
        self.frees += 1;
        self.frees - oldest < STALE_AFTER * self.segments.len() as u64
    }

    fn place_among_pending(&self, request: &HostRequest) -> Option<Range<u64>> {
        let (oldest, _) = self.pending.front()?;
        request.within(oldest.offset, oldest.end()).or_else(|| {
            // Ends by start.
            let mut stretches: BTreeMap<_, _> =
                self.placement.free_runs().map(|run| (run.offset, run.end())).collect();
            let is_boundary = |address| self.segments.contains_key(&address);
            self.pending.iter().find_map(|(run, _)| {
                let (mut start, mut end) = (run.offset, run.end());
                if !is_boundary(end) {
                    end = stretches.remove(&end).unwrap_or(end);
                }
                if let Some((&below, &below_end)) = stretches.range(..start).next_back()
                    && below_end == start
                    && !is_boundary(start)
                {
                    start = below;
                }
                stretches.insert(start, end);
                request.within(start, end)
            })
        })
    }

    /// Frees a run that has left `pending`, and returns the free run that it is now part of.
    fn free_pending(&mut self, run: &Run) -> Slot {
        self.stats.pending_bytes -= run.len as usize;
        self.stats.cached_bytes += run.len as usize;
        self.frees += 1;
        self.placement.free(run.slot, self.frees).slot
    }

    fn keep_pending(&mut self, free: Slot, range: Range<u64>, pending: &Pending) {
        if !range.is_empty() {
            let run = self.placement.cut(free, range);
            self.stats.cached_bytes -= run.len as usize;
            self.stats.pending_bytes += run.len as usize;
            self.pending.push_front((run, pending.clone()));
        }
    }

    #[inline(always)]
    fn hand_out(&mut self, run: Run, request: &HostRequest) -> Block {
        self.placement.set_stamp(run.slot, request.label.into());
        let stats = &mut self.stats;
        stats.cached_bytes -= run.len as usize;
        stats.live_blocks += 1;
        stats.requested_bytes += request.bytes;
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
        // Small, so that the storage can keep it in 32 bits.
        let token = u64::from(run.slot.0) << 1 | self.kind as u64;
        let mut block = Block::new(run.offset, request.bytes, token);
        if let Some((start, segment)) = self.segments.range(..=run.offset).next_back() {
            block.device_address = segment.memory.device_address() + (run.offset - start);
        }
        block
    }

    pub(super) fn release(&mut self, block: Block, pending: Pending) {
        let run = self.placement.run(Slot((block.token >> 1) as u32));
        self.stats.live_blocks -= 1;
        self.stats.requested_bytes -= block.bytes;
        self.stats.pending_bytes += run.len as usize;
        if pending.is_empty() {
            self.free_pending(&run);
        } else {
            self.pending.push_back((run, pending));
        }
    }

    /// The work that freed blocks wait for.
    pub(super) fn points(&self) -> impl Iterator<Item = &Point> {
        self.pending.iter().flat_map(|(_, pending)| pending.points())
    }

    /// Frees the pending blocks whose work is all over.
    pub(super) fn collect(&mut self, is_over: impl Fn(&Point) -> bool) {
        let mut waiting = mem::take(&mut self.pending);
        waiting.retain(|(run, pending)| {
            let over = pending.points().iter().all(&is_over);
            if over {
                self.free_pending(run);
            }
            !over
        });
        self.pending = waiting;
    }

    /// The free ranges that could be given back, each with its run.
    fn idle(&self) -> impl Iterator<Item = (Run, Range<u64>)> {
        let division = match self.kind {
            ArenaKind::Ordinary => DIVISION,
            ArenaKind::Budgeted => page_size() as u64,
        };
        // Where only whole segments can go, the many holes within them need no look.
        let divisible = M::SPLIT_OFF.map(|_| self.placement.long_runs(PAGE as u64));
        let whole = divisible.is_none().then(|| self.placement.outer_runs());
        let runs = divisible.into_iter().flatten().chain(whole.into_iter().flatten());
        runs.filter_map(move |run| {
            let (&first, segment) = self.segments.range(..=run.offset).next_back()?;
            let Range { mut start, mut end } = run.range();
            if start != first {
                M::SPLIT_OFF?;
                start = start.next_multiple_of(division);
            }
            if end != segment.end {
                M::SPLIT_OFF?;
                end -= end % division;
            }
            (start < end).then_some((run, start..end))
        })
    }

    pub(super) fn idle_bytes(&self) -> usize {
        self.idle().map(|(_, range)| (range.end - range.start) as usize).sum()
    }

    /// Takes idle memory out of the arena, until it amounts to `bytes`.
    pub(super) fn release_idle(&mut self, bytes: usize) -> Vec<M> {
        if bytes == 0 {
            return Vec::new();
        }
        let mut idle: Vec<_> = self.idle().collect();
        idle.sort_by_key(|(run, range)| match self.kind {
            ArenaKind::Ordinary => range.end - range.start,
            // Oldest first: a large segment is not cut up for smaller blocks, so it can go stale.
            ArenaKind::Budgeted => run.stamp,
        });
        let goal = self.stats.reserved_bytes.saturating_sub(bytes);
        let released = idle.into_iter().map_while(|(free, range)| {
            (self.stats.reserved_bytes > goal).then(|| self.remove(free.slot, range))?
        });
        released.collect()
    }

    fn remove(&mut self, free: Slot, range: Range<u64>) -> Option<M> {
        let bytes = (range.end - range.start) as usize;
        self.divide_at(range.start);
        self.divide_at(range.end);
        let run = self.placement.cut(free, range);
        self.placement.remove(run.slot);
        self.stats.driver_calls += 1;
        self.stats.reserved_bytes -= bytes;
        self.stats.cached_bytes -= bytes;
        self.segments.remove(&run.offset).map(|segment| segment.memory)
    }

    fn divide_at(&mut self, address: u64) {
        if let Some(split_off) = M::SPLIT_OFF
            && let Some((start, segment)) = self.segments.range_mut(..address).next_back()
            && address < segment.end
        {
            let memory = split_off(&mut segment.memory, (address - start) as usize);
            let end = mem::replace(&mut segment.end, address);
            self.segments.insert(address, HostSegment { memory, end });
        }
    }

    /// Every segment, for a pool that is going away.
    pub(super) fn take_segments(&mut self) -> impl Iterator<Item = M> + use<M> {
        mem::take(&mut self.segments).into_values().map(|segment| segment.memory)
    }
}
