//! The lock of one stream's free blocks.
//!
//! A mutex that can park its waiters needs a second atomic exchange to unlock, which is a fifth of
//! a warm allocation. This lock unlocks with a plain store, so a waiter has to poll. That is rare:
//! other threads come only when their own stream has no block, and hold it across no driver call.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use custrata_driver::plumbing::sync::{AtomicBool, Ordering, UnsafeCell, hint, thread};

const SPINS: u32 = 100;
const YIELDS: u32 = 10;
const NAP: Duration = Duration::from_micros(50);

#[repr(C)] // The flag shares a cache line with the start of the value.
pub(super) struct SpinLock<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

/// The marker lets threads share the guard only if they may share a `T`.
pub(super) struct SpinGuard<'a, T>(&'a SpinLock<T>, PhantomData<&'a mut T>);

// SAFETY: only the thread whose exchange turns the flag on reaches the value, and its release is
// ordered before the next holder's acquire.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { is_locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(super) fn lock(&self) -> SpinGuard<'_, T> {
        while self.is_locked.swap(true, Ordering::Acquire) {
            self.wait_until_free();
        }
        SpinGuard(self, PhantomData)
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        (!self.is_locked.swap(true, Ordering::Acquire)).then(|| SpinGuard(self, PhantomData))
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    #[cold]
    fn wait_until_free(&self) {
        for attempt in (0_u32..).take_while(|_| self.is_locked.load(Ordering::Relaxed)) {
            match attempt.checked_sub(SPINS) {
                None => hint::spin_loop(),
                Some(..YIELDS) => thread::yield_now(),
                // The holder may be waiting for this core.
                Some(_) => thread::sleep(NAP),
            }
        }
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed uniquely.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_locked.store(false, Ordering::Release);
    }
}
