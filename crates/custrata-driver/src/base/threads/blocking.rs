//! A pool of threads for jobs that may block.
//!
//! Each thread is *busy* with a job, *searching* for one, or *sleeping*. While jobs are queued,
//! some thread is searching, unless the pool is at its limit. A thread that takes a job and leaves
//! others behind notifies the next, so whoever queues a job wakes or starts at most one thread.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, mem};

use crossbeam_queue::SegQueue;
use custrata_sys::process::{self, delaying_exit};

use super::{no_thread, spin_until};
use crate::base::fork::require_usable;
use crate::base::panics::contain_panic;
use crate::base::sync::{Condvar, Mutex, MutexGuard, thread};
use crate::{Driver, Result};

/// Beyond this many busy threads, an elastic pool adds one only if no job is taken for
/// `STALL`. So a flood of quick jobs takes few threads, and each blocked job gets its own.
const THROTTLE_FROM: usize = 8;
const STALL: Duration = Duration::from_micros(500);
/// A thread of an elastic pool ends once it has slept this long.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

type BlockingJob = Box<dyn FnOnce() + Send>;

/// Runs jobs on threads that start on need and sleep when idle. Jobs start in the order given.
///
/// A job's panic is contained, and exit waits up to five seconds for a running job. Dropping the
/// pool never waits, so a job may do it; the threads run what is queued, and end.
pub struct BlockingPool(Arc<BlockingPoolInner>);

struct BlockingPoolInner {
    name: &'static str,
    /// `None` if the pool is elastic.
    most_threads: Option<usize>,
    /// The epoch of the process that owns the threads, or `None` if the pool may have none. A
    /// forked child must not touch the locks; see [`fork`](crate::base::fork).
    epoch: Option<u64>,
    /// Changed only under `state`'s lock. A searching thread polls the queue without that lock.
    jobs: SegQueue<BlockingJob>,
    state: Mutex<ThreadCounts>,
    notified: Condvar,
}

#[derive(Default)]
struct ThreadCounts {
    busy: usize,
    /// Includes threads that are starting, or have been notified and have not yet woken.
    searching: usize,
    sleeping: usize,
    notifications: usize,
    reservations: usize,
    jobs_taken: u64,
    is_closed: bool,
}

/// The right to run one job. While any reservation exists, the pool keeps a thread.
pub(crate) struct JobReservation {
    pool: Arc<BlockingPoolInner>,
    /// Queued as the reservation ends.
    job: Option<BlockingJob>,
}

impl BlockingPool {
    /// A pool of up to `most_threads` threads called `name`, for jobs that call `driver`. It takes
    /// no jobs if the driver is one that a forked child inherited.
    pub fn new(name: &'static str, driver: &Driver, most_threads: usize) -> Self {
        Self::build(name, Some(most_threads.max(1)), driver.is_usable().then(process::watch))
    }

    /// A pool with as many threads as it takes for no job to hold up another. An idle thread spins
    /// briefly, so that a job that follows needs no wake-up, and ends after a second of sleep.
    pub fn elastic(name: &'static str) -> Self {
        Self::build(name, None, Some(process::watch()))
    }

    fn build(name: &'static str, most_threads: Option<usize>, epoch: Option<u64>) -> Self {
        let (jobs, state, notified) = Default::default();
        Self(Arc::new(BlockingPoolInner { name, most_threads, epoch, jobs, state, notified }))
    }

    /// Queues `job`. Fails only if the pool has no thread and the system gives none, or in a
    /// forked child.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let job = Box::new(job);
        let _state = self.lock_with_a_thread()?;
        self.0.jobs.push(job);
        Ok(())
    }

    /// Reserves a job, and wakes a thread now so that it is already spinning when the job comes.
    pub(crate) fn reserve(&self) -> Result<JobReservation> {
        self.lock_with_a_thread()?.reservations += 1;
        Ok(JobReservation { pool: self.0.clone(), job: None })
    }

    fn lock_with_a_thread(&self) -> Result<MutexGuard<'_, ThreadCounts>> {
        require_usable(!self.is_inherited())?;
        let mut state = self.0.state.lock();
        match self.0.notify(&mut state) {
            Err(error) if state.busy == 0 => Err(no_thread(error)),
            _ => Ok(state),
        }
    }

    /// As [`spawn`](Self::spawn), for a job that must not be dropped. With no thread to run it, it
    /// stays queued until the next job or [`resume`](Self::resume) gets one.
    pub(crate) fn spawn_or_keep(&self, job: impl FnOnce() + Send + 'static) {
        if self.is_inherited() {
            return mem::forget(job);
        }
        let job = Box::new(job);
        let mut state = self.0.state.lock();
        self.0.jobs.push(job);
        self.0.notify_if_queued(&mut state);
    }

    /// Starts a thread if queued jobs have none, and returns whether they will all run.
    pub(crate) fn resume(&self) -> bool {
        !self.is_inherited() && self.0.notify_if_queued(&mut self.0.state.lock())
    }

    fn is_inherited(&self) -> bool {
        self.0.epoch != Some(process::watch())
    }
}

impl Drop for BlockingPool {
    fn drop(&mut self) {
        if self.is_inherited() {
            return mem::forget(self.0.clone());
        }
        self.0.state.lock().is_closed = true;
        self.0.notified.notify_all();
    }
}

impl fmt::Debug for BlockingPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockingPool").field(&self.0.name).finish()
    }
}

impl BlockingPoolInner {
    fn is_elastic(&self) -> bool {
        self.most_threads.is_none()
    }

    /// Ensures that a thread is searching, unless the pool is at its limit.
    fn notify(self: &Arc<Self>, state: &mut ThreadCounts) -> io::Result<()> {
        if state.searching > 0 || self.most_threads == Some(state.busy) {
            return Ok(());
        }
        if state.sleeping > 0 {
            state.sleeping -= 1;
            state.notifications += 1;
            self.notified.notify_one();
        } else {
            let pool = self.clone();
            thread::Builder::new().name(self.name.into()).spawn(move || pool.work())?;
        }
        state.searching += 1;
        Ok(())
    }

    /// False if jobs are queued and there is no thread to run them.
    fn notify_if_queued(self: &Arc<Self>, state: &mut ThreadCounts) -> bool {
        let warn = |error: &_| tracing::warn!(%error, "cannot start a thread for {}", self.name);
        self.jobs.is_empty() || self.notify(state).inspect_err(warn).is_ok() || state.busy > 0
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            self.throttle(&mut state);
            while let Some(job) = self.search(&mut state) {
                MutexGuard::unlocked(&mut state, || delaying_exit(|| contain_panic(job)));
                state.busy -= 1;
                state.searching += 1;
            }
            if !self.sleep(&mut state) {
                return;
            }
        }
    }

    fn throttle(&self, state: &mut MutexGuard<'_, ThreadCounts>) {
        let mut seen = None;
        while self.is_elastic()
            && state.busy >= THROTTLE_FROM
            && seen.replace(state.jobs_taken) != Some(state.jobs_taken)
        {
            MutexGuard::unlocked(state, || thread::sleep(STALL));
        }
    }

    /// Ends this thread's search, and makes it busy if there is a job.
    fn search(self: &Arc<Self>, state: &mut MutexGuard<'_, ThreadCounts>) -> Option<BlockingJob> {
        if self.is_elastic() && self.jobs.is_empty() && state.searching == 1 {
            // Also spin until the lock is free, since blocking on it can give up the processor.
            let found = || !self.jobs.is_empty() && !self.state.is_locked();
            MutexGuard::unlocked(state, || spin_until(found));
        }
        state.searching -= 1;
        let job = self.jobs.pop()?;
        state.busy += 1;
        state.jobs_taken += 1;
        self.notify_if_queued(state);
        Some(job)
    }

    /// Returns true when notified, and false when the thread should exit.
    fn sleep(&self, state: &mut MutexGuard<'_, ThreadCounts>) -> bool {
        state.sleeping += 1;
        let mut timed_out = false;
        loop {
            if state.notifications > 0 {
                state.notifications -= 1;
                return true;
            }
            if (timed_out || state.is_closed) && (state.reservations == 0 || state.sleeping > 1) {
                state.sleeping -= 1;
                return false;
            }
            match self.is_elastic() {
                true => timed_out = self.notified.wait_for(state, KEEP_ALIVE).timed_out(),
                false => self.notified.wait(state),
            }
        }
    }
}

impl JobReservation {
    /// Queues the job. This never blocks on the job, so the poller may call it.
    pub(crate) fn spawn(mut self, job: impl FnOnce() + Send + 'static) {
        self.job = Some(Box::new(job));
    }
}

impl Drop for JobReservation {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.reservations -= 1;
        if let Some(job) = self.job.take() {
            self.pool.jobs.push(job);
        }
        self.pool.notify_if_queued(&mut state);
    }
}
