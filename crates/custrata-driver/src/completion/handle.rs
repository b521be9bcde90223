//! A one-shot channel: a [`Completion`] waits for the result that its [`Promise`] sends.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;
use std::{fmt, mem};

use crate::base::fork::ForkGuard;
use crate::base::panics::contain_panic;
use crate::base::sync::thread::{self, Thread};
use crate::base::sync::{AtomicBool, Instant, Mutex, MutexGuard, Ordering};
use crate::base::thread_role::must_not_block;
use crate::base::threads::spin_until;
use crate::{Error, ErrorKind, Result};

/// A result that is still to come: `.await` it on any executor, or [`wait`](Self::wait) for it.
///
/// It borrows nothing, and its work goes on whether or not it is polled.
///
/// # Cancel safety
/// Dropping it never waits and cancels no GPU work, and forgetting it only leaks the result. The
/// method that made it says what else happens. To keep it across a timeout or a `select!`, await
/// `&mut completion`.
pub struct Completion<T>(Arc<CompletionInner<T>>);

/// Gives a [`Completion`] its result. Dropping it gives an error, so that no waiter hangs.
pub struct Promise<T>(Arc<CompletionInner<T>>);

struct CompletionInner<T> {
    is_done: AtomicBool,
    slot: ForkGuard<Mutex<ResultSlot<T>>>,
}

enum ResultSlot<T> {
    Waiting(Option<Waker>),
    Done(Result<T>),
    Taken,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<T> CompletionInner<T> {
    fn new(slot: ResultSlot<T>) -> Arc<Self> {
        let is_done = AtomicBool::new(matches!(slot, ResultSlot::Done(_)));
        Arc::new(Self { is_done, slot: ForkGuard::new(Mutex::new(slot)) })
    }

    fn lock(&self) -> Option<MutexGuard<'_, ResultSlot<T>>> {
        self.slot.get().map(Mutex::lock)
    }

    /// Only the first outcome counts. The waker and an unwanted outcome are the user's code, and
    /// run without the lock.
    fn settle(&self, outcome: Result<T>) {
        let Some(mut slot) = self.lock() else { return };
        let ResultSlot::Waiting(waker) = &mut *slot else {
            drop(slot);
            return contain_panic(|| drop(outcome));
        };
        let waker = waker.take();
        *slot = ResultSlot::Done(outcome);
        self.is_done.store(true, Ordering::Release);
        drop(slot);
        contain_panic(|| waker.into_iter().for_each(Waker::wake));
    }
}

impl<T> Promise<T> {
    /// A promise, and the completion that it answers.
    pub fn new() -> (Self, Completion<T>) {
        let shared = CompletionInner::new(ResultSlot::Waiting(None));
        (Self(shared.clone()), Completion(shared))
    }

    /// Whether the completion still lives.
    pub fn is_wanted(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Gives the result, or drops it if nobody wants it.
    pub fn settle(self, outcome: Result<T>) {
        self.0.settle(outcome);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if !self.0.is_done.load(Ordering::Acquire) && self.is_wanted() {
            let message = "the work was given up before it had a result";
            self.0.settle(Err(Error::new(ErrorKind::ShutDown, message)));
        }
    }
}

impl<T> Completion<T> {
    /// A completion that has its result already.
    #[doc(hidden)]
    pub fn ready(outcome: Result<T>) -> Self {
        Self(CompletionInner::new(ResultSlot::Done(outcome)))
    }

    /// The completion that `start` returns, or else one that holds `start`'s error.
    #[doc(hidden)]
    pub fn started_by(start: impl FnOnce() -> Result<Self>) -> Self {
        start().unwrap_or_else(|error| Self::ready(Err(error)))
    }

    /// Whether taking the result would not wait. It makes no driver call.
    pub fn is_done(&self) -> bool {
        self.0.is_done.load(Ordering::Acquire) || self.0.slot.get().is_none()
    }

    /// Blocks until the result is there.
    ///
    /// # Errors
    /// Besides the work's own, [`ErrorKind::NotAllowed`] if it would block a host function, or
    /// a waker that a completion has called. The result may be waiting for either.
    pub fn wait(mut self) -> Result<T> {
        if must_not_block() && !self.is_done() {
            let message =
                "a host function or a waker may not wait for a completion; use `Stream::then`";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        while !self.wait_timeout(Duration::MAX) {}
        self.take()
    }

    /// Blocks until the result is there or `limit` has passed, and says whether it is there.
    /// Where [`wait`](Self::wait) is not allowed to block, it answers at once.
    #[must_use]
    pub fn wait_timeout(&mut self, limit: Duration) -> bool {
        let (start, limit) =
            (Instant::now(), if must_not_block() { Duration::ZERO } else { limit });
        if spin_until(|| self.is_done() || start.elapsed() >= limit) {
            return self.is_done();
        }
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        while self.is_waiting(&waker) {
            let Some(left) = limit.checked_sub(start.elapsed()) else { return false };
            thread::park_timeout(left);
        }
        true
    }

    /// If there is no result yet, `waker` is woken when there is.
    fn is_waiting(&self, waker: &Waker) -> bool {
        if self.is_done() {
            return false;
        }
        let mut waker = Some(waker.clone());
        let Some(mut slot) = self.0.lock() else { return false };
        let ResultSlot::Waiting(known) = &mut *slot else { return false };
        mem::swap(known, &mut waker);
        true
    }

    fn take(&self) -> Result<T> {
        let slot = mem::replace(&mut *self.0.slot.require()?.lock(), ResultSlot::Taken);
        let ResultSlot::Done(outcome) = slot else {
            let message = "the completion has given its result already; await it only once";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        outcome
    }
}

impl<T> Future for Completion<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        if self.is_waiting(context.waker()) { Poll::Pending } else { Poll::Ready(self.take()) }
    }
}

impl<T> Drop for Completion<T> {
    /// Drops the waker now, as a waker keeps its whole task alive.
    fn drop(&mut self) {
        // The waker or the result is dropped after the lock is released.
        let _slot = self.0.lock().map(|mut slot| mem::replace(&mut *slot, ResultSlot::Taken));
    }
}

impl<T> fmt::Debug for Completion<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").field("is_done", &self.is_done()).finish()
    }
}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").field("is_wanted", &self.is_wanted()).finish()
    }
}
