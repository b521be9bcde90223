//! An instance's reusable scratch memory.
//!
//! Each kind of scratch has a cache of one allocation, which only grows. A [`Scratch`] takes the
//! allocation out of the cache and puts it back when dropped, so no lock is held meanwhile and a
//! second borrower gets other memory. Uses are ordered as any buffer's are, so a `Scratch` may be
//! dropped before its work has run.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, mem};

use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::plumbing::{Access, Pending, Resource, bytes_of, require_usable};

use super::Instance;
use crate::{Buffer, HostViewMut, Pod, Result, Slice, SliceMut, Stream, View, ViewMut, kind};

/// Scratch sizes are rounded up to a multiple of this.
pub(super) const ALIGNMENT: usize = 128;

pub(super) struct ScratchCache<Kind>(Mutex<Cached>, PhantomData<Kind>);

#[derive(Default)]
struct Cached {
    bytes: usize,
    /// An allocation of `bytes`, or `None` while it is lent.
    idle: Option<Arc<Resource>>,
    zeroed: bool,
}

impl<Kind> Default for ScratchCache<Kind> {
    fn default() -> Self {
        Self(Mutex::default(), PhantomData)
    }
}

impl<Kind> ScratchCache<Kind> {
    pub(super) fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    /// The work that still uses the memory.
    pub(super) fn pending(&self) -> Pending {
        self.0.lock().idle.as_ref().map(|idle| idle.conflicts(Access::Write)).unwrap_or_default()
    }

    /// Drops the cached allocation, so that the next loan may be smaller.
    pub(super) fn clear(&self) {
        let cached = mem::take(&mut *self.0.lock());
        drop(cached);
    }

    fn lend<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        allocate: impl FnOnce(usize) -> Result<Buffer<u8, Kind>>,
    ) -> Result<Scratch<'_, T, Kind>> {
        require_usable(stream.context().driver().is_usable())?;
        let needed = bytes_of::<T>(len)?.next_multiple_of(ALIGNMENT);
        let mut cached = self.0.lock();
        let (had, idle, zeroed) = (cached.bytes, cached.idle.take(), cached.zeroed);
        drop(cached);
        let bytes = had.max(needed);
        // Free an allocation that is too small first, so that the pool can reuse it for the new one.
        let idle = idle.filter(|_| had == bytes);
        let zeroed = zeroed && idle.is_some();
        let resource = idle.map_or_else(|| allocate(bytes).map(Buffer::into_resource), Ok)?;
        let mut cached = self.0.lock();
        let too_small =
            (cached.bytes < bytes).then(|| mem::replace(&mut *cached, Cached::of(bytes)));
        drop((cached, too_small));
        // SAFETY: the resource is a whole allocation of this kind with room for `len` elements,
        // and is out of the cache until the loan ends.
        let buffer = unsafe { Buffer::from_resource(resource, len) };
        Ok(Scratch { buffer, cache: self, bytes, zeroed })
    }
}

impl Cached {
    fn of(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }
}

impl ScratchCache<kind::Device> {
    pub(super) fn lend_on<T: Pod>(&self, stream: &Stream, len: usize) -> Result<Scratch<'_, T>> {
        self.lend(stream, len, |bytes| stream.alloc(bytes))
    }

    pub(super) fn lend_zeros(&self, stream: &Stream, len: usize) -> Result<Scratch<'_, u32>> {
        let mut flags = self.lend_on(stream, len)?;
        if !mem::take(&mut flags.zeroed) {
            // SAFETY: the resource has that many bytes, and the loan is not handed out yet.
            let mut all = unsafe { SliceMut::from_resource(flags.resource(), 0, flags.bytes) };
            stream.fill(&mut all, 0_u8)?;
        }
        Ok(flags)
    }
}

/// Memory on loan from an [`Instance`], which copies and launches take as they take a buffer.
///
/// Drop it as soon as its work is queued. Whatever uses the memory next waits for that work.
///
/// Two loans of one kind at the same time get different memory, and the instance keeps the larger.
/// Scratch that a graph has captured stays with the graph.
pub struct Scratch<'a, T: Pod, Kind = kind::Device> {
    buffer: Buffer<T, Kind>,
    cache: &'a ScratchCache<Kind>,
    bytes: usize,
    /// Whether all `bytes` will be zero once its work is done.
    pub(super) zeroed: bool,
}

impl<T: Pod, Kind> Scratch<'_, T, Kind> {
    custrata_driver::view_mut_methods!(T);
}

impl Scratch<'_, u32> {
    /// Ends a loan of [flags](Instance::zeroed_flags) whose kernels set them back to zero, which saves
    /// clearing them for the next loan. If the flags are not zero, the next loan sees their values.
    pub fn left_zeroed(mut self) {
        self.zeroed = true;
    }
}

impl<T: Pod> Scratch<'_, T, kind::Pinned> {
    /// As [`Buffer::write`].
    pub fn write(&mut self) -> Result<HostViewMut<'_, T>> {
        self.buffer.write()
    }
}

impl<T: Pod, Kind> Deref for Scratch<'_, T, Kind> {
    type Target = Buffer<T, Kind>;

    fn deref(&self) -> &Self::Target {
        &self.buffer
    }
}

impl<T: Pod, Kind> View for Scratch<'_, T, Kind> {
    type Element = T;

    fn as_slice(&self) -> Slice<'_, T> {
        self.buffer.as_slice()
    }
}

impl<T: Pod, Kind> ViewMut for Scratch<'_, T, Kind> {
    fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        self.buffer.as_slice_mut()
    }
}

impl<T: Pod, Kind> Drop for Scratch<'_, T, Kind> {
    fn drop(&mut self) {
        let resource = self.buffer.resource();
        // A graph may replay at any time, so memory that a graph has captured is not lent again.
        if !self.context().driver().is_usable() || resource.is_in_graph() {
            return;
        }
        let mut cached = self.cache.0.lock();
        if cached.bytes == self.bytes && cached.idle.is_none() {
            (cached.idle, cached.zeroed) = (Some(resource.clone()), self.zeroed);
        }
    }
}

impl<T: Pod, Kind> fmt::Debug for Scratch<'_, T, Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scratch({:?})", self.buffer)
    }
}

/// The bytes that an instance's scratch memory has grown to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ScratchSizes {
    /// For [`Instance::scratch`].
    pub device: usize,
    /// For [`Instance::zeroed_flags`].
    pub flags: usize,
    /// For [`Instance::pinned_scratch`].
    pub pinned: usize,
    /// The regions of all slots of [`Instance::team_scratch`].
    pub team: usize,
}

impl Instance {
    /// Lends device memory with unspecified values. It only grows, in steps of 128 bytes.
    pub fn scratch<T: Pod>(&self, len: usize) -> Result<Scratch<'_, T>> {
        self.0.scratch.lend_on(self.stream(), len)
    }

    /// Lends device memory that is zero, for counters and flags. It grows as `scratch` does.
    pub fn zeroed_flags(&self, len: usize) -> Result<Scratch<'_, u32>> {
        self.0.flags.lend_zeros(self.stream(), len)
    }

    /// Lends pinned memory with unspecified values, for kernels to write results to.
    /// [`read`](Buffer::read) waits for them. It grows as `scratch` does.
    pub fn pinned_scratch<T: Pod>(&self, len: usize) -> Result<Scratch<'_, T, kind::Pinned>> {
        self.0.pinned.lend(self.stream(), len, |bytes| self.runtime().pinned_pool().alloc(bytes))
    }

    /// How large each kind of scratch has grown. In a forked child all are 0.
    pub fn scratch_sizes(&self) -> ScratchSizes {
        if !self.runtime().driver().is_usable() {
            return ScratchSizes::default();
        }
        let inner = &self.0;
        ScratchSizes {
            device: inner.scratch.bytes(),
            flags: inner.flags.bytes(),
            pinned: inner.pinned.bytes(),
            team: inner.teams.bytes(),
        }
    }
}
