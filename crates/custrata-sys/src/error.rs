//! Why a driver did not load, or a call failed.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::table::Function;
use crate::{CUresult, Version};

macro_rules! statuses {
    ($($name:ident)*) => {
        const STATUS_NAMES: &[(CUresult, &str)] = &[
            (CUresult::CUDA_SUCCESS, "CUDA_SUCCESS"),
            $((CUresult::$name, stringify!($name))),*
        ];
    };
}
include!("generated/statuses.rs");

impl CUresult {
    /// The header's name for this status, unless it comes from a newer driver.
    pub fn name(self) -> Option<&'static str> {
        STATUS_NAMES.iter().find(|(status, _)| *status == self).map(|(_, name)| *name)
    }

    /// Whether the status is a device fault, after which every call on the context fails.
    pub fn is_sticky(self) -> bool {
        matches!(self.0, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::CUDA_ERROR_LAUNCH_TIMEOUT => {
                "the display's watchdog stopped a long kernel and the context is lost; use shorter \
                 kernels or a GPU with no display, and restart the process"
            }
            Self::CUDA_ERROR_ECC_UNCORRECTABLE
            | Self::CUDA_ERROR_NVLINK_UNCORRECTABLE
            | Self::CUDA_ERROR_CONTAINED
            | Self::CUDA_ERROR_EXTERNAL_DEVICE => {
                "the hardware reported an error and the context is lost; check `nvidia-smi -q` and \
                 the kernel log, and restart the process"
            }
            Self::CUDA_ERROR_MPS_CLIENT_TERMINATED => {
                "the MPS server ended this client and the context is lost; check the server's log, \
                 and restart the process"
            }
            _ if self.is_sticky() => {
                "earlier GPU work faulted and the context is lost; find the kernel with \
                 compute-sanitizer, and restart the process"
            }
            Self::CUDA_ERROR_INVALID_VALUE => "check the sizes, flags and addresses passed",
            Self::CUDA_ERROR_OUT_OF_MEMORY => "free buffers or trim the pools, and try again",
            Self::CUDA_ERROR_NOT_INITIALIZED => {
                "CUDA cannot be used in a forked child; start the process with exec"
            }
            Self::CUDA_ERROR_DEINITIALIZED => "the process is exiting; finish GPU work earlier",
            Self::CUDA_ERROR_STUB_LIBRARY => {
                "this is the toolkit's link-time stub; take its `stubs` folder off the library path"
            }
            Self::CUDA_ERROR_NO_DEVICE => "no GPU is visible; check CUDA_VISIBLE_DEVICES",
            Self::CUDA_ERROR_SYSTEM_NOT_READY => "start the NVIDIA fabric manager",
            Self::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
                "the library and the kernel module differ in version; reboot or reinstall"
            }
            Self::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
                "take the forward-compatibility package off the library path"
            }
            Self::CUDA_ERROR_NO_BINARY_FOR_GPU => "build the module for this GPU, or include PTX",
            Self::CUDA_ERROR_INVALID_PTX | Self::CUDA_ERROR_INVALID_IMAGE => {
                "the module is damaged or is not PTX, a cubin or a fatbin; build it again"
            }
            Self::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                "update the driver, or build the PTX with an older toolkit"
            }
            Self::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => "launch fewer threads in each block",
            Self::CUDA_ERROR_NOT_SUPPORTED => "this device or platform lacks the feature",
            _ => "see this status in the CUDA driver API reference",
        }
    }
}

impl fmt::Display for CUresult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name().unwrap_or("an unknown status"), self.0)
    }
}

/// A driver call that failed, or that the driver lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub struct CallError {
    function: Function,
    status: CUresult,
    /// The driver's version, if it lacks the function.
    missing_in: Option<Version>,
}

impl CallError {
    pub(crate) fn failed(function: Function, status: CUresult) -> Self {
        Self { function, status, missing_in: None }
    }

    pub(crate) fn missing(function: Function, driver: Version) -> Self {
        Self { function, status: CUresult::CUDA_ERROR_NOT_SUPPORTED, missing_in: Some(driver) }
    }

    /// The function's name, such as `cuMemAlloc`.
    pub fn function(&self) -> &'static str {
        self.function.name()
    }

    /// What the driver answered; `CUDA_ERROR_NOT_SUPPORTED` for a function that it lacks.
    pub fn status(&self) -> CUresult {
        self.status
    }

    /// Whether the call failed for lack of memory. WSL 2 reports that as "not ready".
    pub fn is_out_of_memory(&self) -> bool {
        const TAKE_MEMORY: [&str; 6] = [
            "cuMemAlloc",
            "cuMemCreate",
            "cuMemMap",
            "cuMemSetAccess",
            "cuArray3DCreate",
            "cuMipmappedArrayCreate",
        ];
        self.status == CUresult::CUDA_ERROR_OUT_OF_MEMORY
            || self.status == CUresult::CUDA_ERROR_NOT_READY
                && TAKE_MEMORY.iter().any(|name| self.function().starts_with(name))
    }

    /// Whether the driver lacks the function.
    pub fn is_missing(&self) -> bool {
        self.missing_in.is_some()
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.function();
        match self.missing_in {
            Some(found) => write!(
                f,
                "the driver has no {name}, which came with CUDA {}; it reports CUDA {found}; \
                 update the NVIDIA driver",
                self.function.version()
            ),
            None => {
                let full = self.is_out_of_memory().then_some(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
                let remedy = full.unwrap_or(self.status).remedy();
                write!(f, "{name} failed with {}: {remedy}", self.status)
            }
        }
    }
}

/// No usable driver was found.
#[derive(Clone, Debug, thiserror::Error)]
pub struct LoadError {
    pub(crate) attempts: Vec<Attempt>,
}

impl LoadError {
    /// Every library that was tried, in order.
    pub fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no usable CUDA driver")?;
        for Attempt { path, problem } in &self.attempts {
            write!(f, "\n  tried {}: {problem}", path.display())?;
        }
        write!(
            f,
            "\ninstall an NVIDIA driver for CUDA {} or later, or set CUSTRATA_DRIVER to the path \
             of its libcuda.so.1",
            Version::OLDEST
        )
    }
}

/// One library that did not load.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(crate) path: PathBuf,
    pub(crate) problem: Problem,
}

impl Attempt {
    /// The library's name or path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What was wrong with it.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }
}

/// What was wrong with a library.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// The system's loader refused it, with this message.
    #[error("{0}")]
    CannotOpen(String),
    /// It lacks this symbol, which every driver has.
    #[error("it has no {0}, so it is not a CUDA driver")]
    NotADriver(&'static str),
    /// It is a driver of this version, which is older than [`Version::OLDEST`].
    #[error("it supports only CUDA {0}; update the NVIDIA driver")]
    TooOld(Version),
    /// It did not start: it is a stub, or finds no device, or does not match the kernel module.
    #[error(transparent)]
    CannotStart(CallError),
}
