//! The lock of one stream's free blocks.
//!
//! A mutex that can park its waiters needs a second atomic exchange to unlock, which is a fifth of
//! a warm allocation. This one unlocks with a plain store, so a waiter has to poll. That is rare:
//! other threads come only when their own stream has no block, and hold it across no driver call.

use std::time::Duration;
use std::{hint, thread};

use custrata_driver::plumbing::sync::{AtomicBool, Ordering, lock_api};

const SPINS: u32 = 100;
const YIELDS: u32 = 10;
const NAP: Duration = Duration::from_micros(50);

pub(super) type LaneLock<T> = lock_api::Mutex<Polled, T>;
pub(super) type LaneGuard<'a, T> = lock_api::MutexGuard<'a, Polled, T>;

pub(super) struct Polled(AtomicBool);

impl Polled {
    #[cold]
    fn wait_until_free(&self) {
        for attempt in (0_u32..).take_while(|_| self.0.load(Ordering::Relaxed)) {
            match attempt.checked_sub(SPINS) {
                None => hint::spin_loop(),
                Some(..YIELDS) => thread::yield_now(),
                // The holder may be waiting for this core.
                Some(_) => thread::sleep(NAP),
            }
        }
    }
}

// SAFETY: only the thread whose exchange turns the flag on holds the lock, and its release is
// ordered before the next holder's acquire.
unsafe impl lock_api::RawMutex for Polled {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        while !self.try_lock() {
            self.wait_until_free();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Ordering::Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Ordering::Release);
    }
}
