//! The threads for moves that the host has to wait for. They start on need, and sleep when idle.

use std::collections::VecDeque;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{Condvar, Mutex, MutexGuard, thread};
use custrata_driver::sys::process::delaying_exit;
use custrata_driver::{Driver, Result};

use crate::error::contain_panic;

/// A scan's parts in flight, and one more for everything else.
const MOST_THREADS: usize = 4;

pub(crate) struct Workers {
    shared: Arc<Shared>,
    driver: Driver,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    idle: usize,
    is_closed: bool,
}

impl Workers {
    pub(super) fn new(driver: &Driver) -> Self {
        Self { shared: Arc::default(), driver: driver.clone() }
    }

    /// Fails only if there is no thread, and the system has none to give.
    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut queue = self.shared.queue.lock();
        if queue.jobs.len() >= queue.idle && queue.threads < MOST_THREADS {
            let shared = self.shared.clone();
            let builder = thread::Builder::new().name("custrata-storage".to_owned());
            match builder.spawn(move || shared.work()) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error.into()),
                Err(_) => {}
            }
        }
        queue.jobs.push_back(Box::new(job));
        self.shared.changed.notify_one();
        Ok(())
    }
}

impl Shared {
    fn work(&self) {
        let mut queue = self.queue.lock();
        loop {
            queue.idle += 1;
            self.changed.wait_while(&mut queue, |queue| queue.jobs.is_empty() && !queue.is_closed);
            queue.idle -= 1;
            let Some(job) = queue.jobs.pop_front() else { return };
            if let Err(error) =
                MutexGuard::unlocked(&mut queue, || delaying_exit(|| contain_panic(job)))
            {
                tracing::error!(%error, "a storage worker's job failed");
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // In a forked child the threads do not exist, and the lock may be held for ever.
        if self.driver.is_usable() {
            self.shared.queue.lock().is_closed = true;
            self.shared.changed.notify_all();
        }
    }
}
