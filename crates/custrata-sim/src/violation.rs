//! Mistakes that the simulator reports.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::entry::HOLDS_LOCK;

/// A mistake in the program under test, which real hardware might have let pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub(crate) kind: ViolationKind,
    pub(crate) message: String,
}

impl Violation {
    /// What sort of mistake it is.
    pub fn kind(&self) -> ViolationKind {
        self.kind
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

/// A callback for each violation as it happens.
#[derive(Clone)]
pub(crate) struct Listener(pub(crate) Arc<dyn Fn(&Violation) + Send + Sync>);

impl Listener {
    /// The simulator is locked and in mid-change, so the closure can neither call in nor unwind.
    pub(crate) fn notify(&self, violation: &Violation) {
        let was_inside = HOLDS_LOCK.replace(true);
        _ = catch_unwind(AssertUnwindSafe(|| (self.0)(violation)));
        HOLDS_LOCK.set(was_inside);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listener")
    }
}

/// The sorts of [`Violation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Two accesses to the same bytes, at least one a write, that nothing orders.
    Race,
    /// Work touched freed memory, or memory was freed before its work was known to be done.
    UseAfterFree,
    /// Work touched an address that is not mapped for its device, or is out of bounds or misaligned.
    IllegalAddress,
    /// A kernel, or a copy to the host, read device or shared bytes that nothing had written.
    UnwrittenRead,
    /// A call was made with no context current, or another than its handles'.
    WrongContext,
    /// A handle was used after it was destroyed, or was never valid.
    StaleHandle,
    /// A resource was never destroyed.
    Leak,
    /// A driver call was made from a host function.
    ForbiddenCall,
    /// A kernel cannot be run: it has neither PTX nor a closure, reaches an instruction that is not
    /// implemented or the step limit, or its closure panicked or misread its arguments.
    BadKernel,
    /// A kernel wrote what its launch passed as `&x`, or touched memory outside the launch's buffers.
    BrokenContract,
    /// Only some of the threads that a barrier or a warp's instruction needs came to it.
    DivergentBarrier,
}
