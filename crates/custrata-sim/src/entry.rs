//! The C entry points. Each finds the thread's simulator, counts the call, and runs the method
//! of [`Call`] that has the function's name.

#![allow(nonstandard_style, clippy::too_many_arguments)]

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use custrata_sys::*;

use crate::ViolationKind;
use crate::contract::Contract;
use crate::state::{Call, Instance, Status, require};

thread_local! {
    static SELECTED: Cell<*const Instance> = const { Cell::new(ptr::null()) };
    /// True while the thread runs a host function, from which driver calls are forbidden.
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    /// True while the thread runs a user's closure under the simulator's lock.
    pub(crate) static HOLDS_LOCK: Cell<bool> = const { Cell::new(false) };
    /// The last call that was refused as a violation, its status, and why.
    pub(crate) static REFUSAL: Cell<Option<(&'static str, CUresult, String)>> = const { Cell::new(None) };
}

pub(crate) struct Selector(pub(crate) Arc<Instance>);

impl Provider for Selector {
    fn select(&self) {
        SELECTED.set(Arc::as_ptr(&self.0));
    }

    fn declare(&self, buffers: Option<&[Declared]>) {
        Contract::declare(buffers);
    }

    fn explain(&self, function: &str, status: CUresult, device: CUdevice) -> Option<String> {
        if !status.is_sticky() {
            let (name, refused_with, why) = REFUSAL.try_with(Cell::take).ok()??;
            return ((name, refused_with) == (function, status)).then_some(why);
        }
        let state = (!HOLDS_LOCK.get()).then(|| self.0.state.lock())?;
        let (faulted_with, cause) = state.devices.get(device as usize)?.fault_cause.clone()?;
        (faulted_with == status).then_some(cause)
    }
}

/// An output parameter.
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn set(&self, value: T) -> Status {
        require(!self.0.is_null())?;
        // SAFETY: `FromRaw`'s caller promised a pointer that is null or writable.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For an output that the caller may leave out.
    pub(crate) fn set_if_wanted(&self, value: T) {
        _ = self.set(value);
    }
}

/// An input parameter passed by pointer.
pub(crate) struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub(crate) fn get(&self) -> Status<T> {
        require(!self.0.is_null())?;
        // SAFETY: `FromRaw`'s caller promised a pointer that is null or readable.
        Ok(unsafe { self.0.read_unaligned() })
    }
}

/// Lets a method take a raw argument as it is, or as an [`In`] or [`Out`].
trait FromRaw<Raw> {
    /// # Safety
    /// A pointer is null, or valid for one value while the result lives.
    unsafe fn from_raw(raw: Raw) -> Self;
}

impl<T> FromRaw<T> for T {
    unsafe fn from_raw(raw: T) -> T {
        raw
    }
}

impl<T> FromRaw<*mut T> for Out<T> {
    unsafe fn from_raw(raw: *mut T) -> Self {
        Self(raw)
    }
}

impl<T> FromRaw<*const T> for In<T> {
    unsafe fn from_raw(raw: *const T) -> Self {
        Self(raw)
    }
}

fn dispatch(function: Function, body: impl FnOnce(&mut Call<'_>) -> Status) -> CUresult {
    // A kernel's closure runs under the lock, which its thread must not take again.
    if SELECTED.get().is_null() || HOLDS_LOCK.get() {
        return CUresult::CUDA_ERROR_NOT_PERMITTED;
    }
    // SAFETY: the `Driver` that makes this call has just selected its simulator, and holds a
    // count of it throughout. That count is only borrowed here.
    let shared = ManuallyDrop::new(unsafe { Arc::from_raw(SELECTED.get()) });
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut call = Call::new(&shared, function.name());
        admit(&mut call, function)?;
        call.admit_during_captures(function)?;
        body(&mut call)
    }));
    match outcome {
        Ok(Ok(())) => CUresult::CUDA_SUCCESS,
        Ok(Err(status)) => status,
        Err(_) => CUresult::CUDA_ERROR_UNKNOWN,
    }
}

fn admit(call: &mut Call<'_>, function: Function) -> Status {
    let planned = call.injector.admit(function);
    if planned == Some(CUresult::CUDA_ERROR_DEINITIALIZED) {
        call.shut_down();
    }
    if call.is_shut_down {
        return Err(CUresult::CUDA_ERROR_DEINITIALIZED);
    }
    if IN_HOST_FUNCTION.get() {
        let status = CUresult::CUDA_ERROR_NOT_PERMITTED;
        return Err(call.refuse(ViolationKind::ForbiddenCall, "came from a host function", status));
    }
    let Some(status) = planned else { return Ok(()) };
    if !status.is_sticky() {
        return Err(status);
    }
    // A fault comes from the device, and only some calls report it.
    call.fault_every_context(status);
    Ok(())
}

macro_rules! entry_points {
    ($($name:ident $symbol:ident $version:literal ($($argument:ident: $type:ty),*);)*) => {
        $(
            /// # Safety
            /// As for the driver function of this name.
            #[allow(unused_unsafe)]
            unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                // SAFETY: the caller keeps the function's contract, which covers each pointer.
                dispatch(Function::$name, |call| unsafe {
                    call.$name($(FromRaw::from_raw($argument)),*)
                })
            }
        )*

        /// The table, without the functions that `present` rejects.
        pub(crate) fn prototypes(present: impl Fn(Function) -> bool) -> Prototypes {
            Prototypes { $($name: present(Function::$name).then_some($name)),* }
        }
    };
}

with_functions!(entry_points);
