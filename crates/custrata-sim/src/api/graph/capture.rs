//! Stream capture, and the calls that it forbids.

use std::collections::{BTreeSet, HashMap};
use std::ffi::c_uint;
use std::sync::Arc;

use custrata_sys::{
    CUevent, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUstreamUpdateCaptureDependencies_flags, Function,
};

use super::{Task, handles};
use crate::api::context::thread_id;
use crate::api::stream::Stream;
use crate::entry::Out;
use crate::handles::{RawHandle, opaque};
use crate::schedule::Work;
use crate::state::{Call, Status, require};

const GLOBAL: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL.0;
const RELAXED: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED.0;
const UNSUPPORTED: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
const INVALIDATED: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
const IMPLICIT: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;

#[derive(Default)]
pub(super) struct Captures {
    open: HashMap<u64, Capture>,
    /// Each capturing stream's position, by its queue id.
    streams: HashMap<u64, Position>,
    /// The events last recorded in a capture, which may have ended since.
    events: HashMap<RawHandle, Position>,
}

struct Capture {
    graph: RawHandle,
    origin: Stream,
    mode: u32,
    thread: u64,
    /// Whether a stream that synchronizes with the default stream takes part.
    blocks_default: bool,
    invalidated: bool,
}

/// A point in a capture.
#[derive(Clone)]
struct Position {
    capture: u64,
    /// The nodes that later work follows.
    frontier: Vec<RawHandle>,
}

impl Position {
    fn add(&mut self, nodes: Vec<RawHandle>) {
        let known = BTreeSet::from_iter(self.frontier.iter().copied());
        self.frontier.extend(nodes.into_iter().filter(|node| !known.contains(node)));
    }
}

impl Captures {
    /// Invalidates the captures that `affected` picks, and fails with `status` if there are any.
    fn invalidate(&mut self, status: CUresult, affected: impl Fn(u64, &Capture) -> bool) -> Status {
        let affected = self.open.iter_mut().filter(|(id, capture)| affected(**id, capture));
        if affected.map(|(_, capture)| capture.invalidated = true).count() > 0 {
            Err(status)
        } else {
            Ok(())
        }
    }

    /// Where a stream is, if it captures. Fails if the capture is invalidated.
    fn position(&mut self, stream: Stream) -> Status<Option<&mut Position>> {
        let position = self.streams.get_mut(&stream.queue);
        match position.as_ref().and_then(|position| self.open.get(&position.capture)) {
            Some(capture) if capture.invalidated => Err(INVALIDATED),
            _ => Ok(position),
        }
    }

    fn close(&mut self, id: u64) -> Option<Capture> {
        self.streams.retain(|_, position| position.capture != id);
        self.open.remove(&id)
    }

    pub(super) fn destroy_context(&mut self, context: u64) {
        self.open.retain(|_, capture| capture.origin.context != context);
        self.streams.retain(|_, position| self.open.contains_key(&position.capture));
    }
}

/// The calls that a thread's capture mode governs: those that may wait or change memory.
fn is_unsafe(function: Function) -> bool {
    use Function as F;
    matches!(
        function,
        F::cuMemAlloc
            | F::cuMemAllocPitch
            | F::cuMemAllocManaged
            | F::cuMemFree
            | F::cuMemHostAlloc
            | F::cuMemFreeHost
            | F::cuMemHostRegister
            | F::cuMemHostUnregister
            | F::cuArray3DCreate
            | F::cuArrayDestroy
            | F::cuModuleUnload
            | F::cuGraphInstantiateWithFlags
            | F::cuGraphExecDestroy
            | F::cuStreamQuery
            | F::cuStreamSynchronize
    )
}

impl Call<'_> {
    /// Runs before every call, and fails those that an open capture forbids on this thread.
    pub(crate) fn admit_during_captures(&mut self, function: Function) -> Status {
        if self.graphs.captures.open.is_empty() {
            return Ok(());
        }
        if matches!(function, Function::cuCtxSynchronize) {
            let context = self.current()?.id;
            return self.refuse_capturing_context(context);
        }
        if is_unsafe(function) { self.refuse_by_mode() } else { Ok(()) }
    }

    /// Invalidates the captures of the context with this id, for a call that concerns all its work.
    pub(crate) fn refuse_capturing_context(&mut self, context: u64) -> Status {
        self.graphs.captures.invalidate(UNSUPPORTED, |_, capture| capture.origin.context == context)
    }

    /// Invalidates the captures whose mode forbids a potentially unsafe call on this thread.
    fn refuse_by_mode(&mut self) -> Status {
        let (mode, thread) = (self.thread().capture_mode, thread_id());
        if mode == RELAXED {
            return Ok(());
        }
        self.graphs.captures.invalidate(UNSUPPORTED, |_, capture| match capture.thread == thread {
            true => capture.mode != RELAXED,
            false => capture.mode == GLOBAL && mode == GLOBAL,
        })
    }

    /// Refuses use of the legacy default stream while it would wait for a blocking stream that
    /// captures.
    fn refuse_implicit(&mut self, stream: Stream) -> Status {
        if self.graphs.captures.open.is_empty() || !self.is_legacy(stream) {
            return Ok(());
        }
        let affected = |_, c: &Capture| c.blocks_default && c.origin.context == stream.context;
        self.graphs.captures.invalidate(IMPLICIT, affected)
    }

    /// Invalidates the stream's capture, for a call that cannot be captured in any mode.
    pub(crate) fn refuse_capturing(&mut self, stream: Stream) -> Status {
        self.refuse_implicit(stream)?;
        let own = self.graphs.captures.streams.get(&stream.queue).map(|position| position.capture);
        self.graphs.captures.invalidate(UNSUPPORTED, |id, _| Some(id) == own)
    }

    /// Refuses a stream-ordered allocation or free in a capture, as memory nodes are not simulated.
    pub(crate) fn refuse_memory_node(&mut self, stream: Stream) -> Status {
        match self.graphs.captures.position(stream)? {
            Some(_) => Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
            None => self.refuse_by_mode(),
        }
    }

    pub(crate) fn is_captured(&self, event: CUevent) -> bool {
        let captures = &self.graphs.captures;
        captures.events.get(&event.addr()).is_some_and(|at| captures.open.contains_key(&at.capture))
    }

    /// Runs before every submission. Returns true if the work became a graph node.
    pub(crate) fn capture_work(
        &mut self,
        stream: Stream,
        label: &Arc<str>,
        work: &Work,
    ) -> Status<bool> {
        let task = || Task::new(label.clone(), work.clone());
        if let Some(tasks) = &mut self.graphs.intercepted {
            tasks.push(task());
            return Ok(true);
        }
        self.refuse_implicit(stream)?;
        let graphs = &mut self.graphs;
        let Some(position) = graphs.captures.position(stream)?.cloned() else { return Ok(false) };
        let graph = graphs.captures.open.get(&position.capture).map_or(0, |c| c.graph);
        let frontier = vec![graphs.add(graph, &position.frontier, task())?];
        graphs.captures.streams.insert(stream.queue, Position { frontier, ..position });
        Ok(true)
    }

    /// Runs before every event record. Returns true if the record was captured.
    pub(crate) fn capture_record(&mut self, event: CUevent, stream: Stream) -> Status<bool> {
        let captures = &mut self.graphs.captures;
        match captures.position(stream)?.cloned() {
            Some(position) => _ = captures.events.insert(event.addr(), position),
            None => _ = captures.events.remove(&event.addr()),
        }
        Ok(captures.events.contains_key(&event.addr()))
    }

    /// Runs before every wait for an event. Returns true if the wait was captured.
    pub(crate) fn capture_wait(&mut self, stream: Stream, event: CUevent) -> Status<bool> {
        let is_legacy = self.is_legacy(stream);
        let is_recorded = self.events.get(event.addr()).is_some_and(|event| event.is_recorded);
        let captures = &mut self.graphs.captures;
        let own = captures.position(stream)?.map(|position| position.capture);
        let Some(recorded) = captures.events.get(&event.addr()).cloned() else {
            let status = CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
            return captures
                .invalidate(status, |id, _| is_recorded && Some(id) == own)
                .map(|()| false);
        };
        let id = recorded.capture;
        require(captures.open.contains_key(&id))?;
        if is_legacy {
            captures.invalidate(IMPLICIT, |other, _| other == id)?;
        }
        if own.is_some_and(|own| own != id) {
            let status = CUresult::CUDA_ERROR_STREAM_CAPTURE_MERGE;
            captures.invalidate(status, |other, _| other == id || Some(other) == own)?;
        }
        captures
            .open
            .entry(id)
            .and_modify(|capture| capture.blocks_default |= stream.is_blocking());
        let joined = Position { capture: id, frontier: Vec::new() };
        captures.streams.entry(stream.queue).or_insert(joined).add(recorded.frontier);
        Ok(true)
    }

    /// Fails for an event that was last recorded in a capture, or else as the modes say.
    pub(crate) fn refuse_captured(&mut self, event: CUevent) -> Status {
        let captures = &mut self.graphs.captures;
        let Some(own) = captures.events.get(&event.addr()).map(|at| at.capture) else {
            return self.refuse_by_mode();
        };
        captures.invalidate(CUresult::CUDA_ERROR_CAPTURED_EVENT, |id, _| id == own)?;
        Err(CUresult::CUDA_ERROR_INVALID_VALUE)
    }

    /// Forgets a destroyed event, whose handle will be reused.
    pub(crate) fn forget_captured(&mut self, event: CUevent) {
        self.graphs.captures.events.remove(&event.addr());
    }

    /// Forgets a destroyed stream, and discards any capture that the stream began.
    pub(crate) fn forget_capturing(&mut self, stream: Stream) {
        let captures = &mut self.graphs.captures;
        if let Some(position) = captures.streams.remove(&stream.queue)
            && captures.open.get(&position.capture).is_some_and(|c| c.origin.queue == stream.queue)
            && let Some(capture) = captures.close(position.capture)
        {
            self.graphs.destroy(capture.graph);
        }
    }

    pub(crate) fn cuStreamBeginCapture(
        &mut self,
        stream: CUstream,
        mode: CUstreamCaptureMode,
    ) -> Status {
        let origin = self.stream(stream)?;
        require(mode.0 <= RELAXED)?;
        if self.is_legacy(origin) {
            return Err(UNSUPPORTED);
        }
        if self.graphs.captures.streams.contains_key(&origin.queue) {
            return Err(CUresult::CUDA_ERROR_ILLEGAL_STATE);
        }
        let (id, graph) = (self.next_id(), self.new_template(Some(origin.context)));
        let (thread, blocks_default) = (thread_id(), origin.is_blocking());
        let capture =
            Capture { graph, origin, mode: mode.0, thread, blocks_default, invalidated: false };
        self.graphs.captures.open.insert(id, capture);
        let start = Position { capture: id, frontier: Vec::new() };
        self.graphs.captures.streams.insert(origin.queue, start);
        Ok(())
    }

    pub(crate) fn cuStreamEndCapture(&mut self, stream: CUstream, out: Out<CUgraph>) -> Status {
        let stream = self.stream(stream)?;
        out.set(opaque(0))?;
        let (graphs, illegal) = (&mut self.graphs, CUresult::CUDA_ERROR_ILLEGAL_STATE);
        let end = graphs.captures.streams.get(&stream.queue).cloned().ok_or(illegal)?;
        let status = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
        graphs
            .captures
            .invalidate(status, |id, c| id == end.capture && c.origin.queue != stream.queue)?;
        let members = graphs.captures.streams.values().filter(|at| at.capture == end.capture);
        let leaves: Vec<_> = members.flat_map(|at| at.frontier.clone()).collect();
        let capture = graphs.captures.close(end.capture).ok_or(illegal)?;

        let nodes = &graphs.templates.get(capture.graph).ok_or(illegal)?.nodes;
        let (mut joined, mut unvisited) =
            (BTreeSet::new(), graphs.indices(capture.graph, &end.frontier)?);
        while let Some(index) = unvisited.pop() {
            if joined.insert(nodes[index].handle) {
                unvisited.extend(&nodes[index].dependencies);
            }
        }
        let failure = if capture.mode != RELAXED && capture.thread != thread_id() {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD
        } else if capture.invalidated {
            INVALIDATED
        } else if !leaves.iter().all(|node| joined.contains(node)) {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED
        } else {
            return out.set(opaque(capture.graph));
        };
        graphs.destroy(capture.graph);
        Err(failure)
    }

    pub(crate) fn cuStreamIsCapturing(
        &mut self,
        stream: CUstream,
        status: Out<CUstreamCaptureStatus>,
    ) -> Status {
        use CUstreamCaptureStatus as S;
        let stream = self.stream(stream)?;
        let blocks = |c: &Capture| c.blocks_default && c.origin.context == stream.context;
        if self.is_legacy(stream) && self.graphs.captures.open.values().any(blocks) {
            return Err(IMPLICIT);
        }
        status.set(match self.graphs.captures.position(stream) {
            Ok(None) => S::CU_STREAM_CAPTURE_STATUS_NONE,
            Ok(Some(_)) => S::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            Err(_) => S::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        })
    }

    pub(crate) fn cuStreamGetCaptureInfo(
        &mut self,
        stream: CUstream,
        status: Out<CUstreamCaptureStatus>,
        id: Out<u64>,
        graph: Out<CUgraph>,
        nodes: Out<*const CUgraphNode>,
        len: Out<usize>,
    ) -> Status {
        self.cuStreamIsCapturing(stream, status)?;
        let stream = self.stream(stream)?;
        let captures = &mut self.graphs.captures;
        let Ok(Some(position)) = captures.position(stream) else { return Ok(()) };
        let capture = position.capture;
        // As with the real driver, the list lasts until the next call on the stream.
        nodes.set_if_wanted(position.frontier.as_ptr().cast());
        len.set_if_wanted(position.frontier.len());
        id.set_if_wanted(capture);
        graph.set_if_wanted(opaque(captures.open.get(&capture).map_or(0, |c| c.graph)));
        Ok(())
    }

    pub(crate) unsafe fn cuStreamUpdateCaptureDependencies(
        &mut self,
        stream: CUstream,
        nodes: *mut CUgraphNode,
        len: usize,
        flags: c_uint,
    ) -> Status {
        let set = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES.0;
        let stream = self.stream(stream)?;
        require(flags <= set)?;
        // SAFETY: the caller gives that many nodes.
        let nodes = unsafe { handles(nodes, len) }?;
        let graphs = &mut self.graphs;
        let position = graphs.captures.position(stream)?.cloned();
        let mut position = position.ok_or(CUresult::CUDA_ERROR_ILLEGAL_STATE)?;
        graphs
            .indices(graphs.captures.open.get(&position.capture).map_or(0, |c| c.graph), &nodes)?;
        if flags == set {
            position.frontier.clear();
        }
        position.add(nodes);
        graphs.captures.streams.insert(stream.queue, position);
        Ok(())
    }
}
