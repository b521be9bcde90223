//! Contexts.

mod current;
mod exclusion;
mod foreign;
mod primary;
mod settings;

pub(crate) mod exports {
    pub use super::current::CurrentContext;
    pub use super::primary::PrimaryState;
    pub use super::settings::{CachePreference, ContextFlags, Limit, SharedBankSize};
    pub use super::{Context, MemoryInfo};
}

use std::sync::{Arc, OnceLock, Weak};
use std::{fmt, mem, ptr};

use custrata_sys::{
    CUcontext, CUctx_st, CUgreenCtx_st, CUmemorytype, CUpointer_attribute, CUstream_flags,
    CallError,
};

use self::current::Entered;
pub(crate) use self::exclusion::Activity;
use self::settings::ContextFlags;
use super::extensions::{Extension, Extensions};
use crate::base::error::readiness;
use crate::base::handle::{Raw, fresh_id};
use crate::base::retry::retry;
use crate::base::sync::{AtomicU32, AtomicUsize, Mutex, Ordering};
use crate::base::thread_role::forbid_in_host_function;
use crate::{Device, Driver, Error, ErrorKind, Result};

pub(crate) const NON_BLOCKING: u32 = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
/// The type that the driver reports for memory that it does not know.
pub(crate) const PAGEABLE: CUmemorytype = CUmemorytype(0);

/// A CUDA context, which owns streams, modules and memory. Clones are cheap.
#[derive(Clone)]
pub struct Context(
    pub(crate) Arc<ContextInner>,
    /// In the handle that a green context's stream holds: the green context, which has to outlive
    /// the stream.
    pub(super) Option<Arc<Partition>>,
);

pub(crate) struct ContextInner {
    pub(crate) device: Device,
    pub(crate) raw: Raw<CUctx_st>,
    /// Equal for contexts that share their memory.
    pub(crate) memory_id: u64,
    /// Flags for the profiler and debug mode, which every launch reads.
    pub(super) watchers: AtomicU32,
    extensions: Extensions,
    /// Keeps a borrowed context alive.
    pub(crate) owner: ForeignOwner,
    origin: ContextOrigin,
    fault: OnceLock<Error>,
}

/// Another library's object, which destroys a handle that we borrow.
pub(crate) type ForeignOwner = OnceLock<Box<dyn Send + Sync>>;

/// The driver's green context: some of the SMs of a primary context.
#[derive(Debug)]
pub(super) struct Partition {
    pub(super) primary: Context,
    /// The driver does no locking for a green context.
    pub(super) raw: Mutex<Raw<CUgreenCtx_st>>,
    pub(super) sm_count: usize,
}

impl Drop for Partition {
    fn drop(&mut self) {
        let raw = *self.raw.get_mut();
        // SAFETY: each stream held the partition until its work was done and it was destroyed.
        self.primary.destroy_later(move |driver| unsafe { driver.cuGreenCtxDestroy(raw.get()) });
    }
}

/// Where a context came from, which decides how it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ContextOrigin {
    Primary,
    Created,
    Borrowed,
}

/// A device's contexts that we have handles to, so that each has one identity.
#[derive(Default)]
struct Contexts {
    known: Mutex<KnownContexts>,
    /// Our retains of the primary context that are not yet released.
    primary_retains: AtomicUsize,
}

impl Extension for Contexts {}

#[derive(Default)]
struct KnownContexts(Vec<Weak<ContextInner>>);

impl KnownContexts {
    fn find(&self, wanted: impl Fn(&Context) -> bool) -> Option<Context> {
        self.0.iter().filter_map(Weak::upgrade).map(|inner| Context(inner, None)).find(wanted)
    }

    fn add(&mut self, device: &Device, raw: CUcontext, origin: ContextOrigin) -> Context {
        let inner = Arc::new(ContextInner {
            device: device.clone(),
            raw: Raw::new(raw),
            memory_id: fresh_id(),
            watchers: AtomicU32::new(0),
            extensions: Extensions::default(),
            owner: ForeignOwner::new(),
            origin,
            fault: OnceLock::new(),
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
    fn contexts(&self) -> &Contexts {
        self.0.extensions.get()
    }

    /// Creates a context that shares nothing with any other, and leaves the thread's current one
    /// as it was. Most programs want [`Device::primary_context`] instead.
    pub fn new_context(&self, flags: ContextFlags) -> Result<Context> {
        let (flags, mut raw) = (flags.checked_bits()?, ptr::null_mut());
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxCreate(&raw mut raw, flags, self.as_raw()) })?;
        drop(Entered::pushed_by(self.driver()));
        Ok(self.contexts().known.lock().add(self, raw, ContextOrigin::Created))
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

    /// Keeps the context alive for the life of the process, so that it is never set up twice.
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
        // Query a new stream, as querying an existing one could invalidate a capture.
        let (mut probe, flags) = (ptr::null_mut(), NON_BLOCKING);
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuStreamCreate(&raw mut probe, flags) })?;
        // SAFETY: the stream was just made.
        let outcome = self.call_relaxed(|driver| readiness(unsafe { driver.cuStreamQuery(probe) }));
        // SAFETY: nothing else refers to the stream.
        self.destroy_now(|driver| unsafe { driver.cuStreamDestroy(probe) });
        outcome.map(drop)
    }

    /// The SMs that kernels run on: for a green context's stream, only its own.
    #[doc(hidden)]
    pub fn sm_count(&self) -> u32 {
        self.1.as_ref().map_or(self.device().0.limits.sm_count, |green| green.sm_count as u32)
    }

    /// The same context, for streams that belong to no green context.
    pub(super) fn on_all_sms(&self) -> Self {
        Self(self.0.clone(), None)
    }

    /// A higher layer's state for this context.
    #[inline]
    pub(crate) fn extension<T: Extension + Default>(&self) -> &T {
        self.0.extensions.get()
    }

    /// Whether `address` is in memory of this type. If the query fails the answer is false, which
    /// is the safe answer for every caller.
    pub(crate) fn lies_in(&self, address: u64, kind: CUmemorytype) -> bool {
        let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        let mut found = PAGEABLE;
        let mut output = (&raw mut found).cast();
        // SAFETY: there is one attribute and one output, of its type.
        let queried = self.call(|driver| unsafe {
            driver.cuPointerGetAttributes(1, &raw mut attribute, &raw mut output, address)
        });
        queried.is_ok() && found == kind
    }

    /// Makes driver calls with this context current.
    #[doc(hidden)]
    #[inline]
    pub fn call<R>(&self, calls: impl FnOnce(&Driver) -> Result<R, CallError>) -> Result<R> {
        let _entered = self.enter()?;
        calls(self.driver()).map_err(|error| self.failure(error))
    }

    /// As [`Context::call`], for calls that would invalidate another thread's graph capture:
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
        forbid_in_host_function()?;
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

    /// Frees a driver object on the cleanup thread.
    pub(crate) fn destroy_later(
        &self,
        destroy: impl Fn(&Driver) -> Result<(), CallError> + Send + 'static,
    ) {
        let context = self.clone();
        self.device().cleanup().spawn(move || _ = context.destroy_now(destroy));
    }

    /// Frees a driver resource, which may stall, and returns whether that worked. Failures are
    /// logged.
    #[doc(hidden)]
    pub fn destroy_now(&self, destroy: impl Fn(&Driver) -> Result<(), CallError>) -> bool {
        retry(|| self.call_relaxed(&destroy))
    }
}

impl Drop for ContextInner {
    fn drop(&mut self) {
        let (device, raw, origin) = (self.device.clone(), self.raw, self.origin);
        let (extensions, owner) = (mem::take(&mut self.extensions), self.owner.take());
        self.device.cleanup().spawn(move || {
            let driver = device.driver();
            let teardown = |call: &dyn Fn(&Driver) -> Result<(), CallError>| {
                retry(|| {
                    let _entered = Entered::new(driver, raw.get())?;
                    Ok(current::relaxed(driver, || call(driver))?)
                });
            };
            // SAFETY: every stream kept the context alive until the stream's work was done.
            unsafe { extensions.free(&teardown) };
            match origin {
                ContextOrigin::Primary => {
                    // SAFETY: this releases our one retain, and every resource of ours is gone.
                    retry(|| Ok(unsafe { driver.cuDevicePrimaryCtxRelease(device.as_raw()) }?));
                    device.contexts().primary_retains.fetch_sub(1, Ordering::SeqCst);
                }
                ContextOrigin::Created => {
                    // SAFETY: the context is ours, and every resource of ours is gone.
                    _ = retry(|| Ok(unsafe { driver.cuCtxDestroy(raw.get()) }?))
                }
                ContextOrigin::Borrowed => drop(owner),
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
