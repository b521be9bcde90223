//! Events between processes. Records and waits are host work, whose threads keep a stream
//! moving while its program is blocked on the other process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{process, thread};

use custrata_sys::{CUdevice_attribute, CUevent, CUipcEventHandle, CUresult};

use super::{Event, INTERPROCESS, NO_TIMING};
use crate::api::stream::Stream;
use crate::entry::Out;
use crate::handles::opaque;
use crate::memory::Segment;
use crate::os;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// One record of an interprocess event. The segment's first counter holds the latest record's
/// number and process. The other counters form a ring, in which a record's slot gets its number
/// when its stream reaches it.
pub(super) struct IpcRecord {
    segment: Arc<Segment>,
    number: u32,
    process: u32,
}

impl IpcRecord {
    fn unpack(segment: &Arc<Segment>, packed: u64) -> Self {
        Self { segment: segment.clone(), number: (packed >> 32) as u32, process: packed as u32 }
    }

    fn next(segment: &Arc<Segment>) -> Self {
        let next = |last: u64| (last >> 32).wrapping_add(1) << 32 | u64::from(process::id());
        let last = segment.counters()[0].update(Ordering::SeqCst, Ordering::SeqCst, next);
        Self::unpack(segment, next(last))
    }

    fn reached(&self) -> &AtomicU64 {
        let ring = &self.segment.counters()[1..];
        &ring[self.number as usize % ring.len()]
    }

    /// The work of a process that has gone will never run, and is not waited for.
    pub(super) fn is_done(&self) -> bool {
        self.reached().load(Ordering::SeqCst) >= self.number.into() || !os::is_running(self.process)
    }

    pub(super) fn wait(&self) {
        while !self.is_done() {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Marks a record as reached: when its host function runs, or is dropped unrun after a fault.
struct Signal(IpcRecord);

impl Signal {
    fn raise(&self) {
        self.0.reached().fetch_max(self.0.number.into(), Ordering::SeqCst);
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        self.raise();
    }
}

impl Event {
    /// The latest record, if another process made it.
    pub(super) fn foreign_record(&self) -> Option<IpcRecord> {
        let segment = self.segment.as_ref()?;
        let latest = IpcRecord::unpack(segment, segment.counters()[0].load(Ordering::SeqCst));
        (latest.number != 0 && latest.process != process::id()).then_some(latest)
    }
}

impl Call<'_> {
    /// What an event that is about to be made shares with other processes.
    pub(super) fn event_segment(&mut self) -> Status<Arc<Segment>> {
        let device = self.current()?.device;
        self.require_feature(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED)?;
        Segment::create(0).map(Arc::new)
    }

    /// Tells other processes when the stream reaches this point.
    pub(super) fn publish_record(&mut self, event: &Event, stream: Stream) -> Status {
        let Some(segment) = &event.segment else { return Ok(()) };
        let signal = Signal(IpcRecord::next(segment));
        self.submit(stream, Work::Host(Arc::new(move || signal.raise()))).map(drop)
    }

    pub(crate) fn cuIpcGetEventHandle(
        &mut self,
        out: Out<CUipcEventHandle>,
        event: CUevent,
    ) -> Status {
        let segment = self.event(event)?.segment.ok_or(CUresult::CUDA_ERROR_INVALID_HANDLE)?;
        out.set(CUipcEventHandle { reserved: segment.handle()? })
    }

    pub(crate) fn cuIpcOpenEventHandle(
        &mut self,
        out: Out<CUevent>,
        handle: CUipcEventHandle,
    ) -> Status {
        let context = self.current()?.id;
        let segment = Segment::open(handle.reserved)?;
        require(segment.len() == 0)?;
        out.set(opaque(0))?;
        let (flags, segment) = (INTERPROCESS | NO_TIMING, Some(Arc::new(segment)));
        out.set(opaque(self.events.insert(Event { context, flags, segment, ..Event::default() })))
    }
}
