//! Lending small blocks from a heap that all streams share.
//!
//! Many small heaps cannot each keep what they need at their worst. If they stole it, each would
//! soon consist of scraps. So a heap that overflows borrows the block instead. A loan is a live run
//! of the shared heap that counts as the borrower's block. Once freed it stays with the borrower,
//! until its work is done and it returns to merge with its neighbours.
//!
//! All free memory of the shared heap is finished.

use std::ops::ControlFlow;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::Block;

use super::Pool;
use super::heap::{Found, Heap, LOAN};
use super::heaps::{Heaps, StreamHeap};
use super::last_use::{LastUse, poll};
use super::memory::Memory;
use super::request::Request;
use super::spin_lock::SpinGuard;
use super::steal::{Accept, HEAPS_COMPARED, HEAPS_POLLED};
use crate::placement::{Run, Slot, UNIT};

/// A heap that reuses its freed loans this often in a row needs them for good, and keeps them.
const REUSES_TO_KEEP: u32 = 8;
/// A heap borrows no more with this many live loans, and keeps its freed ones once they are as many.
const MOST_LOANS: usize = 32;
/// A heap borrows only while its live bytes are at most this many times its own memory. Beyond
/// that it steals or grows, or most of its allocations would be misses.
const MOST_LIVE_OVER_OWNED: u64 = 4;

/// What a heap has borrowed.
#[derive(Default)]
pub(super) struct Loans {
    /// Runs of the shared heap, with stamps of the borrower's timeline.
    pub(super) freed: Vec<Run>,
    live: usize,
    reuses: u32,
}

impl Loans {
    #[inline]
    pub(super) fn free(&mut self, block: &Block, stamp: u64) {
        let (slot, len) = (Slot(block.token as u32), (block.bytes as u64).next_multiple_of(UNIT));
        self.live -= 1;
        self.freed.push(Run { slot, offset: block.address, len, stamp });
    }

    /// Cuts a block from the freed loan that fits best.
    fn reuse(&mut self, shared: &mut Heap, request: &Request) -> Option<Run> {
        let fits =
            |loan: &Run| loan.len >= request.len && loan.offset & (request.alignment - 1) == 0;
        let fitting = self.freed.iter().enumerate().filter(|(_, loan)| fits(loan));
        let best = fitting.min_by_key(|(_, loan)| loan.len).map(|(index, _)| index);
        self.reuses = if best.is_some() { self.reuses + 1 } else { 0 };
        let loan = self.freed.swap_remove(best?);
        let rest = shared.placement.split(loan.slot, request.len);
        self.freed.extend(rest.map(|rest| Run { stamp: loan.stamp, ..rest }));
        Some(loan)
    }

    fn are_worth_keeping(&self) -> bool {
        self.reuses >= REUSES_TO_KEEP || self.freed.len() >= MOST_LOANS
    }
}

impl Heap {
    /// The work on the oldest and on the newest of the freed loans.
    pub(super) fn work_on_loans(&self) -> impl Iterator<Item = LastUse> {
        let stamps = self.loans.freed.iter().map(|loan| loan.stamp);
        let (oldest, newest) = (stamps.clone().min(), stamps.max());
        let ends = oldest.into_iter().chain(newest.filter(|_| newest != oldest));
        ends.map(|stamp| self.last_use(&(0..0), stamp))
    }

    fn may_borrow(&self, request: &Request) -> bool {
        let live = self.account.requested as u64 + request.len;
        let owns_enough = live <= MOST_LIVE_OVER_OWNED * self.placement.bytes();
        request.is_small() && owns_enough && self.loans.live < MOST_LOANS
    }

    /// Counts a live run of the shared heap as this heap's block.
    fn admit_loan(&mut self, shared: &mut Self, run: &Run, request: &Request) -> Found {
        shared.label(run.slot, request.label);
        self.account.add(request.bytes);
        self.loans.live += 1;
        let block = Block::new(run.offset, request.bytes, LOAN | u64::from(run.slot.0));
        let last_use = (run.stamp > 0).then(|| self.last_use(&(0..0), run.stamp));
        Found { block, last_use: last_use.unwrap_or_default() }
    }

    /// Returns the freed loans whose work is known to be done, and says whether there were any.
    fn repay(&mut self, shared: &mut Self) -> bool {
        let completed = self.order.timeline().map_or(0, |timeline| timeline.completed());
        let finished = self.loans.freed.extract_if(.., |loan| loan.stamp <= completed);
        finished.map(|loan| shared.placement.free(loan.slot, 0)).count() > 0
    }
}

impl Heaps {
    /// Serves a request from the borrower's freed loans, or else from the shared heap. `Continue`
    /// means that the request should be lent, but the shared heap has no room for it.
    fn lend(
        &self,
        borrower: &StreamHeap,
        request: &Request,
        memory: &Memory,
    ) -> ControlFlow<Option<Found>> {
        let (mut shared, mut heap) = (self.shared().map(|shared| shared.lock()), borrower.lock());
        let is_lending = self.share_slack();
        if let Some(shared) = &mut shared {
            if !is_lending || heap.loans.are_worth_keeping() {
                self.keep_freed_loans(&mut heap, shared);
                return ControlFlow::Break(heap.take(request));
            }
            if let Some(loan) = heap.loans.reuse(shared, request) {
                return ControlFlow::Break(Some(heap.admit_loan(shared, &loan, request)));
            }
        }
        let lent = shared.as_ref().map_or(0, |shared| shared.placement.bytes());
        let owned = memory.reserved().saturating_sub(lent);
        if !(is_lending && self.own_enough(owned, memory) && heap.may_borrow(request)) {
            return ControlFlow::Break(None);
        }
        let found = shared.as_mut().and_then(|shared| {
            let run = shared.placement.allocate(request.len, request.alignment)?;
            Some(heap.admit_loan(shared, &run, request))
        });
        found.map_or(ControlFlow::Continue(()), |found| ControlFlow::Break(Some(found)))
    }

    /// Moves a loan into the borrower's own memory, as a live run.
    fn keep_loan(&self, heap: &mut Heap, shared: &mut Heap, loan: Slot) -> Slot {
        let range = shared.placement.run(loan).range();
        shared.placement.remove(loan);
        heap.placement.add_block(range, |at| self.joins_at(at))
    }

    fn keep_freed_loans(&self, heap: &mut Heap, shared: &mut Heap) {
        heap.loans.reuses = 0;
        for loan in std::mem::take(&mut heap.loans.freed) {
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
        heap.loans.live -= 1;
        Block { token: slot.0.into(), ..*loan }
    }

    /// Returns the freed loans that are finished. If pending memory is wanted too, the others
    /// become their borrowers' own free runs.
    pub(super) fn settle_loans(&self, accept: Accept) {
        let Some(mut shared) = self.shared().map(|shared| shared.lock()) else { return };
        for mut heap in self.all[..self.all.len() - 1].iter().map(|heap| heap.lock()) {
            heap.repay(&mut shared);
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
                heap.repay(shared);
                heap.loans.freed.iter().for_each(|loan| shared.hold(loan.slot));
            }
        }
        locked
    }

    /// Of the next few heaps around the list, the one with the most to return.
    fn next_debtor(&mut self) -> Option<Arc<StreamHeap>> {
        let mut most = (0, 0);
        for _ in 0..HEAPS_COMPARED.min(self.all.len()) {
            let index = self.advance_cursor();
            let bytes = self.all[index].lock().loans.freed.iter().map(|loan| loan.len).sum();
            most = most.max((bytes, index));
        }
        (most.0 > 0).then(|| self.all[most.1].clone())
    }
}

impl Pool {
    /// Serves a request with a loan, if the heap should borrow and there is memory to lend.
    pub(super) fn borrow(&self, heap: &StreamHeap, request: &Request) -> Result<Option<Found>> {
        let (mut list, mut fruitless) = (self.heaps.lock(), 0);
        for _ in 0..list.all.len() {
            if let ControlFlow::Break(found) = list.lend(heap, request, &self.memory) {
                return Ok(found);
            }
            let has_more = if fruitless == 0 && list.have_slack_for(request, &self.memory) {
                let shared = list.open_shared();
                drop(list);
                let grew = self.extend(&shared, request)?;
                list = self.heaps.lock();
                grew
            } else if fruitless == HEAPS_POLLED || list.shared().is_none() {
                break;
            } else if let Some(debtor) = list.next_debtor() {
                drop(list);
                debtor.flush();
                let work = debtor.lock().work_on_loans().collect();
                poll(LastUse::each_point(work));
                list = self.heaps.lock();
                list.shared().is_some_and(|shared| debtor.lock().repay(&mut shared.lock()))
            } else {
                false
            };
            fruitless += usize::from(!has_more);
        }
        Ok(None)
    }
}
