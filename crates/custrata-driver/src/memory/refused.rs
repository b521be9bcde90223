//! The error that gives a value back.

use std::fmt;

use crate::Error;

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
