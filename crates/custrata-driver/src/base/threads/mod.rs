//! The two kinds of thread pool that all of custrata's crates run work on.
//!
//! A [`BlockingPool`] takes jobs that its caller does not wait for. A [`ForkJoinPool`] lends threads
//! to a caller that works too, and so may borrow from it.
//!
//! A forked child has none of a pool's threads, and their locks may be held for ever. There a pool
//! touches nothing that it shares with them.

mod blocking;
pub(crate) mod copy_pool;
mod fork_join;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{io, mem};

pub use self::blocking::BlockingPool;
pub use self::fork_join::ForkJoinPool;
use crate::base::sync::{Instant, hint};
use crate::{Error, ErrorKind};

/// A thread that expects news spins this long first, since a sleep takes about as long.
pub(crate) const SPIN: Duration = Duration::from_micros(100);

/// Spins briefly until `condition` holds, and says whether it did.
pub(crate) fn spin_until(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() >= SPIN {
            return false;
        }
        hint::spin_loop();
    }
    true
}

/// Runs code that has no caller to unwind to.
pub(crate) fn contain_panic(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // Dropping the payload could panic again.
        if let Err(again) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            mem::forget(again);
        }
        tracing::error!("a closure panicked, and had no caller to unwind to");
    }
}

pub(crate) fn no_thread(cause: io::Error) -> Error {
    let message = format!("cannot start a background thread ({cause}); raise the limit on threads");
    Error::new(ErrorKind::Io, message)
}
