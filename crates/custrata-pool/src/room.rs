//! The queue of awaited allocations that wait for room in a pool.
//!
//! Allocating can block, so a background job makes the attempts. It runs while the queue has requests,
//! and tries only the first, so a free costs the same however many wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use custrata_driver::plumbing::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Ordering};
use custrata_driver::plumbing::{BlockingPool, Promise};
use custrata_driver::sys::process;
use custrata_driver::{Completion, Error, ErrorKind, Result};

use crate::OutOfMemory;

/// Not everything is a free: a request may be dropped, a reclaimer may have more to give, or the
/// device may fault.
const RETRY_EVERY: Duration = Duration::from_millis(20);

pub(crate) struct Room {
    /// Differs in a forked child, which lacks the thread.
    epoch: u64,
    /// Whether the job runs. It changes only under the lock.
    is_served: AtomicBool,
    queue: Mutex<Queue>,
    freed: Condvar,
    threads: BlockingPool,
}

#[derive(Default)]
struct Queue {
    requests: VecDeque<Box<dyn Request>>,
    has_news: bool,
}

trait Request: Send {
    fn is_wanted(&self) -> bool;

    /// Gives the request back if it has to wait.
    fn try_to_settle(self: Box<Self>) -> Option<Box<dyn Request>>;
}

impl<T: Send + 'static, F: Fn() -> Result<T> + Send + 'static> Request for (Promise<T>, F) {
    fn is_wanted(&self) -> bool {
        self.0.is_wanted()
    }

    fn try_to_settle(self: Box<Self>) -> Option<Box<dyn Request>> {
        if !self.is_wanted() {
            return None;
        }
        // An error's figures are from after the attempt, when blocks may have been freed, and a
        // first failure may only now have asked to hear of frees. So it takes two.
        let outcome = match (self.1)() {
            Err(first) if first.kind() == ErrorKind::OutOfMemory => match (self.1)() {
                Err(second) if could_fit(&second) => return Some(self),
                Err(second) if second.kind() == first.kind() && could_fit(&first) => {
                    return self.try_to_settle();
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

/// Whether freeing the pool's live blocks could make room for the refused request.
fn could_fit(refusal: &Error) -> bool {
    refusal.detail::<OutOfMemory>().is_some_and(OutOfMemory::could_fit)
}

impl Default for Room {
    fn default() -> Self {
        let (is_served, queue) = Default::default();
        let threads = BlockingPool::elastic("custrata-room");
        Self { epoch: process::watch(), is_served, queue, freed: Condvar::new(), threads }
    }
}

impl Room {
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
        // Its refusal need not wait for a turn.
        if limit().is_some_and(|limit| bytes > limit) {
            return allocate().map(Ok).map(Completion::ready);
        }
        let mut queue = self.queue.lock();
        if !self.is_served.load(Ordering::SeqCst) {
            let room = self.clone();
            self.threads.spawn(move || room.serve())?;
            self.is_served.store(true, Ordering::SeqCst);
        }
        let (promise, completion) = Promise::new();
        queue.requests.push_back(Box::new((promise, allocate)));
        Ok(completion)
    }

    /// Call after a free or a change of limit.
    #[inline]
    pub(crate) fn note_change(&self) {
        if self.is_served.load(Ordering::SeqCst) {
            self.queue.lock().has_news = true;
            self.freed.notify_one();
        }
    }

    /// Requests are tried and dropped without the lock, as both can free blocks.
    fn serve(&self) {
        let mut queue = self.queue.lock();
        // Exit waits for this job, which must not wait for room then.
        while self.epoch == process::epoch()
            && let Some(first) = queue.requests.pop_front()
        {
            queue.has_news = false;
            let attempt = || first.try_to_settle();
            let Some(first) = MutexGuard::unlocked(&mut queue, attempt) else { continue };
            queue.requests.push_front(first);
            if self.freed.wait_while_for(&mut queue, |q| !q.has_news, RETRY_EVERY).timed_out() {
                let (wanted, dropped): (_, VecDeque<_>) =
                    queue.requests.drain(..).partition(|request| request.is_wanted());
                queue.requests = wanted;
                MutexGuard::unlocked(&mut queue, || drop(dropped));
            }
        }
        self.is_served.store(false, Ordering::SeqCst);
    }
}

impl Wake for Room {
    fn wake(self: Arc<Self>) {
        self.note_change();
    }
}

/// The part of its documentation that every pool's `alloc_async` has.
macro_rules! waiting_docs {
    () => {
        "Awaited requests are served first come, first served; other allocations do not queue. One
that freeing the pool's blocks could not make fit fails with
[`OutOfMemory`](custrata_driver::ErrorKind::OutOfMemory).

# Cancel safety
Dropping it gives up its place in the queue, and frees the buffer if it has one."
    };
}

pub(crate) use waiting_docs;
