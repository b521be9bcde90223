//! The profiler's thread, which turns finished events into records and gives them to the sinks.
//!
//! The [`Recorder`] queues a [`PendingRecord`], with a start and an end event, for each submission.
//! Every 10 ms this thread moves those into its backlog and, for each stream in order, resolves
//! the ones whose events have finished. The driver gives only the time between two events, so the
//! [`Clock`] measures each event from an anchor event, and shifts the result onto the host's clock.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use custrata_driver::plumbing::in_host_function;
use custrata_driver::plumbing::sync::{AtomicBool, Mutex, Ordering};

use super::recorder::{Operation, PendingRecord, Recorder, TimedEvent, reusable};
use super::report::ReportBuilder;
use super::{Category, Launch, Record, Report, Sink, Track};
use crate::sys::CUresult;
use crate::sys::process::delaying_exit;

use crate::{Driver, Error, ErrorKind, Event, Function, Result};

/// The time between two polls of unfinished work.
const PERIOD: Duration = Duration::from_millis(10);
/// The driver gives `f32` milliseconds, which stay finer than 16 ns up to this many.
const PRECISE_MILLISECONDS: f32 = 250.0;

thread_local! {
    /// Whether this thread is running a sink, and so holds its collector's `sinks`.
    static IN_SINK: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Collector {
    driver: Driver,
    stopped: AtomicBool,
    /// `close` sets this to `None`, so that the thread keeps no context alive.
    recorder: Mutex<Option<Arc<Recorder>>>,
    /// Never held while a sink runs, so that closing need not wait for one.
    backlog: Mutex<Backlog>,
    /// Lock order: take this before `backlog`.
    sinks: Mutex<Sinks>,
    /// Never held while a sink runs or the driver is called, so that anyone can ask for a report.
    totals: Mutex<ReportBuilder>,
}

type Sinks = Vec<Box<dyn Sink>>;

/// Passes the records to `sink`. Returns the sink, or `None` if it panicked.
fn deliver(mut sink: Box<dyn Sink>, records: &[Record]) -> Option<Box<dyn Sink>> {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        records.iter().for_each(|record| sink.record(record));
        sink.flush();
    }));
    let Err(payload) = outcome else { return Some(sink) };
    tracing::error!("a profiler sink panicked");
    // Dropping the sink or the panic's payload may panic again.
    catch_unwind(AssertUnwindSafe(|| drop((sink, payload)))).unwrap_or_else(mem::forget);
    None
}

#[derive(Default)]
struct Backlog {
    /// By stream: unfinished entries, and the end of the last finished one.
    streams: BTreeMap<u64, (VecDeque<PendingRecord>, Duration)>,
    clock: Clock,
}

/// Places the GPU's events on the host's time line.
#[derive(Default)]
struct Clock {
    /// A finished event that others are measured from, and its time.
    anchor: Option<(Arc<TimedEvent>, i64)>,
    /// Nanoseconds to add to reach the host's clock: the least offset with which no event
    /// finishes before it was queued.
    to_host: i64,
}

/// Unlike [`Event::elapsed_since`], this does not wait, and can be negative.
fn milliseconds_between(from: &Event, to: &Event) -> Result<f32> {
    let mut milliseconds = 0.0;
    // SAFETY: both events are alive, and the pointer is to a live local.
    to.context().call_relaxed(|driver| unsafe {
        driver.cuEventElapsedTime(&raw mut milliseconds, from.as_raw(), to.as_raw())
    })?;
    Ok(milliseconds)
}

impl Clock {
    /// The time of an event, or `None` if it has not been reached.
    fn read(&mut self, timed_event: &Arc<TimedEvent>, wait: bool) -> Result<Option<i64>> {
        if let Some(&known) = timed_event.reached.get() {
            return Ok(Some(known));
        }
        let queued = timed_event.queued.as_nanos() as i64;
        let (anchor, base) =
            self.anchor.as_ref().map_or((timed_event, queued), |(anchor, base)| (anchor, *base));
        // Each call takes a lock that launches need, so only an unfinished event is queried.
        let milliseconds = match milliseconds_between(&anchor.event, &timed_event.event) {
            Err(error) if error.status() == Some(CUresult::CUDA_ERROR_NOT_READY) => {
                if wait {
                    timed_event.event.synchronize()?;
                } else if !timed_event.event.is_done()? {
                    return Ok(None);
                }
                milliseconds_between(&anchor.event, &timed_event.event)?
            }
            measured => measured?,
        };
        let time = base + (f64::from(milliseconds) * 1e6).round() as i64;
        if self.anchor.is_none() || milliseconds.abs() > PRECISE_MILLISECONDS {
            self.anchor = Some((timed_event.clone(), time));
        }
        self.to_host = self.to_host.max(queued - time);
        Ok(Some(*timed_event.reached.get_or_init(|| time)))
    }

    fn interval(&mut self, entry: &PendingRecord, wait: bool) -> Result<Option<[Duration; 2]>> {
        let Some(start) = self.read(&entry.events[0], wait)? else { return Ok(None) };
        let Some(end) = self.read(&entry.events[1], wait)? else { return Ok(None) };
        Ok(Some([start, end].map(|time| Duration::from_nanos((time + self.to_host).max(0) as u64))))
    }
}

/// A kernel's handle, its threads and its dynamic shared memory.
type KernelKey = (usize, u32, u32);

/// Names and occupancies. Keeping the function stops its handle being reused.
#[derive(Default)]
struct KernelCache(HashMap<KernelKey, (Function, Arc<str>, u32)>);

impl KernelCache {
    fn record(
        &mut self,
        entry: &PendingRecord,
        stream: u64,
        [start, end]: [Duration; 2],
    ) -> Record {
        let (name, category, bytes, launch) = match entry.operation {
            Operation::Other { name, category, bytes } => (name.into(), category, bytes, None),
            Operation::Launch { ref function, grid, block, shared_bytes } => {
                let launch = self.launch(function, grid, block, shared_bytes);
                (launch.kernel.clone(), Category::Launch, 0, Some(launch))
            }
        };
        let (name, track) = (entry.label.clone().unwrap_or(name), Track::Stream(stream));
        let timed = entry.untimed.is_none();
        Record { name, category, track, start, duration: end - start, timed, bytes, launch }
    }

    fn launch(
        &mut self,
        function: &Function,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic: u32,
    ) -> Launch {
        let (threads, attributes) = (block.iter().product(), function.attributes());
        let known = self.0.entry((function.as_raw().addr(), threads, dynamic));
        let (_, name, blocks_per_sm) = known.or_insert_with(|| {
            let blocks = function.blocks_per_sm(threads, dynamic as usize).unwrap_or(0);
            (function.clone(), function.name().into(), blocks)
        });
        Launch {
            kernel: name.clone(),
            grid,
            block,
            registers: attributes.registers,
            shared_bytes: attributes.static_shared_bytes + dynamic as usize,
            blocks_per_sm: *blocks_per_sm,
        }
    }
}

impl Backlog {
    /// The records that have finished, and the number that were lost.
    fn resolve(&mut self, recorder: &Recorder, wait: bool) -> (Vec<Record>, u64) {
        let mut queue = recorder.queue.lock();
        let (new, mut records) = (mem::take(&mut queue.streams), mem::take(&mut queue.spans));
        drop(queue);
        self.streams.retain(|stream, (entries, _)| !entries.is_empty() || new.contains_key(stream));
        for (stream, stream_queue) in new {
            self.streams.entry(stream).or_default().0.extend(stream_queue.entries);
        }
        // Entered once, the context need not be pushed and popped around each call.
        let _current = recorder.context.make_current();
        let (mut kernels, mut spare, mut failed) = (KernelCache::default(), Vec::new(), 0);
        for (&stream, (entries, last_end)) in &mut self.streams {
            while let Some(entry) = entries.pop_front() {
                match self.clock.interval(&entry, wait) {
                    Ok(None) => {
                        entries.push_front(entry);
                        break;
                    }
                    Ok(Some([start, end])) if let Some(queued) = entry.untimed => {
                        let estimate = [queued, queued + end.saturating_sub(start)];
                        records.push(kernels.record(&entry, stream, estimate));
                    }
                    // Threads that share a stream interleave their events; count no time twice.
                    Ok(Some([start, end])) => {
                        let start = start.max(*last_end);
                        *last_end = end.max(start);
                        records.push(kernels.record(&entry, stream, [start, *last_end]));
                    }
                    Err(_) => failed += 1,
                }
                spare.extend(reusable(entry.events));
            }
        }
        let mut queue = recorder.queue.lock();
        queue.spare.append(&mut spare);
        queue.waiting -= records.len() + failed;
        (records, failed as u64 + mem::take(&mut queue.lost))
    }
}

impl Collector {
    pub(super) fn new(recorder: Arc<Recorder>, timeline: usize, sinks: Sinks) -> Arc<Self> {
        Arc::new(Self {
            driver: recorder.context.driver().clone(),
            stopped: AtomicBool::new(false),
            recorder: Mutex::new(Some(recorder)),
            backlog: Mutex::default(),
            sinks: Mutex::new(sinks),
            totals: Mutex::new(ReportBuilder::new(timeline)),
        })
    }

    fn with_recorder<R>(&self, work: impl FnOnce(&Recorder) -> R) -> Option<R> {
        self.recorder.lock().as_deref().map(work)
    }

    pub(super) fn start(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        let thread = thread::Builder::new().name("custrata-profiler".into());
        thread.spawn(move || this.run()).map(drop).map_err(|cause| {
            let message =
                format!("cannot start the profiler's thread ({cause}); raise the limit on threads");
            Error::new(ErrorKind::Io, message)
        })
    }

    fn run(&self) {
        self.with_recorder(|recorder| recorder.collector.set(thread::current()));
        while !self.stopped.load(Ordering::SeqCst) && self.driver.is_usable() {
            if self.with_recorder(|recorder| recorder.queue.lock().waiting) == Some(0) {
                thread::park();
            } else {
                thread::sleep(PERIOD);
                self.collect(&mut self.sinks.lock(), false);
            }
        }
    }

    fn collect(&self, sinks: &mut Sinks, wait: bool) {
        let resolved = delaying_exit(|| {
            let mut backlog = self.backlog.lock();
            let recorder = self.recorder.lock().clone()?;
            Some(backlog.resolve(&recorder, wait))
        });
        let Some((records, lost)) = resolved else { return };
        if !records.is_empty() {
            IN_SINK.set(true);
            *sinks = sinks.drain(..).filter_map(|sink| deliver(sink, &records)).collect();
            IN_SINK.set(false);
        }
        self.totals.lock().add(records, lost);
    }

    /// With `last`, this waits for the work, and drops the sinks.
    pub(super) fn report(&self, last: bool) -> Report {
        // In a forked child the locks may be held for ever.
        if !self.driver.is_usable() {
            return self
                .totals
                .try_lock()
                .map_or_else(|| ReportBuilder::new(0).report(), |t| t.report());
        }
        // A thread that is collecting may be waiting for the host function or sink that calls this.
        if !in_host_function() && !IN_SINK.get() {
            let mut sinks = self.sinks.lock();
            self.collect(&mut sinks, last);
            let finished = last.then(|| mem::take(&mut *sinks));
            drop((sinks, finished));
        }
        self.totals.lock().report()
    }

    /// Ends the recording. What is queued can still be collected.
    pub(super) fn stop(&self) {
        if !self.stopped.swap(true, Ordering::SeqCst) {
            self.with_recorder(|recorder| {
                recorder.context.detach_observer();
                recorder.queue.lock().stopped = true;
                recorder.wake();
            });
        }
    }

    /// The number of records whose work has not been seen to finish.
    pub(super) fn unfinished(&self) -> usize {
        self.with_recorder(|recorder| recorder.queue.lock().waiting).unwrap_or(0)
    }

    /// Releases every event, kernel and context.
    pub(super) fn close(&self) {
        let mut backlog = self.backlog.lock();
        *backlog = Backlog::default();
        self.recorder.lock().take();
    }
}
