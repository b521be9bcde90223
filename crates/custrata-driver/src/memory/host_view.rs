//! The host's access to memory that the GPU also uses.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use crate::base::sync::Ordering;
use crate::core::tracking::{Access, Pending, Resource, Use};
use crate::kind::HostVisible;
use crate::{Buffer, Error, ErrorKind, Pod, Result, View};

/// A buffer's elements as a Rust slice. No GPU work writes them while it lives.
pub struct HostView<'a, T> {
    // An address, not a reference. A reference that is passed to a function has to stay valid until
    // the function returns, though a replay may write the elements as soon as the view is dropped.
    address: u64,
    len: usize,
    _open: HostViewCount<'a>,
    _elements: PhantomData<&'a [T]>,
}

/// A buffer's elements as a mutable Rust slice. No GPU work uses them while it lives.
pub struct HostViewMut<'a, T>(HostView<'a, T>, PhantomData<&'a mut [T]>);

/// Counts as one of a resource's host views.
pub(super) struct HostViewCount<'a>(&'a Resource);

impl<'a> HostViewCount<'a> {
    /// Waits for the work that conflicts with the use. A write borrows its buffer uniquely.
    pub(super) fn new(Use { resource, access }: Use<'a>) -> Result<Self> {
        if !resource.context().driver().is_usable() {
            let message = "the process is exiting or is a forked child, where the memory may be \
                           unmapped; copy the values out earlier";
            return Err(Error::new(ErrorKind::ShutDown, message));
        }
        match access {
            // Under a unique borrow, any view that is still counted was leaked with `mem::forget`.
            Access::Write => resource.host_views().store(1, Ordering::SeqCst),
            _ => _ = resource.host_views().fetch_add(1, Ordering::SeqCst),
        }
        let open = Self(resource);
        resource.wait_for_replay_submissions()?;
        resource.conflicts(access).wait()?;
        Ok(open)
    }
}

impl Drop for HostViewCount<'_> {
    fn drop(&mut self) {
        self.0.host_views().fetch_sub(1, Ordering::SeqCst);
    }
}

/// An empty buffer has no address, and a Rust slice needs one.
pub(super) fn elements_at<T>(address: u64, len: usize) -> *mut [T] {
    let start = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
    ptr::slice_from_raw_parts_mut(start.unwrap_or(NonNull::dangling()).as_ptr(), len)
}

impl<T: Pod, Kind: HostVisible> Buffer<T, Kind> {
    /// The work that [`Buffer::read`] or [`Buffer::write`] would block for now, or the error with
    /// which they would be refused.
    pub(crate) fn host_conflicts(&self, access: Access) -> Result<Pending> {
        Kind::require_host_access(self.resource()).map(|()| self.resource().conflicts(access))
    }

    /// Blocks until the GPU has finished writing the buffer, and lends its elements.
    ///
    /// For managed memory it needs concurrent managed access; [`Buffer::with_host`] does not.
    pub fn read(&self) -> Result<HostView<'_, T>> {
        self.open(Access::Read)
    }

    /// Blocks until the GPU has finished with the buffer, and lends its elements.
    ///
    /// For managed memory it needs concurrent managed access; [`Buffer::with_host`] does not.
    pub fn write(&mut self) -> Result<HostViewMut<'_, T>> {
        Ok(HostViewMut(self.open(Access::Write)?, PhantomData))
    }

    fn open(&self, access: Access) -> Result<HostView<'_, T>> {
        let (resource, address, len) =
            (self.resource(), self.as_slice().unified_address(), self.len());
        Kind::require_host_access(resource)?;
        let _open = HostViewCount::new(Use { resource, access })?;
        Ok(HostView { address, len, _open, _elements: PhantomData })
    }
}

impl<T> Deref for HostView<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is the host's, initialised and aligned. Earlier writes are done, and
        // the borrow of the buffer and `_open` keep out new ones.
        unsafe { &*elements_at(self.address, self.len) }
    }
}

impl<T> Deref for HostViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for HostViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `HostView`, for all uses, since the buffer is borrowed uniquely.
        unsafe { &mut *elements_at(self.0.address, self.0.len) }
    }
}

impl<T: fmt::Debug> fmt::Debug for HostView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for HostViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
