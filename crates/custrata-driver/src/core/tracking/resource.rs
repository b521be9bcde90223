//! Anything that GPU work uses and that must outlive it: memory, modules, arrays, graphs.

use std::any::Any;
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use super::graph_refs::GraphRefs;
use super::record::UseRecord;
use super::{Access, Pending, Point, Timeline};
use crate::base::sync::{AtomicUsize, Ordering};
use crate::base::thread_role::in_host_function;
use crate::{Context, Error, ErrorKind, Result};

/// Every allocator aligns its blocks to at least this.
pub const ALIGNMENT: usize = 256;

/// A range of memory, or another driver object, that an [`Owner`] handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// In the unified address space; for host memory, the host's pointer.
    pub address: u64,
    /// The address that kernels use, which for host memory can differ from `address`.
    pub device_address: u64,
    /// The size. A block of 0 bytes with token 0 is empty, and is never released.
    pub bytes: usize,
    /// For the owner's own use.
    pub token: u64,
}

impl Block {
    /// A block that has the same address for the host and for kernels.
    #[inline]
    pub fn new(address: u64, bytes: usize, token: u64) -> Self {
        Self { address, device_address: address, bytes, token }
    }
}

/// Takes blocks back.
///
/// # Safety
/// A block stays valid until it is released. Freeing or reusing it is ordered after the `pending`
/// of that release. `is_accessible_from` accepts only contexts whose work can address the block.
pub unsafe trait Owner: Any + Send + Sync {
    /// The context that the blocks belong to.
    fn context(&self) -> &Context;

    /// Takes a block back. This runs in `Drop`, so it must not wait or fail. It is never called in
    /// a host function, or once the driver is unusable.
    ///
    /// # Safety
    /// The block came from this owner, is released once, and `pending` covers all its uses.
    unsafe fn release(&self, block: Block, pending: Pending);

    /// Whether work in another context may use the blocks.
    fn is_accessible_from(&self, from: &Context) -> bool {
        let _ = from;
        false
    }

    /// How a user gives another context access. It ends the error's list of remedies, after "or".
    fn access_remedy(&self) -> &'static str {
        "create it in that context"
    }
}

/// Hands blocks out.
///
/// # Safety
/// A block has at least the bytes asked for, is aligned to [`ALIGNMENT`], and is used by nothing
/// but the work returned with it. Host memory is initialised.
pub unsafe trait Allocator: Owner {
    /// `bytes` is neither 0 nor above `isize::MAX`. The block's first use waits for the
    /// returned work.
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)>;

    /// [`Allocator::allocate`] and [`Resource::new`] in one dynamic call, which avoids copying the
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

/// A block, and the record of its uses. Dropping a resource returns the block to its owner,
/// together with the work that still uses the block.
pub struct Resource {
    record: UseRecord,
    block: Block,
    /// A copy of the `memory_id` of the owner's context, which saves each launch a dynamic call.
    memory_id: u64,
    host_views: AtomicUsize,
    /// Created when a graph first refers to the resource.
    pub(super) graph_refs: OnceLock<Arc<GraphRefs>>,
    owner: Arc<dyn Owner>,
}

/// The heap allocation of a resource, with no other reference and no contents.
pub(super) type Uninit = Arc<MaybeUninit<Resource>>;

/// Keeps each thread's cache under a megabyte.
const MOST_CACHED: usize = 4096;

thread_local! {
    /// Allocations of dropped resources. `malloc` would be a third of a pooled buffer's cost.
    static CACHE: RefCell<Vec<Uninit>> = const { RefCell::new(Vec::new()) };
}

#[inline]
fn take_uninit() -> Uninit {
    let cached = CACHE.try_with(|cache| cache.try_borrow_mut().ok()?.pop());
    cached.ok().flatten().unwrap_or_else(Arc::new_uninit)
}

#[inline]
pub(super) fn cache_uninit(uninit: Uninit) {
    _ = CACHE.try_with(|cache| match cache.try_borrow_mut() {
        Ok(mut cache) if cache.len() < MOST_CACHED => cache.push(uninit),
        _ => {}
    });
}

impl Resource {
    /// # Safety
    /// `owner` can release `block`, and only `pending` uses it.
    #[inline(always)]
    pub unsafe fn new(owner: Arc<dyn Owner>, block: Block, pending: Pending) -> Arc<Self> {
        let memory_id = owner.context().0.memory_id;
        // `Arc::new` would build the resource on the stack and copy it.
        let place = take_uninit();
        let (record, host_views) = (UseRecord::new(pending), AtomicUsize::new(0));
        let resource =
            Self { record, block, memory_id, host_views, graph_refs: OnceLock::new(), owner };
        // SAFETY: nothing else refers to the new allocation.
        unsafe { Arc::as_ptr(&place).cast::<Self>().cast_mut().write(resource) };
        // SAFETY: the allocation was just initialised.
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

    /// The owner that takes the block back.
    pub fn owner(&self) -> &Arc<dyn Owner> {
        &self.owner
    }

    /// The context that the block belongs to.
    pub fn context(&self) -> &Context {
        self.owner.context()
    }

    /// The work that a use with this access has to wait for.
    pub fn conflicts(&self, access: Access) -> Pending {
        let mut found = Pending::new();
        self.add_conflicts(access, &mut found);
        found
    }

    /// As [`Resource::conflicts`], gathering the work of many resources.
    #[inline]
    pub fn add_conflicts(&self, access: Access, found: &mut Pending) {
        self.record.add_conflicts(access, found);
    }

    /// The uses that no recorded event covers yet.
    pub fn uses_without_event(&self) -> Pending {
        self.record.without_event()
    }

    /// Whether this is the only reference to a block of `allocator` that no graph has seen, so that
    /// the resource can be reused in place of a new allocation.
    #[inline]
    pub fn is_recyclable(self: &Arc<Self>, allocator: &Arc<dyn Allocator>) -> bool {
        (Arc::strong_count(self), Arc::weak_count(self)) == (1, 0)
            && ptr::addr_eq(Arc::as_ptr(&self.owner), Arc::as_ptr(allocator))
            && self.graph_refs.get().is_none()
    }

    /// Makes every later use, and the release, wait for `pending` too.
    pub fn inherit(&self, pending: Pending) {
        self.record.inherit(pending);
    }

    /// Records a use that was submitted without the resource, by its address.
    #[inline]
    pub fn add_use(&self, point: &Point, access: Access) {
        self.record.add_use(point, access);
    }

    /// If this is the only reference, leaves the block and its pending uses to the caller.
    #[inline]
    pub fn take_block(self: &mut Arc<Self>) -> Option<Block> {
        Arc::get_mut(self).map(|resource| std::mem::take(&mut resource.block))
    }

    /// The number of live host views. Graph replays hold no borrow, and check this instead.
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

    /// Fails unless work in the context `from` may use the resource.
    #[inline]
    pub fn check_access(&self, from: &Context) -> Result<()> {
        if self.belongs_to(from) || self.owner.is_accessible_from(from) {
            return Ok(());
        }
        Err(self.inaccessible_from(from))
    }

    #[cold]
    fn inaccessible_from(&self, from: &Context) -> Error {
        let message = format!(
            "a resource of {:?} was used on a stream of {from:?}; use a stream of its own context, \
             copy it with `copy_peer`, or {}",
            self.context(),
            self.owner.access_remedy()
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
    /// The resource that the work uses.
    pub resource: &'a Arc<Resource>,
    /// Whether the work reads it, writes it or only needs it alive.
    pub access: Access,
}

impl Use<'_> {
    /// Whether another stream may have a use that conflicts.
    #[inline]
    pub(crate) fn may_conflict(&self, timeline: &Timeline) -> bool {
        self.access != Access::Hold && !self.resource.record.is_private_to(timeline)
    }

    /// Makes the stream wait for the work that conflicts with `uses`, once for each other stream,
    /// and returns that work. Not inlined, to keep the path without conflicts short.
    #[inline(never)]
    pub(crate) fn wait_for_conflicts(uses: &[Self], timeline: &Timeline) -> Result<Pending> {
        let mut conflicts = Pending::new();
        for used in uses.iter().filter(|used| used.may_conflict(timeline)) {
            used.resource.record.add_conflicts(used.access, &mut conflicts);
        }
        conflicts.points().iter().try_for_each(|point| timeline.wait_for(point))?;
        Ok(conflicts)
    }

    /// Records that the stream's submission `count` has these uses, and runs after `waited`.
    #[inline]
    pub(crate) fn record_all(
        uses: &[Self],
        timeline: &Arc<Timeline>,
        count: u64,
        waited: &Pending,
    ) {
        let mut uses_lock = None;
        for Use { resource, access } in uses {
            let (record, id) = (&resource.record, timeline.id());
            if record.is_private_to(timeline) {
                let uses_lock = uses_lock.get_or_insert_with(|| timeline.lock_uses());
                if record.record_use_as_sole_user((id, uses_lock), count, *access) {
                    continue;
                }
            }
            // Lock order: release the timeline's lock before taking the record's.
            uses_lock = None;
            record.record_use(timeline, count, *access, waited);
        }
    }
}
