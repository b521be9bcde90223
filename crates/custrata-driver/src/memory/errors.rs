//! Errors that the kinds of memory share.

use std::fmt;

use custrata_sys::{CUdevice_attribute, CUresult, CallError};

use crate::{Device, Error, ErrorKind, Result};

/// The error of a call that takes a value, with that value unharmed. `?` turns it into an
/// [`Error`], and drops the value.
pub struct Refused<V> {
    error: Error,
    value: V,
}

impl<V> Refused<V> {
    #[doc(hidden)]
    pub fn new(error: Error, value: V) -> Self {
        Self { error, value }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value that the call was given.
    pub fn into_inner(self) -> V {
        self.value
    }
}

impl<V> From<Refused<V>> for Error {
    fn from(refused: Refused<V>) -> Self {
        refused.error
    }
}

impl<V> fmt::Display for Refused<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<V> fmt::Debug for Refused<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<V> std::error::Error for Refused<V> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Explained {
    pub(super) message: String,
    pub(super) source: Error,
}

/// For a call whose only unchecked input is the user's: says what the driver's refusal means.
/// Faults, errors with a kind of their own and the driver's own failures pass unchanged.
pub(crate) fn blame_input(message: &str) -> impl FnOnce(Error) -> Error {
    let saw_input = |call: &CallError| {
        let enters = ["cuCtx", "cuThread"].iter().any(|it| call.function().starts_with(it));
        !enters && call.status() != CUresult::CUDA_ERROR_UNKNOWN
    };
    move |source| match source.kind() {
        ErrorKind::Driver if source.detail().is_some_and(saw_input) => {
            Error::new(ErrorKind::InvalidInput, Explained { message: message.to_owned(), source })
        }
        _ => source,
    }
}

/// Fails with "`device` lacks `what`" unless it has the attribute.
pub(crate) fn require_feature(
    device: &Device,
    feature: CUdevice_attribute,
    what: &str,
) -> Result<()> {
    if device.raw_attribute(feature)? == 0 {
        return Err(Error::new(ErrorKind::Unsupported, format!("{device:?} lacks {what}")));
    }
    Ok(())
}
