//! Contexts.

mod current;
mod exclusion;
mod foreign;
mod green;
mod peer;
mod primary;
mod settings;
mod streams;

pub(crate) mod exports {
    pub use super::current::CurrentContext;
    pub use super::green::{GreenContext, SmGroup, SmSplit};
    pub use super::peer::{PeerAccess, PeerLink};
    pub use super::primary::PrimaryState;
    pub use super::settings::{CachePreference, ContextFlags, Limit, SharedBankSize};
    pub use super::streams::StreamFlags;
    pub use super::{Context, MemoryInfo};
}

use std::sync::{Arc, OnceLock, Weak};
use std::{fmt, mem, ptr};

use custrata_sys::{CUcontext, CUctx_st, CUevent_st, CallError};

use self::current::Entered;
pub(crate) use self::current::forbid_in_host_function;
pub(crate) use self::exclusion::Activity;
#[cfg(feature = "cudarc")]
pub(crate) use self::foreign::PER_THREAD_STREAM;
use self::green::Partition;
use self::peer::Peers;
use self::settings::ContextFlags;
use crate::base::interrupt::uninterruptible;
use crate::base::sync::{AtomicUsize, Mutex, Ordering};
use crate::core::observe::Watchers;
use crate::core::tracking::{Block, Pending, Raw, Timeline, fresh_id, readiness};
use crate::transfer::{Gather, Ring};
use crate::{Device, Driver, Error, ErrorKind, Result};

/// A CUDA context, which owns streams, modules and memory. Clones are cheap.
#[derive(Clone)]
pub struct Context(
    pub(crate) Arc<ContextInner>,
    /// For a green context's stream, that context, which has to outlive the stream.
    Option<Arc<Partition>>,
);

pub(crate) struct ContextInner {
    pub(crate) device: Device,
    pub(crate) raw: Raw<CUctx_st>,
    /// Equal for contexts that share their memory.
    pub(crate) memory_id: u64,
    pub(crate) spare_events: Mutex<Vec<Raw<CUevent_st>>>,
    pub(crate) ring: Ring,
    pub(crate) gather: Gather,
    /// Memory from `cuMemAlloc` for the tables of launches on the default stream.
    pub(crate) default_stream_tables: Mutex<Vec<Block>>,
    pub(crate) watchers: Watchers,
    /// Keeps a borrowed context alive.
    pub(crate) owner: Owner,
    origin: Origin,
    fault: OnceLock<Error>,
    default_stream: Mutex<Weak<Timeline>>,
    peers: Peers,
}

/// Another library's object, which destroys a handle that we borrow.
pub(crate) type Owner = OnceLock<Box<dyn Send + Sync>>;

/// Where a context came from, which decides how it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Primary,
    Created,
    Borrowed,
}

/// A device's contexts that we have handles to, so that each has one identity.
#[derive(Default)]
pub(crate) struct Contexts {
    known: Mutex<Known>,
    /// Counts of the primary context that we have not yet given back.
    primary_retains: AtomicUsize,
}

#[derive(Default)]
struct Known(Vec<Weak<ContextInner>>);

impl Known {
    fn find(&self, wanted: impl Fn(&Context) -> bool) -> Option<Context> {
        self.0.iter().filter_map(Weak::upgrade).map(|inner| Context(inner, None)).find(wanted)
    }

    fn add(&mut self, device: &Device, raw: CUcontext, origin: Origin) -> Context {
        let inner = Arc::new(ContextInner {
            device: device.clone(),
            raw: Raw::new(raw),
            memory_id: fresh_id(),
            spare_events: Mutex::default(),
            ring: Ring::default(),
            gather: Gather::default(),
            default_stream_tables: Mutex::default(),
            watchers: Watchers::default(),
            owner: Owner::new(),
            origin,
            fault: OnceLock::new(),
            default_stream: Mutex::default(),
            peers: Peers::default(),
        });
        self.0.retain(|context| context.strong_count() > 0);
        self.0.push(Arc::downgrade(&inner));
        Context(inner, None)
    }
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What no process has allocated.
    pub free_bytes: usize,
    /// All that the device has.
    pub total_bytes: usize,
}

impl Device {
    /// Creates a context that shares nothing with any other, and leaves the thread's current one
    /// as it was. Most programs want [`Device::primary_context`] instead.
    pub fn new_context(&self, flags: ContextFlags) -> Result<Context> {
        let (flags, mut raw) = (flags.checked_bits()?, ptr::null_mut());
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxCreate(&raw mut raw, flags, self.as_raw()) })?;
        drop(Entered::pushed_by(self.driver()));
        Ok(self.0.contexts.known.lock().add(self, raw, Origin::Created))
    }
}

impl Context {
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

    /// Keeps the context for the life of the process, so that it is never set up twice.
    pub fn leak(self) -> &'static Self {
        Box::leak(Box::new(self))
    }

    /// Blocks until all work in the context is done, other libraries' included. It first waits
    /// for other threads' graph captures, and is not allowed within one.
    pub fn synchronize(&self) -> Result<()> {
        let _no_capture = Activity::synchronize(self)?;
        // SAFETY: it takes no arguments.
        self.call(|driver| unsafe { driver.cuCtxSynchronize() })
    }

    /// The device's free and total memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live locals.
        self.call(|driver| unsafe { driver.cuMemGetInfo(&raw mut free, &raw mut total) })?;
        Ok(MemoryInfo { free_bytes: free, total_bytes: total })
    }

    /// The first device fault that any call on this context has met.
    pub fn fault(&self) -> Option<&Error> {
        self.0.fault.get()
    }

    /// Asks the driver whether any work in the context has faulted so far, without waiting for
    /// the rest. The error is the first fault.
    pub fn check_fault(&self) -> Result<()> {
        // A stream of its own, as asking about any other could ruin a capture.
        let (mut probe, flags) = (ptr::null_mut(), streams::NON_BLOCKING);
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuStreamCreate(&raw mut probe, flags) })?;
        // SAFETY: the stream was just made.
        let outcome = self.call_relaxed(|driver| readiness(unsafe { driver.cuStreamQuery(probe) }));
        // SAFETY: nothing else refers to the stream.
        self.destroy_now(|driver| unsafe { driver.cuStreamDestroy(probe) });
        outcome.map(drop)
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
        let cause = self.driver().explain(error.function(), error.status(), self.device().as_raw());
        match cause.map_or_else(|| error.into(), |cause| Error::explained(error, cause)) {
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
        retry(|| self.call_relaxed(&destroy))
    }
}

/// Tries a cleanup step again after a passing failure, since no caller is there to.
pub(crate) fn retry(step: impl Fn() -> Result<()>) -> bool {
    let settled = |outcome: &Result<()>| outcome.as_ref().err().is_none_or(Error::ends_all_work);
    match uninterruptible(|| (0..2).map(|_| step()).find(settled).unwrap_or_else(&step)) {
        Ok(()) => return true,
        Err(error) if error.ends_all_work() => {}
        Err(error) => tracing::warn!(%error, "a GPU resource could not be freed"),
    }
    false
}

impl Drop for ContextInner {
    fn drop(&mut self) {
        let (device, raw, origin) = (self.device.clone(), self.raw, self.origin);
        let events = mem::take(self.spare_events.get_mut());
        let (ring, owner) = (mem::take(&mut self.ring), self.owner.take());
        let (kernel, tables) =
            (self.gather.take(), mem::take(self.default_stream_tables.get_mut()));
        self.device.cleanup().defer(Pending::new(), move || {
            let driver = device.driver();
            for event in events {
                retry(|| {
                    let _entered = Entered::new(driver, raw.get())?;
                    // SAFETY: the pool was the event's only owner.
                    Ok(unsafe { driver.cuEventDestroy(event.get()) }?)
                });
            }
            let free = |call: &dyn Fn() -> Result<(), CallError>| {
                retry(|| {
                    let _entered = Entered::new(driver, raw.get())?;
                    Ok(current::relaxed(driver, call)?)
                });
            };
            if !ring.is_empty() {
                // SAFETY: the context is current, and its streams outlived their work.
                free(&|| unsafe { ring.free(driver) });
            }
            if let Some(kernel) = kernel {
                // SAFETY: as for the ring.
                free(&|| unsafe { kernel.unload(driver) });
            }
            for table in tables {
                // SAFETY: as for the ring.
                free(&|| unsafe { driver.cuMemFree(table.address) });
            }
            match origin {
                Origin::Primary => {
                    // SAFETY: this gives back our one count, and every resource of ours is gone.
                    retry(|| Ok(unsafe { driver.cuDevicePrimaryCtxRelease(device.as_raw()) }?));
                    device.0.contexts.primary_retains.fetch_sub(1, Ordering::SeqCst);
                }
                // SAFETY: the context is ours, and every resource of ours is gone.
                Origin::Created => _ = retry(|| Ok(unsafe { driver.cuCtxDestroy(raw.get()) }?)),
                Origin::Borrowed => drop(owner),
            }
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
