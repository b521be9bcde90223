//! Keeps users' code that a job calls from waiting for the storage.

use std::cell::Cell;

use custrata_driver::plumbing::in_host_function;
use custrata_driver::plumbing::sync::thread_local;
use custrata_driver::{Error, ErrorKind, Result};

thread_local! {
    static IS_IN_JOB: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is code that a job has called: a loader, `save`, `load` or a value's `Drop`.
#[inline]
pub(super) fn is_in_job() -> bool {
    IS_IN_JOB.get()
}

/// `code` does not unwind.
pub(super) fn as_job<R>(code: impl FnOnce() -> R) -> R {
    let outer = IS_IN_JOB.replace(true);
    let outcome = code();
    IS_IN_JOB.set(outer);
    outcome
}

/// A job that waited for other requests could be waiting for itself.
#[inline]
pub(super) fn check_may_wait() -> Result<()> {
    if is_in_job() || in_host_function() {
        let message = "a loader, `save`, `load` or host function cannot use stored objects; \
                       acquire them beforehand";
        return Err(Error::new(ErrorKind::NotAllowed, message));
    }
    Ok(())
}
