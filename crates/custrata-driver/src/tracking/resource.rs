//! Anything that GPU work uses and that must outlive it: memory, modules, arrays, graphs.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use super::record::Record;
use super::retention::Retention;
use super::{Access, Pending, Timeline};
use crate::cleanup::in_host_function;
use crate::plumbing::sync::{AtomicUsize, Ordering};
use crate::{Context, Error, ErrorKind, Result};

/// Every allocator aligns its blocks to at least this.
pub const ALIGNMENT: usize = 256;

/// What an [`Owner`] handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// In the unified address space; for host memory, the host's pointer.
    pub address: u64,
    /// As kernels see it, which for host memory can differ.
    pub device_address: u64,
    /// A block of 0 bytes with token 0 is nothing, and is never released.
    pub bytes: usize,
    /// For the owner's own use.
    pub token: u64,
}

impl Block {
    /// A block that has one address everywhere.
    #[inline]
    pub fn new(address: u64, bytes: usize, token: u64) -> Self {
        Self { address, device_address: address, bytes, token }
    }
}

/// Takes blocks back.
///
/// # Safety
/// A block stays valid until it is released, and is neither freed nor handed out again without
/// an order after `pending`. `reach` accepts only contexts whose work can address the block.
pub unsafe trait Owner: Any + Send + Sync {
    /// The context that the blocks belong to.
    fn context(&self) -> &Context;

    /// Runs in `Drop`, so it neither waits nor fails. It is not called in a host function, nor
    /// once the driver is unusable.
    ///
    /// # Safety
    /// The block came from this owner, is released once, and `pending` covers all its uses.
    unsafe fn release(&self, block: Block, pending: Pending);

    /// Whether work in another context may use the blocks.
    fn reach(&self, from: &Context) -> bool {
        let _ = from;
        false
    }
}

/// Hands blocks out.
///
/// # Safety
/// A block has at least the bytes asked for, is aligned to [`ALIGNMENT`], and is used by nothing
/// but the work returned with it. Host memory is initialised.
pub unsafe trait Allocator: Owner {
    /// `bytes` is neither 0 nor above `isize::MAX`. The block's first use waits for the work.
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)>;

    /// [`Allocator::allocate`] and [`Resource::new`] in one dynamic call, which spares copying the
    /// block and its work. An override returns just what those two would.
    ///
    /// # Safety
    /// `this` is `self`.
    unsafe fn resource(&self, this: Arc<dyn Owner>, bytes: usize) -> Result<Arc<Resource>> {
        let (block, pending) = self.allocate(bytes)?;
        // SAFETY: by the allocator's contract.
        Ok(unsafe { Resource::new(this, block, pending) })
    }
}

/// A block, and the record of its uses. Dropping it gives the block back with the work that
/// still uses it.
pub struct Resource {
    record: Record,
    block: Block,
    /// The owner's [`Context`]'s, kept here so that a launch need not ask.
    memory_id: u64,
    host_views: AtomicUsize,
    /// Made when a graph first refers to it.
    pub(super) retention: OnceLock<Arc<Retention>>,
    owner: Arc<dyn Owner>,
}

impl Resource {
    /// # Safety
    /// `owner` can release `block`, and only `pending` uses it.
    #[inline(always)]
    pub unsafe fn new(owner: Arc<dyn Owner>, block: Block, pending: Pending) -> Arc<Self> {
        let memory_id = owner.context().0.memory_id;
        // `Arc::new` would build it on the stack and copy it.
        let place = super::recycle::place();
        let (record, host_views) = (Record::new(pending), AtomicUsize::new(0));
        let resource =
            Self { record, block, memory_id, host_views, retention: OnceLock::new(), owner };
        // SAFETY: nothing else refers to the new allocation.
        unsafe { Arc::as_ptr(&place).cast::<Self>().cast_mut().write(resource) };
        // SAFETY: it was just written.
        unsafe { place.assume_init() }
    }

    /// Allocates `bytes`, which may be 0.
    #[inline]
    pub fn allocate(allocator: &Arc<dyn Allocator>, bytes: usize) -> Result<Arc<Self>> {
        if bytes.wrapping_sub(1) >= isize::MAX as usize {
            return Self::empty_or_too_large(allocator, bytes);
        }
        // SAFETY: both are the same allocator.
        unsafe { allocator.resource(allocator.clone(), bytes) }
    }

    #[cold]
    fn empty_or_too_large(allocator: &Arc<dyn Allocator>, bytes: usize) -> Result<Arc<Self>> {
        if bytes > 0 {
            let message = format!("{bytes} bytes is more than any allocation can have");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        // SAFETY: an empty block is never released.
        Ok(unsafe { Self::new(allocator.clone(), Block::default(), Pending::new()) })
    }

    /// The block.
    #[inline]
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// Who takes the block back.
    pub fn owner(&self) -> &Arc<dyn Owner> {
        &self.owner
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        self.owner.context()
    }

    /// The work that a use with this access has to wait for.
    pub fn conflicts(&self, access: Access) -> Pending {
        let mut found = Pending::new();
        self.record.add_conflicts(access, &mut found);
        found
    }

    /// The uses that no event stands for yet.
    pub fn unmarked_uses(&self) -> Pending {
        self.record.unmarked()
    }

    /// Whether this is the only reference to a block of `allocator` that no graph has seen, so that
    /// it can stand in for a new one.
    #[inline]
    pub fn is_recyclable(self: &Arc<Self>, allocator: &Arc<dyn Allocator>) -> bool {
        (Arc::strong_count(self), Arc::weak_count(self)) == (1, 0)
            && ptr::addr_eq(Arc::as_ptr(&self.owner), Arc::as_ptr(allocator))
            && self.retention.get().is_none()
    }

    /// Makes every later use, and the release, wait for `pending` too.
    pub fn inherit(&self, pending: Pending) {
        self.record.inherit(pending);
    }

    /// Counts the host's views of the memory, which work that holds no borrow must respect.
    pub(crate) fn host_views(&self) -> &AtomicUsize {
        &self.host_views
    }

    /// Whether a view of the memory lives on the host.
    pub(crate) fn has_host_view(&self) -> bool {
        self.host_views.load(Ordering::SeqCst) > 0
    }

    #[inline]
    pub(crate) fn belongs_to(&self, context: &Context) -> bool {
        self.memory_id == context.0.memory_id
    }

    /// Fails unless work in `from` may use it.
    #[inline]
    pub fn check_reach(&self, from: &Context) -> Result<()> {
        if self.belongs_to(from) || self.owner.reach(from) {
            return Ok(());
        }
        Err(self.out_of_reach(from))
    }

    #[cold]
    fn out_of_reach(&self, from: &Context) -> Error {
        let message = format!(
            "a resource of {:?} was used on a stream of {from:?}; use a stream of its own context, \
             enable peer access, or copy it with `copy_peer`",
            self.context()
        );
        Error::new(ErrorKind::ContextMismatch, message)
    }
}

impl Resource {
    #[cold]
    fn release_later(&mut self) {
        let (owner, block, pending) = (self.owner.clone(), self.block, self.record.take());
        // SAFETY: as in `drop`.
        let release = move || unsafe { owner.release(block, pending) };
        self.context().device().cleanup().defer(Pending::new(), release);
    }
}

impl Drop for Resource {
    #[inline]
    fn drop(&mut self) {
        if (self.block.bytes == 0 && self.block.token == 0) || !self.context().driver().is_usable()
        {
            return;
        }
        if in_host_function() {
            return self.release_later();
        }
        // SAFETY: the block is this owner's, and the record holds all its uses.
        unsafe { self.owner.release(self.block, self.record.take()) }
    }
}

impl fmt::Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resource({} bytes at {:#x})", self.block.bytes, self.block.address)
    }
}

/// One resource, as one submission uses it.
#[derive(Clone, Copy, Debug)]
pub struct Use<'a> {
    /// What is used.
    pub resource: &'a Arc<Resource>,
    /// How.
    pub access: Access,
}

impl Use<'_> {
    /// Whether another stream may have a use that conflicts.
    #[inline]
    pub(crate) fn may_conflict(&self, timeline: &Timeline) -> bool {
        self.access != Access::Hold && !self.resource.record.is_private_to(timeline)
    }

    /// Makes the stream wait for the work that conflicts with `uses`, once for each other stream,
    /// and returns that work. Out of line, it leaves the usual path short.
    #[inline(never)]
    pub(crate) fn wait_for_conflicts(uses: &[Self], timeline: &Timeline) -> Result<Pending> {
        let mut conflicts = Pending::new();
        for used in uses.iter().filter(|used| used.may_conflict(timeline)) {
            used.resource.record.add_conflicts(used.access, &mut conflicts);
        }
        conflicts.points().iter().try_for_each(|point| timeline.follow(point))?;
        Ok(conflicts)
    }

    /// Records that the stream's submission `count` has these uses, and follows `waited`.
    #[inline]
    pub(crate) fn stamp_all(uses: &[Self], timeline: &Arc<Timeline>, count: u64, waited: &Pending) {
        let mut stamping = None;
        for Use { resource, access } in uses {
            let (record, id) = (&resource.record, timeline.id());
            if record.is_private_to(timeline) {
                let stamping = stamping.get_or_insert_with(|| timeline.lock_stamping());
                if record.stamp_as_sole_user((id, stamping), count, *access) {
                    continue;
                }
            }
            // A record's lock comes before a stream's.
            stamping = None;
            record.stamp(timeline, count, *access, waited);
        }
    }
}
