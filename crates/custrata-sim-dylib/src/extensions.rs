//! What custrata asks of a simulator beyond the driver's functions. Its loader looks for these names.

use std::ffi::{CStr, c_char};
use std::slice;

use custrata_sys::{CUdevice, CUresult, Declared};

use crate::library::driver;

/// # Safety
/// `buffers` is null, or points to `count` of them.
#[unsafe(no_mangle)]
unsafe extern "C" fn custrata_sim_declare(buffers: *const Declared, count: usize) {
    // SAFETY: by the caller's promise.
    let buffers = (!buffers.is_null()).then(|| unsafe { slice::from_raw_parts(buffers, count) });
    driver().inspect(|driver| driver.declare(buffers));
}

/// Gives the length of the text, which is 0 if there is nothing to say.
///
/// # Safety
/// `function` is a C string, and `text` has room for `capacity` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn custrata_sim_explain(
    function: *const c_char,
    status: CUresult,
    device: CUdevice,
    text: *mut u8,
    capacity: usize,
) -> usize {
    // SAFETY: by the caller's promise.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy();
    let cause =
        driver().and_then(|driver| driver.explain(&function, status, device)).unwrap_or_default();
    let len = cause.len().min(capacity);
    // SAFETY: both have at least that many bytes.
    unsafe { text.copy_from(cause.as_ptr(), len) };
    len
}
