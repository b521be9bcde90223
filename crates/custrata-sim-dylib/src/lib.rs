//! The simulator as a shared library that stands in for `libcuda`, for programs in any language.
//!
//! Point `CUSTRATA_DRIVER` at it, or put it on the library path as `libcuda.so.1`. Violations are
//! printed on standard error as they happen. It reads the variables of
//! [`Builder::with_environment`](custrata_sim::Builder::with_environment), and
//! `CUSTRATA_SIM_INIT_STATUS`, which is what `cuInit` answers: 34 mimics the toolkit's stub.
//!
//! It has the functions in `xtask/codegen/functions.txt`, in each prototype from CUDA 10.2 to 13.0
//! and for the per-thread default stream, and a few shorthands such as `cuMemAllocHost`. Find them
//! by exported name or with `cuGetProcAddress`.
//!
//! # cudarc's tests
//!
//! cudarc 0.19.10's driver tests run on it unchanged. With that crate's source in `$CUDARC`, and
//! NVRTC on the library path:
//!
//! ```sh
//! cargo build -p custrata-sim-dylib
//! mkdir -p "$CUDARC/lib"
//! ln -sf "$PWD/target/debug/libcustrata_sim_dylib.so" "$CUDARC/lib/libcuda.so"
//! cd "$CUDARC" && LD_LIBRARY_PATH=$PWD/lib:$LD_LIBRARY_PATH cargo test --lib \
//!   --no-default-features --features std,driver,nvrtc,dynamic-loading,cuda-13000 \
//!   -- driver:: --skip test_multi_stream --skip test_par_launch --test-threads 1
//! ```
//!
//! Of these 38 tests, 36 pass with no violation, and two assert hardware timing. The three that are
//! skipped run a deliberately slow kernel, which reaches the step limit. They need one thread,
//! because some tests synchronize the context in which others capture.

#![allow(nonstandard_style, clippy::too_many_arguments)]

/// Exports one function, and gives its [`lookup::Export`].
macro_rules! export {
    ($name:ident $symbol:ident $version:literal ($($argument:ident: $type:ty),*)
     |$driver:ident| $body:block) => {{
        /// `cuGetProcAddress` returns this private copy, because the exported symbol could resolve
        /// to another driver in the process.
        ///
        /// # Safety
        /// As for the driver function of this name.
        unsafe extern "C" fn private($($argument: $type),*) -> CUresult {
            $crate::library::forward(stringify!($name), stringify!($symbol), |$driver| {
                // SAFETY: the caller keeps the function's contract, which covers each pointer.
                unsafe { $body };
                Ok(())
            })
        }

        /// # Safety
        /// As for the driver function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> CUresult {
            // SAFETY: the caller keeps the function's contract.
            unsafe { private($($argument),*) }
        }

        $crate::lookup::Export {
            name: stringify!($name),
            version: Version::from_raw($version),
            is_per_thread: $crate::library::is_per_thread(stringify!($symbol)),
            address: || private as *mut c_void,
        }
    }};
}

/// Exports functions that are written in terms of the table's. Each reads
/// `name version [symbols] (parameters) { body }`, where the body may use `?`.
macro_rules! adapters {
    (|$driver:ident| $($name:ident $version:literal [$($symbol:ident)+] $parameters:tt $body:block)*) => {
        &[$($(export!($name $symbol $version $parameters |$driver| $body)),+),*]
    };
}

mod extensions;
mod library;
mod lookup;
mod shorthands;
mod variants;
