//! A stream's count of submissions, and the events that cover those counts. An event *covers* a
//! count if it was recorded after that submission. Events are recorded only on demand, except on a
//! stream that others also submit to.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, OnceLock};

use custrata_sys::{CUstream, CUstream_st};

use super::pooled_event::PooledEvent;
use crate::base::error::readiness;
use crate::base::handle::{Raw, fresh_id};
use crate::base::interrupt;
use crate::base::retry::retry;
use crate::base::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard, Ordering, thread};
use crate::{Context, Error, ErrorKind, Result};

/// Each time this many more events are outstanding, the older half is checked and recycled.
const EVENTS_PER_SWEEP: usize = 32;
/// The most streams whose waits are remembered. Forgetting a wait only costs repeating it.
const WAITS_REMEMBERED: usize = 64;

/// A driver stream, which lives as long as any point on it.
#[repr(align(128))] // Keeps two streams' counters out of one cache line.
pub struct Timeline {
    id: u64,
    context: Context,
    raw: Raw<CUstream_st>,
    /// If false, the handle is borrowed, and is only touched during a submission.
    owned: bool,
    /// On a branch of a capture, work is recorded and not run. Its points have no events, and
    /// count as done once the capture has ended.
    capture: Option<Arc<CaptureStatus>>,
    /// Whether others submit to the stream too, so that each submission records an event at once.
    shared: AtomicBool,
    submitted: AtomicU64,
    /// How many waits for other streams have been queued.
    waits: AtomicU64,
    /// Held to record uses of the resources whose sole user is this stream, and to end such a
    /// resource's sole use.
    uses_lock: Mutex<()>,
    /// The highest count known to be done.
    completed: AtomicU64,
    /// Sorted by rising count.
    events: Mutex<VecDeque<RecordedEvent>>,
    /// The highest count that an event was recorded for. It saves locking `events`.
    highest_recorded: AtomicU64,
    /// The highest count whose event should have been recorded at once, and could not be.
    highest_unrecorded: AtomicU64,
    /// For other timelines, by id, the highest count that this one has waited for.
    waited: Mutex<VecDeque<(u64, u64)>>,
}

#[derive(Clone)]
struct RecordedEvent {
    count: u64,
    event: Arc<PooledEvent>,
}

/// What the timelines of one graph capture share: the first reason that the capture must fail.
#[derive(Default)]
pub(crate) struct CaptureStatus(OnceLock<Error>);

impl CaptureStatus {
    /// Makes the capture end in an error, and returns the first such error.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.0.get_or_init(|| error).clone()
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

impl Timeline {
    /// # Safety
    /// `raw` is a stream of `context`. If `owned`, the timeline takes it over; otherwise it stays
    /// valid while anything can submit to the timeline.
    pub(crate) unsafe fn new(context: &Context, raw: CUstream, owned: bool) -> Arc<Self> {
        Self::with(context, raw, owned, None)
    }

    /// A new branch of the capture that is open on `capturing`.
    pub(crate) fn in_capture(capturing: &Self, status: Arc<CaptureStatus>) -> Arc<Self> {
        Self::with(&capturing.context, capturing.raw(), false, Some(status))
    }

    fn with(
        context: &Context,
        raw: CUstream,
        owned: bool,
        capture: Option<Arc<CaptureStatus>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: fresh_id(),
            context: context.clone(),
            raw: Raw::new(raw),
            owned,
            shared: AtomicBool::new(!owned && capture.is_none()),
            capture,
            submitted: AtomicU64::new(0),
            waits: AtomicU64::new(0),
            uses_lock: Mutex::new(()),
            completed: AtomicU64::new(0),
            events: Mutex::default(),
            highest_recorded: AtomicU64::new(0),
            highest_unrecorded: AtomicU64::new(0),
            waited: Mutex::default(),
        })
    }

    /// An id that is unique in the process.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The stream's context.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.raw.get()
    }

    /// Whether this is a branch of a graph capture.
    #[inline]
    pub(crate) fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    pub(crate) fn is_branch_of(&self, capture: &Arc<CaptureStatus>) -> bool {
        self.capture.as_ref().is_some_and(|own| Arc::ptr_eq(own, capture))
    }

    /// Marks all points of this branch as done. From now on the graph keeps their resources alive.
    pub(crate) fn end_capture(&self) {
        self.complete(u64::MAX);
    }

    /// Fails on a captured stream, where the driver refuses queries and event records.
    fn require_running(&self) -> Result<()> {
        if self.capture.is_none() {
            return Ok(());
        }
        let message = "the work of a capture does not run, so nothing outside it can ask about it \
                       or wait for it; do so after the replay";
        Err(Error::new(ErrorKind::NotAllowed, message))
    }

    /// Also fails the capture. Work that the host waits for may use memory that is only borrowed
    /// until the wait ends, so the graph must never run.
    fn refuse_wait_in_capture(&self) -> Result<()> {
        let Some(capture) = &self.capture else { return Ok(()) };
        let message = "the host cannot wait for a stream that is being captured, as its work does \
                       not run; wait after the replay";
        Err(capture.fail(Error::new(ErrorKind::NotAllowed, message)))
    }

    /// Whether code that we cannot see may submit to the stream.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.shared.load(Ordering::SeqCst)
    }

    /// From now on, code that we cannot see may submit to the stream.
    pub(crate) fn share(&self) {
        self.shared.store(true, Ordering::SeqCst);
        self.count();
    }

    /// The number of submissions so far.
    #[inline]
    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    /// The number of submissions and of waits for other streams so far.
    pub fn steps(&self) -> u64 {
        self.submitted() + self.waits.load(Ordering::Relaxed)
    }

    /// The highest count known to be done.
    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Acquire)
    }

    /// Counts a submission that has just been made.
    #[inline]
    pub(crate) fn count(&self) -> u64 {
        let count = self.submitted.fetch_add(1, Ordering::SeqCst) + 1;
        if self.is_shared() {
            self.record_event_now(count);
        }
        count
    }

    #[inline]
    pub(super) fn lock_uses(&self) -> MutexGuard<'_, ()> {
        self.uses_lock.lock()
    }

    /// If no event can be recorded, this waits for the work, which nothing else could track.
    #[inline(never)]
    fn record_event_now(&self, count: u64) {
        if !retry(|| self.record().map(drop).or_else(|_| self.synchronize())) {
            self.highest_unrecorded.fetch_max(count, Ordering::Release);
        }
    }

    fn covering(&self, count: u64) -> Option<RecordedEvent> {
        let events = self.events.lock();
        events.get(events.partition_point(|recorded| recorded.count < count)).cloned()
    }

    fn record(&self) -> Result<RecordedEvent> {
        self.require_running()?;
        let count = self.submitted();
        let event = PooledEvent::take(&self.context)?;
        // SAFETY: the event and the stream are alive, and of this context.
        self.context.call(|driver| unsafe { driver.cuEventRecord(event.raw(), self.raw()) })?;
        let recorded = RecordedEvent { count, event: Arc::new(event) };
        let mut events = self.events.lock();
        let place = events.partition_point(|other| other.count <= count);
        events.insert(place, recorded.clone());
        self.highest_recorded.fetch_max(count, Ordering::Relaxed);
        let due = events.len().is_multiple_of(EVENTS_PER_SWEEP);
        let middle = due.then(|| events[events.len() / 2].clone());
        drop(events);
        if let Some(middle) = middle {
            // A failure only delays the sweep.
            _ = self.query(&middle);
        }
        Ok(recorded)
    }

    /// An event that covers `count`, unless that is known to be done.
    fn event_for(&self, count: u64) -> Result<Option<RecordedEvent>> {
        loop {
            let recorded = self.covering(count);
            // Read `completed` second: it rises before events are removed, so one of the two reads
            // sees them.
            if self.completed() >= count {
                return Ok(None);
            }
            match recorded {
                Some(recorded) => return Ok(Some(recorded)),
                None if self.owned || self.capture.is_some() => return self.record().map(Some),
                None => self.yield_to_submitter(count)?,
            }
        }
    }

    /// Only a submitter may touch a borrowed stream, and it records an event just after it
    /// increments the count. This waits a moment for that event.
    #[cold]
    fn yield_to_submitter(&self, count: u64) -> Result<()> {
        // Entering fails in a forked child and in a host function, where the event may never come.
        let _entered = self.context.enter()?;
        if self.highest_unrecorded.load(Ordering::Acquire) < count {
            thread::yield_now();
            return Ok(());
        }
        Err(self.context.fault().cloned().unwrap_or_else(|| {
            let message = "no event could be recorded on a borrowed stream; synchronize it";
            Error::new(ErrorKind::Driver, message)
        }))
    }

    /// Whether `count` is known to need no new event.
    #[inline]
    pub(super) fn has_event(&self, count: u64) -> bool {
        self.highest_recorded.load(Ordering::Relaxed) >= count || self.completed() >= count
    }

    pub(super) fn record_event(&self, count: u64) -> Result<()> {
        if self.capture.is_some() { Ok(()) } else { self.event_for(count).map(drop) }
    }

    fn complete(&self, count: u64) {
        self.completed.fetch_max(count, Ordering::AcqRel);
        let mut events = self.events.lock();
        while events.pop_front_if(|recorded| recorded.count <= count).is_some() {}
    }

    fn query(&self, recorded: &RecordedEvent) -> Result<bool> {
        let event = recorded.event.raw();
        // SAFETY: `recorded` keeps its event alive.
        let done = self.context.call_relaxed(|d| readiness(unsafe { d.cuEventQuery(event) }))?;
        if done {
            self.complete(recorded.count);
        }
        Ok(done)
    }

    pub(super) fn is_done(&self, count: u64) -> Result<bool> {
        if self.capture.is_some() {
            return Ok(self.completed() >= count);
        }
        // A fresh event would read as pending for some microseconds even on an idle stream.
        if self.owned
            && self.covering(count).is_none()
            && self.completed() < count
            && self.is_idle()?
        {
            return Ok(true);
        }
        self.event_for(count)?.map_or(Ok(true), |recorded| self.query(&recorded))
    }

    pub(super) fn wait(&self, count: u64) -> Result<()> {
        self.refuse_wait_in_capture()?;
        if interrupt::is_possible() {
            return interrupt::poll(|| self.is_done(count));
        }
        if self.owned && self.covering(count).is_none() && self.completed() < count {
            return self.synchronize();
        }
        let Some(recorded) = self.event_for(count)? else { return Ok(()) };
        let event = recorded.event.raw();
        // SAFETY: `recorded` keeps its event alive.
        self.context.call_relaxed(|driver| unsafe { driver.cuEventSynchronize(event) })?;
        self.complete(recorded.count);
        Ok(())
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.require_running()?;
        let count = self.submitted();
        // SAFETY: the stream is ours, or the caller can submit to it.
        let idle = self
            .context
            .call_relaxed(|driver| readiness(unsafe { driver.cuStreamQuery(self.raw()) }))?;
        if idle {
            self.complete(count);
        }
        Ok(idle)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.refuse_wait_in_capture()?;
        let count = self.submitted();
        // SAFETY: the stream is ours, or the caller can submit to it.
        self.context.call_relaxed(|driver| unsafe { driver.cuStreamSynchronize(self.raw()) })?;
        self.complete(count);
        Ok(())
    }

    /// Whether this stream's later work is known to run after `count` on `other`.
    pub fn is_ordered_after(&self, other: &Timeline, count: u64) -> bool {
        other.id == self.id
            || other.completed() >= count
            || self.waited.lock().iter().any(|&(id, waited)| id == other.id && waited >= count)
    }

    /// Whether this stream has yet to wait for `count` on `other`. Fails if it cannot wait there.
    pub(crate) fn must_wait_for(&self, other: &Timeline, count: u64) -> Result<bool> {
        if self.is_ordered_after(other, count) {
            return Ok(false);
        }
        if other.context.driver() != self.context.driver() {
            let message = "a stream cannot wait for work of another driver; wait on the host";
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        Ok(true)
    }

    /// Makes this stream's later work wait for `count` on `other`. The caller can submit to this
    /// stream, which is not captured.
    pub(super) fn wait_for_count(&self, other: &Timeline, count: u64) -> Result<()> {
        if !self.must_wait_for(other, count)? {
            return Ok(());
        }
        let Some(recorded) = other.event_for(count)? else { return Ok(()) };
        // SAFETY: the stream is alive, and `recorded` keeps its event alive.
        self.context.call(|driver| unsafe {
            driver.cuStreamWaitEvent(self.raw(), recorded.event.raw(), 0)
        })?;
        self.waits.fetch_add(1, Ordering::Relaxed);
        let mut waited = self.waited.lock();
        match waited.iter_mut().find(|(id, _)| *id == other.id) {
            Some((_, count)) => *count = recorded.count.max(*count),
            None => waited.push_front((other.id, recorded.count)),
        }
        waited.truncate(WAITS_REMEMBERED);
        Ok(())
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        if self.owned {
            let raw = self.raw;
            // SAFETY: nothing else refers to the stream; its pending work still runs.
            self.context.destroy_later(move |driver| unsafe { driver.cuStreamDestroy(raw.get()) });
        }
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timeline({}: {} of {} done)", self.id, self.completed(), self.submitted())
    }
}
