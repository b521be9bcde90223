//! The queue of awaited allocations that wait for memory in a pool.
//!
//! Allocating can block, so a background job makes the attempts. The job runs while the queue has
//! waiters, and tries only the first, so a free costs the same however many wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use custrata_driver::plumbing::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Ordering};
use custrata_driver::plumbing::{BlockingPool, Promise};
use custrata_driver::sys::process;
use custrata_driver::{Completion, Error, ErrorKind, Result};

use crate::OutOfMemory;

/// The job also retries on a timer, as nothing wakes it when a future is dropped, a reclaimer gains
/// memory to give, or the device faults.
const RETRY_EVERY: Duration = Duration::from_millis(20);

pub(crate) struct WaitQueue {
    /// The process that made the queue. A forked child lacks the job's thread.
    epoch: u64,
    /// Whether the job runs. It changes only while `queue` is locked.
    is_served: AtomicBool,
    queue: Mutex<Queue>,
    freed: Condvar,
    threads: BlockingPool,
}

#[derive(Default)]
struct Queue {
    waiters: VecDeque<Box<dyn Waiter>>,
    /// Whether a block was freed, or the limit changed, since the last attempt began.
    has_changed: bool,
}

trait Waiter: Send {
    fn is_wanted(&self) -> bool;

    /// Attempts the allocation, and gives the waiter back if it has to wait longer.
    fn try_to_complete(self: Box<Self>) -> Option<Box<dyn Waiter>>;
}

impl<T: Send + 'static, F: Fn() -> Result<T> + Send + 'static> Waiter for (Promise<T>, F) {
    fn is_wanted(&self) -> bool {
        self.0.is_wanted()
    }

    fn try_to_complete(self: Box<Self>) -> Option<Box<dyn Waiter>> {
        if !self.is_wanted() {
            return None;
        }
        // Try twice: the first failure registers our waker, and a free just before that would be
        // missed. An error's figures are also read after the attempt, so they can miss such a free.
        let outcome = match (self.1)() {
            Err(first) if first.kind() == ErrorKind::OutOfMemory => match (self.1)() {
                Err(second) if could_fit(&second) => return Some(self),
                Err(second) if second.kind() == first.kind() && could_fit(&first) => {
                    return self.try_to_complete();
                }
                outcome => outcome,
            },
            outcome => outcome,
        };
        let (promise, attempt) = *self;
        drop(attempt);
        promise.settle(outcome);
        None
    }
}

/// Whether freeing the pool's live blocks could let the refused request succeed.
fn could_fit(refusal: &Error) -> bool {
    refusal.detail::<OutOfMemory>().is_some_and(OutOfMemory::could_fit)
}

impl Default for WaitQueue {
    fn default() -> Self {
        let (is_served, queue) = Default::default();
        let threads = BlockingPool::elastic("custrata-alloc");
        Self { epoch: process::watch(), is_served, queue, freed: Condvar::new(), threads }
    }
}

impl WaitQueue {
    /// Serves a request by `take_free`, which never blocks, or else queues it for `allocate`.
    pub(crate) fn request<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: usize,
        limit: impl FnOnce() -> Option<usize>,
        take_free: impl FnOnce() -> Option<T>,
        allocate: impl Fn() -> Result<T> + Send + 'static,
    ) -> Result<Completion<T>> {
        if bytes == 0 || self.epoch != process::epoch() {
            return allocate().map(Ok).map(Completion::ready);
        }
        if !self.is_served.load(Ordering::SeqCst)
            && let Some(buffer) = take_free()
        {
            return Ok(Completion::ready(Ok(buffer)));
        }
        // A request above the limit fails at once, ahead of the queue.
        if limit().is_some_and(|limit| bytes > limit) {
            return allocate().map(Ok).map(Completion::ready);
        }
        let mut queue = self.queue.lock();
        if !self.is_served.load(Ordering::SeqCst) {
            let this = self.clone();
            self.threads.spawn(move || this.serve())?;
            self.is_served.store(true, Ordering::SeqCst);
        }
        let (promise, completion) = Promise::new();
        queue.waiters.push_back(Box::new((promise, allocate)));
        Ok(completion)
    }

    /// Call after a free or a change of limit.
    #[inline]
    pub(crate) fn note_change(&self) {
        if self.is_served.load(Ordering::SeqCst) {
            self.queue.lock().has_changed = true;
            self.freed.notify_one();
        }
    }

    /// Waiters are tried and dropped without the lock, as both can free blocks.
    fn serve(&self) {
        let mut queue = self.queue.lock();
        // Exit waits for this job, so the job must stop once exit has begun.
        while self.epoch == process::epoch()
            && let Some(first) = queue.waiters.pop_front()
        {
            queue.has_changed = false;
            let attempt = || first.try_to_complete();
            let Some(first) = MutexGuard::unlocked(&mut queue, attempt) else { continue };
            queue.waiters.push_front(first);
            if self.freed.wait_while_for(&mut queue, |q| !q.has_changed, RETRY_EVERY).timed_out() {
                let (wanted, dropped): (_, VecDeque<_>) =
                    queue.waiters.drain(..).partition(|waiter| waiter.is_wanted());
                queue.waiters = wanted;
                MutexGuard::unlocked(&mut queue, || drop(dropped));
            }
        }
        self.is_served.store(false, Ordering::SeqCst);
    }
}

impl Wake for WaitQueue {
    fn wake(self: Arc<Self>) {
        self.note_change();
    }
}

/// The part of its documentation that every pool's `alloc_async` has.
macro_rules! waiting_docs {
    () => {
        "Awaited requests are served first come, first served; other allocations do not queue. A
request that would not fit even if all the pool's blocks were freed fails with
[`OutOfMemory`](custrata_driver::ErrorKind::OutOfMemory).

# Cancel safety
Dropping the future gives up its place in the queue, and frees the buffer if it has one."
    };
}

pub(crate) use waiting_docs;
