//! The part of the profiler that runs in the caller's thread: it records events, and no more.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use custrata_driver::plumbing::sync::{AtomicU64, Mutex, Ordering};
use custrata_driver::plumbing::{Observer, Submitted, Work};

use super::nvtx::{Nvtx, Range};
use super::{Category, Record, Track, label};
use crate::sys::CUstream;
use crate::{Context, Event, EventFlags, Function, Stream};

/// Work past this many records that are not yet collected goes unrecorded.
const MOST_WAITING: usize = 16_384;
/// Work that follows other work this closely starts at that one's end event, which saves a
/// record. On an idle GPU its time is too long by at most this.
const BACK_TO_BACK: Duration = Duration::from_micros(2);

/// A timed event, recorded once.
pub(super) struct Stamp {
    pub(super) event: Event,
    /// The host's time just before the record.
    pub(super) queued: Duration,
    /// In nanoseconds on the collector's clock, once known.
    pub(super) reached: OnceLock<i64>,
}

/// Work on a stream, whose time is not yet known.
pub(super) struct Entry {
    pub(super) label: Option<Arc<str>>,
    pub(super) what: What,
    pub(super) start: Arc<Stamp>,
    pub(super) end: Arc<Stamp>,
}

pub(super) enum What {
    Launch { function: Function, grid: [u32; 3], block: [u32; 3], shared_bytes: u32 },
    Other { name: &'static str, category: Category, bytes: usize },
}

/// One stream's new entries.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) entries: Vec<Entry>,
    /// The stream's steps after the last entry, and the time until which its end is fresh.
    tail: (u64, Duration),
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) lanes: BTreeMap<u64, Lane>,
    pub(super) spans: Vec<Record>,
    pub(super) spare: Vec<Arc<Stamp>>,
    /// Entries and spans, here or with the collector.
    pub(super) waiting: usize,
    pub(super) lost: u64,
    pub(super) stopped: bool,
}

pub(super) struct Recorder {
    pub(super) context: Context,
    pub(super) queue: Mutex<Queue>,
    /// Is woken when something starts to wait.
    pub(super) collector: OnceLock<std::thread::Thread>,
    epoch: Instant,
    nvtx: Option<&'static Nvtx>,
}

impl What {
    fn of(work: Work<'_>) -> Self {
        let other = |name, category, bytes| Self::Other { name, category, bytes };
        match work {
            Work::Launch { function, grid, block, shared_bytes } => {
                Self::Launch { function: function.clone(), grid, block, shared_bytes }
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
    pub(super) fn new(context: &Context, nvtx: Option<&'static Nvtx>) -> Self {
        let (context, epoch) = (context.clone(), Instant::now());
        Self { context, queue: Mutex::default(), collector: OnceLock::new(), epoch, nvtx }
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
            name: label::cut(name).into(),
            category,
            track: Track::Thread(THREAD.with(|number| *number)),
            start: self.epoch.elapsed(),
            duration: Duration::ZERO,
            bytes,
            launch: None,
        };
        Span { _range: self.nvtx.map(|nvtx| nvtx.range(name)), record, recorder: self }
    }

    /// Lets `add` queue one record if there is room, and counts a loss if it does not.
    fn admit(&self, add: impl FnOnce(&mut Queue) -> Option<()>) {
        let mut queue = self.queue.lock();
        if queue.stopped || queue.waiting >= MOST_WAITING || add(&mut queue).is_none() {
            queue.lost += 1;
            return;
        }
        queue.waiting += 1;
        if queue.waiting == 1 {
            self.wake();
        }
    }

    /// Records an event on `stream`, whose context is current.
    fn stamp(
        &self,
        spare: Option<Arc<Stamp>>,
        stream: CUstream,
        now: Duration,
    ) -> Option<Arc<Stamp>> {
        let fresh = || {
            let event = self.context.new_event(EventFlags::empty()).ok()?;
            Some(Arc::new(Stamp { event, queued: now, reached: OnceLock::new() }))
        };
        let mut shared = spare.or_else(fresh)?;
        let stamp = Arc::get_mut(&mut shared)?;
        (stamp.queued, stamp.reached) = (now, OnceLock::new());
        // SAFETY: the event is alive, and so is the stream during a submission.
        unsafe { self.context.driver().cuEventRecord(stamp.event.as_raw(), stream) }.ok()?;
        Some(shared)
    }

    /// The start of the stream's next work, and a spare event for its end.
    fn begin(
        &self,
        stream: &Stream,
        raw: CUstream,
        now: Duration,
    ) -> Option<(Arc<Stamp>, Option<Arc<Stamp>>)> {
        let (timeline, mut queue) = (stream.timeline(), self.queue.lock());
        if queue.waiting >= MOST_WAITING {
            return None;
        }
        let for_end = queue.spare.pop();
        if let Some(Lane { entries, tail: (steps, fresh_until) }) = queue.lanes.get(&stream.id())
            && let Some(last) = entries.last()
            && *steps == timeline.steps()
            && now <= *fresh_until
            && !timeline.is_shared()
        {
            return Some((last.end.clone(), for_end));
        }
        let for_start = queue.spare.pop();
        // A record can block on a full queue.
        drop(queue);
        Some((self.stamp(for_start, raw, now)?, for_end))
    }
}

impl Observer for Recorder {
    fn before<'a>(&'a self, stream: &'a Stream, raw: CUstream, work: Work<'a>) -> Submitted<'a> {
        let takes_label = matches!(work, Work::Launch { .. } | Work::Replay);
        let (label, what) = (takes_label.then(label::current).flatten(), What::of(work));
        let range = self.nvtx.map(|nvtx| nvtx.range(label.as_deref().unwrap_or(what.name())));
        let now = self.epoch.elapsed();
        let begun = self.begin(stream, raw, now);
        Box::new(move |accepted| {
            drop(range);
            if !accepted {
                return;
            }
            let entry = begun.and_then(|(start, spare)| {
                Some(Entry { label, what, start, end: self.stamp(spare, raw, now)? })
            });
            // This submission is counted once we return.
            let tail = (stream.timeline().steps() + 1, self.epoch.elapsed() + BACK_TO_BACK);
            self.admit(|queue| {
                let (entry, lane) = (entry?, queue.lanes.entry(stream.id()).or_default());
                lane.entries.push(entry);
                lane.tail = tail;
                Some(())
            });
        })
    }
}

/// A host thread's time, from its making to its drop.
pub(super) struct Span {
    _range: Option<Range>,
    record: Record,
    recorder: Arc<Recorder>,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.record.duration = self.recorder.epoch.elapsed().saturating_sub(self.record.start);
        self.recorder.admit(|queue| {
            queue.spans.push(self.record.clone());
            Some(())
        });
    }
}
