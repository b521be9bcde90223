//! The part of the profiler that runs in the caller's thread: it records events, and no more.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use custrata_driver::plumbing::sync::{AtomicU64, Mutex, Ordering};
use custrata_driver::plumbing::{Observer, Submitted, Work};

use super::nvtx::{Nvtx, Range};
use super::sampling::{LaunchHasher, Samples};
use super::{Category, Record, Track, label};
use crate::sys::CUstream;
use crate::{Context, Event, EventFlags, Function, Stream};

/// Work past this many records that are not yet collected goes unrecorded.
const MAX_WAITING: usize = 16_384;
/// A submission that follows another this closely reuses the earlier end event as its start, which
/// saves recording an event. On an idle GPU its measured time is then too long by at most this.
const BACK_TO_BACK: Duration = Duration::from_micros(2);

/// A timed event, recorded once.
pub(super) struct TimedEvent {
    pub(super) event: Event,
    /// The host's time just before the event was recorded.
    pub(super) queued: Duration,
    /// When the GPU reached the event, in nanoseconds on the collector's clock, once known.
    pub(super) reached: OnceLock<i64>,
}

/// Work on a stream, whose time is not yet known.
pub(super) struct PendingRecord {
    pub(super) label: Option<Arc<str>>,
    pub(super) operation: Operation,
    /// The events before and after the work.
    pub(super) events: [Arc<TimedEvent>; 2],
    /// If the launch was not timed, when it was queued. `events` are then an earlier launch's.
    pub(super) untimed: Option<Duration>,
}

enum Timing {
    /// The work is timed from `start`. `spare` is an event to reuse for its end.
    Own { start: Arc<TimedEvent>, spare: Option<Arc<TimedEvent>> },
    /// The work is not timed, and takes the time between an earlier launch's events.
    Reused([Arc<TimedEvent>; 2]),
}

pub(super) enum Operation {
    Launch { function: Function, grid: [u32; 3], block: [u32; 3], shared_bytes: u32 },
    Other { name: &'static str, category: Category, bytes: usize },
}

/// One stream's new entries.
#[derive(Default)]
pub(super) struct StreamQueue {
    pub(super) entries: Vec<PendingRecord>,
    /// The stream's step count after the last entry, and the host time until which that entry's
    /// end event may serve as the next one's start.
    tail: Option<(u64, Duration)>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) streams: BTreeMap<u64, StreamQueue>,
    pub(super) spans: Vec<Record>,
    pub(super) spare: Vec<Arc<TimedEvent>>,
    /// The number of unresolved entries and spans, here and in the collector's backlog.
    pub(super) waiting: usize,
    pub(super) lost: u64,
    pub(super) stopped: bool,
    samples: Samples,
}

pub(super) struct Recorder {
    pub(super) context: Context,
    pub(super) queue: Mutex<Queue>,
    /// The collector's thread, which is woken when the queue stops being empty.
    pub(super) collector: OnceLock<std::thread::Thread>,
    epoch: Instant,
    time_every: u32,
    hasher: LaunchHasher,
    nvtx: Option<&'static Nvtx>,
}

impl Operation {
    fn of(work: Work<'_>) -> Self {
        let other = |name, category, bytes| Self::Other { name, category, bytes };
        match work {
            Work::Launch { function, grid, block, shared_bytes } => {
                Self::Launch { function: function.as_function().clone(), grid, block, shared_bytes }
            }
            Work::Replay => other("graph", Category::Replay, 0),
            Work::Copy { name, bytes } => other(name, Category::Copy, bytes),
            Work::Fill { bytes } => other("fill", Category::Fill, bytes),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Launch { function, .. } => function.name(),
            Self::Other { name, .. } => name,
        }
    }
}

impl Recorder {
    pub(super) fn new(context: &Context, time_every: u32, nvtx: Option<&'static Nvtx>) -> Self {
        let (context, epoch) = (context.clone(), Instant::now());
        Self {
            context,
            queue: Mutex::default(),
            collector: OnceLock::new(),
            epoch,
            time_every,
            hasher: LaunchHasher::new(),
            nvtx,
        }
    }

    pub(super) fn of(context: &Context) -> Option<Arc<Self>> {
        (context.observer()? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub(super) fn wake(&self) {
        self.collector.get().into_iter().for_each(|thread| thread.unpark());
    }

    /// Times the calling thread until the result is dropped.
    pub(super) fn span(self: Arc<Self>, name: &str, category: Category, bytes: usize) -> Span {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        let record = Record {
            name: label::truncate(name).into(),
            category,
            track: Track::Thread(THREAD.with(|number| *number)),
            start: self.epoch.elapsed(),
            duration: Duration::ZERO,
            bytes,
            timed: true,
            launch: None,
        };
        Span { _range: self.nvtx.map(|nvtx| nvtx.range(name)), record, recorder: self }
    }

    /// Lets `add` queue one record if there is room, and counts a loss if it does not.
    fn enqueue(&self, add: impl FnOnce(&mut Queue) -> Option<()>) {
        let mut queue = self.queue.lock();
        if queue.stopped || queue.waiting >= MAX_WAITING || add(&mut queue).is_none() {
            queue.lost += 1;
            return;
        }
        queue.waiting += 1;
        if queue.waiting == 1 {
            self.wake();
        }
    }

    /// Records an event on `stream`, whose context is current.
    fn timed_event(
        &self,
        spare: Option<Arc<TimedEvent>>,
        stream: CUstream,
        now: Duration,
    ) -> Option<Arc<TimedEvent>> {
        let fresh = || {
            let event = self.context.new_event(EventFlags::empty()).ok()?;
            Some(Arc::new(TimedEvent { event, queued: now, reached: OnceLock::new() }))
        };
        let mut shared = spare.or_else(fresh)?;
        let timed_event = Arc::get_mut(&mut shared)?;
        (timed_event.queued, timed_event.reached) = (now, OnceLock::new());
        // SAFETY: the event is alive, and so is the stream during a submission.
        unsafe { self.context.driver().cuEventRecord(timed_event.event.as_raw(), stream) }.ok()?;
        Some(shared)
    }

    fn begin(
        &self,
        stream: &Stream,
        raw: CUstream,
        kind: Option<u64>,
        now: Duration,
    ) -> Option<Timing> {
        let (timeline, mut queue) = (stream.timeline(), self.queue.lock());
        if queue.waiting >= MAX_WAITING {
            return None;
        }
        if let Some(events) = kind.and_then(|kind| queue.samples.reuse(kind)) {
            return Some(Timing::Reused(events));
        }
        let spare = queue.spare.pop();
        if let Some(StreamQueue { entries, tail: Some((steps, fresh_until)) }) =
            queue.streams.get(&stream.id())
            && let Some(PendingRecord { events: [_, end], .. }) = entries.last()
            && *steps == timeline.steps()
            && now <= *fresh_until
            && !timeline.is_shared()
        {
            return Some(Timing::Own { start: end.clone(), spare });
        }
        let for_start = queue.spare.pop();
        // Unlock first: recording an event blocks while the stream's queue is full.
        drop(queue);
        Some(Timing::Own { start: self.timed_event(for_start, raw, now)?, spare })
    }

    fn end(&self, stream: &Stream, kind: Option<u64>, entry: Option<PendingRecord>) {
        self.enqueue(|queue| {
            let entry = entry?;
            let timed = entry.untimed.is_none();
            if let Some(kind) = kind.filter(|_| timed) {
                let replaced = queue.samples.renew(kind, entry.events.clone(), self.time_every - 1);
                queue.spare.extend(replaced.into_iter().flat_map(reusable));
            }
            let stream_queue = queue.streams.entry(stream.id()).or_default();
            // This submission is counted once we return.
            stream_queue.tail =
                timed.then(|| (stream.timeline().steps() + 1, self.epoch.elapsed() + BACK_TO_BACK));
            stream_queue.entries.push(entry);
            Some(())
        });
    }
}

/// The events that nothing else refers to, which can be recorded again.
pub(super) fn reusable(events: [Arc<TimedEvent>; 2]) -> impl Iterator<Item = Arc<TimedEvent>> {
    events.into_iter().filter(|timed_event| Arc::strong_count(timed_event) == 1)
}

impl Observer for Recorder {
    fn before<'a>(&'a self, stream: &'a Stream, raw: CUstream, work: Work<'a>) -> Submitted<'a> {
        let takes_label = matches!(work, Work::Launch { .. } | Work::Replay);
        let (label, operation) = (takes_label.then(label::current).flatten(), Operation::of(work));
        let range = self.nvtx.map(|nvtx| nvtx.range(label.as_deref().unwrap_or(operation.name())));
        let kind = (self.time_every > 1)
            .then(|| self.hasher.of(stream.id(), label.as_deref(), work))
            .flatten();
        let queued = self.epoch.elapsed();
        let timing = self.begin(stream, raw, kind, queued);
        Box::new(move |accepted| {
            drop(range);
            if !accepted {
                return;
            }
            let entry = timing.and_then(|timing| {
                let (events, untimed) = match timing {
                    Timing::Own { start, spare } => {
                        ([start, self.timed_event(spare, raw, queued)?], None)
                    }
                    Timing::Reused(events) => (events, Some(queued)),
                };
                Some(PendingRecord { label, operation, events, untimed })
            });
            self.end(stream, kind, entry);
        })
    }
}

/// A host thread's time, from this value's creation to its drop.
pub(super) struct Span {
    _range: Option<Range>,
    record: Record,
    recorder: Arc<Recorder>,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.record.duration = self.recorder.epoch.elapsed().saturating_sub(self.record.start);
        self.recorder.enqueue(|queue| {
            queue.spans.push(self.record.clone());
            Some(())
        });
    }
}
