//! The events that timelines record, which each context keeps for reuse.

use std::ptr;

use custrata_sys::{CUevent, CUevent_flags, CUevent_st};

use crate::base::fork::ForkGuard;
use crate::base::handle::Raw;
use crate::base::sync::Mutex;
use crate::core::extensions::{Extension, Teardown};
use crate::{Context, Result};

#[derive(Default)]
struct SpareEvents(ForkGuard<Mutex<Vec<Raw<CUevent_st>>>>);

impl Extension for SpareEvents {
    unsafe fn free(&mut self, teardown: &Teardown<'_>) {
        let Some(events) = self.0.get() else { return };
        for event in events.lock().split_off(0) {
            // SAFETY: this list was the event's only owner.
            teardown(&|driver| unsafe { driver.cuEventDestroy(event.get()) });
        }
    }
}

/// An untimed event, which returns to its context's spares when dropped.
pub(super) struct PooledEvent {
    raw: Raw<CUevent_st>,
    context: Context,
}

impl PooledEvent {
    pub(super) fn take(context: &Context) -> Result<Self> {
        let spares = context.extension::<SpareEvents>().0.require()?;
        let mut raw = spares.lock().pop().map_or(ptr::null_mut(), Raw::get);
        if raw.is_null() {
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
            // SAFETY: the pointer is to a live local.
            context.call(|driver| unsafe { driver.cuEventCreate(&raw mut raw, flags) })?;
        }
        Ok(Self { raw: Raw::new(raw), context: context.clone() })
    }

    pub(super) fn raw(&self) -> CUevent {
        self.raw.get()
    }
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        if let Some(spares) = self.context.extension::<SpareEvents>().0.get() {
            spares.lock().push(self.raw);
        }
    }
}
