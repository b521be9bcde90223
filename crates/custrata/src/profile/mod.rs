//! A profiler for launches, copies, storage moves and fences, which never waits for the work.
//!
//! ```
//! # let driver = custrata_sim::Simulator::new().driver();
//! # let context = custrata::Device::new(&driver, 0)?.primary_context()?;
//! use custrata::profile::Profiler;
//!
//! let profiler = Profiler::start(&context)?;
//! context.new_stream()?.upload(&[1.0_f32; 256])?;
//! let report = profiler.finish();
//! assert_eq!(report.row("copy host to device").map(|row| row.bytes), Some(1024));
//! println!("{report}");
//! # Ok::<(), custrata::Error>(())
//! ```

mod collector;
mod label;
mod nvtx;
mod record;
mod recorder;
mod report;
mod sampling;
mod session;
mod trace;

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::Pending;

use self::collector::Collector;
pub use self::label::labelled;
use self::nvtx::Nvtx;
pub use self::record::{Category, Launch, Record, Sink, Track};
use self::recorder::Recorder;
pub use self::report::{Report, Row};
pub(crate) use self::session::{Outputs, Session};
use crate::storage::{Move, Storage, Tier};
use crate::{Context, Error, ErrorKind, Result};

const DEFAULT_TIMELINE: usize = 100_000;

/// Records what a context does, until it is finished or dropped. A context has at most one.
#[must_use = "it records only while it lives"]
pub struct Profiler {
    context: Context,
    collector: Arc<Collector>,
}

/// The settings of a [`Profiler`].
#[must_use]
pub struct ProfilerBuilder {
    context: Context,
    timeline: usize,
    time_every: u32,
    nvtx: bool,
    sinks: Vec<Box<dyn Sink>>,
}

impl ProfilerBuilder {
    /// How many of the latest records the timeline keeps. The default is 100,000.
    pub fn timeline_limit(self, records: usize) -> Self {
        Self { timeline: records, ..self }
    }

    /// Times only the first of every so many launches with one stream, label, kernel and shape,
    /// which makes profiling short kernels cheaper. The others are still counted, with the timed
    /// launch's duration, but are left out of the timeline. The default is 1, which times all.
    pub fn time_every(self, launches: u32) -> Self {
        Self { time_every: launches, ..self }
    }

    /// Whether to put an NVTX range around each call. The library is loaded at the start.
    pub fn nvtx(self, on: bool) -> Self {
        Self { nvtx: on, ..self }
    }

    /// Adds a sink, which is given every record.
    pub fn sink(mut self, sink: impl Sink) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    /// Starts recording.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] if the context has a profiler, and [`ErrorKind::NotFound`] if NVTX is
    /// asked for and its library is missing.
    pub fn start(self) -> Result<Profiler> {
        let Self { context, timeline, time_every, nvtx, sinks } = self;
        if time_every == 0 {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "time_every is 0; 1 times every launch",
            ));
        }
        // Refuses a forked child and a host function before any lock is taken.
        context.call(|_| Ok(()))?;
        let recorder =
            Arc::new(Recorder::new(&context, time_every, nvtx.then(Nvtx::load).transpose()?));
        if !context.attach_observer(recorder.clone()) {
            let message = format!("{context:?} has a profiler already; finish that one first");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let profiler = Profiler { context, collector: Collector::new(recorder, timeline, sinks) };
        profiler.collector.start()?;
        Ok(profiler)
    }
}

impl Profiler {
    /// Starts from the defaults.
    pub fn builder(context: &Context) -> ProfilerBuilder {
        let context = context.clone();
        ProfilerBuilder {
            context,
            timeline: DEFAULT_TIMELINE,
            time_every: 1,
            nvtx: false,
            sinks: Vec::new(),
        }
    }

    /// Starts recording, with the default settings.
    pub fn start(context: &Context) -> Result<Self> {
        Self::builder(context).start()
    }

    /// The context that is recorded.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Also records the moves of a storage manager that was built by hand. A
    /// [`Runtime`](crate::Runtime)'s storage needs no such call.
    pub fn watch(&self, storage: &Storage) {
        watch_storage(&self.context, storage);
    }

    /// Reports the work that has finished so far, without waiting for the rest.
    pub fn report(&self) -> Report {
        self.collector.report(false)
    }

    /// Stops recording, waits for the work that was timed, drops the sinks, and reports.
    pub fn finish(self) -> Report {
        if self.context.driver().is_usable() {
            self.collector.stop();
        }
        self.collector.report(true)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        if self.context.driver().is_usable() {
            self.collector.stop();
            let collector = self.collector.clone();
            self.context.device().cleanup().defer(Pending::new(), move || collector.close());
        }
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Profiler({:?})", self.context)
    }
}

impl fmt::Debug for ProfilerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProfilerBuilder({:?})", self.context)
    }
}

/// Runs `wait`, and shows it to the context's profiler if there is one.
pub(crate) fn fence<R>(context: &Context, name: &str, wait: impl FnOnce() -> R) -> R {
    let _span = Recorder::of(context).map(|recorder| recorder.span(name, Category::Fence, 0));
    wait()
}

/// Shows the moves of `storage` to whichever profiler the context has at the time.
pub(crate) fn watch_storage(context: &Context, storage: &Storage) {
    let context = context.clone();
    storage.set_observer(Some(Arc::new(move |moved| match Recorder::of(&context) {
        Some(recorder) => Box::new(recorder.span(&name_of(moved), Category::Move, moved.bytes)),
        None => Box::new(()),
    })));
}

fn name_of(&Move { from, to, .. }: &Move<'_>) -> String {
    let depth =
        |tier| [Tier::Device, Tier::Pinned, Tier::Host].iter().take_while(|&&t| t != tier).count();
    match from {
        Some(from) if depth(from) < depth(to) => format!("spill {from} to {to}"),
        Some(from) => format!("fetch {from} to {to}"),
        None => format!("build in {to}"),
    }
}
