//! Keeps a context from being synchronized during a capture, on any threads. The driver would fail
//! the synchronization and invalidate the capture. Each of the two registers an [`Activity`], and
//! waits for those of the other kind in its context.

use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::base::sync::{Condvar, Mutex};
use crate::{Context, Driver, Error, ErrorKind, Result};

/// A capture that takes longer is probably waiting for the thread that wants to synchronize.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);
/// The driver checks for captures only as a synchronization begins. So a new capture waits this
/// long for one, and not until the GPU's work is done.
const TIME_TO_ENTER: Duration = Duration::from_millis(20);

static ACTIVITIES: Mutex<Vec<Registration>> = Mutex::new(Vec::new());
/// Cleanup that waits for a capture to end. Locked only while `ACTIVITIES` is locked.
static POSTPONED: Mutex<Vec<(Context, CleanupJob)>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();

type CleanupJob = Box<dyn FnOnce(&Context) + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Registration {
    /// Identifies the context. Green contexts share their primary context's id, as synchronizing
    /// that covers them.
    memory_id: u64,
    thread: ThreadId,
    is_capture: bool,
}

impl Registration {
    fn new(context: &Context, is_capture: bool) -> Self {
        Self { memory_id: context.0.memory_id, thread: thread::current().id(), is_capture }
    }

    fn conflicts_with(&self, others: &[Registration]) -> bool {
        others.iter().any(|o| o.memory_id == self.memory_id && o.is_capture != self.is_capture)
    }
}

/// A capture, or a synchronization of a context, that is in progress.
pub(crate) struct Activity(Registration, Driver);

impl Activity {
    /// Registers a capture. The caller has checked that the driver is usable.
    pub(crate) fn capture(context: &Context) -> Self {
        let (entry, mut all) = (Registration::new(context, true), ACTIVITIES.lock());
        all.push(entry);
        ENDED.wait_while_for(&mut all, |all| entry.conflicts_with(all), TIME_TO_ENTER);
        Self(entry, context.driver().clone())
    }

    /// Waits for other threads' captures to end. Hold the result while synchronizing the context.
    pub(crate) fn synchronize(context: &Context) -> Result<Self> {
        drop(context.enter()?);
        let (entry, mut all) = (Registration::new(context, false), ACTIVITIES.lock());
        if all.contains(&Registration { is_capture: true, ..entry }) {
            let message = "a context cannot be synchronized during a capture; do it afterwards";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        ENDED.wait_while_for(&mut all, |all| entry.conflicts_with(all), LONGEST_CAPTURE);
        if entry.conflicts_with(&all) {
            let message = "another thread is still capturing a graph in this context; \
                           synchronize the streams instead";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        all.push(entry);
        Ok(Self(entry, context.driver().clone()))
    }

    /// Runs cleanup that may synchronize the context: now, or else once no capture is open. It
    /// never waits for a capture, whose closure may be waiting for cleanup.
    pub(crate) fn run_between_captures(context: Context, job: CleanupJob) {
        let (entry, mut all) = (Registration::new(&context, false), ACTIVITIES.lock());
        if entry.conflicts_with(&all) {
            return POSTPONED.lock().push((context, job));
        }
        all.push(entry);
        drop(all);
        let _no_capture = Self(entry, context.driver().clone());
        job(&context);
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        if !self.1.is_usable() {
            return;
        }
        let mut all = ACTIVITIES.lock();
        if let Some(place) = all.iter().position(|entry| *entry == self.0) {
            all.swap_remove(place);
        }
        ENDED.notify_all();
        let is_due = |(context, _): &mut (Context, CleanupJob)| {
            self.0.is_capture && context.0.memory_id == self.0.memory_id
        };
        let due: Vec<_> = POSTPONED.lock().extract_if(.., is_due).collect();
        drop(all);
        for (context, job) in due {
            context.device().clone().cleanup().spawn(|| Self::run_between_captures(context, job));
        }
    }
}
