//! Events shared with another process.

use std::ptr;

use custrata_sys::CUipcEventHandle;

use crate::base::error::as_input_error;
use crate::{Context, Event, Result};

/// Names an event to other processes on this machine. Send its bytes any way you like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventHandle([u8; 64]);

impl EventHandle {
    /// The handle, for sending.
    pub fn to_bytes(self) -> [u8; 64] {
        self.0
    }

    /// A handle that was received.
    pub fn from_bytes(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }
}

impl Event {
    /// A handle with which another process can record the event and wait for it. The event must
    /// be [`INTERPROCESS`](crate::EventFlags::INTERPROCESS); keep it until that process is done.
    ///
    /// A wait is for the latest record at the time of the call, so tell the other process when
    /// you have recorded.
    pub fn export(&self) -> Result<EventHandle> {
        let mut raw = CUipcEventHandle::default();
        // SAFETY: the event is alive, and the pointer is to a live local.
        let exported = self
            .context()
            .call_relaxed(|d| unsafe { d.cuIpcGetEventHandle(&raw mut raw, self.as_raw()) });
        exported
            .map_err(as_input_error("the event cannot be exported; create it as `INTERPROCESS`"))?;
        Ok(EventHandle(bytemuck::cast(raw.reserved)))
    }
}

impl Context {
    /// Opens an event that another process exported.
    ///
    /// # Safety
    /// The handle came from [`Event::export`], and the exporter keeps its event while this one is
    /// used.
    pub unsafe fn import_event(&self, handle: &EventHandle) -> Result<Event> {
        let (mut raw, reserved) = (ptr::null_mut(), bytemuck::cast(handle.0));
        // SAFETY: the pointer is to a live local, and the caller vouches for the handle.
        self.call_relaxed(|driver| unsafe {
            driver.cuIpcOpenEventHandle(&raw mut raw, CUipcEventHandle { reserved })
        })
        .map_err(as_input_error(
            "the event cannot be opened; the handle must be another process's, whose event still \
             lives",
        ))?;
        Ok(Event::owning(self, raw))
    }
}
