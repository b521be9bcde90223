//! One stream's share of the pool.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use custrata_driver::plumbing::{Block, Pending, Point};
use smallvec::{SmallVec, smallvec};

use super::accounting::Account;
use super::hazards::Hazards;
use super::last_use::LastUse;
use super::loans::Loans;
use super::order::{Order, Unfenced};
use super::request::Request;
use super::spin_lock::{SpinGuard, SpinLock};
use super::stitch::Stitch;
use crate::placement::{Placement, Run, Slot};

/// The token of a block that is made of several pieces.
pub(super) const STITCHED: u64 = u64::MAX;
/// The token of a block of one piece is its slot, with this bit if the slot is the shared heap's.
pub(super) const LOAN: u64 = 1 << 32;

#[inline]
pub(super) fn is_loan(block: &Block) -> bool {
    block.token >> 32 == 1
}

/// What a live run is, kept in its stamp.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tag {
    Block {
        label: u32,
    },
    Piece {
        label: u32,
    },
    /// Freed, and held back from use for now.
    Held,
}

impl Tag {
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

/// The id of the heap that [lends](super::lending) to the others.
pub(super) const SHARED: u64 = u64::MAX;

/// A heap, and the lock that its stream's threads take.
pub(super) struct StreamHeap {
    heap: CachePadded<SpinLock<Heap>>,
    /// The stream's id, 0 for the reuse-first heap, or [`SHARED`].
    pub(super) id: u64,
}

impl StreamHeap {
    pub(super) fn new(id: u64, order: Order, account: Account) -> Self {
        Self { heap: SpinLock::new(Heap::new(order, account)).into(), id }
    }

    #[inline]
    pub(super) fn lock(&self) -> SpinGuard<'_, Heap> {
        self.heap.lock()
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<SpinGuard<'_, Heap>> {
        self.heap.try_lock()
    }

    pub(super) fn get_mut(&mut self) -> &mut Heap {
        self.heap.get_mut()
    }

    pub(super) fn reuses_first(&self) -> bool {
        self.id == 0
    }

    pub(super) fn is_shared(&self) -> bool {
        self.id == SHARED
    }
}

/// A heap's blocks. Offsets are addresses, and a free run's stamp is the count on the heap's
/// timeline after which the heap's own stream no longer uses it.
#[repr(C)] // What a hit touches comes first, and shares cache lines with the lock.
pub(super) struct Heap {
    pub(super) account: Account,
    pub(super) hazards: Hazards,
    pub(super) placement: Placement,
    /// Points on the heap's timeline that freed buffers brought back. New buffers take them over,
    /// which spares each pair two atomic updates of the timeline's reference count.
    pub(super) spare_points: Vec<Point>,
    pub(super) order: Order,
    /// Freed blocks that other streams still use, oldest first.
    pub(super) held: VecDeque<(Slot, Pending)>,
    /// The live stitched blocks, by address.
    pub(super) stitched: HashMap<u64, Stitched>,
    pub(super) loans: Loans,
    /// The shared heap, while the slow path's last answer was that this heap should borrow.
    pub(super) lender: Option<Arc<StreamHeap>>,
    /// Whether another heap has taken memory from this heap since the last trim.
    pub(super) was_stolen_from: bool,
}

impl Heap {
    fn new(order: Order, account: Account) -> Self {
        let (placement, hazards, held, stitched, loans) = Default::default();
        let (spare_points, lender, was_stolen_from) = Default::default();
        Self {
            hazards,
            account,
            spare_points,
            placement,
            order,
            held,
            stitched,
            loans,
            lender,
            was_stolen_from,
        }
    }

    /// Adds free memory that no work uses, and joins it to the heap's own where `joins_at` agrees.
    pub(super) fn add_finished(&mut self, range: Range<u64>, joins_at: impl Fn(u64) -> bool) {
        let slot = self.placement.add_block(range, joins_at);
        self.placement.free(slot, 0);
    }

    /// Gives up part of a free run.
    pub(super) fn remove(&mut self, run: &Run, part: Range<u64>) -> LastUse {
        let part = self.placement.cut(run.slot, part);
        let last_use = self.claim(&part);
        self.placement.remove(part.slot);
        self.was_stolen_from = true;
        last_use
    }

    /// Counts a run that was just cut as a live block.
    #[inline]
    pub(super) fn admit(&mut self, slot: Slot, address: u64, request: &Request) -> Block {
        self.label(slot, request.label);
        self.account.add(request.bytes);
        Block::new(address, request.bytes, slot.0.into())
    }

    #[inline]
    pub(super) fn label(&mut self, block: Slot, label: u32) {
        self.placement.set_stamp(block, Tag::Block { label }.stamp());
    }

    pub(super) fn admit_stitched(&mut self, address: u64, stitched: Stitched) -> Block {
        let Request { bytes, label, .. } = stitched.request;
        for &piece in &stitched.pieces {
            self.placement.set_stamp(piece, Tag::Piece { label }.stamp());
        }
        self.stitched.insert(address, stitched);
        self.account.add(bytes);
        Block::new(address, bytes, STITCHED)
    }

    /// Marks a live run as freed but not yet reusable.
    pub(super) fn hold(&mut self, piece: Slot) {
        self.placement.set_stamp(piece, Tag::Held.stamp());
    }

    /// Frees a block of one piece that no other stream uses.
    #[inline(always)]
    pub(super) fn free(&mut self, block: &Block, stamp: u64) {
        self.account.remove(block.bytes);
        if is_loan(block) {
            self.loans.free(block, stamp);
        } else {
            self.placement.free(Slot(block.token as u32), stamp);
        }
    }

    /// Ends any block's life, and returns its pieces for [`Heap::give_back`].
    pub(super) fn retire(&mut self, block: &Block, pending: &Pending) -> Pieces {
        self.account.remove(block.bytes);
        let pieces = match self.stitched.remove(&block.address) {
            Some(Stitched { stitch, pieces, .. }) => {
                stitch.note_use(pending);
                if let Some(unfenced) = self.order.unfenced() {
                    unfenced.keep_mapped(stitch);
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
                self.release_held(piece, pending.clone());
            }
        }
    }

    fn is_own(&self, point: &Point) -> bool {
        self.order.timeline().is_some_and(|own| Arc::ptr_eq(own, point.timeline()))
    }

    /// Whether the heap's stream would need a new wait for `pending`.
    fn is_foreign(&self, pending: &Pending) -> bool {
        !pending.points().iter().all(|point| match self.order.timeline() {
            Some(own) => own.is_ordered_after(point.timeline(), point.count()),
            None => point.is_known_done(),
        })
    }

    fn release_held(&mut self, piece: Slot, pending: Pending) {
        let own = pending.points().iter().find(|point| self.is_own(point)).map_or(0, Point::count);
        let foreign = pending.into_iter().filter(|point| !self.is_own(point)).collect();
        self.hazards.add(self.placement.run(piece).range(), foreign);
        self.placement.free(piece, self.order.unfenced().map_or(own, Unfenced::stamp));
    }

    /// The other streams' work on the held blocks.
    pub(super) fn held_points(&self) -> impl Iterator<Item = &Point> {
        let points = self.held.iter().flat_map(|(_, pending)| pending.points());
        points.filter(|point| !self.is_own(point))
    }

    /// Frees the oldest held block, so that its next user will wait. False if there is none.
    pub(super) fn release_oldest_held(&mut self) -> bool {
        self.held.pop_front().map(|(piece, pending)| self.release_held(piece, pending)).is_some()
    }

    pub(super) fn release_all_held(&mut self) {
        while self.release_oldest_held() {}
    }

    /// Frees the held blocks that need no wait any more.
    pub(super) fn release_finished_held(&mut self) {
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
    fn claim(&mut self, run: &Run) -> LastUse {
        let last_use = self.last_use(&run.range(), run.stamp);
        self.hazards.clear(&run.range());
        last_use
    }

    /// The last use of some of a free run with this stamp.
    pub(super) fn last_use(&self, range: &Range<u64>, stamp: u64) -> LastUse {
        let hazards = self.hazards.over(range).flat_map(|(_, pending)| pending.points());
        let mut last_use = self.work_up_to(stamp);
        last_use.pending.extend(hazards.cloned());
        last_use
    }

    /// The work on the heap's own stream up to a stamp.
    pub(super) fn work_up_to(&self, stamp: u64) -> LastUse {
        let mut last_use = LastUse::default();
        if let Some(timeline) = self.order.timeline().filter(|own| stamp > own.completed()) {
            if stamp <= timeline.submitted() {
                last_use.pending.add(Point::new(timeline.clone(), stamp));
            } else {
                last_use.uncounted.extend(self.order.raw_stream().cloned());
            }
        }
        last_use
    }

    /// All work so far on the heap's stream, which a raw block may be in use by.
    pub(super) fn work_so_far(&self) -> LastUse {
        let submitted = self.order.timeline().map_or(0, |timeline| timeline.submitted());
        self.work_up_to(submitted + u64::from(self.order.raw_stream().is_some()))
    }

    /// All work on the heap's memory, once the heap has no user left.
    pub(super) fn all_uses(&mut self) -> Pending {
        self.release_all_held();
        let stamp = match self.order.timeline() {
            // Raw blocks that were never freed.
            Some(timeline) if self.account.blocks > 0 => timeline.submitted(),
            _ => self.free_runs().map(|run| run.stamp).max().unwrap_or(0),
        };
        self.last_use(&(0..u64::MAX), stamp).pending
    }

    /// The heap's own free runs, and its freed loans.
    pub(super) fn free_runs(&self) -> impl Iterator<Item = Run> {
        self.placement.free_runs().chain(self.loans.freed().iter().copied())
    }

    /// Whether the heap has no memory, of its own or borrowed.
    pub(super) fn is_empty(&self) -> bool {
        self.placement.is_empty() && self.loans.freed().is_empty() && self.account.blocks == 0
    }

    /// Whether all work on a free run is known to be done.
    pub(super) fn is_finished(&self, run: &Run) -> bool {
        let range = run.range();
        let mut hazards = self.hazards.over(&range).flat_map(|(_, pending)| pending.points());
        self.order.timeline().is_none_or(|timeline| run.stamp <= timeline.completed())
            && hazards.all(Point::is_known_done)
    }
}
