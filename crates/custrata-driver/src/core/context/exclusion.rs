//! Keeps a context from being synchronized during a capture, which the driver answers by failing
//! the one and ruining the other, whichever threads they are on.

use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::base::sync::{Condvar, Mutex};
use crate::{Context, Driver, Error, ErrorKind, Result};

/// A capture that takes longer is probably waiting for the thread that wants to synchronize.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);
/// The driver looks for captures on entry, so a capture need not wait for the GPU's work as well.
const TIME_TO_ENTER: Duration = Duration::from_millis(20);

static ACTIVITIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// Cleanup that waits for a capture to end. It is locked only inside `ACTIVITIES`.
static POSTPONED: Mutex<Vec<(Context, Job)>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();

type Job = Box<dyn FnOnce(&Context) + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Entry {
    /// Green contexts share it with their primary context, whose synchronizing covers them.
    memory_id: u64,
    thread: ThreadId,
    captures: bool,
}

impl Entry {
    fn new(context: &Context, captures: bool) -> Self {
        Self { memory_id: context.0.memory_id, thread: thread::current().id(), captures }
    }

    fn clashes(&self, others: &[Entry]) -> bool {
        others.iter().any(|o| o.memory_id == self.memory_id && o.captures != self.captures)
    }
}

/// A capture, or a synchronizing of a context, in progress.
pub(crate) struct Activity(Entry, Driver);

impl Activity {
    /// The driver is usable.
    pub(crate) fn capture(context: &Context) -> Self {
        let (entry, mut all) = (Entry::new(context, true), ACTIVITIES.lock());
        all.push(entry);
        ENDED.wait_while_for(&mut all, |all| entry.clashes(all), TIME_TO_ENTER);
        Self(entry, context.driver().clone())
    }

    /// Waits for other threads' captures to end. Hold it while synchronizing the context.
    pub(crate) fn synchronize(context: &Context) -> Result<Self> {
        drop(context.enter()?);
        let (entry, mut all) = (Entry::new(context, false), ACTIVITIES.lock());
        if all.contains(&Entry { captures: true, ..entry }) {
            let message = "a context cannot be synchronized during a capture; do it afterwards";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        ENDED.wait_while_for(&mut all, |all| entry.clashes(all), LONGEST_CAPTURE);
        if entry.clashes(&all) {
            let message = "another thread is still capturing a graph in this context; \
                           synchronize the streams instead";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        all.push(entry);
        Ok(Self(entry, context.driver().clone()))
    }

    /// Runs cleanup that may synchronize the context: now, or else once no capture is open. It
    /// never waits for a capture, whose closure may be waiting for cleanup.
    pub(crate) fn run_between_captures(context: Context, job: Job) {
        let (entry, mut all) = (Entry::new(&context, false), ACTIVITIES.lock());
        if entry.clashes(&all) {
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
        let is_due = |(context, _): &mut (Context, Job)| {
            self.0.captures && context.0.memory_id == self.0.memory_id
        };
        let due: Vec<_> = POSTPONED.lock().extract_if(.., is_due).collect();
        drop(all);
        for (context, job) in due {
            context.device().clone().cleanup().spawn(|| Self::run_between_captures(context, job));
        }
    }
}
