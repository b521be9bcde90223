//! Points in a stream that users can wait for: pooled checkpoints, and the driver's own events.

mod interprocess;
mod record;
mod timing;

pub(crate) mod exports {
    pub use super::interprocess::EventHandle;
    pub use super::timing::Timing;
    pub use super::{Checkpoint, Event, EventFlags};
}

use std::ptr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use custrata_sys::{CUdevice_attribute, CUevent, CUevent_flags, CUevent_st};

use self::record::EventRecord;
use crate::base::error::readiness;
use crate::base::fork::ForkGuard;
use crate::base::handle::Raw;
use crate::base::sync::Mutex;
use crate::base::thread_role::forbid_in_host_function;
use crate::core::device::require_feature;
use crate::core::tracking::Point;
use crate::{Context, Device, Error, ErrorKind, Result, Stream};

/// A point in a stream, which is reached when the work before it is done. It saves no data. It
/// borrows a pooled event, so making a checkpoint is cheap. Uses of buffers are ordered without
/// checkpoints.
#[derive(Clone, Debug)]
pub struct Checkpoint(Point);

impl Checkpoint {
    /// Whether the work before it is done.
    pub fn is_done(&self) -> Result<bool> {
        self.0.is_done()
    }

    /// Blocks until the work before it is done.
    pub fn synchronize(&self) -> Result<()> {
        self.0.wait()
    }

    #[doc(hidden)]
    pub fn point(&self) -> &Point {
        &self.0
    }
}

bitflags::bitflags! {
    /// How an [`Event`] behaves. With none, it is timed and a wait for it spins.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct EventFlags: u32 {
        /// A wait puts the thread to sleep.
        const BLOCKING_SYNC = CUevent_flags::CU_EVENT_BLOCKING_SYNC.0;
        /// The event takes no time stamp, which makes it cheaper.
        const DISABLE_TIMING = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        /// The event can be exported to another process. This includes `DISABLE_TIMING`.
        const INTERPROCESS = CUevent_flags::CU_EVENT_INTERPROCESS.0 | Self::DISABLE_TIMING.bits();
    }
}

/// A CUDA event, for timing or for another process. It can be recorded many times, and counts as
/// done until it is first recorded.
#[derive(Debug)]
pub struct Event(Arc<EventInner>);

#[derive(Debug)]
struct EventInner {
    context: Context,
    raw: Raw<CUevent_st>,
    /// The latest record, while anything awaits it.
    awaited: ForkGuard<Mutex<Weak<EventRecord>>>,
}

impl Context {
    /// Creates an event.
    pub fn new_event(&self, flags: EventFlags) -> Result<Event> {
        if flags.contains(EventFlags::INTERPROCESS) {
            let feature = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED;
            require_feature(self.device(), feature, "interprocess events; wait on the host")?;
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuEventCreate(&raw mut raw, flags.bits()) })?;
        Ok(Event::owning(self, raw))
    }
}

impl Device {
    /// Creates an event in the primary context.
    pub fn new_event(&self, flags: EventFlags) -> Result<Event> {
        self.primary_context()?.new_event(flags)
    }
}

impl Event {
    fn owning(context: &Context, raw: CUevent) -> Self {
        let (context, raw) = (context.clone(), Raw::new(raw));
        Self(Arc::new(EventInner { context, raw, awaited: ForkGuard::default() }))
    }

    /// The event's context.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The driver's handle, which is valid while `self` lives.
    pub fn as_raw(&self) -> CUevent {
        self.0.raw.get()
    }

    /// Whether the work before its last record is done.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.context()
            .call_relaxed(|driver| readiness(unsafe { driver.cuEventQuery(self.as_raw()) }))
    }

    /// Blocks until the work before its last record is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context().call_relaxed(|driver| unsafe { driver.cuEventSynchronize(self.as_raw()) })
    }

    /// The GPU time from `start` to this event, or zero if `start` came later. It waits for both,
    /// which must be timed and recorded.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        start.require_context(self.context())?;
        start.synchronize()?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        self.context().call_relaxed(|driver| unsafe {
            driver.cuEventElapsedTime(&raw mut milliseconds, start.as_raw(), self.as_raw())
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn require_context(&self, context: &Context) -> Result<()> {
        if self.context() == context { Ok(()) } else { Err(self.mismatch(context)) }
    }

    fn mismatch(&self, context: &Context) -> Error {
        let message =
            format!("an event of {:?} was used in {context:?}; create one there", self.context());
        Error::new(ErrorKind::ContextMismatch, message)
    }
}

impl Drop for EventInner {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: nothing else refers to the event; the driver lets pending records finish.
        self.context.destroy_later(move |driver| unsafe { driver.cuEventDestroy(raw.get()) });
    }
}

impl Stream {
    /// Makes a checkpoint after the work so far.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        forbid_in_host_function()?;
        let point = self.now();
        point.record_event()?;
        Ok(Checkpoint(point))
    }

    /// Makes later work wait for a checkpoint, of any context.
    pub fn wait_for(&self, checkpoint: &Checkpoint) -> Result<()> {
        forbid_in_host_function()?;
        self.wait_for_pending(&checkpoint.0.clone().into())
    }

    /// Records an event of this context at the end of the work so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.forbid_in_capture("an event", "use `checkpoint` and `wait_for`")?;
        event.require_context(self.context())?;
        let _entered = self.context().enter()?;
        event.hand_over_record()?;
        // SAFETY: both handles are alive, and of one context.
        self.submit(&[], |driver, stream| unsafe { driver.cuEventRecord(event.as_raw(), stream) })
    }

    /// Makes later work wait for the latest record of an event, of any context.
    pub fn wait_for_event(&self, event: &Event) -> Result<()> {
        self.forbid_in_capture("an event", "use `checkpoint` and `wait_for`")?;
        if event.context().driver() != self.context().driver() {
            return Err(event.mismatch(self.context()));
        }
        // Record our own event first, so that waiters for earlier work do not also wait for
        // `event`.
        self.timeline().last_point().record_event()?;
        // SAFETY: both handles are alive, and of one driver.
        self.submit(&[], |driver, stream| unsafe {
            driver.cuStreamWaitEvent(stream, event.as_raw(), 0)
        })
    }
}
