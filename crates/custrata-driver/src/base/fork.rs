//! The rule for locks after `fork`.
//!
//! A forked child has only the thread that forked. A lock that another thread held at that moment
//! stays locked for ever, and the data behind it may be half written. So a child must not touch any
//! shared state that it inherited, even in `Drop`. The same holds once the process has begun to
//! exit, when background threads stop where they are.
//!
//! Most code keeps the rule by entering its context before it takes a lock, since every driver call
//! fails in such a process. State that is reached without a driver call sits in a [`ForkGuard`].

use std::fmt;
use std::mem::ManuallyDrop;

use custrata_sys::process;

use super::error::{Error, ErrorKind, Result};

/// A lock, or other shared state, that a forked child or an exiting process can neither reach nor
/// drop.
pub struct ForkGuard<T> {
    epoch: u64,
    value: ManuallyDrop<T>,
}

impl<T> ForkGuard<T> {
    /// Ties `value` to the calling process.
    pub fn new(value: T) -> Self {
        Self { epoch: process::watch(), value: ManuallyDrop::new(value) }
    }

    /// The value, or `None` in a forked child or an exiting process.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        (self.epoch == process::epoch()).then_some(&self.value)
    }

    /// As [`ForkGuard::get`], with an [`ErrorKind::ShutDown`] in place of `None`.
    #[inline]
    pub fn require(&self) -> Result<&T> {
        self.get().ok_or_else(unusable)
    }
}

impl<T: Default> Default for ForkGuard<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for ForkGuard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// Fails as [`ForkGuard::require`] does, unless `is_usable`.
#[inline]
pub fn require_usable(is_usable: bool) -> Result<()> {
    if is_usable { Ok(()) } else { Err(unusable()) }
}

#[cold]
fn unusable() -> Error {
    let message = "the process is exiting or is a forked child, and cannot use what it made \
                   before; start a new program in place of forking";
    Error::new(ErrorKind::ShutDown, message)
}
