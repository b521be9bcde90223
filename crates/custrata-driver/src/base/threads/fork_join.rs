//! A pool of threads that join in their caller's work.
//!
//! The caller queues its job once for each helper that it could use, and works. It then takes back
//! the entries that no thread came for, and waits for the helpers that did.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{fmt, iter, mem};

use super::spin_until;
use crate::base::fork::ForkGuard;
use crate::base::sync::{AtomicUsize, Condvar, Mutex, Ordering, thread};

/// Lends threads to its callers. They start on need, sleep while idle, and end with the pool.
pub struct ForkJoinPool(ForkGuard<Arc<ForkJoinPoolInner>>);

struct ForkJoinPoolInner {
    name: &'static str,
    most_helpers: usize,
    queue: Mutex<Queue>,
    /// The length of the queue's `jobs`, for spinning on.
    queued: AtomicUsize,
    pushed: Condvar,
    helpers_left: Condvar,
}

#[derive(Default)]
struct Queue {
    /// A job, once for each further helper that it could use.
    jobs: Vec<Arc<BorrowedJob>>,
    started: usize,
    idle: usize,
    is_closed: bool,
}

struct BorrowedJob {
    /// Valid only while the job is queued or has helpers.
    work: *const (dyn Fn() + Sync),
    /// The number of helpers at work on the job. It changes under the queue's lock.
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `work` stands for a shared reference to something that is `Sync`.
unsafe impl Send for BorrowedJob {}
// SAFETY: as for `Send`.
unsafe impl Sync for BorrowedJob {}

impl ForkJoinPool {
    /// A pool of up to `most_helpers` threads called `name`, which all its callers share.
    pub fn new(name: &'static str, most_helpers: usize) -> Self {
        Self(ForkGuard::new(Arc::new(ForkJoinPoolInner {
            name,
            most_helpers,
            queue: Mutex::default(),
            queued: AtomicUsize::new(0),
            pushed: Condvar::new(),
            helpers_left: Condvar::new(),
        })))
    }

    /// Calls `work` on this thread and on up to `threads - 1` others, and returns once every call
    /// has. It never waits for a thread to become free, so one call must be able to do all the
    /// work.
    pub fn run(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        let Some(pool) = self.0.get().filter(|_| threads > 1) else { return work() };
        // SAFETY: only the lifetime changes, and `JoinOnDrop` outlasts every use, even in a panic.
        let erased =
            unsafe { mem::transmute::<&(dyn Fn() + Sync), *const (dyn Fn() + Sync)>(work) };
        let job = Arc::new(BorrowedJob {
            work: erased,
            helpers: AtomicUsize::new(0),
            panic: Mutex::new(None),
        });
        let join = JoinOnDrop { pool, job: &job };
        pool.push(&job, pool.most_helpers.min(threads - 1));
        work();
        drop(join);
        if let Some(payload) = job.panic.lock().take() {
            resume_unwind(payload);
        }
    }
}

impl Drop for ForkJoinPool {
    fn drop(&mut self) {
        if let Some(pool) = self.0.get() {
            pool.queue.lock().is_closed = true;
            pool.pushed.notify_all();
        }
    }
}

impl fmt::Debug for ForkJoinPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ForkJoinPool").field(&self.0.get().map(|pool| pool.name)).finish()
    }
}

/// When dropped, takes a job off the queue and waits for its helpers.
struct JoinOnDrop<'a> {
    pool: &'a ForkJoinPoolInner,
    job: &'a Arc<BorrowedJob>,
}

impl Drop for JoinOnDrop<'_> {
    fn drop(&mut self) {
        let mut queue = self.pool.queue.lock();
        queue.jobs.retain(|job| !Arc::ptr_eq(job, self.job));
        self.pool.queued.store(queue.jobs.len(), Ordering::Relaxed);
        drop(queue);
        let has_helpers = || self.job.helpers.load(Ordering::Acquire) > 0;
        if !spin_until(|| !has_helpers()) {
            self.pool.helpers_left.wait_while(&mut self.pool.queue.lock(), |_| has_helpers());
        }
    }
}

impl ForkJoinPoolInner {
    fn push(self: &Arc<Self>, job: &Arc<BorrowedJob>, helpers: usize) {
        let mut queue = self.queue.lock();
        queue.jobs.extend(iter::repeat_n(job, helpers).cloned());
        self.queued.store(queue.jobs.len(), Ordering::Relaxed);
        drop(queue);
        self.wake();
    }

    /// Wakes or starts one thread. Each helper wakes two more, so that the caller pays for only one
    /// wake-up.
    fn wake(self: &Arc<Self>) {
        if self.queued.load(Ordering::Relaxed) == 0 || self.pushed.notify_one() {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.jobs.len() <= queue.idle || queue.started >= self.most_helpers {
            return;
        }
        queue.started += 1;
        queue.idle += 1;
        drop(queue);
        let pool = self.clone();
        if let Err(error) = thread::Builder::new().name(self.name.into()).spawn(move || pool.help())
        {
            tracing::warn!(%error, "cannot start a thread for {}", self.name);
            let mut queue = self.queue.lock();
            queue.started -= 1;
            queue.idle -= 1;
        }
    }

    fn help(self: Arc<Self>) {
        loop {
            let in_demand = spin_until(|| self.queued.load(Ordering::Relaxed) > 0);
            let mut queue = self.queue.lock();
            if queue.is_closed {
                return;
            }
            if !in_demand && queue.jobs.is_empty() {
                self.pushed.wait(&mut queue);
            }
            let Some(job) = queue.jobs.pop() else { continue };
            self.queued.store(queue.jobs.len(), Ordering::Relaxed);
            queue.idle -= 1;
            job.helpers.fetch_add(1, Ordering::Relaxed);
            drop(queue);

            self.wake();
            self.wake();
            // SAFETY: this thread counts as one of the job's helpers, so the work is alive.
            if let Err(payload) = catch_unwind(AssertUnwindSafe(unsafe { &*job.work })) {
                *job.panic.lock() = Some(payload);
            }

            let mut queue = self.queue.lock();
            queue.idle += 1;
            if job.helpers.fetch_sub(1, Ordering::Release) == 1 {
                self.helpers_left.notify_all();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::sync::AtomicBool;
    use std::time::Duration;

    fn is_helper() -> bool {
        thread::current().name() == Some("helper")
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
        assert!(
            catch_unwind(AssertUnwindSafe(|| ForkJoinPool::new("helper", 1).run(2, &work)))
                .is_err()
        );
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
        let payload =
            catch_unwind(AssertUnwindSafe(|| ForkJoinPool::new("helper", 1).run(2, &work)))
                .unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&7_u8));
    }
}
