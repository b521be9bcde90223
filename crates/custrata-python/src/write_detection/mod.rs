//! Keeps what another library writes through a read view of a stored object.
//!
//! PyTorch and CuPy ignore the read-only flag. So the device hashes the object before it is lent
//! and after the last consumer has released it, and the storage compares the two before it trusts a
//! lower copy again. Whenever a hash cannot be had, the object counts as written.
//!
//! Three things save hashes. The hash after a loan also serves as the one before the next loan,
//! even across evictions. The first loan after an upload is hashed as it ends, so that a scan can
//! evict without waiting. An object that is lent again is probably staying on the device, so it is
//! hashed only when the storage asks.
//!
//! Lock order: a detector, the storage, a comparison, a digest, the hasher's slots.

mod check;
mod hash;

use std::sync::{Arc, Weak};

use custrata::Slice;
use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Pending, Resource};
use custrata::storage::{Object, PinGuard, Tier, WriteCheck};

use self::check::{AssumeWritten, Comparison};
pub(crate) use self::hash::{_hash, Hasher};
use self::hash::{Digest, Occasion};

/// Detects the writes to one stored object that the storage cannot see.
pub(crate) struct WriteDetector {
    object: Object,
    hasher: Arc<Hasher>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    loans: usize,
    /// The storage counts the device's copy as written while the present views live.
    is_writable: bool,
    /// The object may be unwritten zeros, which the storage evicts without saving.
    may_be_zeros: bool,
    /// During loans, the hash of what the lower copies hold.
    before: Option<Arc<Digest>>,
    /// Between loans, the comparison for the last loan.
    last_check: Option<Arc<Comparison>>,
    last_lent: Weak<Resource>,
}

impl State {
    fn was_last_lent(&self, whole: Slice<'_, u8>) -> bool {
        self.last_lent.as_ptr() == Arc::as_ptr(whole.as_use().resource)
    }
}

impl WriteDetector {
    pub(crate) fn new(object: &Object, hasher: &Arc<Hasher>) -> Arc<Self> {
        let state = Mutex::new(State { may_be_zeros: object.tier().is_none(), ..State::default() });
        Arc::new(Self { object: object.clone(), hasher: hasher.clone(), state })
    }

    /// Whether it is not yet known if the lower copies match the device's.
    pub(crate) fn has_unchecked_writes(&self) -> bool {
        let state = self.state.lock();
        state.loans > 0 || state.last_check.as_ref().is_some_and(|check| check.poll().is_none())
    }

    /// Whether the living views may have written.
    pub(crate) fn may_be_written(&self) -> bool {
        let state = self.state.lock();
        state.is_writable || state.loans > 0
    }

    /// Resumes hashing. Call this once the views that [`Self::allow_writes`] was for are gone.
    pub(crate) fn resume_hashing(&self) {
        self.state.lock().is_writable = false;
    }

    /// Stops hashing while the present views live. The caller has acquired the object for writing.
    pub(crate) fn allow_writes(&self) {
        let mut state = self.state.lock();
        (state.is_writable, state.may_be_zeros, state.before) = (true, false, None);
        if let Some(check) = state.last_check.take() {
            check.close(false);
        }
    }

    /// Starts a loan of the replica `whole`. Returns the hash that the consumer must wait for.
    pub(crate) fn begin_loan(&self, whole: Slice<'_, u8>) -> Pending {
        let mut state = self.state.lock();
        if state.loans == 0 && !state.is_writable {
            let known = state.last_check.take().and_then(|check| {
                // If the storage dropped the check unasked, it may since have saved other bytes.
                check.close(state.was_last_lent(whole) && Arc::strong_count(&check) > 1)
            });
            state.before = known.or_else(|| {
                let is_worth_it = state.may_be_zeros || self.has_lower_copy();
                is_worth_it.then(|| self.hasher.start(whole, Occasion::Lending).ok())?
            });
        }
        state.loans += 1;
        state.before.as_ref().map(|digest| digest.work.clone()).unwrap_or_default()
    }

    /// Ends a loan, whose work is recorded as a write of `whole`. It does not wait for the GPU.
    pub(crate) fn end_loan(&self, whole: Slice<'_, u8>, pin: &PinGuard) {
        let mut state = self.state.lock();
        state.loans -= 1;
        if state.loans > 0 || state.is_writable {
            return;
        }
        let Some(before) = state.before.take() else {
            return pin.mark_dirty_if(Arc::new(AssumeWritten));
        };
        let check = Comparison::deferred(before, &self.hasher, whole);
        if !state.was_last_lent(whole) && self.hasher.has_free_slot() {
            check.start(Occasion::Return);
        }
        state.last_lent = Arc::downgrade(whole.as_use().resource);
        state.last_check = Some(check.clone());
        pin.mark_dirty_if(check);
    }

    fn has_lower_copy(&self) -> bool {
        [Tier::Pinned, Tier::Host, Tier::Disk].into_iter().any(|tier| self.object.is_in(tier))
    }
}
