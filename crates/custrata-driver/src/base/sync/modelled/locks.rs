//! parking_lot's locks, on loom's.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::Rc;
use std::time::Duration;

use parking_lot::lock_api::{self, GuardNoSend};

use super::clock::{self, Instant};

pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;
pub type RwLock<T> = lock_api::RwLock<RawRwLock, T>;
pub type RwLockReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, RawRwLock, T>;
pub type RwLockWriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, RawRwLock, T>;

/// One of loom's objects, made on first use in each execution. So a lock can be a static.
struct Lazy<T>(RefCell<Option<(u64, Rc<T>)>>);

// SAFETY: all threads of a model are one thread of the system, and no borrow spans a switch.
unsafe impl<T> Send for Lazy<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Lazy<T> {}

impl<T: Default> Lazy<T> {
    const fn new() -> Self {
        Self(RefCell::new(None))
    }

    fn get(&self) -> Rc<T> {
        let (mut known, execution) = (self.0.borrow_mut(), clock::execution());
        known.take_if(|(made_in, _)| *made_in != execution);
        known.get_or_insert_with(|| (execution, Rc::default())).1.clone()
    }
}

pub struct RawMutex(Lazy<Held>);

#[derive(Default)]
struct Held {
    // Dropped before the mutex that it borrows.
    guard: Cell<Option<loom::sync::MutexGuard<'static, ()>>>,
    mutex: loom::sync::Mutex<()>,
}

impl RawMutex {
    fn acquire(
        &self,
        lock: fn(&loom::sync::Mutex<()>) -> Option<loom::sync::MutexGuard<'_, ()>>,
    ) -> bool {
        let held = self.0.get();
        // SAFETY: the guard is kept beside the mutex, in an allocation that never moves.
        let guard = lock(unsafe { &*ptr::from_ref(&held.mutex) });
        guard.map(|guard| held.guard.set(Some(guard))).is_some()
    }
}

// SAFETY: it is locked exactly while it has the guard of loom's mutex.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(Lazy::new());
    type GuardMarker = GuardNoSend;

    fn lock(&self) {
        assert!(self.acquire(|mutex| mutex.lock().ok()));
    }

    fn try_lock(&self) -> bool {
        self.acquire(|mutex| mutex.try_lock().ok())
    }

    unsafe fn unlock(&self) {
        drop(self.0.get().guard.take());
    }
}

/// The clock keeps the waiters. loom's condition variable never has a waiter, and only tells loom
/// that the calls conflict.
pub struct Condvar(Lazy<loom::sync::Condvar>);

pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    pub fn timed_out(self) -> bool {
        self.0
    }
}

impl Default for Condvar {
    fn default() -> Self {
        Self::new()
    }
}

impl Condvar {
    pub const fn new() -> Self {
        Self(Lazy::new())
    }

    /// Lets loom switch threads, and gives the waiters' key.
    fn touch(&self) -> usize {
        self.0.get().notify_one();
        ptr::from_ref(self).addr()
    }

    pub fn notify_one(&self) -> bool {
        clock::wake(self.touch(), 1)
    }

    pub fn notify_all(&self) {
        clock::wake(self.touch(), usize::MAX);
    }

    fn sleep<T>(&self, guard: &mut MutexGuard<T>, deadline: Option<Instant>) -> WaitTimeoutResult {
        let key = self.touch();
        MutexGuard::unlocked(guard, || clock::sleep(key, deadline));
        WaitTimeoutResult(deadline.is_some_and(|deadline| deadline <= Instant::now()))
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        self.sleep(guard, None);
    }

    pub fn wait_until<T>(&self, guard: &mut MutexGuard<T>, deadline: Instant) -> WaitTimeoutResult {
        self.sleep(guard, Some(deadline))
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, limit: Duration) -> WaitTimeoutResult {
        self.sleep(guard, Instant::now().checked_add(limit))
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<T>, waits: impl FnMut(&mut T) -> bool) {
        self.wait_while_for(guard, waits, Duration::MAX);
    }

    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<T>,
        mut waits: impl FnMut(&mut T) -> bool,
        limit: Duration,
    ) -> WaitTimeoutResult {
        let (deadline, mut timed_out) = (Instant::now().checked_add(limit), false);
        while !timed_out && waits(guard) {
            timed_out = self.sleep(guard, deadline).timed_out();
        }
        WaitTimeoutResult(timed_out)
    }
}

/// A waiting writer holds new readers back, unless they are recursive and others still read.
pub struct RawRwLock {
    counts: Mutex<Counts>,
    released: Condvar,
}

struct Counts {
    readers: usize,
    /// Includes a writer that is waiting for the readers to leave.
    has_writer: bool,
}

impl RawRwLock {
    fn share_when(&self, is_free: fn(&Counts) -> bool) {
        let mut counts = self.counts.lock();
        self.released.wait_while(&mut counts, |counts| !is_free(counts));
        counts.readers += 1;
    }

    fn release(&self, change: fn(&mut Counts)) {
        change(&mut self.counts.lock());
        self.released.notify_all();
    }
}

// SAFETY: a writer goes on only with no reader, and no reader starts then. A try always fails.
unsafe impl lock_api::RawRwLock for RawRwLock {
    const INIT: Self = Self {
        counts: Mutex::new(Counts { readers: 0, has_writer: false }),
        released: Condvar::new(),
    };
    type GuardMarker = GuardNoSend;

    fn lock_shared(&self) {
        self.share_when(|counts| !counts.has_writer);
    }

    fn try_lock_shared(&self) -> bool {
        false
    }

    unsafe fn unlock_shared(&self) {
        self.release(|counts| counts.readers -= 1);
    }

    fn lock_exclusive(&self) {
        let mut counts = self.counts.lock();
        self.released.wait_while(&mut counts, |counts| counts.has_writer);
        counts.has_writer = true;
        self.released.wait_while(&mut counts, |counts| counts.readers > 0);
    }

    fn try_lock_exclusive(&self) -> bool {
        false
    }

    unsafe fn unlock_exclusive(&self) {
        self.release(|counts| counts.has_writer = false);
    }
}

// SAFETY: as above.
unsafe impl lock_api::RawRwLockRecursive for RawRwLock {
    fn lock_shared_recursive(&self) {
        self.share_when(|counts| !counts.has_writer || counts.readers > 0);
    }

    fn try_lock_shared_recursive(&self) -> bool {
        false
    }
}
