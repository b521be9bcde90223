//! Statuses and errors.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use custrata::{Error, ErrorKind, Result};

/// How a call ended. Later versions may add statuses.
pub type custrata_status = c_int;

/// Success.
pub const CUSTRATA_OK: custrata_status = 0;
/// An argument or a setting is invalid.
pub const CUSTRATA_ERROR_INVALID_ARGUMENT: custrata_status = 1;
/// A handle is null, destroyed, of another type or of another runtime.
pub const CUSTRATA_ERROR_INVALID_HANDLE: custrata_status = 2;
/// There is no room, in the hardware or under a limit. No data was lost.
pub const CUSTRATA_ERROR_OUT_OF_MEMORY: custrata_status = 3;
/// A range runs past the end of its memory.
pub const CUSTRATA_ERROR_OUT_OF_BOUNDS: custrata_status = 4;
/// No device or key has that number or name.
pub const CUSTRATA_ERROR_NOT_FOUND: custrata_status = 5;
/// The object is in use; the same call may work later.
pub const CUSTRATA_ERROR_BUSY: custrata_status = 6;
/// The call is not allowed here, as in a stream's host function.
pub const CUSTRATA_ERROR_NOT_ALLOWED: custrata_status = 7;
/// The device, the driver or this version of the library lacks the feature.
pub const CUSTRATA_ERROR_UNSUPPORTED: custrata_status = 8;
/// No usable CUDA driver was found.
pub const CUSTRATA_ERROR_NO_DRIVER: custrata_status = 9;
/// GPU work faulted, and the device's context is lost.
pub const CUSTRATA_ERROR_DEVICE_FAULT: custrata_status = 10;
/// The driver failed in another way.
pub const CUSTRATA_ERROR_DRIVER: custrata_status = 11;
/// The operating system failed a request.
pub const CUSTRATA_ERROR_IO: custrata_status = 12;
/// Stored data is damaged.
pub const CUSTRATA_ERROR_CORRUPT: custrata_status = 13;
/// The process is exiting, or is a forked child.
pub const CUSTRATA_ERROR_SHUT_DOWN: custrata_status = 14;
/// A bug in custrata.
pub const CUSTRATA_ERROR_INTERNAL: custrata_status = 15;

/// The name of a status's constant, or "CUSTRATA_ERROR_UNKNOWN". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_status_name(status: custrata_status) -> *const c_char {
    macro_rules! name_among {
        ($($name:ident)*) => {
            match status {
                $($name => concat!(stringify!($name), "\0"),)*
                _ => "CUSTRATA_ERROR_UNKNOWN\0",
            }
        };
    }
    let name = name_among! {
        CUSTRATA_OK CUSTRATA_ERROR_INVALID_ARGUMENT CUSTRATA_ERROR_INVALID_HANDLE
        CUSTRATA_ERROR_OUT_OF_MEMORY CUSTRATA_ERROR_OUT_OF_BOUNDS CUSTRATA_ERROR_NOT_FOUND
        CUSTRATA_ERROR_BUSY CUSTRATA_ERROR_NOT_ALLOWED CUSTRATA_ERROR_UNSUPPORTED
        CUSTRATA_ERROR_NO_DRIVER CUSTRATA_ERROR_DEVICE_FAULT CUSTRATA_ERROR_DRIVER CUSTRATA_ERROR_IO
        CUSTRATA_ERROR_CORRUPT CUSTRATA_ERROR_SHUT_DOWN CUSTRATA_ERROR_INTERNAL
    };
    name.as_ptr().cast()
}

/// The cause of this thread's last failure, or "" if it has had none. The text is valid until the
/// thread's next failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, as "1.2.3". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub(crate) struct Failure {
    status: custrata_status,
    message: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn fail<T>(status: custrata_status, message: impl Into<String>) -> Outcome<T> {
    Err(Failure { status, message: message.into() })
}

pub(crate) fn invalid<T>(message: impl Into<String>) -> Outcome<T> {
    fail(CUSTRATA_ERROR_INVALID_ARGUMENT, message)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::LengthMismatch => CUSTRATA_ERROR_INVALID_ARGUMENT,
            ErrorKind::ContextMismatch => CUSTRATA_ERROR_INVALID_HANDLE,
            ErrorKind::OutOfMemory => CUSTRATA_ERROR_OUT_OF_MEMORY,
            ErrorKind::OutOfBounds => CUSTRATA_ERROR_OUT_OF_BOUNDS,
            ErrorKind::NotFound => CUSTRATA_ERROR_NOT_FOUND,
            ErrorKind::Busy | ErrorKind::TimedOut => CUSTRATA_ERROR_BUSY,
            ErrorKind::NotAllowed => CUSTRATA_ERROR_NOT_ALLOWED,
            ErrorKind::Unsupported => CUSTRATA_ERROR_UNSUPPORTED,
            ErrorKind::NoDriver => CUSTRATA_ERROR_NO_DRIVER,
            ErrorKind::DeviceFault => CUSTRATA_ERROR_DEVICE_FAULT,
            ErrorKind::Driver => CUSTRATA_ERROR_DRIVER,
            ErrorKind::Io => CUSTRATA_ERROR_IO,
            ErrorKind::Corrupt => CUSTRATA_ERROR_CORRUPT,
            ErrorKind::ShutDown => CUSTRATA_ERROR_SHUT_DOWN,
            _ => CUSTRATA_ERROR_INTERNAL,
        };
        Self { status, message: error.to_string() }
    }
}

/// Runs the body of an exported function, which neither an error nor a panic gets past.
pub(crate) fn ffi_boundary(body: impl FnOnce() -> Outcome) -> custrata_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let message = format!("custrata panicked ({text}); please report this");
        // Dropping the payload could panic again.
        mem::forget(panic);
        fail(CUSTRATA_ERROR_INTERNAL, message)
    });
    let Err(Failure { status, message }) = outcome else { return CUSTRATA_OK };
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // A thread that is ending has no thread-local left for the message.
    _ = LAST_ERROR.try_with(|text| text.replace(message));
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_text() {
        assert_eq!(ffi_boundary(|| panic!("step {}\0 failed", 7)), CUSTRATA_ERROR_INTERNAL);
        let text = LAST_ERROR.take().into_string().unwrap();
        assert!(text.contains("step 7\\0 failed"), "{text}");
    }
}
