//! Events.

mod interprocess;

use std::ffi::c_uint;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use custrata_sys::{CUcontext, CUevent, CUevent_flags, CUresult, CUstream};
use parking_lot::MutexGuard;

use crate::api::stream::Stream;
use crate::clock::VectorClock;
use crate::entry::Out;
use crate::handles::opaque;
use crate::memory::Segment;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

const NO_TIMING: c_uint = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
const INTERPROCESS: c_uint = CUevent_flags::CU_EVENT_INTERPROCESS.0;
const ALL_FLAGS: c_uint = CUevent_flags::CU_EVENT_BLOCKING_SYNC.0 | NO_TIMING | INTERPROCESS;

#[derive(Clone, Debug, Default)]
pub(crate) struct Event {
    /// The id of the context.
    pub(crate) context: u64,
    pub(crate) flags: c_uint,
    /// Whether it has been recorded outside a capture.
    pub(crate) is_recorded: bool,
    /// Empty, and so done, until the event is recorded.
    pub(crate) clock: VectorClock,
    /// When the last record ran, if the event is recorded and timed.
    time: Option<Arc<OnceLock<Instant>>>,
    /// What an interprocess event shares.
    segment: Option<Arc<Segment>>,
}

impl Call<'_> {
    pub(crate) fn event(&mut self, handle: CUevent) -> Status<Event> {
        let event =
            self.events.get(handle.addr()).cloned().ok_or_else(|| self.stale("an event"))?;
        self.check_fault(event.context)?;
        Ok(event)
    }

    pub(crate) fn cuEventCreate(&mut self, out: Out<CUevent>, flags: c_uint) -> Status {
        let context = self.current()?.id;
        require(flags & !ALL_FLAGS == 0 && flags & (INTERPROCESS | NO_TIMING) != INTERPROCESS)?;
        out.set(opaque(0))?;
        let segment = (flags & INTERPROCESS != 0).then(|| self.event_segment()).transpose()?;
        out.set(opaque(self.events.insert(Event { context, flags, segment, ..Event::default() })))
    }

    pub(crate) fn cuEventDestroy(&mut self, handle: CUevent) -> Status {
        self.forget_captured(handle);
        let event = self.events.remove(handle.addr()).ok_or_else(|| self.stale("an event"))?;
        self.check_fault(event.context)
    }

    pub(crate) fn cuEventRecord(&mut self, handle: CUevent, stream: CUstream) -> Status {
        let stream = self.current_stream(stream)?;
        let event = self.event(handle)?;
        self.require_current(event.context, "an event")?;
        self.record(handle, &event, stream)
    }

    pub(crate) fn cuCtxRecordEvent(&mut self, context: CUcontext, handle: CUevent) -> Status {
        let ((context, _), event) = (self.named_context(context)?, self.event(handle)?);
        if event.context != context {
            return Err(CUresult::CUDA_ERROR_INVALID_HANDLE);
        }
        self.refuse_capturing_context(context)?;
        // The record has a queue of its own, so that it holds up no stream.
        let everything = self.schedule.end_of_context(context);
        let queue = self.open_queue(context);
        self.add_dependency(queue, &everything);
        let outcome = self.record(handle, &event, Stream::non_blocking(queue, context));
        self.schedule.close(queue);
        outcome
    }

    fn record(&mut self, handle: CUevent, event: &Event, stream: Stream) -> Status {
        if self.capture_record(handle, stream)? {
            return Ok(());
        }
        self.publish_record(event, stream)?;
        let time = Arc::new(OnceLock::new());
        let reached = time.clone();
        let work = Work::device(move |_| {
            reached.get_or_init(Instant::now);
            Ok(())
        });
        let clock = self.submit(stream, work)?;
        if let Some(event) = self.events.get_mut(handle.addr()) {
            (event.is_recorded, event.clock) = (true, clock);
            event.time = (event.flags & NO_TIMING == 0).then_some(time);
        }
        Ok(())
    }

    pub(crate) fn cuStreamWaitEvent(
        &mut self,
        stream: CUstream,
        event: CUevent,
        flags: c_uint,
    ) -> Status {
        require(flags == 0)?;
        let stream = self.stream(stream)?;
        if self.capture_wait(stream, event)? {
            return Ok(());
        }
        let event = self.event(event)?;
        if let Some(record) = event.foreign_record() {
            return self.submit(stream, Work::Host(Arc::new(move || record.wait()))).map(drop);
        }
        self.add_dependency(stream.queue, &event.clock);
        Ok(())
    }

    pub(crate) fn cuEventQuery(&mut self, handle: CUevent) -> Status {
        self.refuse_captured(handle)?;
        let event = self.event(handle)?;
        match event.foreign_record() {
            Some(record) if record.is_done() => Ok(()),
            Some(_) => Err(CUresult::CUDA_ERROR_NOT_READY),
            None => self.query(&event.clock, event.context),
        }
    }

    pub(crate) fn cuEventSynchronize(&mut self, handle: CUevent) -> Status {
        self.refuse_captured(handle)?;
        let event = self.event(handle)?;
        match event.foreign_record() {
            Some(record) => MutexGuard::unlocked(&mut self.state, || record.wait()),
            None => self.wait_for(&event.clock),
        }
        self.check_fault(event.context)
    }

    pub(crate) fn cuEventElapsedTime(
        &mut self,
        out: Out<f32>,
        start: CUevent,
        end: CUevent,
    ) -> Status {
        if self.is_captured(start) || self.is_captured(end) {
            return Err(CUresult::CUDA_ERROR_CAPTURED_EVENT);
        }
        let (Some(start), Some(end)) = (self.event(start)?.time, self.event(end)?.time) else {
            return Err(CUresult::CUDA_ERROR_INVALID_HANDLE);
        };
        let (&start, &end) = start.get().zip(end.get()).ok_or(CUresult::CUDA_ERROR_NOT_READY)?;
        out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}
