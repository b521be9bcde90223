//! Device memory that other libraries can see, and the order between their work and ours.
//!
//! Exporting memory by DLPack or `__cuda_array_interface__` starts a [`Loan`], and the library that
//! takes it is the *consumer*. We cannot see a consumer's work, and it may use any stream. So we
//! *fence*: we record an event for the whole context, and count that event as a use of the memory.
//! Our own accesses fence first while a loan lives, and a loan's end is fenced before the memory
//! can be evicted, reused or freed.

use std::ops::Range;
use std::sync::Arc;

use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Ordering};
use custrata::plumbing::{Access, Pending, Resource, Use};
use custrata::storage::PinGuard;
use custrata::{DeviceBuffer, Result, Slice, SliceMut, Stream, View};
use pyo3::prelude::*;

use crate::consumer_stream::ConsumerStream;
use crate::gpu::Gpu;
use crate::owner;
use crate::write_detection::WriteDetector;

/// Bytes on the device. Any thread may use them at any time, as with a NumPy array.
pub(crate) struct Memory {
    pub(crate) gpu: Arc<Gpu>,
    /// Declared before `backing`, so that it is dropped before the pin. Otherwise an eviction would
    /// free nothing.
    resource: Arc<Resource>,
    len: usize,
    backing: Backing,
    /// The number of loans that may only read, and of those that may write.
    loans: [AtomicUsize; 2],
    was_lent: AtomicBool,
    consumer: Arc<ConsumerStream>,
}

/// What keeps the bytes where they are.
pub(crate) enum Backing {
    /// A block of the pool, which `resource` owns.
    Pool,
    Storage {
        pin: PinGuard,
        detector: Arc<WriteDetector>,
        consumer: Arc<ConsumerStream>,
    },
    /// Another library's object. That library may use the bytes at any time.
    Foreign(Option<Py<PyAny>>),
}

impl Memory {
    /// `whole` is all of a buffer or of a stored object, which nothing else will write.
    pub(crate) fn new(gpu: &Arc<Gpu>, whole: Slice<'_, u8>, backing: Backing) -> Arc<Self> {
        let (resource, len) = (whole.as_use().resource.clone(), whole.len());
        let (loans, was_lent) = Default::default();
        let consumer = match &backing {
            Backing::Storage { consumer, .. } => consumer.clone(),
            _ => Arc::default(),
        };
        Arc::new(Self { gpu: gpu.clone(), resource, len, backing, loans, was_lent, consumer })
    }

    /// From the pool, with unspecified values.
    pub(crate) fn allocate(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>> {
        Ok(Self::new(gpu, gpu.work.alloc(len)?.as_slice(), Backing::Pool))
    }

    /// # Safety
    /// The device can reach `range` while `owner` lives.
    pub(crate) unsafe fn borrow(
        gpu: &Arc<Gpu>,
        range: Range<u64>,
        owner: Py<PyAny>,
    ) -> Result<Arc<Self>> {
        let len = (range.end - range.start) as usize;
        // SAFETY: `drop` keeps the owner until our work is done, and `wait_for_consumers` orders the rest.
        let buffer = unsafe { DeviceBuffer::from_raw(gpu.context(), range.start, len, ()) }?;
        Ok(Self::new(gpu, buffer.as_slice(), Backing::Foreign(Some(owner))))
    }

    pub(crate) fn slice(&self) -> Slice<'_, u8> {
        // SAFETY: the resource holds `len` bytes. The host never refers to them, so a race between
        // Python threads only leaves their values unspecified.
        unsafe { Slice::from_resource(&self.resource, 0, self.len) }
    }

    pub(crate) fn slice_mut(&self) -> SliceMut<'_, u8> {
        // SAFETY: as in `slice`.
        unsafe { SliceMut::from_resource(&self.resource, 0, self.len) }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        let start = if self.len == 0 { 0 } else { self.slice().address() };
        start..start + self.len as u64
    }

    pub(crate) fn as_use(&self, access: Access) -> Use<'_> {
        Use { resource: &self.resource, access }
    }

    fn loans(&self, access: Access) -> &AtomicUsize {
        &self.loans[usize::from(access == Access::Write)]
    }

    /// The access that another library may be making, if it conflicts with our `access`.
    fn conflicting_foreign_access(&self, access: Access) -> Option<Access> {
        let is_lent = |access| self.loans(access).load(Ordering::SeqCst) > 0;
        if is_lent(Access::Write) || matches!(self.backing, Backing::Foreign(_)) {
            return Some(Access::Write);
        }
        Some(Access::Read).filter(|&read| access == Access::Write && is_lent(read))
    }

    /// Orders our next `access` after the work that other libraries have queued. Returns all the
    /// work that the access must wait for.
    pub(crate) fn wait_for_consumers(&self, access: Access) -> Result<Pending> {
        if let Some(theirs) = self.conflicting_foreign_access(access) {
            self.fence(theirs)?;
        }
        Ok(self.conflicts(access))
    }

    /// Counts all work in the context so far as another library's use of the memory.
    fn fence(&self, access: Access) -> Result<()> {
        self.consumer.fence(self, || self.gpu.fence(&[self.as_use(access)]).map(drop))
    }

    /// Whether another library may be using the memory.
    pub(crate) fn is_shared(&self) -> bool {
        self.conflicting_foreign_access(Access::Write).is_some()
    }

    /// The recorded uses that this access must wait for.
    pub(crate) fn conflicts(&self, access: Access) -> Pending {
        self.resource.conflicts(access)
    }

    /// After our `access`, the work that other libraries must wait for and do not know of.
    pub(crate) fn work_unknown_to_consumers(&self, access: Access) -> Pending {
        self.conflicting_foreign_access(access)
            .map(|theirs| self.resource.conflicts(theirs))
            .unwrap_or_default()
    }

    /// Whether a write is kept even if the consumer was told to read only.
    pub(crate) fn detects_writes(&self) -> bool {
        matches!(self.backing, Backing::Storage { .. })
    }

    /// Lends the memory to a library that orders its own work. Also returns any hash that is still
    /// reading the memory. The caller must wait for that hash, or a write could go undetected.
    pub(crate) fn lend(self: &Arc<Self>, access: Access) -> Result<(Loan, Pending)> {
        self.consumer.begin_loan(self, access, None, |_| Ok(self.begin_loan(access)), |_| Ok(()))
    }

    /// Lends the memory for work on `stream`, which is made to wait for earlier uses. `id` is the
    /// driver's id of the stream.
    pub(crate) fn lend_to(
        self: &Arc<Self>,
        access: Access,
        stream: &Stream,
        id: Option<u64>,
    ) -> Result<Loan> {
        let lend = |may_have_others| {
            if may_have_others && let Some(theirs) = self.conflicting_foreign_access(access) {
                self.gpu.fence(&[self.as_use(theirs)])?;
            }
            Ok(self.begin_loan(access).0)
        };
        self.consumer.begin_loan(self, access, id, lend, |work| stream.wait_for_pending(work))
    }

    fn begin_loan(self: &Arc<Self>, access: Access) -> (Loan, Pending) {
        let hashing = match &self.backing {
            Backing::Storage { detector, .. } => detector.begin_loan(self.slice()),
            _ => Pending::new(),
        };
        self.loans(access).fetch_add(1, Ordering::SeqCst);
        self.was_lent.store(true, Ordering::SeqCst);
        (Loan(Some(LentMemory { memory: self.clone(), access })), hashing)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Backing::Foreign(owner) = &mut self.backing else { return };
        if !self.gpu.is_usable() {
            return;
        }
        let pending = self.resource.conflicts(Access::Write);
        // Memory that was never lent is dropped by a Python thread, which can release the owner.
        if self.was_lent.load(Ordering::SeqCst) || !matches!(pending.is_done(), Ok(true)) {
            owner::release_after(&self.gpu, pending, owner.take());
        }
    }
}

/// Another library's right to use the memory. It may be dropped on any thread, at any time.
pub(crate) struct Loan(Option<LentMemory>);

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(lent) = self.0.take() {
            lent.memory.gpu.clone().end_loan(lent);
        }
    }
}

/// Keeps lent memory alive from the start of a loan until the loan's end has been fenced.
pub(crate) struct LentMemory {
    memory: Arc<Memory>,
    access: Access,
}

impl LentMemory {
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.memory.backing, Backing::Foreign(_))
    }

    /// Fences the consumer's work. If this returns true the loan has ended, and the caller must
    /// drop this value. Otherwise the caller tries again later.
    pub(crate) fn fence_consumer(&self) -> bool {
        let memory = &self.memory;
        let fenced = memory.fence(self.access);
        let is_fenced = fenced.err().is_none_or(|error| error.ends_all_work());
        if is_fenced && let Backing::Storage { pin, detector, .. } = &memory.backing {
            detector.end_loan(memory.slice(), pin);
        }
        is_fenced
    }
}

impl Drop for LentMemory {
    fn drop(&mut self) {
        self.memory.loans(self.access).fetch_sub(1, Ordering::SeqCst);
    }
}
