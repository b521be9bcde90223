//! What happens after `Drop`, which never waits: each device's background threads.
//!
//! The poller only queries events. The worker makes the calls that stall behind running kernels,
//! such as `cuMemFree`. Runners run users' closures. Each starts on first need, and sleeps while idle.

mod poller;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, mem};

pub(crate) use self::poller::Fence;
use self::poller::{Poller, Watch};
use crate::base::interrupt;
use crate::base::sync::{Condvar, Mutex, thread_local};
use crate::base::threads::{BlockingPool, contain_panic, no_thread};
use crate::core::context::retry;
use crate::core::tracking::{Pending, fresh_id};
use crate::{Driver, Error, ErrorKind, Result};

thread_local! {
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    static IS_POLLER: Cell<bool> = const { Cell::new(false) };
    /// On a worker, the ticket of the running job; jobs that it causes share it.
    static TICKET: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Whether the calling thread is running a host function, and so may not call the driver.
#[inline]
pub fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

/// Whether completions and cleanup may be waiting for the calling thread, which therefore must not
/// wait for them: it runs a host function, or a waker on the poller.
pub(crate) fn holds_up_work() -> bool {
    in_host_function() || IS_POLLER.get()
}

/// Runs a user's code, and turns its panic into an error that says whose it was.
pub fn catch_panic<R>(whose: &str, code: impl FnOnce() -> R) -> Result<R> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let error = Error::new(ErrorKind::Other, format!("{whose} panicked: {text}"));
        contain_panic(|| drop(payload));
        error
    })
}

/// A device's background threads.
pub struct Cleanup(Arc<Threads>);

struct Threads {
    driver: Driver,
    worker: BlockingPool,
    poller: Arc<Poller>,
    runners: BlockingPool,
    /// The number of unfinished jobs under each ticket.
    unfinished: Mutex<BTreeMap<u64, usize>>,
    finished: Condvar,
}

/// Stands for a job from `defer` until it has run.
struct Ticket(u64, Arc<Threads>);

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
        Self(Arc::new(Threads {
            worker: BlockingPool::new("custrata-cleanup", &driver, 1),
            poller: Arc::new(Poller::new()),
            runners: BlockingPool::elastic("custrata-runner"),
            driver,
            unfinished: Mutex::default(),
            finished: Condvar::new(),
        }))
    }

    /// Runs `job` on the worker once `pending` is done, or dead after a fault. It makes no driver
    /// call and never waits, so `Drop` may use it.
    ///
    /// If the work cannot be shown to have ended, the job and all that it owns are leaked.
    pub fn defer(&self, mut pending: Pending, job: impl FnOnce() + Send + 'static) {
        if !self.0.driver.is_usable() {
            return mem::forget((pending, job));
        }
        let ticket = Ticket(TICKET.get().unwrap_or_else(fresh_id), self.0.clone());
        *self.0.unfinished.lock().entry(ticket.0).or_default() += 1;
        pending.prune();
        if pending.is_empty() {
            return self.0.run(ticket, job);
        }
        let threads = self.0.clone();
        // Recording can block on a full queue, so neither the caller nor the poller does it.
        self.0.worker.spawn_or_keep(move || {
            pending.points().iter().for_each(|point| _ = retry(|| point.record_event()));
            // The points go on the worker, so that what they keep alive is under the ticket.
            let (poller, points) = (threads.poller.clone(), pending.clone());
            poller.send(Watch::new(pending, move |outcome| match outcome {
                Err(error) if !error.ends_all_work() => {
                    tracing::warn!(%error, "a GPU resource that may be in use is leaked");
                    mem::forget((job, points));
                }
                _ => threads.run(ticket, move || {
                    job();
                    drop(points);
                }),
            }));
        });
    }

    /// Calls `notify` on the poller once `pending` is done or has failed. It must be quick, and
    /// make no driver call. Mark the points first, or the poller has to, which can hold it up.
    pub fn when_done(&self, pending: Pending, notify: impl FnOnce(Result<()>) + Send + 'static) {
        self.0.poller.send(Watch::new(pending, notify));
    }

    /// As [`Cleanup::when_done`], for a caller to whom every microsecond counts.
    pub(crate) fn when_reached(
        &self,
        fences: Vec<Fence>,
        notify: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        self.0.poller.start().map_err(no_thread)?;
        self.0.poller.send(Watch::awaited(fences, notify));
        Ok(())
    }

    pub(crate) fn runners(&self) -> &BlockingPool {
        &self.0.runners
    }

    /// Blocks until every job deferred so far has run, with the jobs that those cause.
    pub(crate) fn wait(&self) {
        if TICKET.get().is_some() || holds_up_work() || !self.0.driver.is_usable() {
            return;
        }
        let now = fresh_id();
        let must_wait = |unfinished: &BTreeMap<_, _>| {
            unfinished.range(..now).next().is_some()
                && self.0.worker.resume()
                && self.0.poller.resume()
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

impl Threads {
    fn run(&self, ticket: Ticket, job: impl FnOnce() + Send + 'static) {
        self.worker.spawn_or_keep(move || {
            TICKET.set(Some(ticket.0));
            contain_panic(job);
            TICKET.set(None);
            drop(ticket);
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // Closing the channel takes a lock, which in a forked child may be held for ever.
        if !self.driver.is_usable() {
            mem::forget(self.poller.clone());
        }
    }
}

impl fmt::Debug for Cleanup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cleanup").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_whose_payload_panics_too_is_still_an_error() {
        struct Spiteful;
        impl Drop for Spiteful {
            fn drop(&mut self) {
                panic!("again");
            }
        }
        let caught = super::catch_panic::<()>("a loader", || std::panic::panic_any(Spiteful));
        assert_eq!(caught.unwrap_err().to_string(), "a loader panicked: no message");
    }
}
