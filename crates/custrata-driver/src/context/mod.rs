//! Contexts.

mod current;

pub(crate) mod exports {
    pub use super::current::CurrentContext;
    pub use super::{Context, MemoryInfo};
}

use std::sync::{Arc, OnceLock};
use std::{fmt, mem, ptr};

use custrata_sys::{CUcontext, CUctx_st, CUevent_st, CallError};

use self::current::Entered;
use crate::plumbing::sync::Mutex;
use crate::tracking::{Pending, Raw, fresh_id};
use crate::{Device, Driver, Error, ErrorKind, Result};

/// A CUDA context, which owns streams, modules and memory. Clones are cheap.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<ContextInner>);

pub(crate) struct ContextInner {
    pub(crate) device: Device,
    pub(crate) raw: Raw<CUctx_st>,
    /// Equal for contexts that share their memory.
    pub(crate) memory_id: u64,
    pub(crate) spare_events: Mutex<Vec<Raw<CUevent_st>>>,
    fault: OnceLock<Error>,
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What no process has allocated.
    pub free: usize,
    /// All that the device has.
    pub total: usize,
}

impl Context {
    pub(crate) fn retain_primary(device: &Device) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { device.driver().cuDevicePrimaryCtxRetain(&raw mut raw, device.as_raw()) }?;
        Ok(Self(Arc::new(ContextInner {
            device: device.clone(),
            raw: Raw::new(raw),
            memory_id: fresh_id(),
            spare_events: Mutex::default(),
            fault: OnceLock::new(),
        })))
    }

    /// The device that the context is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The driver that the context belongs to.
    #[inline]
    pub fn driver(&self) -> &Driver {
        self.0.device.driver()
    }

    /// The driver's handle, which is valid while `self` lives.
    #[inline]
    pub fn as_raw(&self) -> CUcontext {
        self.0.raw.get()
    }

    /// Blocks until all work in the context is done, other libraries' included.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.call(|driver| unsafe { driver.cuCtxSynchronize() })
    }

    /// The device's free and total memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live locals.
        self.call(|driver| unsafe { driver.cuMemGetInfo(&raw mut free, &raw mut total) })?;
        Ok(MemoryInfo { free, total })
    }

    /// The first device fault that any call on this context has met.
    pub fn fault(&self) -> Option<&Error> {
        self.0.fault.get()
    }

    /// Makes driver calls with this context current.
    #[doc(hidden)]
    #[inline]
    pub fn call<R>(&self, calls: impl FnOnce(&Driver) -> Result<R, CallError>) -> Result<R> {
        let _entered = self.enter()?;
        calls(self.driver()).map_err(|error| self.failure(error))
    }

    /// As [`Context::call`], for calls that would ruin another thread's graph capture:
    /// allocating, freeing, querying and waiting.
    #[doc(hidden)]
    pub fn call_relaxed<R>(
        &self,
        calls: impl FnOnce(&Driver) -> Result<R, CallError>,
    ) -> Result<R> {
        self.call(|driver| current::relaxed(driver, || calls(driver)))
    }

    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        current::forbid_in_host_function()?;
        Entered::new(self.driver(), self.as_raw()).map_err(|error| self.failure(error))
    }

    /// Converts an error, keeping the first fault and reporting it in place of later ones.
    #[cold]
    pub(crate) fn failure(&self, error: CallError) -> Error {
        match Error::from(error) {
            fault if fault.kind() == ErrorKind::DeviceFault => {
                self.0.fault.get_or_init(|| fault).clone()
            }
            error => error,
        }
    }

    /// Frees a driver resource on the background thread, once `pending` is done.
    #[doc(hidden)]
    pub fn destroy_after(
        &self,
        pending: Pending,
        destroy: impl Fn(&Driver) -> Result<(), CallError> + Send + 'static,
    ) {
        let context = self.clone();
        self.device().cleanup().defer(pending, move || _ = context.destroy_now(destroy));
    }

    /// Frees a driver resource, which may stall, and says whether that worked. Failures are
    /// logged.
    #[doc(hidden)]
    pub fn destroy_now(&self, destroy: impl Fn(&Driver) -> Result<(), CallError>) -> bool {
        persist(|| self.call_relaxed(&destroy))
    }
}

/// Tries a cleanup step again after a passing failure, since no caller is there to.
pub(crate) fn persist(step: impl Fn() -> Result<()>) -> bool {
    let settled = |outcome: &Result<()>| outcome.as_ref().err().is_none_or(Error::ends_all_work);
    match (0..2).map(|_| step()).find(settled).unwrap_or_else(&step) {
        Ok(()) => return true,
        Err(error) if error.ends_all_work() => {}
        Err(error) => tracing::warn!(%error, "a GPU resource could not be freed"),
    }
    false
}

impl Drop for ContextInner {
    fn drop(&mut self) {
        let (device, raw) = (self.device.clone(), self.raw);
        let events = mem::take(self.spare_events.get_mut());
        self.device.cleanup().defer(Pending::new(), move || {
            let driver = device.driver();
            for event in events {
                persist(|| {
                    let _entered = Entered::new(driver, raw.get())?;
                    // SAFETY: the pool was the event's only owner.
                    Ok(unsafe { driver.cuEventDestroy(event.get()) }?)
                });
            }
            // SAFETY: this gives back our one count, and every resource of ours is gone.
            persist(|| Ok(unsafe { driver.cuDevicePrimaryCtxRelease(device.as_raw()) }?));
        });
    }
}

impl PartialEq for Context {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({:p} on {:?})", self.as_raw(), self.device())
    }
}
