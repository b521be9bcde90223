//! Streams, and submitting work to them.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_ulonglong};
use std::sync::Arc;

use custrata_sys::{CUcontext, CUresult, CUstream, CUstream_flags};

use crate::api::context::thread_id;
use crate::clock::VectorClock;
use crate::entry::Out;
use crate::handles::opaque;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

const NON_BLOCKING: c_uint = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
/// The handles of the two default streams. A null handle means the one in [`NULL_STREAM`].
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
/// The most and the least urgent stream priority.
pub(crate) const PRIORITIES: (c_int, c_int) = (-5, 0);

thread_local!(static NULL_STREAM: Cell<usize> = const { Cell::new(LEGACY) });

/// Runs driver calls as the `_ptsz` and `_ptds` variants do: the null stream is the thread's own.
pub fn with_per_thread_stream<R>(calls: impl FnOnce() -> R) -> R {
    let outer = NULL_STREAM.replace(PER_THREAD);
    let outcome = calls();
    NULL_STREAM.set(outer);
    outcome
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    pub(crate) queue: u64,
    /// The id of the context.
    pub(crate) context: u64,
    pub(crate) flags: c_uint,
    pub(crate) priority: c_int,
}

impl Stream {
    pub(crate) fn non_blocking(queue: u64, context: u64) -> Self {
        Self { queue, context, flags: NON_BLOCKING, priority: 0 }
    }

    /// Whether this stream and the legacy default stream wait for each other.
    pub(crate) fn is_blocking(self) -> bool {
        self.flags != NON_BLOCKING
    }
}

impl Call<'_> {
    /// Looks a stream up. Fails if its context has faulted.
    pub(crate) fn stream(&mut self, handle: CUstream) -> Status<Stream> {
        let named = if handle.is_null() { NULL_STREAM.get() } else { handle.addr() };
        if named == LEGACY || named == PER_THREAD {
            let (context, legacy) = self.current().map(|c| (c.id, c.default_queue))?;
            let queue = if named == LEGACY { legacy } else { self.thread_queue()? };
            return Ok(Stream { queue, context, flags: 0, priority: 0 });
        }
        let stream =
            self.streams.get(handle.addr()).copied().ok_or_else(|| self.stale("a stream"))?;
        self.check_fault(stream.context)?;
        Ok(stream)
    }

    fn thread_queue(&mut self) -> Status<u64> {
        let context = self.current()?;
        if let Some(&queue) = context.thread_queues.get(&thread_id()) {
            return Ok(queue);
        }
        let context = context.id;
        let queue = self.open_queue(context);
        self.current()?.thread_queues.insert(thread_id(), queue);
        Ok(queue)
    }

    pub(crate) fn is_legacy(&self, stream: Stream) -> bool {
        self.context_by_id(stream.context).is_some_and(|c| c.default_queue == stream.queue)
    }

    /// As [`Call::stream`], for a submission, which needs the stream's context to be current.
    pub(crate) fn current_stream(&mut self, handle: CUstream) -> Status<Stream> {
        let stream = self.stream(handle)?;
        self.require_current(stream.context, "a stream")?;
        Ok(stream)
    }

    /// All that the stream's next operation would wait for. The default stream and blocking streams
    /// wait for each other.
    pub(crate) fn end_of_stream(&mut self, stream: Stream) -> VectorClock {
        let context = self.context_by_id(stream.context);
        let default = context.map_or(0, |context| context.default_queue);
        let mut queues = vec![stream.queue];
        if stream.queue == default {
            let siblings = self.streams.iter().filter(|(_, other)| other.context == stream.context);
            queues.extend(siblings.filter(|(_, s)| s.is_blocking()).map(|(_, s)| s.queue));
            queues.extend(context.iter().flat_map(|context| context.thread_queues.values()));
        } else if stream.is_blocking() {
            queues.push(default);
        }
        self.schedule.end_of(queues)
    }

    /// Queues work under this call's name, and returns the point at which it is done.
    pub(crate) fn submit(&mut self, stream: Stream, work: Work) -> Status<VectorClock> {
        self.submit_as(stream, self.name.into(), work)
    }

    pub(crate) fn submit_as(
        &mut self,
        stream: Stream,
        label: Arc<str>,
        work: Work,
    ) -> Status<VectorClock> {
        if self.capture_work(stream, &label, &work)? {
            return Ok(VectorClock::default());
        }
        let before = self.end_of_stream(stream);
        self.add_dependency(stream.queue, &before);
        let is_host_function = matches!(work, Work::Host(_));
        let done = self.enqueue(stream.queue, label, work);
        if is_host_function {
            self.start_host_thread(stream.queue)?;
        }
        self.wait_for_queue_capacity(stream.queue);
        Ok(done)
    }

    pub(crate) fn cuStreamCreate(&mut self, out: Out<CUstream>, flags: c_uint) -> Status {
        self.cuStreamCreateWithPriority(out, flags, 0)
    }

    pub(crate) fn cuStreamCreateWithPriority(
        &mut self,
        out: Out<CUstream>,
        flags: c_uint,
        priority: c_int,
    ) -> Status {
        let context = self.current()?.id;
        require(flags & !NON_BLOCKING == 0)?;
        out.set(opaque(0))?;
        let priority = priority.clamp(PRIORITIES.0, PRIORITIES.1);
        let queue = self.open_queue(context);
        out.set(opaque(self.streams.insert(Stream { queue, context, flags, priority })))
    }

    pub(crate) fn cuStreamDestroy(&mut self, handle: CUstream) -> Status {
        let stream = self.streams.remove(handle.addr()).ok_or_else(|| self.stale("a stream"))?;
        self.forget_capturing(stream);
        if stream.is_blocking() {
            // The default stream still has to wait for the work left behind.
            let end = self.end_of_stream(stream);
            let default = self.context_by_id(stream.context).map_or(0, |c| c.default_queue);
            self.add_dependency(default, &end);
        }
        self.schedule.close(stream.queue);
        self.check_fault(stream.context)
    }

    pub(crate) fn cuStreamQuery(&mut self, handle: CUstream) -> Status {
        let stream = self.stream(handle)?;
        self.refuse_capturing(stream)?;
        let end = self.end_of_stream(stream);
        self.query(&end, stream.context)
    }

    pub(crate) fn query(&mut self, clock: &VectorClock, context: u64) -> Status {
        let done = self.poll(clock);
        self.check_fault(context)?;
        if done { Ok(()) } else { Err(CUresult::CUDA_ERROR_NOT_READY) }
    }

    pub(crate) fn cuStreamSynchronize(&mut self, handle: CUstream) -> Status {
        let stream = self.stream(handle)?;
        self.refuse_capturing(stream)?;
        let end = self.end_of_stream(stream);
        self.wait_for(&end);
        self.check_fault(stream.context)
    }

    pub(crate) fn cuStreamGetFlags(&mut self, handle: CUstream, flags: Out<c_uint>) -> Status {
        flags.set(self.stream(handle)?.flags)
    }

    pub(crate) fn cuStreamGetPriority(&mut self, handle: CUstream, priority: Out<c_int>) -> Status {
        priority.set(self.stream(handle)?.priority)
    }

    pub(crate) fn cuStreamGetId(&mut self, handle: CUstream, id: Out<c_ulonglong>) -> Status {
        id.set(self.stream(handle)?.queue)
    }

    pub(crate) fn cuStreamGetCtx(&mut self, handle: CUstream, out: Out<CUcontext>) -> Status {
        let stream = self.stream(handle)?;
        let owner = self.contexts.iter().find(|(_, context)| context.id == stream.context);
        let found = self.green.context_of(stream).or(owner.map(|(handle, _)| handle));
        out.set(opaque(found.unwrap_or(0)))
    }

    pub(crate) fn cuCtxGetStreamPriorityRange(
        &mut self,
        least: Out<c_int>,
        most: Out<c_int>,
    ) -> Status {
        self.current()?;
        most.set_if_wanted(PRIORITIES.0);
        least.set_if_wanted(PRIORITIES.1);
        Ok(())
    }
}
