//! DLPack 1.1, and the unversioned form before it.

mod export;
mod import;

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{PyErr, ffi};

pub(crate) use self::export::{ExportRequest, device_of};
pub(crate) use self::import::import;

const VERSION: [u32; 2] = [1, 1];

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: u64,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means C order.
    strides: *const i64,
    byte_offset: u64,
}

type Deleter<M> = Option<unsafe extern "C" fn(*mut M)>;

/// `DLManagedTensor`.
#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

/// `DLManagedTensorVersioned`. In another major version, only the first three fields exist.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: Tensor,
}

/// Either form of managed tensor.
trait Managed: Sized + 'static {
    /// The name of a capsule that owns one, and of one that a consumer has taken it from.
    const NAMES: [&CStr; 2];

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self;

    /// # Safety
    /// `this` is a living tensor.
    unsafe fn deleter(this: *mut Self) -> Deleter<Self>;
}

impl Managed for Legacy {
    const NAMES: [&CStr; 2] = [c"dltensor", c"used_dltensor"];

    fn new(tensor: Tensor, _: u64, deleter: Deleter<Self>) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter }
    }

    unsafe fn deleter(this: *mut Self) -> Deleter<Self> {
        // SAFETY: by the caller's promise.
        unsafe { (*this).deleter }
    }
}

impl Managed for Versioned {
    const NAMES: [&CStr; 2] = [c"dltensor_versioned", c"used_dltensor_versioned"];

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self {
        Self { version: VERSION, context: std::ptr::null_mut(), deleter, flags, tensor }
    }

    unsafe fn deleter(this: *mut Self) -> Deleter<Self> {
        // SAFETY: by the caller's promise; every version has this field.
        unsafe { (*this).deleter }
    }
}

/// A capsule that deletes the tensor when it is freed, unless a consumer has renamed it.
///
/// # Safety
/// The caller owns the tensor, and gives it up.
unsafe fn capsule_of<M: Managed>(
    py: Python<'_>,
    tensor: NonNull<M>,
) -> PyResult<Bound<'_, PyCapsule>> {
    unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
        let name = M::NAMES[0].as_ptr();
        // SAFETY: Python calls this with the GIL, and a capsule of this name still owns its tensor.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name) == 0 {
                return;
            }
            let tensor = ffi::PyCapsule_GetPointer(capsule, name).cast::<M>();
            // A deleter may run Python code, which must not see an exception on its way up.
            let [mut kind, mut value, mut traceback] = [std::ptr::null_mut(); 3];
            ffi::PyErr_Fetch(&raw mut kind, &raw mut value, &raw mut traceback);
            M::deleter(tensor).into_iter().for_each(|deleter| deleter(tensor));
            ffi::PyErr_Restore(kind, value, traceback);
        }
    }
    // SAFETY: the tensor lives until the destructor or a consumer deletes it.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            tensor.cast(),
            M::NAMES[0],
            Some(destroy::<M>),
        )
    }
}

fn refusal(message: impl Into<String>) -> PyErr {
    pyo3::exceptions::PyBufferError::new_err(message.into())
}
