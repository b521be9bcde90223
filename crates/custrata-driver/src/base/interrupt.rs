//! Lets a thread give up its waits for the GPU, as Python's main thread must on Ctrl-C.
//!
//! The driver's own waits cannot be ended, so such a thread polls instead. An interrupted wait
//! fails as a driver call can, and the work goes on. Waits that protect a borrow never poll.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

/// How often a wait checks whether it is interrupted.
pub const INTERVAL: Duration = Duration::from_millis(20);
/// A wait spins for this long, as the driver's would, and then sleeps between polls.
const SPIN: Duration = Duration::from_millis(5);
/// A sleep lasts at most this share of the wait so far, which bounds how late the wait ends.
const SLEEP_DIVISOR: u32 = 64;

#[derive(Clone, Copy)]
enum Interruption {
    Uninterruptible,
    /// The callback that says whether the thread is interrupted, and when to call it next.
    Polling(fn() -> bool, Option<Instant>),
    Interrupted,
}

thread_local!(static STATE: Cell<Interruption> = const { Cell::new(Interruption::Uninterruptible) });

struct RestoreInterruption(Interruption);

impl Drop for RestoreInterruption {
    fn drop(&mut self) {
        STATE.set(self.0);
    }
}

/// Runs `work`, whose waits call `is_interrupted` periodically, and all fail once that returns
/// true. Also returns whether that happened.
pub fn interruptible<R>(is_interrupted: fn() -> bool, work: impl FnOnce() -> R) -> (R, bool) {
    let _outer = RestoreInterruption(STATE.replace(Interruption::Polling(is_interrupted, None)));
    (work(), matches!(STATE.get(), Interruption::Interrupted))
}

/// Runs `work`, whose waits cannot be interrupted.
pub(crate) fn uninterruptible<R>(work: impl FnOnce() -> R) -> R {
    let _outer = RestoreInterruption(STATE.replace(Interruption::Uninterruptible));
    work()
}

/// Whether this thread's waits have to call [`check`] at each [`INTERVAL`].
#[inline]
pub fn is_possible() -> bool {
    !matches!(STATE.get(), Interruption::Uninterruptible)
}

/// Fails if this thread is to give up its wait.
pub fn check() -> Result<()> {
    if let Interruption::Polling(is_interrupted, due) = STATE.get()
        && let now = Instant::now()
        && due.is_none_or(|due| due <= now)
    {
        // The callback can be slow, so the first check of a wait skips it.
        let next = Interruption::Polling(is_interrupted, Some(now + INTERVAL));
        STATE.set(if due.is_some() && is_interrupted() { Interruption::Interrupted } else { next });
    }
    check_without_asking()
}

/// Fails if this thread has been interrupted already. It runs no callback, so any lock may be held.
pub fn check_without_asking() -> Result<()> {
    match STATE.get() {
        Interruption::Interrupted => {
            Err(Error::new(ErrorKind::TimedOut, "the wait was interrupted"))
        }
        _ => Ok(()),
    }
}

/// Returns once `is_done`, or fails once this thread is interrupted.
pub(crate) fn poll(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        check()?;
        match start.elapsed() {
            waited if waited < SPIN => thread::yield_now(),
            waited => thread::sleep((waited / SLEEP_DIVISOR).min(INTERVAL)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_must_end_is_never_interrupted() {
        let outcome = interruptible(
            || true,
            || {
                let was_interrupted = poll(|| Ok(false)).is_err();
                was_interrupted && crate::base::retry::retry(check)
            },
        );
        assert_eq!(outcome, (true, true));
    }
}
