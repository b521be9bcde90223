//! The two kinds of thread pool that all of custrata's crates run work on.
//!
//! A [`BlockingPool`] takes jobs that its caller does not wait for. A [`ForkJoinPool`] lends
//! threads to a caller that works too, and so may borrow from it.

mod blocking;
pub(crate) mod copy_pool;
mod fork_join;

use std::io;
use std::time::Duration;

pub use self::blocking::BlockingPool;
pub use self::fork_join::ForkJoinPool;
use crate::base::sync::{Instant, hint};
use crate::{Error, ErrorKind};

/// A thread that expects work spins this long before it sleeps, since waking takes about as long.
pub(crate) const SPIN: Duration = Duration::from_micros(100);

/// Spins briefly until `condition` holds, and returns whether it does.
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

pub(crate) fn no_thread(cause: io::Error) -> Error {
    let message = format!("cannot start a background thread ({cause}); raise the limit on threads");
    Error::new(ErrorKind::Io, message)
}
