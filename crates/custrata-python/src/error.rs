//! Turning errors into exceptions.

use std::io;

use custrata::{Error, ErrorKind, Result};
use pyo3::prelude::*;

use crate::gil::{Object, hang_at_exit};

mod exceptions {
    pyo3::import_exception!(custrata._errors, BusyError);
    pyo3::import_exception!(custrata._errors, DeviceFaultError);
    pyo3::import_exception!(custrata._errors, DiskError);
    pyo3::import_exception!(custrata._errors, Error);
    pyo3::import_exception!(custrata._errors, InvalidInputError);
    pyo3::import_exception!(custrata._errors, NoDriverError);
    pyo3::import_exception!(custrata._errors, OutOfMemoryError);
    pyo3::import_exception!(custrata._errors, ShutDownError);
}

/// The exception for an error. Making it needs no GIL.
pub(crate) fn raise(error: Error) -> PyErr {
    use ErrorKind::*;
    let message = error.to_string();
    match error.kind() {
        NoDriver => exceptions::NoDriverError::new_err(message),
        OutOfMemory => exceptions::OutOfMemoryError::new_err(message),
        DeviceFault => exceptions::DeviceFaultError::new_err(message),
        Busy => exceptions::BusyError::new_err(message),
        NotFound if error.detail::<custrata::info::Error>().is_some() => invalid(message),
        Io | Corrupt | NotFound => exceptions::DiskError::new_err((errno(&error), message)),
        ShutDown => exceptions::ShutDownError::new_err(message),
        ContextMismatch | LengthMismatch | OutOfBounds | InvalidInput => invalid(message),
        _ => exceptions::Error::new_err(message),
    }
}

fn errno(error: &Error) -> i32 {
    match error.kind() {
        // What file systems give for a failed checksum.
        ErrorKind::Corrupt => libc::EBADMSG,
        ErrorKind::NotFound => libc::ENOENT,
        _ => error.detail::<io::Error>().and_then(io::Error::raw_os_error).unwrap_or(libc::EIO),
    }
}

/// Whether `error` is one of our exceptions, other than `InvalidInputError`.
pub(crate) fn is_runtime_error(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<exceptions::Error>(py)
        && !error.is_instance_of::<exceptions::InvalidInputError>(py)
}

/// An `InvalidInputError`.
pub(crate) fn invalid(message: impl Into<String>) -> PyErr {
    exceptions::InvalidInputError::new_err(message.into())
}

/// An exception from a user's function, on its way through the storage to the call that ran it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Raised {
    message: String,
    exception: Object,
}

impl Raised {
    pub(crate) fn error(py: Python<'_>, exception: PyErr) -> Error {
        let message = exception.to_string();
        let exception = Object::new(exception.into_value(py).into_any());
        Error::new(ErrorKind::Other, Self { message, exception })
    }
}

/// Runs `work` without the GIL.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    hang_at_exit();
    py.detach(work).map_err(|error| match error.detail::<Raised>() {
        Some(raised) => PyErr::from_value(raised.exception.get(py).into_bound(py)),
        None => raise(error),
    })
}
