//! The one ordering mechanism, which pools, storage, graphs and futures all use.
//!
//! A [`Timeline`] counts a stream's submissions, and a [`Point`] is one such count. A
//! [`Resource`] remembers, for each stream, the last point that used it and the last that wrote
//! it. Use on one stream costs no driver call; an event is recorded only when another stream or
//! the host needs a point.
//!
//! A submission goes: wait, submit, count, stamp. A recorder reads the count before it records,
//! so an event covers at least the count that it is filed under.
//!
//! Lock order: a resource's record, then a timeline's locks, then the context's spare events. No
//! lock here is held across a driver call, except the gates of resources that are in graphs.

mod graph_refs;
mod one_or_many;
mod point;
mod record;
mod recycle;
mod resource;
mod timeline;

pub use self::graph_refs::find_use_of_graph_resource;
pub(crate) use self::graph_refs::{GraphRef, ReplayGuard};
pub use self::point::{Pending, Point};
pub use self::record::Access;
pub(crate) use self::recycle::Recycled;
pub use self::resource::{ALIGNMENT, Allocator, Block, Owner, Resource, Use};
pub use self::timeline::Timeline;
pub(crate) use self::timeline::readiness;

/// A number that is never 0 and never repeats, as handles do.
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
