//! A host pool's accounting: an arena for ordinary buffers and one for stored objects, under one
//! limit. The arenas are separate so that a block of one kind never keeps a segment of the other
//! from being given back. They use each other's free memory only when the pool cannot grow.

#![forbid(unsafe_code)]

use std::ops::{Index, IndexMut};

use custrata_driver::plumbing::{Block, Pending, Point};

use super::arena::{Arena, SegmentMemory, kind_of};
use super::budget::Budget;
use super::request::ArenaKind::{self, Budgeted, Ordinary};
use super::request::{HostRequest, most_ahead};
use crate::labels::Labels;
use crate::stats::{LabelUsage, Stats};

/// A growing arena keeps at least this much memory that is cached but does not fit.
const ALWAYS_CACHED: usize = 64 << 20;
/// The ordinary cache is stale once stored objects have grown by this fraction of it meanwhile.
const STALE_FRACTION: usize = 8;

/// Whether growing may first give idle memory back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IdleMemory {
    Keep,
    Exchange,
}

pub(super) struct Arenas<M> {
    arenas: [Arena<M>; 2],
    peak_requested_bytes: usize,
    peak_reserved_bytes: usize,
    /// What the budgeted arena has obtained since the last ordinary allocation.
    grown_since_ordinary: usize,
    pub(super) labels: Labels,
    pub(super) limit: Option<usize>,
    pub(super) budget: Budget,
}

impl<M> Index<ArenaKind> for Arenas<M> {
    type Output = Arena<M>;

    fn index(&self, kind: ArenaKind) -> &Arena<M> {
        &self.arenas[kind as usize]
    }
}

impl<M> IndexMut<ArenaKind> for Arenas<M> {
    fn index_mut(&mut self, kind: ArenaKind) -> &mut Arena<M> {
        &mut self.arenas[kind as usize]
    }
}

impl<M: SegmentMemory> Arenas<M> {
    pub(super) fn new(limit: Option<usize>) -> Self {
        Self {
            arenas: ArenaKind::ALL.map(Arena::new),
            peak_requested_bytes: 0,
            peak_reserved_bytes: 0,
            grown_since_ordinary: 0,
            labels: Labels::default(),
            limit,
            budget: Budget::default(),
        }
    }

    fn sum(&self, figure: impl Fn(&Stats) -> usize) -> usize {
        self.arenas.iter().map(|arena| figure(arena.stats())).sum()
    }

    fn reserved(&self) -> usize {
        self.sum(|stats| stats.reserved_bytes)
    }

    pub(super) fn stats(&self) -> Stats {
        Stats {
            requested_bytes: self.sum(|stats| stats.requested_bytes),
            reserved_bytes: self.reserved(),
            peak_requested_bytes: self.peak_requested_bytes,
            peak_reserved_bytes: self.peak_reserved_bytes,
            cached_bytes: self.sum(|stats| stats.cached_bytes),
            pending_bytes: self.sum(|stats| stats.pending_bytes),
            largest_free_bytes: self[Ordinary].largest_free().max(self[Budgeted].largest_free()),
            live_blocks: self.sum(|stats| stats.live_blocks),
            driver_calls: self.arenas.iter().map(|arena| arena.stats().driver_calls).sum(),
        }
    }

    pub(super) fn label_usage(&self) -> Vec<LabelUsage> {
        let blocks = self.arenas.iter().flat_map(Arena::live_blocks);
        LabelUsage::tally(blocks.map(|(label, len)| (self.labels.name(label), len)))
    }

    /// How far the pool would be over its limit with `more` bytes.
    pub(super) fn over_limit(&self, more: usize) -> usize {
        self.limit.map_or(0, |limit| self.reserved().saturating_add(more).saturating_sub(limit))
    }

    /// How far a new segment for the request would take its arena over the budget's ceiling.
    pub(super) fn over_ceiling(&self, request: &HostRequest) -> usize {
        if request.kind == Ordinary {
            return 0;
        }
        let stats = self[Budgeted].stats();
        let reserved = stats.reserved_bytes.saturating_add(self.segment(request));
        reserved.saturating_sub(self.budget.ceiling(stats, request.len))
    }

    /// Whether the budget's ceiling is in the way of a new segment, and the limit is not.
    pub(super) fn is_at_ceiling(&self, request: &HostRequest) -> bool {
        self.over_ceiling(request) > 0 && self.over_limit(request.least_segment()) == 0
    }

    /// Whether the request had better go to another pool than have this one exchange segments.
    pub(super) fn declines(&mut self, request: &HostRequest) -> bool {
        let fitted = self.fitted(request);
        // In a tier that is far from full, the idle memory is of the wrong sizes.
        let stored = self[Budgeted].stats().requested_bytes.saturating_add(request.bytes);
        let is_full = stored > self.budget.0 / 3 * 2;
        is_full && self.over_ceiling(request) > 0 && self[Budgeted].declines(&fitted)
    }

    /// Whether the budget decides the request's place and segment.
    fn is_placed_by_budget(request: &HostRequest) -> bool {
        request.kind == Budgeted && M::SPLIT_OFF.is_none()
    }

    fn segment(&self, request: &HostRequest) -> usize {
        let (reserved, limit) = (self.reserved(), self.limit.unwrap_or(usize::MAX));
        let (own, most) = (self[request.kind].stats().reserved_bytes, most_ahead(reserved, limit));
        match Self::is_placed_by_budget(request) {
            true => self.budget.segment(request, own, most),
            false => request.segment(own, most),
        }
    }

    #[inline(always)]
    fn fitted(&self, request: &HostRequest) -> HostRequest {
        if !Self::is_placed_by_budget(request) {
            return *request;
        }
        let limit = self.limit.unwrap_or(usize::MAX);
        HostRequest { fit: self.budget.fit(request, self[Budgeted].stats(), limit), ..*request }
    }

    /// Updates the peak after an attempt to take a block, and passes the block on.
    #[inline(always)]
    fn taken<T>(&mut self, request: &HostRequest, block: Option<T>) -> Option<T> {
        let requested = self.sum(|stats| stats.requested_bytes);
        self.peak_requested_bytes = self.peak_requested_bytes.max(requested);
        if request.kind == Ordinary {
            self.grown_since_ordinary = 0;
        }
        block
    }

    /// A block of the request's own arena that no work uses.
    #[inline(always)]
    pub(super) fn take_free(&mut self, request: &HostRequest) -> Option<Block> {
        let request = self.fitted(request);
        let block = self[request.kind].take_free(&request);
        self.taken(&request, block)
    }

    /// A block of the request's own arena, with the work that still uses it.
    pub(super) fn take_pending(&mut self, request: &HostRequest) -> Option<(Block, Pending)> {
        let request = self.fitted(request);
        let block = self[request.kind].take_any(&request);
        self.taken(&request, block)
    }

    /// A block of the other arena, for a pool that cannot grow.
    pub(super) fn borrow(&mut self, request: &HostRequest) -> Option<(Block, Pending)> {
        // Ordinary buffers would just grow the pool again.
        if self.is_at_ceiling(request) {
            return None;
        }
        let block = self[request.kind.other()].take_any(request);
        self.taken(request, block)
    }

    /// A block wherever it fits, even in a segment that is far too large for it.
    pub(super) fn take_anywhere(&mut self, request: &HostRequest) -> Option<(Block, Pending)> {
        let block = self[request.kind].take_any(request);
        self.taken(request, block).or_else(|| self.borrow(request))
    }

    /// The memory to give back and the size of the segment to obtain, if the pool may grow.
    pub(super) fn plan_growth(
        &mut self,
        request: &HostRequest,
        idle: IdleMemory,
    ) -> Option<(Vec<M>, usize)> {
        let least = request.least_segment();
        let (over_limit, over_ceiling) = (self.over_limit(least), self.over_ceiling(request));
        let released = match (idle, over_limit, over_ceiling) {
            (IdleMemory::Keep, 0, 0) => self.release_stale(request.kind),
            (IdleMemory::Keep, ..) => return None,
            // Neither the limit nor the budget is in the way, so the system refused the last
            // growth.
            (IdleMemory::Exchange, 0, 0) => self.release_idle(usize::MAX),
            (IdleMemory::Exchange, ..) => {
                let required = if request.may_overdraw { 0 } else { over_ceiling };
                if (over_limit > 0 && self.idle_bytes() < over_limit)
                    || (required > 0 && self[Budgeted].idle_bytes() < required)
                {
                    return None;
                }
                let wanted = if over_ceiling > 0 { over_ceiling + self.budget.batch() } else { 0 };
                let mut released = self[Budgeted].release_idle(wanted);
                released.extend(self.release_idle(self.over_limit(least)));
                released
            }
        };
        Some((released, self.segment(request)))
    }

    /// Takes out the cached memory that is unlikely to be used again, as an arena grows.
    fn release_stale(&mut self, growing: ArenaKind) -> Vec<M> {
        // Ever larger requests would otherwise leave every earlier segment behind.
        let Stats { cached_bytes, peak_requested_bytes, .. } = *self[growing].stats();
        let surplus = cached_bytes.saturating_sub(peak_requested_bytes.max(ALWAYS_CACHED));
        let mut released = self[growing].release_idle(surplus);
        let others = self[growing.other()].stats().cached_bytes;
        let is_stale = match growing {
            Ordinary => self.budget.0 == 0,
            Budgeted => self.grown_since_ordinary > others / STALE_FRACTION,
        };
        if is_stale {
            self.grown_since_ordinary = 0;
            released
                .extend(self[growing.other()].release_idle(others.saturating_sub(ALWAYS_CACHED)));
        }
        released
    }

    /// Adds a new segment, and takes the block that it was made for.
    pub(super) fn grow(&mut self, memory: M, bytes: usize, request: &HostRequest) -> Option<Block> {
        let block = self[request.kind].grow(memory, bytes, request);
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(self.reserved());
        self.grown_since_ordinary = self.grown_since_ordinary.saturating_add(bytes);
        self.taken(request, block)
    }

    #[inline]
    pub(super) fn release(&mut self, block: Block, pending: Pending) {
        self[kind_of(&block)].release(block, pending);
    }

    /// The arenas whose pending blocks would let the pool grow for the request once they are free.
    pub(super) fn worth_draining(&self, request: &HostRequest) -> &'static [ArenaKind] {
        let (kinds, excess): (&[_], _) = match self.is_at_ceiling(request) {
            true => (&[Budgeted], self.over_ceiling(request)),
            false => (&ArenaKind::ALL, self.over_limit(request.least_segment())),
        };
        let stats = kinds.iter().map(|&kind| self[kind].stats());
        let pending: usize = stats.clone().map(|stats| stats.pending_bytes).sum();
        let cached: usize = stats.map(|stats| stats.cached_bytes).sum();
        if pending > 0 && pending + cached >= excess { kinds } else { &[] }
    }

    /// The work that these arenas' freed blocks wait for.
    pub(super) fn points(&self, kinds: &[ArenaKind]) -> Vec<Point> {
        kinds.iter().flat_map(|&kind| self[kind].points()).cloned().collect()
    }

    /// Frees the pending blocks whose work is all over.
    pub(super) fn collect(&mut self, is_over: impl Fn(&Point) -> bool) {
        self.arenas.iter_mut().for_each(|arena| arena.collect(&is_over));
    }

    pub(super) fn idle_bytes(&self) -> usize {
        self.arenas.iter().map(Arena::idle_bytes).sum()
    }

    /// Takes idle memory out of the pool, until it amounts to `bytes`.
    pub(super) fn release_idle(&mut self, bytes: usize) -> Vec<M> {
        if bytes == 0 {
            return Vec::new();
        }
        let goal = self.reserved().saturating_sub(bytes);
        let mut released = self[Budgeted].release_idle(bytes);
        let rest = self.reserved().saturating_sub(goal);
        released.extend(self[Ordinary].release_idle(rest));
        released
    }

    /// Takes out all segments and their pending work, for a pool that is being dropped.
    pub(super) fn take_all(&mut self) -> (Vec<M>, Pending) {
        let pending = self.points(&ArenaKind::ALL).into_iter().collect();
        (self.arenas.iter_mut().flat_map(Arena::take_segments).collect(), pending)
    }
}
