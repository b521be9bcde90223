//! The pool of pinned memory.

use std::sync::Arc;

use custrata_driver::plumbing::{Allocator, Block, Owner, Pending, PinnedPages};
use custrata_driver::{Buffer, Context, PinnedBuffer, Pod, Result};

use super::arena::Memory;
use super::heap::{Heap, Source};
use super::request::Options;
use crate::stats::{LabelUsage, Stats};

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
pub struct PinnedPool(Arc<Handle>);

/// Configures a [`PinnedPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PinnedPoolBuilder {
    context: Context,
    limit: Option<usize>,
}

impl PinnedPoolBuilder {
    /// The most that the pool may reserve. By default only the system limits it.
    pub fn limit(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { limit: bytes.into(), ..self }
    }

    /// Makes the pool, which is empty until it is first used.
    pub fn build(self) -> Result<PinnedPool> {
        let heap = Arc::new(Heap::new(Pinning(self.context), self.limit));
        Ok(PinnedPool(Arc::new(Handle { heap, options: Options::default() })))
    }
}

impl PinnedPool {
    /// A pool with no limit.
    pub fn new(context: &Context) -> Result<Self> {
        Self::builder(context).build()
    }

    /// Starts from the defaults of [`PinnedPool::new`].
    pub fn builder(context: &Context) -> PinnedPoolBuilder {
        PinnedPoolBuilder { context: context.clone(), limit: None }
    }

    /// The context that pins the memory.
    pub fn context(&self) -> &Context {
        self.0.context()
    }

    /// Allocates elements with unspecified values.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        // SAFETY: the allocator hands out pinned memory.
        unsafe { Buffer::allocate(&self.allocator(), len) }
    }

    super::pool_methods!();

    /// Unpins every segment that has no live or pending block, and returns their bytes. The
    /// driver holds this up until running kernels are done.
    pub fn trim(&self) -> Result<usize> {
        Ok(self.heap().trim())
    }

    #[doc(hidden)]
    pub fn allocator(&self) -> Arc<dyn Allocator> {
        self.0.clone()
    }

    /// Takes pending blocks before it grows, and calls no reclaimer.
    #[doc(hidden)]
    pub fn frugal_allocator(&self) -> Arc<dyn Allocator> {
        self.with_options(Options { frugal: true, ..self.options() }).0
    }

    fn heap(&self) -> &Heap<Pinning> {
        &self.0.heap
    }

    fn options(&self) -> Options {
        self.0.options
    }

    fn with_options(&self, options: Options) -> Self {
        Self(Arc::new(Handle { heap: self.0.heap.clone(), options }))
    }
}

#[derive(Debug)]
struct Handle {
    heap: Arc<Heap<Pinning>>,
    options: Options,
}

// SAFETY: the heap frees or reuses a block only behind its work, and its memory is portable.
unsafe impl Owner for Handle {
    fn context(&self) -> &Context {
        &self.heap.source.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: by the caller's promise.
        unsafe { self.heap.release(block, pending) }
    }

    fn reach(&self, from: &Context) -> bool {
        from.driver() == self.context().driver()
    }
}

// SAFETY: the heap's blocks are disjoint, aligned and initialised, and come with their work.
unsafe impl Allocator for Handle {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        self.heap.allocate(bytes, self.options)
    }
}

struct Pinning(Context);

impl Memory for PinnedPages {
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
    type Memory = PinnedPages;

    fn obtain(&self, bytes: usize) -> Result<PinnedPages> {
        PinnedPages::new(&self.0, bytes)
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
