//! The pool of pinned memory.

use std::sync::Arc;

use custrata_driver::plumbing::{Allocator, Block, Owner, Pending, PinnedPages};
use custrata_driver::{Buffer, Context, PinnedBuffer, Pod, Result};

use super::arena::SegmentMemory;
use super::handle::{HostClient, PoolHandle, builder_methods, pool_methods};
use super::pool::{Settings, Source};
use super::request::Options;

/// A pool of pinned host memory, which streams of every context of its driver can use. Clones
/// are cheap, and are the same pool.
///
/// A request takes a block that no work uses; failing that it grows the pool; and at the limit it
/// takes a freed block that work still uses, whose first use then waits for that work.
///
/// ```
/// # let driver = custrata_sim::Simulator::new().driver();
/// # let context = custrata_driver::Device::new(&driver, 0)?.primary_context()?;
/// # let stream = context.new_stream()?;
/// let pool = custrata_pool::PinnedPool::builder(&context).limit(1 << 30).build()?;
/// let mut batch = pool.alloc::<f32>(1024)?;
/// batch.write()?.fill(0.5);
/// stream.copy(&batch, &mut stream.alloc(1024)?)?;
/// drop(batch); // reused once the copy is done
/// # Ok::<(), custrata_driver::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PinnedPool(pub(super) PoolHandle<Pinning>);

/// Configures a [`PinnedPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PinnedPoolBuilder {
    context: Context,
    settings: Settings,
}

impl PinnedPoolBuilder {
    builder_methods!();

    /// Makes the pool, which is empty until it is first used.
    pub fn build(self) -> Result<PinnedPool> {
        Ok(PinnedPool(PoolHandle::new(Pinning(self.context), self.settings)))
    }
}

impl PinnedPool {
    /// A pool with no limit.
    pub fn new(context: &Context) -> Result<Self> {
        Self::builder(context).build()
    }

    /// Starts from the defaults of [`PinnedPool::new`].
    pub fn builder(context: &Context) -> PinnedPoolBuilder {
        PinnedPoolBuilder { context: context.clone(), settings: Settings::default() }
    }

    /// The context that pins the memory.
    pub fn context(&self) -> &Context {
        self.0.client.context()
    }

    /// Allocates elements with unspecified values.
    ///
    /// New memory is zeros, and reused memory holds what an earlier block left. Blocks of up to 1
    /// MiB share segments. For larger blocks the pool reserves under 2% more than they ask for.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        // SAFETY: the allocator hands out pinned memory.
        unsafe { Buffer::allocate(&self.allocator(), len) }
    }

    pool_methods!();

    /// Unpins every segment that has no live or pending block, and returns their bytes. The
    /// driver holds this up until running kernels are done.
    pub fn trim(&self) -> usize {
        self.0.core().trim()
    }

    /// Unpins about `bytes` of idle memory in the background, for a caller that has freed blocks
    /// which it will not ask for again.
    #[doc(hidden)]
    pub fn shrink(&self, bytes: usize) {
        self.0.core().shrink(bytes, self.0.client.options);
    }

    #[doc(hidden)]
    pub fn allocator(&self) -> Arc<dyn Allocator> {
        self.0.client.clone()
    }

    /// Whether a budgeted block of this size would have the pool unpin memory that is in steady
    /// use. It neither waits nor calls the driver.
    #[doc(hidden)]
    pub fn declines(&self, bytes: usize) -> bool {
        self.0.core().declines(bytes, self.0.client.options)
    }

    /// Takes pending blocks before it grows, and calls no reclaimer.
    #[doc(hidden)]
    pub fn reuse_first_allocator(&self) -> Arc<dyn Allocator> {
        self.0.with(Options { reuse_first: true, ..self.0.client.options }).client
    }
}

// SAFETY: the pool frees or reuses a block only behind its work, and its memory is portable.
unsafe impl Owner for HostClient<Pinning> {
    fn context(&self) -> &Context {
        &self.core.source.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: by the caller's promise.
        unsafe { self.core.release(block, pending) }
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        from.driver() == self.context().driver()
    }
}

// SAFETY: the pool's blocks are disjoint, aligned and initialised, and come with their work.
unsafe impl Allocator for HostClient<Pinning> {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        self.allocate_block(bytes)
    }
}

pub(super) struct Pinning(Context);

impl SegmentMemory for PinnedPages {
    const SPLIT_OFF: Option<fn(&mut Self, usize) -> Self> = None;

    fn address(&self) -> u64 {
        self.address()
    }

    fn device_address(&self) -> u64 {
        self.device_address()
    }
}

// SAFETY: pinned pages are fresh and zeroed, and last until they are freed.
unsafe impl Source for Pinning {
    const NAME: &str = "pinned";
    type SegmentMemory = PinnedPages;

    fn is_usable(&self) -> bool {
        self.0.driver().is_usable()
    }

    fn obtain(&self, bytes: usize) -> Result<PinnedPages> {
        PinnedPages::new(&self.0, bytes)
    }

    fn defer(&self, pending: Pending, job: impl FnOnce() + Send + 'static) {
        self.0.device().cleanup().defer(pending, job);
    }

    fn wait_for_deferred(&self) {
        self.0.device().wait_for_cleanup();
    }

    unsafe fn free_now(&self, mut segments: Vec<PinnedPages>) {
        // SAFETY: the context made them and is current, and they are unused.
        segments.retain(|pages| self.0.call_relaxed(|d| unsafe { pages.free(d) }).is_err());
        // SAFETY: by the caller's promise. The background thread tries the failures again.
        unsafe { self.free_after(Pending::new(), segments) };
    }

    unsafe fn free_after(&self, pending: Pending, segments: Vec<PinnedPages>) {
        if !segments.is_empty() {
            self.0.destroy_after(pending, move |driver| {
                // SAFETY: the context made them and is current, and their work is done.
                segments.iter().try_for_each(|pages| unsafe { pages.free(driver) })
            });
        }
    }
}
