//! The memory, or the file, of one replica.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::{Access, Block, Pending, Resource};
use custrata_pool::HostBuffer;

use super::Entry;
use crate::backing::Backing;
use crate::codec::{Codec, Decoded};
use crate::core::{Memory, TierId};
use crate::disk::Blob;
use crate::{Tier, TypeTag, WriteCheck};

/// A persistent object's name, and what its file says of its elements.
pub(crate) type Key = Arc<(String, TypeTag)>;

/// What the engine needs to make the replicas of an object that is not just plain bytes.
#[derive(Default)]
pub(crate) struct Attributes {
    /// Its loader, or its range of a file.
    pub(crate) backing: Backing,
    pub(crate) codec: Option<Arc<dyn Codec>>,
    pub(crate) key: Option<Key>,
}

impl Attributes {
    pub(super) fn of(entry: &Entry) -> &Self {
        entry.attributes().unwrap_or(&Self { backing: Backing::None, codec: None, key: None })
    }
}

#[derive(Clone)]
pub(crate) struct Check(pub(super) Arc<dyn WriteCheck>);

impl PartialEq for Check {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Clones share the bytes. The table says who may use them, and how.
#[derive(Clone, Default)]
pub(crate) enum Data {
    #[default]
    Nothing,
    Device(Arc<Resource>),
    Decoded(Arc<dyn Decoded>),
    Pinned(Arc<Resource>),
    /// Pinned memory, in a form that only the table may hold.
    Thin(Thin),
    Host(Arc<Pageable>),
    Disk(Arc<Blob>),
}

/// The copy that may still be using a thin replica.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LastCopy {
    None,
    /// It reads the replica.
    Upload,
    /// It writes the replica.
    Download,
}

/// A [thin](super::thin) replica's block of the pinned pool. Dropping this does not free the block.
#[derive(Clone, Copy)]
pub(crate) struct Thin {
    pub(super) address: u64,
    pub(super) token: u32,
    pub(super) bytes: u32,
    pub(super) last_copy: LastCopy,
    /// The device of the last copy.
    pub(super) device: TierId,
    /// The low bits of the last copy's count on its stream.
    pub(super) count: u32,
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

impl Memory for Data {
    type Attributes = Attributes;
    type Check = Check;

    #[inline]
    fn replays(&self) -> u64 {
        self.resource().map_or(0, |resource| resource.writing_replays())
    }

    #[inline]
    fn is_in_graph(&self) -> bool {
        match self {
            Self::Device(resource) => resource.is_in_graph(),
            Self::Decoded(_) => self.capturable().is_some_and(|part| part.is_in_graph()),
            _ => false,
        }
    }

    fn is_lost(&self) -> bool {
        let is_faulted = |resource: &Arc<Resource>| resource.context().fault().is_some();
        self.tier() == Some(Tier::Device) && self.resource().is_some_and(is_faulted)
    }

    fn is_pageable(&self) -> bool {
        matches!(self, Self::Host(_))
    }

    fn has_key(&self) -> bool {
        matches!(self, Self::Disk(blob) if blob.key().is_some())
    }

    /// A bulk upload names all its sources by their offsets from one address.
    #[inline]
    fn suits_bulk(&self) -> bool {
        let has_one_address = |it: &Block| it.bytes > 0 && it.address == it.device_address;
        matches!(self, Self::Thin(_))
            || matches!(self, Self::Pinned(it) if has_one_address(it.block()))
    }
}

impl Data {
    /// What a graph would refer to, as far as is known.
    pub(super) fn capturable(&self) -> Option<Arc<Resource>> {
        match self {
            Self::Decoded(decoded) if decoded.resource().is_none() => decoded.captured(),
            _ => self.resource().cloned(),
        }
    }

    pub(crate) fn tier(&self) -> Option<Tier> {
        match self {
            Self::Nothing => None,
            Self::Device(_) | Self::Decoded(_) => Some(Tier::Device),
            Self::Pinned(_) | Self::Thin(_) => Some(Tier::Pinned),
            Self::Host(_) => Some(Tier::Host),
            Self::Disk(_) => Some(Tier::Disk),
        }
    }

    /// The record of the GPU work on it.
    #[inline]
    pub(crate) fn resource(&self) -> Option<&Arc<Resource>> {
        match self {
            Self::Device(resource) | Self::Pinned(resource) => Some(resource),
            Self::Decoded(value) => value.resource(),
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

    /// The first `len` elements of a replica in host memory.
    #[inline]
    pub(crate) fn on_host<T>(&self, len: usize) -> *mut [T] {
        let address = match self {
            Self::Pinned(resource) => resource.block().address as usize,
            Self::Thin(thin) => thin.address as usize,
            Self::Host(pageable) => pageable.address,
            _ => unreachable!("the replica is in host memory"),
        };
        // An empty block has no address, and a Rust slice needs an aligned one.
        let start = match len * size_of::<T>() {
            0 => NonNull::dangling().as_ptr(),
            _ => ptr::with_exposed_provenance_mut(address),
        };
        ptr::slice_from_raw_parts_mut(start, len)
    }
}
