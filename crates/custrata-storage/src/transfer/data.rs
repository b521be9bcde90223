//! The memory, or the file, of one copy of an object.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use custrata_driver::plumbing::{Access, Pending, Resource};
use custrata_driver::{Result, Slice, SliceMut, Stream};
use custrata_pool::HostBuffer;

use crate::Tier;
use crate::disk::Blob;

/// A user's own kind of object, while it is on a device.
pub(crate) trait Value: Any + Send + Sync {
    /// # Safety
    /// Nothing has the value uniquely.
    unsafe fn save(&self, stream: &Stream, to: SliceMut<'_, u8>) -> Result<()>;

    fn resource(&self) -> Option<&Arc<Resource>>;
}

pub(crate) type Loader = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;
pub(crate) type Restorer = dyn Fn(&Stream, Slice<'_, u8>) -> Result<Data> + Send + Sync;

/// What an object is made from when it has no copy to be made from.
#[derive(Clone, Default)]
pub(crate) enum Origin {
    /// Its first holder fills it.
    #[default]
    Unfilled,
    Zeros,
    /// Zeros, also in place of what was written.
    Scratch,
    Loader(Arc<Loader>),
    /// It always has a copy; on a device that is a [`Value`].
    Value(Arc<Restorer>),
}

/// Clones share the bytes. The manager's table says who may use them, and how.
#[derive(Clone, Default)]
pub(crate) enum Data {
    #[default]
    Nothing,
    Device(Arc<Resource>),
    Value(Arc<dyn Value>),
    Pinned(Arc<Resource>),
    Host(Arc<Pageable>),
    Disk(Arc<Blob>),
}

pub(crate) struct Pageable {
    address: usize,
    _owner: HostBuffer<u8>,
}

impl From<HostBuffer<u8>> for Data {
    fn from(mut buffer: HostBuffer<u8>) -> Self {
        let address = buffer.as_mut_ptr().expose_provenance();
        Self::Host(Arc::new(Pageable { address, _owner: buffer }))
    }
}

impl Data {
    pub(crate) fn tier(&self) -> Option<Tier> {
        match self {
            Self::Nothing => None,
            Self::Device(_) | Self::Value(_) => Some(Tier::Device),
            Self::Pinned(_) => Some(Tier::Pinned),
            Self::Host(_) => Some(Tier::Host),
            Self::Disk(_) => Some(Tier::Disk),
        }
    }

    /// The record of the GPU work on it.
    #[inline]
    pub(crate) fn resource(&self) -> Option<&Arc<Resource>> {
        match self {
            Self::Device(resource) | Self::Pinned(resource) => Some(resource),
            Self::Value(value) => value.resource(),
            _ => None,
        }
    }

    /// The GPU work that a use with this access has to wait for.
    pub(crate) fn conflicts(&self, access: Access) -> Pending {
        self.resource().map(|resource| resource.conflicts(access)).unwrap_or_default()
    }

    /// Blocks until the host may use it. Readers that died in a fault leave the bytes good.
    pub(crate) fn wait(&self, access: Access) -> Result<()> {
        self.conflicts(Access::Read).wait()?;
        self.conflicts(access).points().iter().try_for_each(|reader| match reader.wait() {
            Err(error) if error.ends_all_work() => Ok(()),
            outcome => outcome,
        })
    }

    /// The first `len` elements of a copy in host memory.
    #[inline]
    pub(crate) fn on_host<T>(&self, len: usize) -> *mut [T] {
        let address = match self {
            Self::Pinned(resource) => resource.block().address as usize,
            Self::Host(pageable) => pageable.address,
            _ => unreachable!("the copy is in host memory"),
        };
        // An empty block has no address, and a Rust slice needs an aligned one.
        let start = match len * size_of::<T>() {
            0 => NonNull::dangling().as_ptr(),
            _ => ptr::with_exposed_provenance_mut(address),
        };
        ptr::slice_from_raw_parts_mut(start, len)
    }
}
