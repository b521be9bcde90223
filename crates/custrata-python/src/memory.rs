//! Device memory that other libraries can see, and the order between their work and ours.

use std::ops::Range;
use std::sync::Arc;

use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Ordering};
use custrata::plumbing::{Access, Pending, Resource, Use};
use custrata::storage::PinGuard;
use custrata::{DeviceBuffer, Result, Slice, SliceMut, Stream, View};
use pyo3::prelude::*;

use crate::borrower::SoleBorrower;
use crate::gpu::Gpu;
use crate::owner;
use crate::watch::Watch;

/// Bytes on the device. Any thread may use them at any time, as with a NumPy array.
pub(crate) struct Memory {
    pub(crate) gpu: Arc<Gpu>,
    /// Dropped before the pin, or an eviction would free nothing.
    resource: Arc<Resource>,
    len: usize,
    keeper: Keeper,
    /// The loans that may read, and those that may also write.
    loans: [AtomicUsize; 2],
    was_lent: AtomicBool,
    borrower: Arc<SoleBorrower>,
}

/// What keeps the bytes where they are.
pub(crate) enum Keeper {
    /// The resource itself.
    Pool,
    Storage {
        pin: PinGuard,
        watch: Arc<Watch>,
        borrower: Arc<SoleBorrower>,
    },
    /// Another library's object. That library may use the bytes at any time.
    Foreign(Option<Py<PyAny>>),
}

impl Memory {
    /// `whole` is all of a buffer or of a stored object, which nothing else will write.
    pub(crate) fn new(gpu: &Arc<Gpu>, whole: Slice<'_, u8>, keeper: Keeper) -> Arc<Self> {
        let (resource, len) = (whole.as_use().resource.clone(), whole.len());
        let (loans, was_lent) = Default::default();
        let borrower = match &keeper {
            Keeper::Storage { borrower, .. } => borrower.clone(),
            _ => Arc::default(),
        };
        Arc::new(Self { gpu: gpu.clone(), resource, len, keeper, loans, was_lent, borrower })
    }

    /// From the pool, with unspecified values.
    pub(crate) fn allocate(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>> {
        Ok(Self::new(gpu, gpu.work.alloc(len)?.as_slice(), Keeper::Pool))
    }

    /// # Safety
    /// The device can reach `range` while `owner` lives.
    pub(crate) unsafe fn borrow(
        gpu: &Arc<Gpu>,
        range: Range<u64>,
        owner: Py<PyAny>,
    ) -> Result<Arc<Self>> {
        let len = (range.end - range.start) as usize;
        // SAFETY: `drop` keeps the owner until our work is done, and `catch_up` orders the rest.
        let buffer = unsafe { DeviceBuffer::from_raw(gpu.context(), range.start, len, ()) }?;
        Ok(Self::new(gpu, buffer.as_slice(), Keeper::Foreign(Some(owner))))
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

    /// The access by another library that could conflict with this one of ours.
    fn rival(&self, access: Access) -> Option<Access> {
        let is_lent = |access| self.loans(access).load(Ordering::SeqCst) > 0;
        if is_lent(Access::Write) || matches!(self.keeper, Keeper::Foreign(_)) {
            return Some(Access::Write);
        }
        Some(Access::Read).filter(|&read| access == Access::Write && is_lent(read))
    }

    /// Makes a use of ours follow what other libraries have queued, and returns all that it follows.
    pub(crate) fn catch_up(&self, access: Access) -> Result<Pending> {
        if let Some(theirs) = self.rival(access) {
            self.fence(theirs)?;
        }
        Ok(self.conflicts(access))
    }

    /// Counts all work in the context so far as another library's use of the memory.
    fn fence(&self, access: Access) -> Result<()> {
        self.borrower.fence(self, || self.gpu.fence(&[self.as_use(access)]).map(drop))
    }

    /// Whether another library may be using the memory.
    pub(crate) fn is_shared(&self) -> bool {
        self.rival(Access::Write).is_some()
    }

    /// The work on record that a use with this access has to follow.
    pub(crate) fn conflicts(&self, access: Access) -> Pending {
        self.resource.conflicts(access)
    }

    /// After a use of ours, the work that other libraries would not know to wait for.
    pub(crate) fn unannounced(&self, access: Access) -> Pending {
        self.rival(access).map(|theirs| self.resource.conflicts(theirs)).unwrap_or_default()
    }

    /// Whether a write is kept even if the borrower was told to read only.
    pub(crate) fn is_watched(&self) -> bool {
        matches!(self.keeper, Keeper::Storage { .. })
    }

    /// Lends it to a library that orders its own work. Also returns the hash of the memory, if one
    /// is running. A write before its end may be lost.
    pub(crate) fn lend(self: &Arc<Self>, access: Access) -> Result<(Loan, Pending)> {
        self.borrower.admit(self, access, None, |_| Ok(self.begin_loan(access)), |_| Ok(()))
    }

    /// Lends it for work on `stream`, which is made to wait for it. `id` is the driver's.
    pub(crate) fn lend_to(
        self: &Arc<Self>,
        access: Access,
        stream: &Stream,
        id: Option<u64>,
    ) -> Result<Loan> {
        let lend = |may_have_others| {
            if may_have_others && let Some(theirs) = self.rival(access) {
                self.gpu.fence(&[self.as_use(theirs)])?;
            }
            Ok(self.begin_loan(access).0)
        };
        self.borrower.admit(self, access, id, lend, |work| stream.wait_for_pending(work))
    }

    fn begin_loan(self: &Arc<Self>, access: Access) -> (Loan, Pending) {
        let hashing = match &self.keeper {
            Keeper::Storage { watch, .. } => watch.begin_loan(self.slice()),
            _ => Pending::new(),
        };
        self.loans(access).fetch_add(1, Ordering::SeqCst);
        self.was_lent.store(true, Ordering::SeqCst);
        (Loan(Some(Claim { memory: self.clone(), access })), hashing)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Keeper::Foreign(owner) = &mut self.keeper else { return };
        if !self.gpu.is_usable() {
            return;
        }
        let pending = self.resource.conflicts(Access::Write);
        // Unless it was lent, this is a Python thread, which can let go of the owner itself.
        if self.was_lent.load(Ordering::SeqCst) || !matches!(pending.is_done(), Ok(true)) {
            owner::release_after(&self.gpu, pending, owner.take());
        }
    }
}

/// Another library's right to use the memory. It may be dropped on any thread, at any time.
pub(crate) struct Loan(Option<Claim>);

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(claim) = self.0.take() {
            claim.memory.gpu.clone().take_back(claim);
        }
    }
}

/// Keeps lent memory until the borrower's work is accounted for.
pub(crate) struct Claim {
    memory: Arc<Memory>,
    access: Access,
}

impl Claim {
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.memory.keeper, Keeper::Foreign(_))
    }

    /// Accounts for the borrower's work, and says whether the claim may go. Then it must go.
    pub(crate) fn cover(&self) -> bool {
        let memory = &self.memory;
        let fenced = memory.fence(self.access);
        let is_covered = fenced.err().is_none_or(|error| error.ends_all_work());
        if is_covered && let Keeper::Storage { pin, watch, .. } = &memory.keeper {
            watch.end_loan(memory.slice(), pin);
        }
        is_covered
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.memory.loans(self.access).fetch_sub(1, Ordering::SeqCst);
    }
}
