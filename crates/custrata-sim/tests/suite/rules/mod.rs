//! The driver's rules: one body of raw calls asks both drivers, and they must answer alike, but
//! for [`differences`]. Calls that crash the real driver are not asked.

/// Checks calls in turn. Each is `call;` if it must succeed, or else `call => answer;`.
macro_rules! rules {
    ($harness:expr; $($function:ident($($argument:expr),*) $(=> $expected:expr)?;)*) => {{
        $(
            let found = status!($harness; $function($($argument),*));
            let expected = [$crate::rules::Answer::from(SUCCESS) $(, $expected.into())?];
            let call = concat!(stringify!($function), "(", stringify!($($argument),*), ")");
            $harness.check(call, found, expected[expected.len() - 1]);
        )*
    }};
}

/// Makes one call, and gives its status.
macro_rules! status {
    ($harness:expr; $function:ident($($argument:expr),*)) => {{
        let outcome = unsafe { $harness.cu.$function($($argument),*) };
        outcome.err().map_or(SUCCESS, |error| error.status())
    }};
}

/// Makes `NAME::simulated` and `NAME::real` of a body, which starts with the primary context
/// current. The real one has a process of its own.
macro_rules! ask_both_drivers {
    ($(fn $name:ident($harness:ident) $body:block)*) => {$(
        fn $name($harness: &Harness) $body

        mod $name {
            #[test]
            fn simulated() {
                crate::rules::Harness::simulated(super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                crate::rules::Harness::real(super::$name);
            }
        }
    )*};
}

mod arrays;
mod capture;
mod contexts;
mod differences;
mod faults;
mod graphs;
mod green;
mod harness;
mod launches;
mod memory;
mod streams;
mod virtual_memory;

use std::ptr::{null, null_mut};

use custrata_sys::*;

use self::harness::{Answer, Harness};

macro_rules! short_names {
    ($($name:ident $code:literal)*) => { $(const $name: CUresult = CUresult($code);)* };
}

short_names! {
    SUCCESS 0 INVALID_VALUE 1 OUT_OF_MEMORY 2 INVALID_DEVICE 101 INVALID_IMAGE 200
    INVALID_CONTEXT 201 UNSUPPORTED_LIMIT 215 PEER_ACCESS_UNSUPPORTED 217 INVALID_PTX 218
    UNSUPPORTED_PTX_VERSION 222 INVALID_HANDLE 400 ILLEGAL_STATE 401 NOT_FOUND 500 NOT_READY 600
    ILLEGAL_ADDRESS 700 PEER_ACCESS_NOT_ENABLED 705 CONTEXT_IS_DESTROYED 709 ALREADY_REGISTERED 712
    NOT_REGISTERED 713 LAUNCH_FAILED 719 COOPERATIVE_LAUNCH_TOO_LARGE 720 NOT_PERMITTED 800
    NOT_SUPPORTED 801 CAPTURE_UNSUPPORTED 900 CAPTURE_INVALIDATED 901 CAPTURE_MERGE 902
    CAPTURE_UNMATCHED 903 CAPTURE_UNJOINED 904 CAPTURE_ISOLATION 905 CAPTURE_IMPLICIT 906
    CAPTURED_EVENT 907 CAPTURE_WRONG_THREAD 908 UPDATE_FAILURE 910 INVALID_CLUSTER_SIZE 912
    INVALID_RESOURCE_CONFIGURATION 915
}

const PAGE: usize = 4096;
const GRANULE: usize = 2 << 20;
const LEGACY: CUstream = std::ptr::without_provenance_mut(1);
const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);
