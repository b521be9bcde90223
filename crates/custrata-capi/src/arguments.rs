//! The caller's pointers. Only a C caller can make one, and the header has it promise that each is
//! null or valid during the call, so the exported functions are safe code.

use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use crate::status::{CUSTRATA_ERROR_UNSUPPORTED, Outcome, fail, invalid};

/// No version of a struct will be larger. A larger `size` field was never initialised.
const MAX_STRUCT_BYTES: usize = 4096;

/// `const T *`.
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

/// `T *`.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

/// A struct that starts with its size, and that later versions extend.
///
/// # Safety
/// It is `repr(C)`, with a `usize` first and no padding, and any bytes are a valid value.
pub(crate) unsafe trait Versioned: Sized {}

fn check_pointer<T>(pointer: *const T, name: &str) -> Outcome {
    match pointer {
        _ if pointer.is_null() => invalid(format!("`{name}` is null")),
        _ if !pointer.is_aligned() => invalid(format!("`{name}` is misaligned")),
        _ => Ok(()),
    }
}

pub(crate) fn check_bytes(bytes: usize) -> Outcome {
    if bytes == 0 { invalid("`bytes` is 0; it must be at least 1") } else { Ok(()) }
}

fn check_range(start: *const c_void, bytes: usize, name: &str) -> Outcome {
    check_pointer(start, name)?;
    if start.addr().saturating_add(bytes) > isize::MAX as usize {
        return invalid(format!("`{name}` cannot have {bytes} bytes at {start:p}"));
    }
    Ok(())
}

/// # Safety
/// `pointer` is null, misaligned or readable.
unsafe fn declared_size<T: Versioned>(pointer: *const T, name: &str) -> Outcome<usize> {
    check_pointer(pointer, name)?;
    // SAFETY: it is readable and aligned, and starts with its size.
    let size = unsafe { pointer.cast::<usize>().read() };
    if !(1..=MAX_STRUCT_BYTES).contains(&size) || !size.is_multiple_of(size_of::<usize>()) {
        return invalid(format!("`{name}->size` is {size}; set it to `sizeof *{name}`"));
    }
    Ok(size)
}

impl<T> In<T> {
    pub(crate) const NULL: Self = Self(ptr::null());

    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub(crate) fn address(&self) -> usize {
        self.0.addr()
    }

    /// Reads the caller's struct. Fields that the caller's version lacks read as 0, and fields that
    /// our version lacks must be 0.
    pub(crate) fn read_versioned(&self, name: &str) -> Outcome<T>
    where
        T: Versioned,
    {
        // SAFETY: by the caller's promise.
        let size = unsafe { declared_size(self.0, name) }?;
        // SAFETY: the caller's struct has that size.
        let given = unsafe { slice::from_raw_parts(self.0.cast::<u8>(), size) };
        if given.iter().skip(size_of::<T>()).any(|&byte| byte != 0) {
            let message = format!("`{name}` sets a field of a later version; update the library");
            return fail(CUSTRATA_ERROR_UNSUPPORTED, message);
        }
        let mut bytes = given.to_vec();
        bytes.resize(size_of::<T>(), 0);
        // SAFETY: there are enough bytes, and any are valid.
        Ok(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }
}

impl In<c_char> {
    pub(crate) fn text(&self, name: &str) -> Outcome<&str> {
        check_pointer(self.0, name)?;
        // SAFETY: by the caller's promise, it is a C string.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_str().or_else(|_| invalid(format!("`{name}` is not UTF-8: {text:?}")))
    }
}

impl In<c_void> {
    /// # Safety
    /// The caller promised that many bytes.
    pub(crate) unsafe fn bytes(&self, bytes: usize, name: &str) -> Outcome<&[u8]> {
        check_range(self.0, bytes, name)?;
        // SAFETY: the range is not null, and the caller promised that many bytes.
        Ok(unsafe { slice::from_raw_parts(self.0.cast(), bytes) })
    }
}

impl Out<c_void> {
    pub(crate) fn address(&self) -> usize {
        self.0.addr()
    }

    /// # Safety
    /// The caller promised that many bytes.
    pub(crate) unsafe fn bytes(&mut self, bytes: usize, name: &str) -> Outcome<&mut [u8]> {
        check_range(self.0, bytes, name)?;
        // SAFETY: the range is not null, and the caller promised that many bytes.
        Ok(unsafe { slice::from_raw_parts_mut(self.0.cast(), bytes) })
    }
}

impl<T> Out<T> {
    /// Checks the output before `make` does anything, and leaves it null or 0 if that fails.
    pub(crate) fn fill(self, name: &str, make: impl FnOnce() -> Outcome<T>) -> Outcome
    where
        T: Default,
    {
        check_pointer(self.0, name)?;
        // SAFETY: it is aligned and, by the caller's promise, writable.
        let write = |value| unsafe { self.0.write(value) };
        write(T::default());
        make().map(write)
    }

    /// Writes the fields that both versions have, their size, and zeros for the rest.
    pub(crate) fn write_versioned(self, name: &str, value: &T) -> Outcome
    where
        T: Versioned,
    {
        // SAFETY: by the caller's promise.
        let size = unsafe { declared_size(self.0, name) }?;
        let (target, shared) = (self.0.cast::<u8>(), size.min(size_of::<T>()));
        // SAFETY: the caller's struct has `size` bytes, and ours has no padding.
        unsafe {
            target.write_bytes(0, size);
            target.copy_from_nonoverlapping(ptr::from_ref(value).cast(), shared);
            target.cast::<usize>().write(shared);
        }
        Ok(())
    }
}
