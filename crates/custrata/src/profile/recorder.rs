//! The part of the profiler that runs in the caller's thread: it records events, and no more.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use custrata_driver::plumbing::sync::{AtomicU64, Mutex, Ordering};
use custrata_driver::plumbing::{Observer, Submitted, Work};

use super::nvtx::{Nvtx, Range};
use super::sampling::{Kinds, Samples};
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
    /// Its start and its end.
    pub(super) stamps: [Arc<Stamp>; 2],
    /// When it was queued, if the events are an earlier launch's.
    pub(super) untimed: Option<Duration>,
}

enum Timing {
    /// With a spare event for its end.
    Own {
        start: Arc<Stamp>,
        spare: Option<Arc<Stamp>>,
    },
    Reused([Arc<Stamp>; 2]),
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
    tail: Option<(u64, Duration)>,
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
    samples: Samples,
}

pub(super) struct Recorder {
    pub(super) context: Context,
    pub(super) queue: Mutex<Queue>,
    /// Is woken when something starts to wait.
    pub(super) collector: OnceLock<std::thread::Thread>,
    epoch: Instant,
    time_every: u32,
    kinds: Kinds,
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
    pub(super) fn new(context: &Context, time_every: u32, nvtx: Option<&'static Nvtx>) -> Self {
        let (context, epoch) = (context.clone(), Instant::now());
        Self {
            context,
            queue: Mutex::default(),
            collector: OnceLock::new(),
            epoch,
            time_every,
            kinds: Kinds::new(),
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
            name: label::cut(name).into(),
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

    fn begin(
        &self,
        stream: &Stream,
        raw: CUstream,
        kind: Option<u64>,
        now: Duration,
    ) -> Option<Timing> {
        let (timeline, mut queue) = (stream.timeline(), self.queue.lock());
        if queue.waiting >= MOST_WAITING {
            return None;
        }
        if let Some(stamps) = kind.and_then(|kind| queue.samples.reuse(kind)) {
            return Some(Timing::Reused(stamps));
        }
        let spare = queue.spare.pop();
        if let Some(Lane { entries, tail: Some((steps, fresh_until)) }) =
            queue.lanes.get(&stream.id())
            && let Some(Entry { stamps: [_, end], .. }) = entries.last()
            && *steps == timeline.steps()
            && now <= *fresh_until
            && !timeline.is_shared()
        {
            return Some(Timing::Own { start: end.clone(), spare });
        }
        let for_start = queue.spare.pop();
        // A record can block on a full queue.
        drop(queue);
        Some(Timing::Own { start: self.stamp(for_start, raw, now)?, spare })
    }

    fn end(&self, stream: &Stream, kind: Option<u64>, entry: Option<Entry>) {
        self.admit(|queue| {
            let entry = entry?;
            let timed = entry.untimed.is_none();
            if let Some(kind) = kind.filter(|_| timed) {
                let replaced = queue.samples.renew(kind, entry.stamps.clone(), self.time_every - 1);
                queue.spare.extend(replaced.into_iter().flat_map(unshared));
            }
            let lane = queue.lanes.entry(stream.id()).or_default();
            // This submission is counted once we return.
            lane.tail =
                timed.then(|| (stream.timeline().steps() + 1, self.epoch.elapsed() + BACK_TO_BACK));
            lane.entries.push(entry);
            Some(())
        });
    }
}

/// Those that can be recorded again.
pub(super) fn unshared(stamps: [Arc<Stamp>; 2]) -> impl Iterator<Item = Arc<Stamp>> {
    stamps.into_iter().filter(|stamp| Arc::strong_count(stamp) == 1)
}

impl Observer for Recorder {
    fn before<'a>(&'a self, stream: &'a Stream, raw: CUstream, work: Work<'a>) -> Submitted<'a> {
        let takes_label = matches!(work, Work::Launch { .. } | Work::Replay);
        let (label, what) = (takes_label.then(label::current).flatten(), What::of(work));
        let range = self.nvtx.map(|nvtx| nvtx.range(label.as_deref().unwrap_or(what.name())));
        let kind = (self.time_every > 1)
            .then(|| self.kinds.of(stream.id(), label.as_deref(), work))
            .flatten();
        let queued = self.epoch.elapsed();
        let timing = self.begin(stream, raw, kind, queued);
        Box::new(move |accepted| {
            drop(range);
            if !accepted {
                return;
            }
            let entry = timing.and_then(|timing| {
                let (stamps, untimed) = match timing {
                    Timing::Own { start, spare } => {
                        ([start, self.stamp(spare, raw, queued)?], None)
                    }
                    Timing::Reused(stamps) => (stamps, Some(queued)),
                };
                Some(Entry { label, what, stamps, untimed })
            });
            self.end(stream, kind, entry);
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
