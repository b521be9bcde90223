//! Owned, typed memory.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::core::tracking::{ALIGNMENT, Allocator, Recycled, Resource};
use crate::{Context, Error, ErrorKind, Pod, Result, Slice, SliceMut, Stream, View, ViewMut};

/// The kinds of memory that a [`Buffer`] can be in.
pub mod kind {
    /// The GPU's own memory.
    #[derive(Debug)]
    pub enum Device {}

    /// Host memory that the GPU can reach.
    #[derive(Debug)]
    pub enum Pinned {}

    /// Memory that the driver moves to whichever side touches it.
    #[derive(Debug)]
    pub enum Managed {}

    /// The kinds that the host can read and write.
    #[diagnostic::on_unimplemented(
        message = "the host cannot view `{Self}` memory",
        note = "`download` the buffer, or copy it into pinned memory"
    )]
    pub trait HostVisible: super::Sealed {}

    impl HostVisible for Pinned {}
    impl HostVisible for Managed {}
}

pub trait Sealed {
    /// Fails if the host could not touch the memory even with its work done.
    fn require_host_access(_: &Resource) -> Result<()> {
        Ok(())
    }
}

impl Sealed for kind::Pinned {}

/// Elements in memory that the GPU can reach, whoever allocated it.
///
/// Dropping a buffer never waits: the memory is given back once the work that uses it is done.
pub struct Buffer<T, Kind> {
    resource: Recycled,
    len: usize,
    _elements: PhantomData<(T, Kind)>,
}

/// Elements in the GPU's memory.
pub type DeviceBuffer<T> = Buffer<T, kind::Device>;

/// Elements in page-locked host memory, which streams copy at the full speed of the link and
/// without blocking the host.
pub type PinnedBuffer<T> = Buffer<T, kind::Pinned>;

/// Elements in managed memory, which has one address for the host and every device, and can be
/// larger than a device's memory.
pub type ManagedBuffer<T> = Buffer<T, kind::Managed>;

/// The size of `len` elements, if an allocation can hold them.
#[inline]
pub fn bytes_of<T>(len: usize) -> Result<usize> {
    const { assert!(align_of::<T>() <= ALIGNMENT, "elements may be aligned to at most 256 bytes") };
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| {
        let size = size_of::<T>();
        let message =
            format!("{len} elements of {size} bytes is more than any allocation can have");
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

impl<T: Pod, Kind> Buffer<T, Kind> {
    /// # Safety
    /// The resource is memory of this kind, aligned for `T`, with room for `len` elements. While
    /// the buffer lives, nothing else gives access to it.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_resource(resource: Arc<Resource>, len: usize) -> Self {
        Self { resource: Recycled::new(resource), len, _elements: PhantomData }
    }

    /// # Safety
    /// The allocator hands out memory of this kind.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn allocate(allocator: &Arc<dyn Allocator>, len: usize) -> Result<Self> {
        let resource = Resource::allocate(allocator, bytes_of::<T>(len)?)?;
        // SAFETY: the block is new, large enough, and aligned for any `T` that `bytes_of` takes.
        Ok(unsafe { Self::from_resource(resource, len) })
    }

    #[doc(hidden)]
    #[inline]
    pub fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    pub(super) fn resource_mut(&mut self) -> &mut Arc<Resource> {
        &mut self.resource
    }

    #[doc(hidden)]
    pub fn into_resource(self) -> Arc<Resource> {
        self.resource.into_inner()
    }

    /// The context that allocated the buffer.
    pub fn context(&self) -> &Context {
        self.resource.context()
    }

    crate::view_methods!(T);
    crate::view_mut_methods!(T);
}

impl<T: Pod, Kind> View for Buffer<T, Kind> {
    type Element = T;

    #[inline]
    fn as_slice(&self) -> Slice<'_, T> {
        // SAFETY: the resource holds `len` elements, and `&self` excludes writers.
        unsafe { Slice::from_resource(&self.resource, 0, self.len) }
    }
}

impl<T: Pod, Kind> ViewMut for Buffer<T, Kind> {
    #[inline]
    fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        // SAFETY: the resource holds `len` elements, and `&mut self` excludes all others.
        unsafe { SliceMut::from_resource(&self.resource, 0, self.len) }
    }
}

impl<T, Kind> fmt::Debug for Buffer<T, Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (element, address) = (std::any::type_name::<T>(), self.resource.block().address);
        write!(f, "Buffer([{element}; {}] at {address:#x})", self.len)
    }
}

impl Stream {
    /// Allocates device memory with unspecified values: from the pool that the stream is attached
    /// to, or else from the driver.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        // SAFETY: the host never dereferences a device buffer, so any memory will do.
        unsafe { Buffer::allocate(self.allocator(), len) }
    }
}
