//! The blocks that one heap has [borrowed](super::lending) from the shared heap.

use custrata_driver::plumbing::Block;

use super::request::Request;
use crate::placement::{Placement, Run, Slot, UNIT};

/// A heap that reuses its freed loans this often in a row needs them for good, and keeps them.
const REUSES_TO_KEEP: u32 = 8;
/// A heap borrows no more with this many live loans, and keeps its freed loans once they are as
/// many.
const MOST_LOANS: usize = 32;

/// Each method that takes a [`Placement`] takes the shared heap's.
#[derive(Default)]
pub(super) struct Loans {
    /// The sum of the lengths in `freed`.
    freed_bytes: u64,
    /// Live runs of the shared heap, with stamps of the borrower's timeline.
    freed: Vec<Run>,
    live: usize,
    /// How many loans in a row were cut from freed ones.
    reuses: u32,
}

impl Loans {
    pub(super) fn freed(&self) -> &[Run] {
        &self.freed
    }

    pub(super) fn freed_bytes(&self) -> u64 {
        self.freed_bytes
    }

    pub(super) fn are_at_limit(&self) -> bool {
        self.live >= MOST_LOANS
    }

    pub(super) fn are_worth_keeping(&self) -> bool {
        self.reuses >= REUSES_TO_KEEP || self.freed.len() >= MOST_LOANS
    }

    /// Cuts a new loan from the shared heap's free memory.
    #[inline]
    pub(super) fn take_new(&mut self, shared: &mut Placement, request: &Request) -> Option<Run> {
        let loan = shared.allocate(request.len, request.alignment)?;
        self.live += 1;
        Some(loan)
    }

    /// Cuts a loan from the freed one that fits best.
    #[inline]
    pub(super) fn reuse(&mut self, shared: &mut Placement, request: &Request) -> Option<Run> {
        let fits =
            |loan: &Run| loan.len >= request.len && loan.offset & (request.alignment - 1) == 0;
        let fitting = self.freed.iter().enumerate().filter(|(_, loan)| fits(loan));
        let best = fitting.min_by_key(|(_, loan)| loan.len).map(|(index, _)| index);
        self.reuses = if best.is_some() { self.reuses + 1 } else { 0 };
        let loan = self.freed.swap_remove(best?);
        let rest = shared.split(loan.slot, request.len);
        self.freed.extend(rest.map(|rest| Run { stamp: loan.stamp, ..rest }));
        self.freed_bytes -= request.len;
        self.live += 1;
        Some(loan)
    }

    #[inline(never)]
    pub(super) fn free(&mut self, block: &Block, stamp: u64) {
        let (slot, len) = (Slot(block.token as u32), (block.bytes as u64).next_multiple_of(UNIT));
        self.live -= 1;
        self.freed_bytes += len;
        self.freed.push(Run { slot, offset: block.address, len, stamp });
    }

    /// Stops counting a live loan that has become the borrower's own memory.
    pub(super) fn forget_live(&mut self) {
        self.live -= 1;
    }

    /// Gives up the freed loans, so that the borrower can make them its own memory.
    pub(super) fn take_freed(&mut self) -> Vec<Run> {
        (self.reuses, self.freed_bytes) = (0, 0);
        std::mem::take(&mut self.freed)
    }

    /// Returns the freed loans with stamps up to `completed`, and says whether there were any.
    pub(super) fn return_finished(&mut self, shared: &mut Placement, completed: u64) -> bool {
        let before = self.freed_bytes;
        for loan in self.freed.extract_if(.., |loan| loan.stamp <= completed) {
            shared.free(loan.slot, 0);
            self.freed_bytes -= loan.len;
        }
        self.freed_bytes < before
    }
}
