//! The simulator as a shared library that stands in for `libcuda`, for programs in any language.
//!
//! Point `CUSTRATA_DRIVER` at it, or put it on the library path as `libcuda.so.1`. Violations are
//! printed on standard error as they happen. These variables configure it:
//!
//! | Variable | Meaning | Default |
//! | --- | --- | --- |
//! | `CUSTRATA_SIM_DEVICES` | the number of devices | 1 |
//! | `CUSTRATA_SIM_MEMORY` | bytes of memory on each | an H100's |
//! | `CUSTRATA_SIM_SEED` | the order of unordered work | 0 |
//! | `CUSTRATA_SIM_VERSION` | the driver's version, as `12080` for 12.8 | 13000 |
//! | `CUSTRATA_SIM_WITHOUT` | functions to leave out, with commas between | |
//! | `CUSTRATA_SIM_INIT_STATUS` | what `cuInit` answers: 34 mimics the toolkit's stub | 0 |

#![allow(nonstandard_style, clippy::too_many_arguments)]

mod settings;

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use custrata_sys::*;

use crate::settings::Library;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(Library::from_environment);
static INITIALISED: AtomicBool = AtomicBool::new(false);

fn forward(function: Function, call: impl FnOnce(&Driver) -> Result<(), CallError>) -> CUresult {
    use Function as F;
    let Some(library) = &*LIBRARY else { return CUresult::CUDA_ERROR_INVALID_VALUE };
    let needs_init = !matches!(
        function,
        F::cuInit | F::cuDriverGetVersion | F::cuGetErrorName | F::cuGetErrorString
    );
    if needs_init && !INITIALISED.load(Ordering::Acquire) {
        return CUresult::CUDA_ERROR_NOT_INITIALIZED;
    }
    if function == F::cuInit && library.init_status != CUresult::CUDA_SUCCESS {
        return library.init_status;
    }
    if let Err(error) = call(&library.driver) {
        return error.status();
    }
    INITIALISED.fetch_or(function == F::cuInit, Ordering::Release);
    CUresult::CUDA_SUCCESS
}

macro_rules! exports {
    ($($name:ident $symbol:ident $version:literal ($($argument:ident: $type:ty),*);)*) => {
        /// The addresses handed out are of these: an exported symbol could resolve to another
        /// driver in the process.
        mod private {
            use super::*;
            $(
                /// # Safety
                /// As for the driver function of this name.
                pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                    // SAFETY: the caller keeps the function's contract.
                    forward(Function::$name, |driver| unsafe { driver.$name($($argument),*) })
                }
            )*
        }

        $(
            /// # Safety
            /// As for the driver function of this name.
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $symbol($($argument: $type),*) -> CUresult {
                // SAFETY: the caller keeps the function's contract.
                unsafe { private::$name($($argument),*) }
            }
        )*

        fn address(function: Function) -> *mut c_void {
            match function { $(Function::$name => private::$name as *mut c_void),* }
        }
    };
}

with_functions!(exports);

/// Finds a function by name. Only the variant in custrata's table is known, so a caller that asks
/// at a version with a later prototype gets nothing.
///
/// # Safety
/// `name` is a C string, and the outputs are null or writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: *mut *mut c_void,
    version: c_int,
    _flags: u64,
    why: *mut CUdriverProcAddressQueryResult,
) -> CUresult {
    use CUdriverProcAddressQueryResult as Why;
    let version = Version::from_raw(version as u32);
    let library = LIBRARY.as_ref().filter(|library| version <= library.driver.version());
    let Some(library) = library.filter(|_| !name.is_null() && !found.is_null()) else {
        return CUresult::CUDA_ERROR_INVALID_VALUE;
    };
    // SAFETY: by the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let known = Function::ALL.iter().find(|f| f.name() == name && library.driver.has(&name));
    let (pointer, verdict) = match known {
        Some(function) if version < function.version() => {
            (ptr::null_mut(), Why::CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)
        }
        Some(&function) if function.superseded().is_none_or(|next| version < next) => {
            (address(function), Why::CU_GET_PROC_ADDRESS_SUCCESS)
        }
        _ => (ptr::null_mut(), Why::CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND),
    };
    // SAFETY: by the caller's promise.
    unsafe {
        found.write(pointer);
        if !why.is_null() {
            why.write(verdict);
        }
    }
    CUresult::CUDA_SUCCESS
}
