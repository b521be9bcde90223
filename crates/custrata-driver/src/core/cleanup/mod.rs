//! Each device's background threads, which do what `Drop` must not wait for.
//!
//! The *poller* only queries events, and so never stalls. The *worker* makes the calls that stall
//! behind running kernels, such as `cuMemFree`. A blocking pool runs users' closures. Each thread
//! starts on first need, and sleeps while idle.
//!
//! A cleanup job gets a *ticket* with a rising number, and the jobs that it causes share that
//! ticket. [`Cleanup::wait`] waits for all tickets older than the call, so later drops cannot
//! prolong it.

mod poller;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, mem};

pub(crate) use self::poller::{Fence, Fences, boxed};
use self::poller::{Poller, Watch};
use crate::base::fork::ForkGuard;
use crate::base::handle::fresh_id;
use crate::base::interrupt;
use crate::base::panics::contain_panic;
use crate::base::retry::retry;
use crate::base::sync::{Condvar, Mutex, thread_local};
use crate::base::thread_role::must_not_block;
use crate::base::threads::{BlockingPool, no_thread};
use crate::{Driver, Result};

thread_local! {
    /// On the worker, the ticket of the running job; jobs that it causes share it.
    static TICKET: Cell<Option<u64>> = const { Cell::new(None) };
}

/// A device's background threads.
pub struct Cleanup(Arc<CleanupInner>);

struct CleanupInner {
    driver: Driver,
    worker: BlockingPool,
    poller: ForkGuard<Poller>,
    closure_pool: BlockingPool,
    /// The number of unfinished jobs under each ticket.
    unfinished: Mutex<BTreeMap<u64, usize>>,
    finished: Condvar,
}

/// Counts one job as unfinished until it is dropped.
struct Ticket(u64, Arc<CleanupInner>);

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut unfinished = self.1.unfinished.lock();
        let jobs = unfinished.entry(self.0).or_insert(1);
        *jobs -= 1;
        if *jobs == 0 {
            unfinished.remove(&self.0);
            self.1.finished.notify_all();
        }
    }
}

impl Cleanup {
    pub(crate) fn new(driver: Driver) -> Self {
        Self(Arc::new(CleanupInner {
            worker: BlockingPool::new("custrata-cleanup", &driver, 1),
            poller: ForkGuard::new(Poller::new()),
            closure_pool: BlockingPool::elastic("custrata-runner"),
            driver,
            unfinished: Mutex::default(),
            finished: Condvar::new(),
        }))
    }

    /// Runs `job` on the worker. It makes no driver call and never waits, so `Drop` may use it.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        match self.ticket() {
            Some(ticket) => self.0.run(ticket, job),
            None => mem::forget(job),
        }
    }

    /// As [`Cleanup::spawn`], once the fences are reached or a fault has ended their work.
    ///
    /// If the work cannot be shown to have ended, the job and all that it owns are leaked.
    pub(crate) fn spawn_after<F>(&self, fences: F, job: impl FnOnce() + Send + 'static)
    where
        F: IntoIterator<Item: Fence> + Clone + Send + 'static,
    {
        let Some(ticket) = self.ticket() else { return mem::forget((fences, job)) };
        let threads = self.0.clone();
        // Preparing can block on a full queue, so neither the caller nor the poller does it.
        self.0.worker.spawn_or_keep(move || {
            let watched = boxed(fences.clone());
            watched.iter().for_each(|fence| _ = retry(|| fence.prepare()));
            Cleanup(threads.clone()).watch(watched, move |outcome| match outcome {
                Err(error) if !error.ends_all_work() => {
                    tracing::warn!(%error, "a GPU resource that may be in use is leaked");
                    mem::forget((job, fences));
                }
                _ => threads.run(ticket, move || {
                    job();
                    // Dropped here, so that cleanup of what they keep alive shares the ticket.
                    drop(fences);
                }),
            });
        });
    }

    /// Whether jobs can run: not in a forked child, and not at exit.
    pub(crate) fn is_usable(&self) -> bool {
        self.0.driver.is_usable()
    }

    fn ticket(&self) -> Option<Ticket> {
        self.is_usable().then(|| {
            let ticket = Ticket(TICKET.get().unwrap_or_else(fresh_id), self.0.clone());
            *self.0.unfinished.lock().entry(ticket.0).or_default() += 1;
            ticket
        })
    }

    /// Calls `notify` on the poller once the fences are reached, or have failed.
    pub(crate) fn watch(&self, fences: Fences, notify: impl FnOnce(Result<()>) + Send + 'static) {
        match self.0.poller.get() {
            Some(poller) => poller.send(Watch::new(fences, notify)),
            None => mem::forget((fences, notify)),
        }
    }

    /// As [`Cleanup::watch`], with lower latency and more CPU time, for a caller that is waiting.
    pub(crate) fn when_reached(
        &self,
        fences: Fences,
        notify: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        let poller = self.0.poller.require()?;
        poller.start().map_err(no_thread)?;
        poller.send(Watch::awaited(fences, notify));
        Ok(())
    }

    pub(crate) fn closure_pool(&self) -> &BlockingPool {
        &self.0.closure_pool
    }

    /// Blocks until every job deferred so far has run, with the jobs that those cause.
    pub(crate) fn wait(&self) {
        if TICKET.get().is_some() || must_not_block() || !self.is_usable() {
            return;
        }
        let now = fresh_id();
        let must_wait = |unfinished: &BTreeMap<_, _>| {
            unfinished.range(..now).next().is_some()
                && self.0.worker.resume()
                && self.0.poller.get().is_some_and(Poller::resume)
        };
        if interrupt::is_possible() {
            _ = interrupt::poll(|| Ok(!must_wait(&self.0.unfinished.lock())));
            return;
        }
        let mut unfinished = self.0.unfinished.lock();
        while must_wait(&unfinished) {
            self.0.finished.wait(&mut unfinished);
        }
    }
}

impl CleanupInner {
    fn run(&self, ticket: Ticket, job: impl FnOnce() + Send + 'static) {
        self.worker.spawn_or_keep(move || {
            TICKET.set(Some(ticket.0));
            contain_panic(job);
            TICKET.set(None);
            drop(ticket);
        });
    }
}

impl fmt::Debug for Cleanup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cleanup").finish_non_exhaustive()
    }
}
