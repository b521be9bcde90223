//! What the calling thread is running, where that limits what it may call or wait for.

use std::cell::Cell;

use super::error::{Error, ErrorKind, Result};
use super::sync::thread_local;

thread_local! {
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    pub(crate) static IS_POLLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread is running a host function, and so may not call the driver.
#[inline]
pub fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

/// Whether the calling thread runs a host function, or a waker on the poller. Completions and
/// cleanup may be waiting for such a thread, so it must not wait for them.
pub(crate) fn must_not_block() -> bool {
    in_host_function() || IS_POLLER.get()
}

#[inline]
pub(crate) fn forbid_in_host_function() -> Result<()> {
    if in_host_function() {
        let message = "a host function may not call CUDA; send the work to another thread";
        return Err(Error::new(ErrorKind::NotAllowed, message));
    }
    Ok(())
}
