//! The exact peak of requested bytes, without a shared write on every allocation.
//!
//! Each heap charges its bytes to one shared total. A heap that has run undisturbed for a while
//! stops refunding what it frees, and spends that *credit* on its next blocks, so a thread that
//! repeats itself touches nothing shared. When the total passes the peak, all credit is refunded,
//! and what is left over the peak is a new one.

use std::sync::Arc;

use crossbeam_utils::CachePadded;
use custrata_driver::plumbing::sync::{AtomicUsize, Ordering};

/// A heap whose credit was taken refunds this many frees at once, which bounds how often the
/// pool has to visit the heaps.
const REFUNDED_FREES: u32 = 256;

/// The sums over all heaps of a pool.
#[derive(Default)]
pub(super) struct Totals {
    /// Requested bytes and credit.
    charged: AtomicUsize,
    peak: AtomicUsize,
    /// The peak since the last trim, which is what the total is checked against.
    recent_peak: AtomicUsize,
    /// The number of heaps that may have credit.
    heaps_with_credit: AtomicUsize,
}

impl Totals {
    pub(super) fn charged(&self) -> usize {
        self.charged.load(Ordering::SeqCst)
    }

    pub(super) fn peak(&self) -> usize {
        self.peak.load(Ordering::SeqCst)
    }

    pub(super) fn recent_peak(&self) -> usize {
        self.recent_peak.load(Ordering::SeqCst)
    }

    /// Call with the list of heaps locked, and with no credit left.
    pub(super) fn forget_recent_peak(&self) {
        self.recent_peak.store(self.charged().min(self.recent_peak()), Ordering::SeqCst);
    }

    /// Call with a total that has no credit in it.
    pub(super) fn raise_peak(&self, requested: usize) {
        self.peak.fetch_max(requested, Ordering::SeqCst);
        self.recent_peak.fetch_max(requested, Ordering::SeqCst);
    }
}

/// One heap's live blocks.
#[repr(C)] // Side by side, `requested` and `blocks` get vector updates, whose loads stall.
pub(super) struct Account {
    pub(super) requested: usize,
    charged: usize,
    pub(super) blocks: usize,
    /// How many more frees are refunded at once. At zero, frees leave credit instead.
    frees_to_refund: u32,
    totals: Arc<CachePadded<Totals>>,
}

impl Account {
    pub(super) fn new(totals: Arc<CachePadded<Totals>>) -> Self {
        Self { requested: 0, blocks: 0, charged: 0, frees_to_refund: REFUNDED_FREES, totals }
    }

    #[inline]
    pub(super) fn add(&mut self, bytes: usize) {
        self.requested += bytes;
        self.blocks += 1;
    }

    #[inline]
    pub(super) fn remove(&mut self, bytes: usize) {
        self.requested -= bytes;
        self.blocks -= 1;
        if self.frees_to_refund > 0 {
            self.refund_free();
        }
    }

    /// Charges the blocks that were added, and says whether the pool may be at a new peak.
    #[inline]
    #[must_use]
    pub(super) fn charge(&mut self) -> bool {
        self.requested > self.charged && self.charge_total()
    }

    #[inline(never)]
    fn charge_total(&mut self) -> bool {
        let more = self.requested - std::mem::replace(&mut self.charged, self.requested);
        self.totals.charged.fetch_add(more, Ordering::SeqCst) + more > self.totals.recent_peak()
    }

    #[inline(never)]
    fn refund_free(&mut self) {
        self.refund();
        self.frees_to_refund -= 1;
        if self.frees_to_refund == 0 {
            self.totals.heaps_with_credit.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn refund(&mut self) {
        if self.charged > self.requested {
            let credit = std::mem::replace(&mut self.charged, self.requested) - self.requested;
            self.totals.charged.fetch_sub(credit, Ordering::SeqCst);
        }
    }

    /// Refunds the credit, and keeps none for a while. The caller holds the list of heaps.
    pub(super) fn revoke_credit(&mut self) {
        if self.frees_to_refund == 0 {
            self.refund();
            self.frees_to_refund = REFUNDED_FREES;
            self.totals.heaps_with_credit.fetch_sub(1, Ordering::SeqCst);
        }
    }

    /// The pool's requested bytes, unless another heap may have credit. The caller holds the list
    /// of heaps, so the number of heaps with credit can only rise while the total is read.
    pub(super) fn exact_total(&mut self) -> Option<usize> {
        self.refund();
        let charged = self.totals.charged();
        let own = usize::from(self.frees_to_refund == 0);
        (self.totals.heaps_with_credit.load(Ordering::SeqCst) == own).then_some(charged)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.revoke_credit();
    }
}
