//! The driver's handles, and ids for telling objects apart.

/// A number that is never 0, and is unique in the process. The driver reuses its handles, so they
/// cannot serve as ids.
pub fn fresh_id() -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering};
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// An opaque driver handle, which may be used from any thread.
#[derive(Debug)]
#[repr(transparent)]
pub struct Raw<T>(*mut T);

// SAFETY: we never dereference a handle, and the driver is thread-safe.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Wraps a handle.
    pub fn new(handle: *mut T) -> Self {
        Self(handle)
    }

    /// The handle.
    #[inline]
    pub fn get(self) -> *mut T {
        self.0
    }
}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

impl<T> PartialEq for Raw<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
