//! Stream capture.
//!
//! A whole capture is made on one private driver stream. The streams that the closure sees are
//! *branches*, which all submit to that stream. Before each submission, we set the nodes that it
//! depends on. So a capture records no event, has no false dependency, and cannot be left unjoined.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::{ptr, slice};

use custrata_sys::{
    CUstreamCaptureMode, CUstreamCaptureStatus, CUstreamUpdateCaptureDependencies_flags, CallError,
};

use super::handles::Template;
use super::plan::{Nodes, Plan};
use super::temporaries::TemporariesAllocator;
use super::{Graph, GraphSource, Recording, ended};
use crate::base::handle::Raw;
use crate::base::sync::{Mutex, MutexGuard};
use crate::base::thread_role::forbid_in_host_function;
use crate::core::context::Activity;
use crate::core::stream::{Capture, RawWork};
use crate::core::tracking::{CaptureStatus, Pending, Point, Timeline, Use};
use crate::{Error, ErrorKind, Result, Stream};

/// A capture, as its branches share it.
struct StreamCapture {
    driver_stream: Stream,
    /// The stream that was asked to capture. Holding it keeps the branches' allocator usable.
    origin: Stream,
    temporaries: Option<Arc<TemporariesAllocator>>,
    /// `None` once the capture has ended.
    state: Mutex<Option<CaptureState>>,
    /// The thread that holds `state` while foreign code runs, and so may not ask for it again.
    submitter: Mutex<Option<ThreadId>>,
    status: Arc<CaptureStatus>,
}

struct CaptureState {
    plan: Plan,
    /// The branches, by the id of their timelines.
    branches: HashMap<u64, Branch>,
    /// Work outside the capture that a branch was told to wait for.
    prerequisites: Pending,
    /// The nodes that the driver stream's next node would depend on.
    frontier: Nodes,
}

struct Branch {
    timeline: Arc<Timeline>,
    /// The branch's steps in the plan, each after its count on the timeline, in rising order.
    steps: Vec<(u64, usize)>,
}

impl CaptureState {
    /// The last step at or before a count of a branch.
    fn step_at(&self, timeline: &Timeline, count: u64) -> Option<usize> {
        let steps = &self.branches.get(&timeline.id())?.steps;
        steps[..steps.partition_point(|&(at, _)| at <= count)].last().map(|&(_, step)| step)
    }

    fn append(&mut self, timeline: &Timeline, step: usize) {
        if let Some(branch) = self.branches.get_mut(&timeline.id()) {
            branch.steps.push((timeline.count(), step));
        }
    }
}

fn not_allowed(message: &str) -> Error {
    Error::new(ErrorKind::NotAllowed, message)
}

impl Capture for StreamCapture {
    fn origin(&self) -> &Stream {
        &self.origin
    }

    fn new_branch(self: Arc<Self>) -> Result<Stream> {
        let mut state = self.lock()?;
        let state = state.as_mut().ok_or_else(ended)?;
        let timeline = Timeline::in_capture(self.driver_stream.timeline(), self.status.clone());
        let branch = Branch { timeline: timeline.clone(), steps: Vec::new() };
        state.branches.insert(timeline.id(), branch);
        Ok(Stream::in_capture(timeline, Some(self.clone())))
    }

    fn wait_for(&self, branch: &Timeline, point: &Point) -> Result<()> {
        let mut state = self.lock()?;
        let state = state.as_mut().ok_or_else(ended)?;
        match point.timeline() {
            other if !other.is_captured() => state.prerequisites.add(point.clone()),
            other if other.is_branch_of(&self.status) => {
                let own = state.step_at(branch, u64::MAX);
                let both = own.into_iter().chain(state.step_at(point.timeline(), point.count()));
                let after = state.plan.order(&Vec::from_iter(both), &[]);
                let step = state.plan.push(after, Nodes::new(), &[]);
                state.append(branch, step);
            }
            _ => return Err(not_allowed("a capture cannot wait for another; make them one")),
        }
        Ok(())
    }

    fn submit(&self, branch: &Timeline, uses: &[Use<'_>], work: &mut RawWork<'_>) -> Result<()> {
        let mut state = self.lock()?;
        let state = state.as_mut().ok_or_else(ended)?;
        self.status.check()?;

        let block_of = |used: &Use<'_>| self.temporaries.as_ref()?.block_of(used.resource);
        let blocks: Vec<_> = uses.iter().map(block_of).collect();
        let uses: Vec<_> = (uses.iter().zip(&blocks))
            .map(|(used, block)| Use { resource: block.as_ref().unwrap_or(used.resource), ..*used })
            .collect();
        let after = state.plan.order(state.step_at(branch, u64::MAX).as_slice(), &uses);

        *self.submitter.lock() = Some(thread::current().id());
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.extend(&mut state.frontier, state.plan.nodes(&after), work)
        }));
        *self.submitter.lock() = None;
        // Work that failed may have been captured in part.
        let outcome = outcome.unwrap_or_else(|panic| {
            self.status
                .fail(not_allowed("a submission panicked during the capture; capture again"));
            resume_unwind(panic)
        });
        outcome.map_err(|error| self.status.fail(explain(branch.context().failure(error))))?;
        let step = state.plan.push(after, state.frontier.clone(), &uses);
        state.append(branch, step);
        Ok(())
    }
}

impl StreamCapture {
    fn lock(&self) -> Result<MutexGuard<'_, Option<CaptureState>>> {
        if *self.submitter.lock() == Some(thread::current().id()) {
            let message = "a capture's streams cannot be used within `with_raw`; use them after it";
            return Err(not_allowed(message));
        }
        Ok(self.state.lock())
    }

    /// Captures `work` after the nodes `after`, and leaves its last nodes in `frontier`.
    fn extend(
        &self,
        frontier: &mut Nodes,
        mut after: Nodes,
        work: &mut RawWork<'_>,
    ) -> Result<(), CallError> {
        let (driver, driver_stream) =
            (self.driver_stream.context().driver(), self.driver_stream.timeline().raw());
        if after != *frontier {
            let set = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
            let (nodes, len) = (after.as_mut_ptr().cast(), after.len());
            // SAFETY: the stream is alive, and the nodes, as bare handles, are of its capture.
            unsafe { driver.cuStreamUpdateCaptureDependencies(driver_stream, nodes, len, set.0) }?;
        }
        work(driver, driver_stream)?;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut nodes, mut len) = (ptr::null(), 0);
        // SAFETY: the stream is alive, and each pointer is null or to a live local.
        unsafe {
            let (id, graph) = (ptr::null_mut(), ptr::null_mut());
            driver.cuStreamGetCaptureInfo(
                driver_stream,
                &mut status,
                id,
                graph,
                &mut nodes,
                &mut len,
            )
        }?;
        frontier.clear();
        if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE && len > 0 {
            // SAFETY: the driver's list is valid until the next call on the stream.
            let nodes = unsafe { slice::from_raw_parts(nodes, len) };
            frontier.extend(nodes.iter().copied().map(Raw::new));
        }
        Ok(())
    }

    fn end_in_driver(&self) -> Result<Template> {
        let (context, mut raw) = (self.driver_stream.context(), ptr::null_mut());
        // SAFETY: the stream is alive, and the pointer is to a live local.
        context.call(|d| unsafe {
            d.cuStreamEndCapture(self.driver_stream.timeline().raw(), &raw mut raw)
        })?;
        // SAFETY: the graph is new, and ours.
        Ok(unsafe { Template::new(context, raw) })
    }

    /// Ends the capture, whatever has gone wrong.
    fn end(&self) -> Result<Recording> {
        let state = self.state.lock().take().ok_or_else(ended)?;
        state.branches.values().for_each(|branch| branch.timeline.end_capture());
        // A capture left open would keep its context from being synchronized.
        let template = self.end_in_driver().or_else(|first| self.end_in_driver().or(Err(first)));
        let returned = self.temporaries.as_ref().map_or(Ok(()), |temporaries| temporaries.close());
        if let Err(error) = self.status.check().and(returned) {
            template.into_iter().for_each(Template::destroy);
            return Err(error);
        }
        let CaptureState { plan, prerequisites, .. } = state;
        Ok(Recording { template: template.map_err(explain)?, plan, prerequisites })
    }
}

/// Says what the driver's errors of capture mean.
fn explain(error: Error) -> Error {
    #[derive(Debug, thiserror::Error)]
    #[error(
        "the capture met a call that a graph cannot hold, such as a wait on the host; make it \
         before or after the capture ({0})"
    )]
    struct Uncapturable(#[source] Error);

    match error.is_due_to_capture() {
        true => Error::new(ErrorKind::NotAllowed, Uncapturable(error)),
        false => error,
    }
}

impl GraphSource {
    /// Runs `work` on a new capture.
    pub(super) fn record(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Recording> {
        self.stream.forbid_in_capture("another capture", "run its closure on this stream")?;
        let context = self.stream.context();
        let driver_stream = self.stream.new_sibling()?;
        let _open = Activity::capture(context);
        // No other mode lets the closure allocate, and leaves other threads and libraries alone.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let raw = driver_stream.timeline().raw();
        // SAFETY: the stream is alive.
        context.call(|driver| unsafe { driver.cuStreamBeginCapture(raw, mode) })?;
        let capture = Arc::new(StreamCapture {
            driver_stream,
            origin: self.stream.clone(),
            temporaries: self.temporaries.clone().map(TemporariesAllocator::new),
            state: Mutex::new(Some(CaptureState {
                plan: Plan::new(),
                branches: HashMap::new(),
                prerequisites: Pending::new(),
                frontier: Nodes::new(),
            })),
            submitter: Mutex::new(None),
            status: Arc::default(),
        });
        let allocator = match &capture.temporaries {
            Some(temporaries) => temporaries.clone(),
            None => self.stream.allocator().clone(),
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            work(&capture.clone().new_branch()?.with_allocator(allocator))
        }));
        let recording = capture.end();
        match outcome.unwrap_or_else(|panic| resume_unwind(panic)) {
            Ok(()) => recording,
            Err(error) => {
                recording.into_iter().for_each(|unused| unused.template.destroy());
                Err(error)
            }
        }
    }
}

impl Stream {
    /// Records the work that the closure submits as a [`Graph`], and runs none of it.
    ///
    /// The closure gets a private stream with this one's allocator. Work is ordered as it is
    /// outside a capture: by stream, by [`join`](Self::join), and by the buffers that it uses.
    /// What the closure allocates and uses stays with the graph, even if it is dropped; see
    /// [`Temporaries`](crate::Temporaries) for reusing it. A launch's safety conditions have to
    /// hold at every replay.
    ///
    /// # Errors
    /// The closure's. [`NotAllowed`](ErrorKind::NotAllowed) if the host waited for a stream of
    /// the capture, even if the closure ignored that error.
    pub fn capture(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        GraphSource { stream: self.clone(), temporaries: None }.capture(work)
    }

    /// A new stream with this one's allocator, priority and SMs, whose work runs after this
    /// stream's work so far. In a capture it is another branch of the graph, which need not be
    /// joined.
    pub fn fork(&self) -> Result<Stream> {
        let fork = match self.open_capture() {
            Some(capture) => capture.clone().new_branch()?,
            None => self.new_sibling()?,
        };
        fork.join(self)?;
        Ok(fork.with_allocator(self.allocator().clone()))
    }

    /// Makes later work wait for all of `other`'s so far. Buffers need no join: their uses are
    /// ordered automatically.
    pub fn join(&self, other: &Stream) -> Result<()> {
        forbid_in_host_function()?;
        self.wait_for_pending(&other.now().into())
    }
}
