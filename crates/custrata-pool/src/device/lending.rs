//! Lending small blocks from a heap that all streams share.
//!
//! Many small heaps cannot each keep what they need at their worst. If they stole that memory, each
//! would soon consist of fragments. So a heap that overflows borrows the block instead. A loan is a
//! live run of the shared heap that counts as the borrower's block. A freed loan stays with the
//! borrower until its work is done, and then returns to merge with its neighbours. So all free
//! memory of the shared heap is finished.
//!
//! The slow path decides whether a heap should borrow, and if so sets [`Heap::lender`]. The heap
//! then borrows by itself, until the shared heap has nothing that fits. The slow path refills the
//! shared heap, by growth or by asking the driver about the heaps with the most freed loans.

use std::ops::ControlFlow;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::Block;
use smallvec::SmallVec;

use super::Pool;
use super::heap::{Found, Heap, LOAN, StreamHeap};
use super::heaps::Heaps;
use super::last_use::{LastUse, is_done};
use super::memory::Memory;
use super::request::Request;
use super::spin_lock::SpinGuard;
use super::steal::{Accept, HEAPS_COMPARED, HEAPS_POLLED};
use crate::placement::Slot;

/// A heap borrows only while its live bytes are at most this many times its own memory. Beyond
/// that it steals or grows, or most of its allocations would be misses.
const MOST_LIVE_OVER_OWNED: u64 = 4;

impl Heap {
    /// Serves a request that the heap's free runs cannot with a loan, if that takes no wait and no
    /// decision. Only the heap's own stream may still use the block, up to the stamp.
    #[inline(never)]
    pub(super) fn try_to_borrow(&mut self, request: &Request) -> Option<(Block, u64)> {
        if !self.held.is_empty() || self.loans.are_worth_keeping() {
            return None;
        }
        let lender = self.lender.take()?;
        // Waiting would break the lock order.
        let loan = lender.try_lock().and_then(|mut shared| self.borrow(&mut shared, request, true));
        self.lender = Some(lender);
        loan
    }

    /// Serves a request from the freed loans, or else with a new loan if that is allowed.
    #[inline]
    fn borrow(
        &mut self,
        shared: &mut Self,
        request: &Request,
        allows_new: bool,
    ) -> Option<(Block, u64)> {
        let loan = match self.loans.reuse(&mut shared.placement, request) {
            Some(loan) => loan,
            None if allows_new && self.may_borrow(request) => {
                self.loans.take_new(&mut shared.placement, request)?
            }
            None => return None,
        };
        shared.label(loan.slot, request.label);
        self.account.add(request.bytes);
        Some((Block::new(loan.offset, request.bytes, LOAN | u64::from(loan.slot.0)), loan.stamp))
    }

    fn may_borrow(&self, request: &Request) -> bool {
        let live = self.account.requested as u64 + request.len;
        let owns_enough = live <= MOST_LIVE_OVER_OWNED * self.placement.bytes();
        request.is_small() && owns_enough && !self.loans.are_at_limit()
    }

    /// The work on the oldest and on the newest of the freed loans.
    pub(super) fn work_on_loans(&self) -> [LastUse; 2] {
        let stamps = self.loans.freed().iter().map(|loan| loan.stamp);
        let (oldest, newest) = (stamps.clone().min(), stamps.max());
        let ends = [oldest, newest.filter(|_| newest != oldest)];
        ends.map(|stamp| stamp.map(|stamp| self.work_up_to(stamp)).unwrap_or_default())
    }

    /// Returns the freed loans whose work is known to be done, and says whether there were any.
    fn return_loans(&mut self, shared: &mut Self) -> bool {
        let completed = self.order.timeline().map_or(0, |timeline| timeline.completed());
        self.loans.return_finished(&mut shared.placement, completed)
    }
}

impl Heaps {
    /// Serves a request from the borrower's freed loans, or else from the shared heap. `Continue`
    /// means that the request should be lent, but nothing in the shared heap fits.
    fn lend(
        &self,
        borrower: &StreamHeap,
        request: &Request,
        memory: &Memory,
    ) -> ControlFlow<Option<Found>> {
        let (mut shared, mut heap) = (self.shared().map(|shared| shared.lock()), borrower.lock());
        let lent = shared.as_ref().map_or(0, |shared| shared.placement.bytes());
        let is_lending = self.share_headroom();
        let allows_new =
            is_lending && self.own_enough(memory.reserved().saturating_sub(lent), memory);
        if heap.lender.is_some() != allows_new {
            heap.lender = self.shared().filter(|_| allows_new).cloned();
        }
        if let Some(shared) = &mut shared {
            if !is_lending || heap.loans.are_worth_keeping() {
                self.keep_freed_loans(&mut heap, shared);
                return ControlFlow::Break(heap.take(request));
            }
            if let Some((block, stamp)) = heap.borrow(shared, request, allows_new) {
                return ControlFlow::Break(Some(Found { block, last_use: heap.work_up_to(stamp) }));
            }
        }
        if allows_new && heap.may_borrow(request) {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(None)
        }
    }

    /// Moves a loan into the borrower's own memory, as a live run.
    fn keep_loan(&self, heap: &mut Heap, shared: &mut Heap, loan: Slot) -> Slot {
        let range = shared.placement.run(loan).range();
        shared.placement.remove(loan);
        heap.placement.add_block(range, |at| self.joins_at(at))
    }

    fn keep_freed_loans(&self, heap: &mut Heap, shared: &mut Heap) {
        for loan in heap.loans.take_freed() {
            let slot = self.keep_loan(heap, shared, loan.slot);
            heap.placement.free(slot, loan.stamp);
        }
    }

    /// The same block as one of the borrower's own, for a free that takes more than a stamp.
    pub(super) fn own_block(&self, borrower: &StreamHeap, loan: &Block) -> Block {
        let mut shared = self.shared().expect("a heap with memory is listed").lock();
        let mut heap = borrower.lock();
        let slot = self.keep_loan(&mut heap, &mut shared, Slot(loan.token as u32));
        heap.hold(slot);
        heap.loans.forget_live();
        Block { token: slot.0.into(), ..*loan }
    }

    /// Returns the freed loans that are finished. If pending memory is wanted too, the others
    /// become their borrowers' own free runs.
    pub(super) fn recall_loans(&self, accept: Accept) {
        let Some(mut shared) = self.shared().map(|shared| shared.lock()) else { return };
        for mut heap in self.all[..self.all.len() - 1].iter().map(|heap| heap.lock()) {
            heap.return_loans(&mut shared);
            if accept == Accept::Pending {
                self.keep_freed_loans(&mut heap, &mut shared);
            }
        }
    }

    /// Locks all heaps, with each freed loan either returned or noted as held.
    pub(super) fn lock_for_report(&self) -> Vec<SpinGuard<'_, Heap>> {
        let mut locked = self.lock_all();
        if let Some((shared, heaps)) = locked.split_last_mut().filter(|_| self.shared().is_some()) {
            for heap in heaps {
                heap.return_loans(shared);
                heap.loans.freed().iter().for_each(|loan| shared.hold(loan.slot));
            }
        }
        locked
    }

    /// Of the next few heaps around the list, the one with the most bytes of freed loans. It skips
    /// the heaps whose ids are in `busy`.
    fn next_to_poll(&mut self, busy: &[u64]) -> Option<Arc<StreamHeap>> {
        let mut most = (0, 0);
        for _ in 0..HEAPS_COMPARED.min(self.all.len()) {
            let index = self.advance_cursor();
            let heap = &self.all[index];
            if busy.is_empty() || !busy.contains(&heap.id) {
                most = most.max((heap.lock().loans.freed_bytes(), index));
            }
        }
        (most.0 > 0).then(|| self.all[most.1].clone())
    }
}

impl StreamHeap {
    /// Asks the driver about the work on the freed loans. No lock may be held.
    fn poll_loans(&self) {
        let mut heap = self.lock();
        if heap.order.unfenced().is_some() {
            drop(heap);
            self.flush();
            heap = self.lock();
        }
        let work = heap.work_on_loans();
        drop(heap);
        // Both are counted first, so that one query of an idle stream covers both.
        let work = work.map(LastUse::into_pending);
        _ = work.iter().flat_map(|pending| pending.points()).all(is_done);
    }
}

impl Pool {
    /// Serves a request with a loan, if the heap should borrow and there is memory to lend.
    pub(super) fn borrow(&self, heap: &StreamHeap, request: &Request) -> Result<Option<Found>> {
        let (mut list, mut fruitless) = (self.heaps.lock(), 0);
        let mut busy = SmallVec::<[u64; HEAPS_POLLED]>::new();
        for _ in 0..list.all.len() {
            if let ControlFlow::Break(found) = list.lend(heap, request, &self.memory) {
                return Ok(found);
            }
            let has_more = if fruitless == 0 && list.have_headroom_for(request, &self.memory) {
                let shared = list.open_shared();
                drop(list);
                let grew = self.extend(&shared, request)?;
                list = self.heaps.lock();
                grew
            } else if fruitless == HEAPS_POLLED || list.shared().is_none() {
                break;
            } else if let Some(other) = list.next_to_poll(&busy) {
                drop(list);
                other.poll_loans();
                list = self.heaps.lock();
                let returned = list
                    .shared()
                    .is_some_and(|shared| other.lock().return_loans(&mut shared.lock()));
                busy.extend((!returned).then_some(other.id));
                returned
            } else {
                false
            };
            fruitless += usize::from(!has_more);
        }
        Ok(None)
    }
}
