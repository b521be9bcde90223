//! What the profiler knows of one piece of work.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// One finished launch, copy, move or fence.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Record {
    /// The [caller's label](super::labelled), else the name of the kernel, the fence or the sort
    /// of copy.
    pub name: Arc<str>,
    /// What sort of work it was.
    pub category: Category,
    /// Where it ran.
    pub track: Track,
    /// When the work began, counted from the profiler's start.
    #[cfg_attr(feature = "serde", serde(rename = "start_seconds", serialize_with = "seconds"))]
    pub start: Duration,
    /// GPU time on a stream, and host time on a thread.
    #[cfg_attr(feature = "serde", serde(rename = "duration_seconds", serialize_with = "seconds"))]
    pub duration: Duration,
    /// False for a launch that was [passed over](super::ProfilerBuilder::time_every): it has the
    /// duration of the last timed launch of its kind, and starts when it was queued.
    pub timed: bool,
    /// What a copy, a fill or a move wrote; otherwise 0.
    pub bytes: usize,
    /// For a launch, its shape.
    pub launch: Option<Launch>,
}

#[cfg(feature = "serde")]
pub(super) fn seconds<S: serde::Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(time.as_secs_f64())
}

/// The sorts of [`Record`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Category {
    /// A kernel.
    Launch,
    /// A whole graph.
    Replay,
    /// A copy on a stream.
    Copy,
    /// A fill by the driver.
    Fill,
    /// A thread's part in moving stored objects between tiers.
    Move,
    /// A thread's wait in a named fence.
    Fence,
}

impl Category {
    /// Whether its times are the GPU's, rather than a host thread's.
    pub fn is_on_gpu(self) -> bool {
        !matches!(self, Self::Move | Self::Fence)
    }
}

impl fmt::Display for Category {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Launch => "launch",
            Self::Replay => "replay",
            Self::Copy => "copy",
            Self::Fill => "fill",
            Self::Move => "move",
            Self::Fence => "fence",
        })
    }
}

/// A track of the timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Track {
    /// The stream with this [id](crate::Stream::id).
    Stream(u64),
    /// A host thread, numbered by the profiler.
    Thread(u64),
}

/// A launch's shape, and what it takes of an SM.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Launch {
    /// The kernel's own name.
    pub kernel: Arc<str>,
    /// The grid's extents, in blocks.
    pub grid: [u32; 3],
    /// The threads of each block.
    pub block: [u32; 3],
    /// The registers of each thread.
    pub registers: u32,
    /// The shared memory of each block, static and dynamic together.
    pub shared_bytes: usize,
    /// How many such blocks one SM runs at once.
    pub blocks_per_sm: u32,
}

/// Takes a profiler's records. Any `FnMut(&Record)` is a sink.
///
/// A sink runs on the profiler's thread, or on a thread that asks for a report. It may call CUDA.
/// A report that it asks for covers only the earlier batches. A sink that panics is removed.
pub trait Sink: Send + 'static {
    /// Called once for each record; for one stream, in the order of the work.
    fn record(&mut self, record: &Record);

    /// Called after each batch of records.
    fn flush(&mut self) {}
}

impl<F: FnMut(&Record) + Send + 'static> Sink for F {
    fn record(&mut self, record: &Record) {
        self(record);
    }
}
