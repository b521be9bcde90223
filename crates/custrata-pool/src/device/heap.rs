//! One stream's share of the pool.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use custrata_driver::Stream;
use custrata_driver::plumbing::{Block, Pending, Point, Timeline};
use smallvec::{SmallVec, smallvec};

use super::fenced::Withheld;
use super::hazards::Hazards;
use super::stitch::Stitch;
use crate::placement::{Placement, Run, Slot};

/// The token of a block that is made of several pieces.
pub(super) const STITCHED: u64 = u64::MAX;

/// What a caller asks for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) bytes: usize,
    /// The bytes, rounded up for placement.
    pub(super) len: u64,
    pub(super) alignment: u64,
    pub(super) label: u32,
}

/// What a live run is, kept in its stamp.
#[derive(Clone, Copy, Debug)]
pub(super) enum Note {
    Block {
        label: u32,
    },
    Piece {
        label: u32,
    },
    /// Freed, and held back from use for now.
    Held,
}

impl Note {
    const PIECE: u64 = 1 << 32;

    #[inline]
    fn stamp(self) -> u64 {
        match self {
            Self::Block { label } => label.into(),
            Self::Piece { label } => Self::PIECE | u64::from(label),
            Self::Held => u64::MAX,
        }
    }

    pub(super) fn of(run: &Run) -> Self {
        match run.stamp {
            u64::MAX => Self::Held,
            stamp if stamp >= Self::PIECE => Self::Piece { label: stamp as u32 },
            stamp => Self::Block { label: stamp as u32 },
        }
    }
}

/// The work that last used some free memory.
#[derive(Default)]
pub(super) struct LastUse {
    pending: Pending,
    /// Streams whose work so far is meant, which has yet to be counted.
    uncounted: SmallVec<[Stream; 1]>,
}

impl LastUse {
    pub(super) fn add(&mut self, other: Self) {
        self.pending.extend(other.pending);
        self.uncounted.extend(other.uncounted);
    }

    /// Counting can call the driver, so no lock may be held.
    pub(super) fn into_pending(mut self) -> Pending {
        self.pending.extend(self.uncounted.iter().map(Stream::now));
        self.pending
    }

    /// The points of several runs of one lane, unmerged. No lock may be held.
    pub(super) fn each_point(last_uses: Vec<Self>) -> Vec<Point> {
        let uncounted = last_uses.iter().find_map(|last_use| last_use.uncounted.first());
        let now = uncounted.map(Stream::now);
        last_uses.into_iter().flat_map(|last_use| last_use.pending).chain(now).collect()
    }
}

/// A block that is about to be handed out.
pub(super) struct Found {
    pub(super) block: Block,
    pub(super) last_use: LastUse,
}

/// A live block that is reached through a stitch.
pub(super) struct Stitched {
    pub(super) stitch: Arc<Stitch>,
    pub(super) pieces: Pieces,
    pub(super) request: Request,
}

pub(super) type Pieces = SmallVec<[Slot; 2]>;

/// A lane's blocks. Offsets are addresses, and a free run's stamp is the count on the lane's
/// timeline after which the lane's own stream no longer uses it.
#[derive(Default)]
pub(super) struct Heap {
    pub(super) placement: Placement,
    pub(super) requested: usize,
    /// How far `requested` can rise before the pool's peak might.
    pub(super) allowance: usize,
    pub(super) blocks: usize,
    pub(super) hazards: Hazards,
    /// The frugal lane has none: every stream is foreign to it.
    pub(super) timeline: Option<Arc<Timeline>>,
    /// Freed blocks that other streams still use, oldest first.
    pub(super) held: VecDeque<(Slot, Pending)>,
    /// By address.
    pub(super) stitched: HashMap<u64, Stitched>,
    /// One for each raw allocator, whose stamps can be ahead of the timeline.
    pub(super) raw_streams: Vec<Stream>,
    /// A fenced allocator's stamps can be too, and only it can bring the timeline up to them.
    pub(super) withheld: Option<Box<Withheld>>,
}

impl Heap {
    /// Counts a run that was just cut as a live block.
    #[inline]
    pub(super) fn admit(&mut self, slot: Slot, address: u64, request: &Request) -> Block {
        self.placement.set_stamp(slot, Note::Block { label: request.label }.stamp());
        self.count_in(request.bytes);
        Block::new(address, request.bytes, slot.0.into())
    }

    pub(super) fn admit_stitched(&mut self, address: u64, stitched: Stitched) -> Block {
        let Request { bytes, label, .. } = stitched.request;
        for &piece in &stitched.pieces {
            self.placement.set_stamp(piece, Note::Piece { label }.stamp());
        }
        self.stitched.insert(address, stitched);
        self.count_in(bytes);
        Block::new(address, bytes, STITCHED)
    }

    #[inline]
    fn count_in(&mut self, bytes: usize) {
        self.requested += bytes;
        self.blocks += 1;
    }

    #[inline]
    fn count_out(&mut self, bytes: usize) {
        self.requested -= bytes;
        self.blocks -= 1;
    }

    /// Whether the pool's peak already accounts for what the lane holds.
    #[inline]
    pub(super) fn is_covered(&self) -> bool {
        self.requested <= self.allowance
    }

    /// Marks a live run as no block's.
    pub(super) fn hold(&mut self, piece: Slot) {
        self.placement.set_stamp(piece, Note::Held.stamp());
    }

    /// Frees a block of one piece that no other stream uses.
    #[inline(always)]
    pub(super) fn free(&mut self, block: &Block, stamp: u64) {
        self.count_out(block.bytes);
        self.placement.free(Slot(block.token as u32), stamp);
    }

    /// Ends any block's life, and returns its pieces for [`Heap::give_back`].
    pub(super) fn retire(&mut self, block: &Block, pending: &Pending) -> Pieces {
        self.count_out(block.bytes);
        let pieces = match self.stitched.remove(&block.address) {
            Some(Stitched { stitch, pieces, .. }) => {
                stitch.note_use(pending);
                if let Some(withheld) = &mut self.withheld {
                    withheld.keep_mapped(stitch);
                }
                pieces
            }
            None => smallvec![Slot(block.token as u32)],
        };
        pieces.iter().for_each(|&piece| self.hold(piece));
        pieces
    }

    /// Frees pieces, or holds them back while another stream uses them.
    pub(super) fn give_back(&mut self, pieces: &[Slot], pending: &Pending) {
        for &piece in pieces {
            if self.is_foreign(pending) {
                self.held.push_back((piece, pending.clone()));
            } else {
                self.unhold(piece, pending.clone());
            }
        }
    }

    pub(super) fn is_own(&self, point: &Point) -> bool {
        self.timeline.as_ref().is_some_and(|own| Arc::ptr_eq(own, point.timeline()))
    }

    /// Whether the lane's stream would need a new wait for `pending`.
    fn is_foreign(&self, pending: &Pending) -> bool {
        !pending.points().iter().all(|point| match &self.timeline {
            Some(own) => own.follows(point.timeline(), point.count()),
            None => point.is_known_done(),
        })
    }

    fn unhold(&mut self, piece: Slot, pending: Pending) {
        let own = pending.points().iter().find(|point| self.is_own(point)).map_or(0, Point::count);
        let foreign = pending.into_iter().filter(|point| !self.is_own(point)).collect();
        self.hazards.add(self.placement.run(piece).range(), foreign);
        self.placement.free(piece, self.withheld.as_mut().map_or(own, |withheld| withheld.stamp()));
    }

    /// Frees the oldest held block, so that its next user will wait. False if there is none.
    pub(super) fn unhold_oldest(&mut self) -> bool {
        self.held.pop_front().map(|(piece, pending)| self.unhold(piece, pending)).is_some()
    }

    pub(super) fn unhold_all(&mut self) {
        while self.unhold_oldest() {}
    }

    /// Frees the held blocks that need no wait any more.
    pub(super) fn unhold_finished(&mut self) {
        for (piece, pending) in std::mem::take(&mut self.held) {
            self.give_back(&[piece], &pending);
        }
        self.hazards.prune();
    }

    /// Serves a request from the free runs, whoever may still use them.
    pub(super) fn take(&mut self, request: &Request) -> Option<Found> {
        let run = self.placement.allocate(request.len, request.alignment)?;
        let last_use = self.claim(&run);
        Some(Found { block: self.admit(run.slot, run.offset, request), last_use })
    }

    /// The last use of a run that was just cut.
    pub(super) fn claim(&mut self, run: &Run) -> LastUse {
        let last_use = self.last_use(&run.range(), run.stamp);
        self.hazards.clear(&run.range());
        last_use
    }

    /// The last use of some of a free run with this stamp.
    pub(super) fn last_use(&self, range: &Range<u64>, stamp: u64) -> LastUse {
        let hazards = self.hazards.over(range).flat_map(|(_, pending)| pending.points());
        let mut last_use = LastUse { pending: hazards.cloned().collect(), ..LastUse::default() };
        if let Some(timeline) = &self.timeline {
            if stamp <= timeline.submitted() {
                last_use.pending.add(Point::new(timeline.clone(), stamp));
            } else {
                last_use.uncounted.extend(self.raw_streams.first().cloned());
            }
        }
        last_use
    }

    /// All work so far on the lane's stream, which a raw block may be in use by.
    pub(super) fn work_so_far(&self) -> LastUse {
        let submitted = self.timeline.as_ref().map_or(0, |timeline| timeline.submitted());
        self.last_use(&(0..0), submitted + u64::from(!self.raw_streams.is_empty()))
    }

    /// All work on the lane's memory, once it has no user left.
    pub(super) fn all_uses(&mut self) -> Pending {
        self.unhold_all();
        let stamp = match &self.timeline {
            // Raw blocks that were never freed.
            Some(timeline) if self.blocks > 0 => timeline.submitted(),
            _ => self.placement.free_runs().map(|run| run.stamp).max().unwrap_or(0),
        };
        self.last_use(&(0..u64::MAX), stamp).pending
    }

    /// Whether a free run is for this lane alone, as nothing stands for its work yet.
    pub(super) fn withholds(&self, run: &Run) -> bool {
        self.withheld.is_some() && self.timeline.as_ref().is_some_and(|t| run.stamp > t.submitted())
    }

    /// Whether all work on a free run is known to be done.
    pub(super) fn is_finished(&self, run: &Run) -> bool {
        let range = run.range();
        let mut hazards = self.hazards.over(&range).flat_map(|(_, pending)| pending.points());
        self.timeline.as_ref().is_none_or(|timeline| run.stamp <= timeline.completed())
            && hazards.all(Point::is_known_done)
    }
}
