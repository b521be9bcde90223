//! The host's access to memory that the GPU also uses.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use crate::kind::HostVisible;
use crate::plumbing::sync::Ordering;
use crate::tracking::{Access, Pending, Resource, Use};
use crate::{Buffer, Error, ErrorKind, Pod, Result, View, ViewMut};

/// A buffer's elements as a Rust slice. No GPU work writes them while it lives.
#[derive(Debug)]
pub struct HostView<'a, T> {
    elements: &'a [T],
    _open: Open<'a>,
}

/// A buffer's elements as a mutable Rust slice. No GPU work uses them while it lives.
#[derive(Debug)]
pub struct HostViewMut<'a, T> {
    elements: &'a mut [T],
    _open: Open<'a>,
}

/// Counts as one of a resource's host views.
#[derive(Debug)]
pub(super) struct Open<'a>(&'a Resource);

impl<'a> Open<'a> {
    /// Waits for the work that conflicts with the use. A write borrows its buffer uniquely.
    pub(super) fn new(Use { resource, access }: Use<'a>) -> Result<Self> {
        if !resource.context().driver().is_usable() {
            let message = "the process is exiting or is a forked child, where the memory may be \
                           unmapped; copy the values out earlier";
            return Err(Error::new(ErrorKind::ShutDown, message));
        }
        match access {
            // Any view that is still counted was forgotten.
            Access::Write => resource.host_views().store(1, Ordering::SeqCst),
            _ => _ = resource.host_views().fetch_add(1, Ordering::SeqCst),
        }
        let open = Self(resource);
        resource.wait_for_replay_submissions()?;
        resource.conflicts(access).wait()?;
        Ok(open)
    }
}

impl Drop for Open<'_> {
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
        Kind::require_host_access(self.resource())?;
        let slice = self.as_slice();
        let _open = Open::new(slice.as_use())?;
        // SAFETY: the memory is the host's, initialised and aligned. Earlier writes are done, and
        // the borrow of `self` keeps out new ones.
        let elements = unsafe { &*elements_at(slice.unified_address(), slice.len()) };
        Ok(HostView { elements, _open })
    }

    /// Blocks until the GPU has finished with the buffer, and lends its elements.
    ///
    /// For managed memory it needs concurrent managed access; [`Buffer::with_host`] does not.
    pub fn write(&mut self) -> Result<HostViewMut<'_, T>> {
        Kind::require_host_access(self.resource())?;
        let slice = self.as_slice_mut();
        let _open = Open::new(slice.as_use())?;
        // SAFETY: the memory is the host's, initialised and aligned. Earlier uses are done, and
        // the unique borrow of `self` keeps out new ones.
        let elements = unsafe { &mut *elements_at(slice.unified_address(), slice.len()) };
        Ok(HostViewMut { elements, _open })
    }
}

impl<T> Deref for HostView<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.elements
    }
}

impl<T> Deref for HostViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.elements
    }
}

impl<T> DerefMut for HostViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.elements
    }
}
