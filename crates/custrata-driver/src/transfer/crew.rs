//! The process's threads for moving and touching host memory. They start on first need, and sleep
//! while idle.

use std::any::Any;
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock};
use std::{mem, thread};

use custrata_sys::process;

use crate::cleanup::spin_until;
use crate::plumbing::sync::{AtomicUsize, Condvar, Mutex, Ordering};

/// More threads than this add no memory bandwidth.
const MOST_THREADS: usize = 16;

static CREW: LazyLock<Crew> = LazyLock::new(|| Crew {
    epoch: process::watch(),
    board: Mutex::default(),
    places: AtomicUsize::new(0),
    posted: Condvar::new(),
    left: Condvar::new(),
});

/// The most threads that work on one copy, the caller's included.
pub fn copy_threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    MOST_THREADS.min(*CORES)
}

struct Crew {
    /// A forked child has none of the threads, and their locks may be held for ever.
    epoch: u64,
    board: Mutex<Board>,
    /// The length of the board's `places`, for spinning on.
    places: AtomicUsize,
    posted: Condvar,
    left: Condvar,
}

#[derive(Default)]
struct Board {
    /// A job, once for each further helper that it could use.
    places: Vec<Arc<Job>>,
    started: usize,
    idle: usize,
}

struct Job {
    /// Only lives while the job is on the board or has helpers.
    work: *const (dyn Fn() + Sync),
    /// Changes under the board's lock.
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `work` stands for a shared reference to something that is `Sync`.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

/// Calls `work` on this thread and on up to `threads - 1` others, and returns once every call
/// has. It never waits for a thread to become free, so one call must be able to do it all.
pub(super) fn run(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads <= 1 || CREW.epoch != process::epoch() {
        return work();
    }
    // SAFETY: only the lifetime changes, and `Posted` outlasts every use, even in a panic.
    let erased = unsafe { mem::transmute::<&(dyn Fn() + Sync), *const (dyn Fn() + Sync)>(work) };
    let job = Arc::new(Job { work: erased, helpers: AtomicUsize::new(0), panic: Mutex::new(None) });
    let posted = Posted(&job);
    CREW.post(&job, threads.min(MOST_THREADS) - 1);
    work();
    drop(posted);
    if let Some(payload) = job.panic.lock().take() {
        resume_unwind(payload);
    }
}

/// Calls `work` once for each piece of `0..bytes`, on several threads.
pub(super) fn for_each_piece(bytes: usize, piece: usize, work: impl Fn(Range<usize>) + Sync) {
    let pieces = Pieces::new(bytes, piece);
    run(copy_threads().min(pieces.left()), &|| {
        while let Some(range) = pieces.claim() {
            work(range);
        }
    });
}

/// Deals out the pieces of a range, each once.
pub(super) struct Pieces {
    bytes: usize,
    piece: usize,
    next: AtomicUsize,
}

impl Pieces {
    pub(super) fn new(bytes: usize, piece: usize) -> Self {
        Self { bytes, piece, next: AtomicUsize::new(0) }
    }

    pub(super) fn claim(&self) -> Option<Range<usize>> {
        let start = self.next.fetch_add(self.piece, Ordering::Relaxed);
        (start < self.bytes).then(|| start..self.bytes.min(start + self.piece))
    }

    pub(super) fn left(&self) -> usize {
        self.bytes.saturating_sub(self.next.load(Ordering::Relaxed)).div_ceil(self.piece)
    }
}

/// When dropped, takes a job off the board and waits for its helpers.
struct Posted<'a>(&'a Arc<Job>);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let mut board = CREW.board.lock();
        board.places.retain(|job| !Arc::ptr_eq(job, self.0));
        CREW.places.store(board.places.len(), Ordering::Relaxed);
        drop(board);
        let has_helpers = || self.0.helpers.load(Ordering::Acquire) > 0;
        if !spin_until(|| !has_helpers()) {
            CREW.left.wait_while(&mut CREW.board.lock(), |_| has_helpers());
        }
    }
}

impl Crew {
    fn post(&'static self, job: &Arc<Job>, helpers: usize) {
        let mut board = self.board.lock();
        board.places.extend(std::iter::repeat_n(job, helpers).cloned());
        self.places.store(board.places.len(), Ordering::Relaxed);
        drop(board);
        self.recruit();
    }

    /// Wakes or starts one thread. Each helper calls for two more, so that the thread with the
    /// job pays for only one.
    fn recruit(&'static self) {
        if self.places.load(Ordering::Relaxed) == 0 || self.posted.notify_one() {
            return;
        }
        let mut board = self.board.lock();
        if board.places.len() <= board.idle || board.started + 1 >= MOST_THREADS {
            return;
        }
        board.started += 1;
        board.idle += 1;
        drop(board);
        let builder = thread::Builder::new().name("custrata-copy".to_owned());
        if let Err(error) = builder.spawn(|| self.help()) {
            tracing::warn!(%error, "cannot start a copy thread");
            let mut board = self.board.lock();
            board.started -= 1;
            board.idle -= 1;
        }
    }

    fn help(&'static self) {
        loop {
            let in_demand = spin_until(|| self.places.load(Ordering::Relaxed) > 0);
            let mut board = self.board.lock();
            if !in_demand && board.places.is_empty() {
                self.posted.wait(&mut board);
            }
            let Some(job) = board.places.pop() else { continue };
            self.places.store(board.places.len(), Ordering::Relaxed);
            board.idle -= 1;
            job.helpers.fetch_add(1, Ordering::Relaxed);
            drop(board);

            self.recruit();
            self.recruit();
            // SAFETY: this thread counts as one of the job's helpers, so the work is alive.
            if let Err(payload) = catch_unwind(AssertUnwindSafe(unsafe { &*job.work })) {
                *job.panic.lock() = Some(payload);
            }

            let mut board = self.board.lock();
            board.idle += 1;
            if job.helpers.fetch_sub(1, Ordering::Release) == 1 {
                self.left.notify_all();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plumbing::sync::AtomicBool;
    use std::time::Duration;

    fn is_helper() -> bool {
        thread::current().name() == Some("custrata-copy")
    }

    #[test]
    fn a_panic_on_the_calling_thread_waits_for_the_helpers() {
        let (joined, finished) = (AtomicBool::new(false), AtomicBool::new(false));
        let work = || {
            if is_helper() {
                joined.store(true, Ordering::SeqCst);
                thread::sleep(Duration::from_millis(20));
                return finished.store(true, Ordering::SeqCst);
            }
            while !spin_until(|| joined.load(Ordering::SeqCst)) {}
            resume_unwind(Box::new(()));
        };
        assert!(catch_unwind(AssertUnwindSafe(|| run(2, &work))).is_err());
        assert!(finished.load(Ordering::SeqCst));
    }

    #[test]
    fn a_panic_on_a_helper_reaches_the_caller() {
        let joined = AtomicBool::new(false);
        let work = || {
            if is_helper() {
                joined.store(true, Ordering::SeqCst);
                resume_unwind(Box::new(7_u8));
            }
            while !spin_until(|| joined.load(Ordering::SeqCst)) {}
        };
        let payload = catch_unwind(AssertUnwindSafe(|| run(2, &work))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&7_u8));
    }
}
