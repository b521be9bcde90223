//! Awaiting a working set. Polling only takes what is resident; a worker does all that blocks.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Waker};

use custrata_driver::plumbing::fresh_id;
use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::{Context, Result};

use super::{Acquire, WorkingSet};
use crate::manager::{Handle, Lease, Leases, Manager, Outcome, Patience, Request, Want};

/// The future of an [`Acquire`]. It is `Send + 'static`, and runs on any executor.
///
/// # Cancel safety
/// Dropping it loses nothing, and leaves nothing held. A transfer that has begun is finished in the
/// background, so the objects may have moved.
#[must_use = "futures do nothing unless they are polled"]
pub struct Acquiring<W, Place> {
    set: W,
    task: Arc<Task>,
    place: PhantomData<Place>,
}

struct Task {
    manager: Arc<Manager>,
    objects: Vec<(Arc<Handle>, bool)>,
    device: Option<Context>,
    /// Its waker's place among the manager's.
    key: u64,
    /// The last attempt's outcome.
    news: Mutex<Option<Result<Outcome<Leases>>>>,
    signal: Arc<Signal>,
}

/// `Some` while a worker or the GPU is being waited for. It is apart from the task, so that the
/// thread that polls events never ends up dropping guards.
type Signal = Mutex<Option<Waker>>;

fn raise(signal: &Signal) {
    let waker = signal.lock().take();
    waker.into_iter().for_each(Waker::wake);
}

impl Task {
    fn claim(&self, patience: Patience) -> Result<Outcome<Leases>> {
        let wants =
            self.objects.iter().map(|(handle, is_unique)| Want { handle, is_unique: *is_unique });
        let request =
            Request { wants: &Vec::from_iter(wants), device: self.device.as_ref(), reuse: None };
        self.manager.claim(request, patience)
    }

    /// On a worker: claims the objects unless that is done, and signals once they can be used.
    fn work(task: &Weak<Self>) {
        let Some(task) = task.upgrade() else { return };
        let claimed = task.news.lock().take();
        let news = claimed.unwrap_or_else(|| task.claim(Patience::Worker));
        let pending = match (&news, &task.device) {
            (Ok(Outcome::Done(leases)), None) => Lease::pending(leases),
            _ => Default::default(),
        };
        *task.news.lock() = Some(news);
        let signal = task.signal.clone();
        drop(task);
        // Any failure shows again when the guards are opened.
        _ = pending.mark();
        match pending.points().first().map(|point| point.timeline().context().device().clone()) {
            Some(device) => device.cleanup().when_done(pending, move |_| raise(&signal)),
            None => raise(&signal),
        }
    }

    fn poll(self: &Arc<Self>, waker: &Waker) -> Poll<Result<Leases>> {
        if let Some(waiting) = &mut *self.signal.lock() {
            waiting.clone_from(waker);
            return Poll::Pending;
        }
        let news = self.news.lock().take();
        let is_from_worker = news.is_some();
        match news.unwrap_or_else(|| self.claim(Patience::Polling))? {
            Outcome::Done(leases) if self.device.is_some() => {
                return Poll::Ready(if is_from_worker {
                    self.manager.open(leases)
                } else {
                    Ok(leases)
                });
            }
            Outcome::Done(leases) if is_from_worker || Lease::pending(&leases).is_empty() => {
                return Poll::Ready(self.manager.open_on_host(leases, Patience::Blocking));
            }
            done @ Outcome::Done(_) => *self.news.lock() = Some(Ok(done)),
            Outcome::PutOff(releases) if is_from_worker => {
                let (waker, mut state) = (waker.clone(), self.manager.lock()?);
                if state.releases == releases {
                    let _replaced = state.wakers.insert(self.key, waker);
                    drop(state);
                    *self.news.lock() = Some(Ok(Outcome::PutOff(releases)));
                    return Poll::Pending;
                }
            }
            Outcome::PutOff(_) => {}
        }
        *self.signal.lock() = Some(waker.clone());
        let task = Arc::downgrade(self);
        self.manager.workers.run(move || Self::work(&task))?;
        Poll::Pending
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // The waker is dropped after the lock, as it may own anything.
        let _waker = self.manager.lock().map(|mut state| state.wakers.remove(&self.key));
    }
}

impl<W: WorkingSet<Place>, Place> IntoFuture for Acquire<W, Place> {
    type Output = Result<W::Guards>;
    type IntoFuture = Acquiring<W, Place>;

    fn into_future(self) -> Acquiring<W, Place> {
        let Self { manager, set, device, place } = self;
        let mut wants = Vec::new();
        set.wants(&mut wants);
        let objects = wants.iter().map(|want| (want.handle.clone(), want.is_unique)).collect();
        let (key, news, signal) = (fresh_id(), Mutex::default(), Arc::default());
        let task = Arc::new(Task { manager, objects, device, key, news, signal });
        Acquiring { set, task, place }
    }
}

impl<W: WorkingSet<Place>, Place> Future for Acquiring<W, Place> {
    type Output = Result<W::Guards>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.task.poll(context.waker()).map_ok(|leases| self.set.guards(&mut leases.into_iter()))
    }
}

impl<W, Place> fmt::Debug for Acquiring<W, Place> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquiring").field("device", &self.task.device).finish_non_exhaustive()
    }
}
