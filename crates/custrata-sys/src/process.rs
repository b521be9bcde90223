//! Fork and exit, after which a driver must not be called. This crate's only system calls.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// Set in the epoch once the process has begun to exit.
pub(crate) const EXITING: u64 = 1 << 62;
/// Exit waits this long for background threads, which may be stuck behind an endless kernel.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

static EPOCH: AtomicU64 = AtomicU64::new(0);
static BUSY_THREADS: AtomicUsize = AtomicUsize::new(0);

/// A number that changes in a forked child and at exit.
#[inline]
pub fn epoch() -> u64 {
    EPOCH.load(Ordering::Relaxed)
}

/// Starts to watch for fork and exit, and returns the current epoch.
pub fn watch() -> u64 {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handler only touches atomics, which is allowed in a forked child.
        unsafe { libc::pthread_atfork(None, None, Some(on_fork)) };
        watch_exit();
    });
    epoch() & !EXITING
}

/// Registers our exit handler. Call this again after each `cuInit`: handlers run in reverse order,
/// so ours then runs before the driver's.
pub(crate) fn watch_exit() {
    at_exit(on_exit);
}

/// Has a normal exit call `handler`, before the handlers that were registered earlier.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function that takes nothing, and cannot unwind.
    unsafe { libc::atexit(handler) };
}

extern "C" fn on_fork() {
    EPOCH.fetch_add(1, Ordering::Relaxed);
    BUSY_THREADS.store(0, Ordering::Relaxed);
}

extern "C" fn on_exit() {
    EPOCH.fetch_or(EXITING, Ordering::SeqCst);
    let start = Instant::now();
    while BUSY_THREADS.load(Ordering::SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Runs a background thread's driver calls. Exit waits for them, so that the driver is not torn
/// down under a call in progress.
pub fn delaying_exit<R>(calls: impl FnOnce() -> R) -> R {
    struct Busy;
    impl Drop for Busy {
        fn drop(&mut self) {
            BUSY_THREADS.fetch_sub(1, Ordering::SeqCst);
        }
    }
    BUSY_THREADS.fetch_add(1, Ordering::SeqCst);
    std::sync::atomic::fence(Ordering::SeqCst);
    let _busy = Busy;
    calls()
}
