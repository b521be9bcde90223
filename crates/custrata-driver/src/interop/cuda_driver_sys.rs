//! Exchanges handles and errors with code written on `cuda-driver-sys` 0.3.
//!
//! Device pointers need no conversion: its `CUdeviceptr` is the `u64` of `address()` and
//! `from_raw`. [`convert`] turns handles into the other crate's, [`checked!`] makes a call and
//! gives our [`Result`], and [`status_of`] turns an [`Error`] back into a status.

use cuda_driver_sys as theirs;
use theirs::CUresult;

#[doc(inline)]
pub use crate::__checked_cuda_call as checked;
use crate::{Error, ErrorKind, Result, sys as ours};

mod sealed {
    pub trait Sealed {}
}

/// A handle that both crates have a type for: of a context, stream, event, module, function, array
/// or graph. The trait is sealed.
pub trait Handle: sealed::Sealed {
    /// The other crate's type.
    type Other;

    #[doc(hidden)]
    fn cast(self) -> Self::Other;
}

/// The same handle as the other crate's type, in either direction. Unlike a pointer cast, it
/// cannot turn a stream into a context. Ownership does not change.
pub fn convert<H: Handle>(handle: H) -> H::Other {
    handle.cast()
}

macro_rules! handles {
    ($($name:ident)*) => {$(
        handles!(ours::$name => theirs::$name);
        handles!(theirs::$name => ours::$name);
    )*};
    ($from:ty => $to:ty) => {
        impl sealed::Sealed for $from {}

        impl Handle for $from {
            type Other = $to;

            fn cast(self) -> $to {
                self as $to
            }
        }
    };
}

handles!(CUcontext CUstream CUevent CUmodule CUfunction CUarray CUmipmappedArray);
handles!(CUgraph CUgraphExec CUgraphNode);

/// Calls a function of `cuda-driver-sys`, and gives `Result<()>`. It is `unsafe` as the function
/// is.
///
/// That crate declares its functions to return an enum of CUDA 10.2's statuses, so calling one
/// directly is undefined behaviour whenever the driver answers with a newer status. This takes the
/// answer as an integer.
#[doc(hidden)]
#[macro_export]
macro_rules! __checked_cuda_call {
    (@inferred $argument:expr) => { _ };
    ($($function:ident)::+ ($($argument:expr),* $(,)?)) => {{
        let function: unsafe extern "C" fn(
            $($crate::__checked_cuda_call!(@inferred $argument)),*
        ) -> _ = $($function)::+;
        let function = $crate::interop::cuda_driver_sys::plumbing::Function::open(function);
        let status = function($($argument),*);
        $crate::interop::cuda_driver_sys::plumbing::check(stringify!($($function)::+), status)
    }};
}

/// Turns a status that existing code has returned into our result.
pub fn check(status: CUresult) -> Result<()> {
    plumbing::check("a call through cuda-driver-sys", status as u32)
}

/// The status to hand to code that expects one: the driver's own, or else the nearest to the
/// error's kind. It is `CUDA_ERROR_UNKNOWN` if `cuda-driver-sys` has neither.
pub fn status_of(error: &Error) -> CUresult {
    use ErrorKind as Kind;
    let exact = |status: ours::CUresult| STATUSES.iter().find(|&&known| known as u32 == status.0);
    error.status().and_then(exact).copied().unwrap_or(match error.kind() {
        Kind::NoDriver => CUresult::CUDA_ERROR_NO_DEVICE,
        Kind::Unsupported => CUresult::CUDA_ERROR_NOT_SUPPORTED,
        Kind::OutOfMemory => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        Kind::DeviceFault => CUresult::CUDA_ERROR_LAUNCH_FAILED,
        Kind::ContextMismatch => CUresult::CUDA_ERROR_INVALID_CONTEXT,
        Kind::LengthMismatch | Kind::OutOfBounds | Kind::InvalidLaunch | Kind::InvalidInput => {
            CUresult::CUDA_ERROR_INVALID_VALUE
        }
        Kind::NotFound => CUresult::CUDA_ERROR_NOT_FOUND,
        Kind::Busy => CUresult::CUDA_ERROR_NOT_READY,
        Kind::TimedOut => CUresult::CUDA_ERROR_TIMEOUT,
        Kind::NotAllowed => CUresult::CUDA_ERROR_NOT_PERMITTED,
        Kind::ShutDown => CUresult::CUDA_ERROR_DEINITIALIZED,
        Kind::Io => CUresult::CUDA_ERROR_OPERATING_SYSTEM,
        Kind::Corrupt | Kind::Driver | Kind::Other => CUresult::CUDA_ERROR_UNKNOWN,
    })
}

macro_rules! statuses {
    ($($name:ident)*) => {
        const STATUSES: &[CUresult] = &[$(CUresult::$name),*];
    };
}

statuses! {
    CUDA_SUCCESS CUDA_ERROR_INVALID_VALUE CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_NOT_INITIALIZED
    CUDA_ERROR_DEINITIALIZED CUDA_ERROR_PROFILER_DISABLED CUDA_ERROR_PROFILER_NOT_INITIALIZED
    CUDA_ERROR_PROFILER_ALREADY_STARTED CUDA_ERROR_PROFILER_ALREADY_STOPPED CUDA_ERROR_NO_DEVICE
    CUDA_ERROR_INVALID_DEVICE CUDA_ERROR_INVALID_IMAGE CUDA_ERROR_INVALID_CONTEXT
    CUDA_ERROR_CONTEXT_ALREADY_CURRENT CUDA_ERROR_MAP_FAILED CUDA_ERROR_UNMAP_FAILED
    CUDA_ERROR_ARRAY_IS_MAPPED CUDA_ERROR_ALREADY_MAPPED CUDA_ERROR_NO_BINARY_FOR_GPU
    CUDA_ERROR_ALREADY_ACQUIRED CUDA_ERROR_NOT_MAPPED CUDA_ERROR_NOT_MAPPED_AS_ARRAY
    CUDA_ERROR_NOT_MAPPED_AS_POINTER CUDA_ERROR_ECC_UNCORRECTABLE CUDA_ERROR_UNSUPPORTED_LIMIT
    CUDA_ERROR_CONTEXT_ALREADY_IN_USE CUDA_ERROR_PEER_ACCESS_UNSUPPORTED CUDA_ERROR_INVALID_PTX
    CUDA_ERROR_INVALID_GRAPHICS_CONTEXT CUDA_ERROR_NVLINK_UNCORRECTABLE
    CUDA_ERROR_JIT_COMPILER_NOT_FOUND CUDA_ERROR_INVALID_SOURCE CUDA_ERROR_FILE_NOT_FOUND
    CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND CUDA_ERROR_SHARED_OBJECT_INIT_FAILED
    CUDA_ERROR_OPERATING_SYSTEM CUDA_ERROR_INVALID_HANDLE CUDA_ERROR_ILLEGAL_STATE
    CUDA_ERROR_NOT_FOUND CUDA_ERROR_NOT_READY CUDA_ERROR_ILLEGAL_ADDRESS
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES CUDA_ERROR_LAUNCH_TIMEOUT
    CUDA_ERROR_LAUNCH_INCOMPATIBLE_TEXTURING CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
    CUDA_ERROR_PEER_ACCESS_NOT_ENABLED CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE
    CUDA_ERROR_CONTEXT_IS_DESTROYED CUDA_ERROR_ASSERT CUDA_ERROR_TOO_MANY_PEERS
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
    CUDA_ERROR_HARDWARE_STACK_ERROR CUDA_ERROR_ILLEGAL_INSTRUCTION CUDA_ERROR_MISALIGNED_ADDRESS
    CUDA_ERROR_INVALID_ADDRESS_SPACE CUDA_ERROR_INVALID_PC CUDA_ERROR_LAUNCH_FAILED
    CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE CUDA_ERROR_NOT_PERMITTED CUDA_ERROR_NOT_SUPPORTED
    CUDA_ERROR_SYSTEM_NOT_READY CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED CUDA_ERROR_STREAM_CAPTURE_MERGE
    CUDA_ERROR_STREAM_CAPTURE_UNMATCHED CUDA_ERROR_STREAM_CAPTURE_UNJOINED
    CUDA_ERROR_STREAM_CAPTURE_ISOLATION CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    CUDA_ERROR_CAPTURED_EVENT CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD CUDA_ERROR_TIMEOUT
    CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE CUDA_ERROR_UNKNOWN
}

/// What [`checked!`] expands to.
#[doc(hidden)]
pub mod plumbing {
    use std::{hint, mem};

    use super::{CUresult, Result};

    pub fn check(call: &'static str, status: u32) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(crate::interop::failure(call, status)) }
    }

    pub trait Function {
        /// The same function, returning an integer.
        type Open;

        fn open(self) -> Self::Open;
    }

    macro_rules! functions {
        (@one $($argument:ident)*) => {
            impl<$($argument),*> Function for unsafe extern "C" fn($($argument),*) -> CUresult {
                type Open = unsafe extern "C" fn($($argument),*) -> u32;

                fn open(self) -> Self::Open {
                    // SAFETY: the enum is `repr(u32)`, so C returns both alike. `black_box` keeps
                    // the optimiser from applying what the declaration says of its values.
                    unsafe { mem::transmute::<Self, Self::Open>(hint::black_box(self)) }
                }
            }
        };
        () => { functions!(@one); };
        ($first:ident $($rest:ident)*) => {
            functions!(@one $first $($rest)*);
            functions!($($rest)*);
        };
    }

    functions!(A B C D E F G H I J K);
}
