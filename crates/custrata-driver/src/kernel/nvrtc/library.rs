//! Finds the NVRTC library, and its functions.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::path::{Path, PathBuf};

use custrata_sys::{CUdevice_attribute, Version};

use crate::{Device, Result};

const FILE_NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

pub(super) type ProgramHandle = *mut c_void;
pub(super) type Text = *const c_char;

macro_rules! functions {
    ($($name:ident($($type:ty),*);)*) => {
        /// Each function returns 0 for success.
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($type),*) -> c_int),*
        }

        impl Functions {
            /// # Safety
            /// The library's symbols are NVRTC's, and it is never unloaded.
            unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: by the caller's promise; the prototypes are those of `nvrtc.h`.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?),* }) }
            }
        }
    };
}

functions! {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut u32);
    nvrtcCreateProgram(*mut ProgramHandle, Text, Text, c_int, *const Text, *const Text);
    nvrtcDestroyProgram(*mut ProgramHandle);
    nvrtcAddNameExpression(ProgramHandle, Text);
    nvrtcCompileProgram(ProgramHandle, c_int, *const Text);
    nvrtcGetLoweredName(ProgramHandle, Text, *mut Text);
    nvrtcGetProgramLogSize(ProgramHandle, *mut usize);
    nvrtcGetProgramLog(ProgramHandle, *mut u8);
    nvrtcGetCUBINSize(ProgramHandle, *mut usize);
    nvrtcGetCUBIN(ProgramHandle, *mut u8);
    nvrtcGetPTXSize(ProgramHandle, *mut usize);
    nvrtcGetPTX(ProgramHandle, *mut u8);
}

pub(super) struct Library {
    pub(super) functions: Functions,
    pub(super) version: Version,
    /// The compute capabilities that it knows, as `10 * major + minor`.
    pub(super) targets: Vec<u32>,
}

/// Where an installed library may be, the likeliest first.
pub(super) fn installed() -> Vec<PathBuf> {
    let setting = |name| custrata_sys::setting::Variable::get(name).library();
    if let Some(chosen) = setting("CUSTRATA_NVRTC") {
        return vec![chosen];
    }
    let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(setting);
    let folders = homes.flat_map(|home| [home.join("lib64"), home.join("lib")]);
    // A bare name is sought on the loader's path.
    let folders = folders.chain(["", "/usr/local/cuda/lib64"].map(PathBuf::from));
    folders.flat_map(|folder| FILE_NAMES.map(|name| folder.join(name))).collect()
}

/// What to install. The oldest supported driver and the oldest GPUs need release 12.
pub(super) fn advice(device: Option<Target>) -> &'static str {
    match device.map(|device| device.driver.major() >= 13 && device.capability >= 75) {
        Some(true) => "install the CUDA toolkit or the `nvidia-cuda-nvrtc` wheel",
        Some(false) => "install a CUDA 12 toolkit or the `nvidia-cuda-nvrtc-cu12` wheel",
        None => {
            "install the CUDA toolkit or the `nvidia-cuda-nvrtc` wheel, or for a CUDA 12 driver \
             or a GPU before compute capability 7.5 the `nvidia-cuda-nvrtc-cu12` wheel"
        }
    }
}

/// What compiled code has to run on.
#[derive(Clone, Copy)]
pub(super) struct Target {
    /// As `10 * major + minor`.
    pub(super) capability: u32,
    pub(super) driver: Version,
}

impl Target {
    pub(super) fn of(device: &Device) -> Result<Self> {
        use CUdevice_attribute as A;
        let major = device.raw_attribute(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = device.raw_attribute(A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self { capability: 10 * major + minor, driver: device.driver().version() })
    }
}

impl Library {
    /// The library's newest architecture that `device` can run, or why there is none.
    pub(super) fn architecture_for(&self, device: Target) -> Result<u32, String> {
        let (version, Target { capability, driver }) = (self.version, device);
        if version.major() > driver.major() {
            return Err(format!("NVRTC {version} makes code that a CUDA {driver} driver refuses"));
        }
        let newest = self.targets.iter().copied().filter(|&known| known <= capability).max();
        newest.ok_or_else(|| format!("NVRTC {version} cannot compile for sm_{capability}"))
    }

    /// # Safety
    /// As for [`Nvrtc::load_from`](super::Nvrtc::load_from).
    pub(super) unsafe fn open(path: &Path) -> Result<Self, libloading::Error> {
        // The library registers exit handlers, so it is never unloaded.
        // SAFETY: by the caller's promise.
        let library = ManuallyDrop::new(unsafe { libloading::Library::new(path) }?);
        // SAFETY: by the caller's promise.
        let functions = unsafe { Functions::find(&library) }?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the outputs are live locals, and the list has as many entries as NVRTC writes.
        let targets = unsafe {
            (functions.nvrtcVersion)(&raw mut major, &raw mut minor);
            (functions.nvrtcGetNumSupportedArchs)(&raw mut count);
            let mut targets = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(targets.as_mut_ptr());
            targets
        };
        // NVRTC opens its builtins by bare name. Outside the loader's path, that works only if they
        // are already loaded. If they are missing, the log of a compilation says so.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: by the caller's promise.
        mem::forget(unsafe { libloading::Library::new(builtins) }.ok());
        Ok(Self { functions, version: Version::new(major as u32, minor as u32), targets })
    }
}
