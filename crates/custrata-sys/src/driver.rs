//! The driver as a value.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::table::{Function, Prototypes};
use crate::{CUdevice, CUresult, CallError, LoadError, loader, process};

/// A CUDA version, such as 12.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(u32);

impl Version {
    /// The oldest driver that loads.
    pub const OLDEST: Self = Self::new(12, 0);
    /// The version of the header that the bindings come from.
    pub const BINDINGS: Self = Self(crate::CUDA_VERSION);

    /// The version `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major.saturating_mul(1000).saturating_add(minor.saturating_mul(10)))
    }

    /// From the driver's encoding, `1000 * major + 10 * minor`.
    pub const fn from_raw(raw: u32) -> Self {
        Self(raw)
    }

    /// In the driver's encoding.
    pub const fn to_raw(self) -> u32 {
        self.0
    }

    /// The 12 of 12.4.
    pub const fn major(self) -> u32 {
        self.0 / 1000
    }

    /// The 4 of 12.4.
    pub const fn minor(self) -> u32 {
        self.0 % 1000 / 10
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major(), self.minor())
    }
}

/// What a simulator has beyond the function table. Driver functions take no instance, so
/// [`Provider::select`] is called before each of them.
pub trait Provider: Send + Sync {
    /// Makes this instance the target of the calling thread's next driver call.
    fn select(&self);

    /// As [`Driver::declare`].
    fn declare(&self, buffers: Option<&[Declared]>);

    /// As [`Driver::explain`].
    fn explain(&self, function: &str, status: CUresult, device: CUdevice) -> Option<String>;
}

/// Memory that a launch may touch.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Declared {
    pub address: u64,
    pub bytes: usize,
    pub is_writable: bool,
}

/// An initialised CUDA driver: the installed one, or a simulator. Clones share it.
///
/// Once the process has begun to exit, and in a forked child, calls fail without reaching the
/// driver, which could crash there.
#[derive(Clone)]
pub struct Driver(Arc<DriverInner>);

struct DriverInner {
    /// The process epoch in which calls may be made.
    epoch: AtomicU64,
    provider: Option<Box<dyn Provider>>,
    version: Version,
    origin: String,
    prototypes: Prototypes,
}

impl Driver {
    /// Loads and initialises the installed driver.
    ///
    /// If `CUSTRATA_DRIVER` is set, it names the only library tried. Otherwise `libcuda.so.1` is
    /// sought on the loader's path and then in WSL's folder. There is never a fallback to the
    /// simulator.
    pub fn load() -> Result<Self, LoadError> {
        loader::load_installed()
    }

    /// Loads and initialises the library at `path`.
    ///
    /// # Safety
    /// If the file is a shared library, it must be sound to load, and any `cu*` symbols in it
    /// must behave as the CUDA driver's do.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        // SAFETY: by the caller's promise.
        unsafe { loader::load_from_candidates(&[path.as_ref()]) }
    }

    /// Wraps a table whose driver is already initialised.
    ///
    /// # Safety
    /// The functions must behave as the CUDA driver's do, for as long as `provider` lives.
    #[doc(hidden)]
    pub unsafe fn from_prototypes(
        prototypes: Prototypes,
        version: Version,
        origin: String,
        provider: Option<Box<dyn Provider>>,
    ) -> Self {
        let epoch = AtomicU64::new(process::watch());
        Self(Arc::new(DriverInner { epoch, provider, version, origin, prototypes }))
    }

    /// The newest CUDA version that the driver supports.
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// Where the driver came from: a library's name or path, or `simulator`.
    pub fn origin(&self) -> &str {
        &self.0.origin
    }

    /// Whether the driver has the function of this name, such as `cuMemcpyBatchAsync`.
    pub fn has(&self, name: &str) -> bool {
        Function::named(name).is_some_and(|function| !self.0.prototypes.address(function).is_null())
    }

    /// False in a forked child, and once the driver or the process has begun to shut down.
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.0.epoch.load(Ordering::Relaxed) == process::epoch()
    }

    #[doc(hidden)]
    #[inline]
    pub fn prototypes(&self) -> &Prototypes {
        &self.0.prototypes
    }

    /// Tells a simulator all the memory that the thread's next launch may touch. `None` withdraws
    /// the declaration.
    #[doc(hidden)]
    #[inline]
    pub fn declare(&self, buffers: Option<&[Declared]>) {
        if let Some(provider) = &self.0.provider {
            provider.declare(buffers);
        }
    }

    /// Why this thread's call about a device failed, if the driver is a simulator that knows.
    #[doc(hidden)]
    pub fn explain(&self, function: &str, status: CUresult, device: CUdevice) -> Option<String> {
        self.0.provider.as_ref().filter(|_| self.is_usable())?.explain(function, status, device)
    }

    #[inline]
    pub(crate) fn call<F>(
        &self,
        function: Function,
        pointer: Option<F>,
        invoke: impl FnOnce(F) -> CUresult,
    ) -> Result<(), CallError> {
        let Some(pointer) = pointer else {
            return Err(CallError::missing(function, self.0.version));
        };
        if !self.is_usable() {
            return Err(self.refusal(function));
        }
        if let Some(provider) = &self.0.provider {
            provider.select();
        }
        match invoke(pointer) {
            CUresult::CUDA_SUCCESS => Ok(()),
            status => Err(self.failure(function, status)),
        }
    }

    #[cold]
    fn refusal(&self, function: Function) -> CallError {
        let shut_down = [self.0.epoch.load(Ordering::Relaxed), process::epoch()];
        let status = match shut_down.iter().any(|&epoch| epoch >= process::EXITING) {
            true => CUresult::CUDA_ERROR_DEINITIALIZED,
            false => CUresult::CUDA_ERROR_NOT_INITIALIZED,
        };
        CallError::failed(function, status)
    }

    fn failure(&self, function: Function, status: CUresult) -> CallError {
        if status == CUresult::CUDA_ERROR_DEINITIALIZED {
            self.0.epoch.store(u64::MAX, Ordering::Relaxed);
        }
        CallError::failed(function, status)
    }
}

impl PartialEq for Driver {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Driver {}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver({}, CUDA {})", self.0.origin, self.0.version)
    }
}
