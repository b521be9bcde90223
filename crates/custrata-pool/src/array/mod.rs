//! A cache of CUDA arrays.

mod cache;

use std::fmt;
use std::sync::{Arc, Weak};

use custrata_driver::plumbing::sync::{Mutex, MutexGuard};
use custrata_driver::plumbing::{
    ArrayAllocation, ArrayDescriptor, Pending, RawArray, require_usable,
};
use custrata_driver::{Array, ArrayShape, Context, ErrorKind, Result, Texel};

use self::cache::{ArrayCache, IdleArray};
use crate::{LabelUsage, Stats};

const NAME: &str = "array";

/// Keeps dropped arrays for the next request of the same shape and element type, which then makes
/// no driver call. Clones are cheap, and are the same pool.
///
/// ```
/// use custrata_pool::ArrayPool;
///
/// # let driver = custrata_sim::Simulator::new().driver();
/// # let context = custrata_driver::Device::new(&driver, 0)?.primary_context()?;
/// # let stream = context.new_stream()?;
/// let frames = ArrayPool::builder(&context).limit(64 << 20).build().labelled("frames");
/// for shade in 0..3 {
///     let mut frame = frames.alloc::<[u8; 4]>([64, 48])?; // the same memory each time
///     stream.fill_region(&mut frame, [shade; 4])?;
/// }
/// assert_eq!(frames.stats().peak_requested_bytes, 64 * 48 * 4);
/// # Ok::<(), custrata_driver::Error>(())
/// ```
#[derive(Clone)]
pub struct ArrayPool {
    context: Context,
    cache: Arc<Mutex<ArrayCache>>,
    label: Arc<str>,
}

/// Configures an [`ArrayPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ArrayPoolBuilder {
    context: Context,
    limit: Option<usize>,
}

impl ArrayPoolBuilder {
    /// The most that the pool may reserve, padding included. By default only the device limits it.
    pub fn limit(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { limit: bytes.into(), ..self }
    }

    /// Makes the pool, which is empty until it is first used.
    pub fn build(self) -> ArrayPool {
        let pool =
            ArrayPool { context: self.context, cache: Arc::default(), label: Arc::default() };
        pool.set_limit(self.limit);
        pool
    }
}

impl ArrayPool {
    /// A pool with no limit.
    pub fn new(context: &Context) -> Self {
        Self::builder(context).build()
    }

    /// Starts from the defaults of [`ArrayPool::new`].
    pub fn builder(context: &Context) -> ArrayPoolBuilder {
        ArrayPoolBuilder { context: context.clone(), limit: None }
    }

    /// The context that the arrays belong to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// A handle to the same pool, whose arrays are counted under `label`.
    pub fn labelled(&self, label: &str) -> Self {
        Self { label: label.into(), ..self.clone() }
    }

    /// Allocates an array with unspecified values. Its first use waits for the work of the memory's
    /// previous array, and it starts with no cached textures.
    ///
    /// It blocks only if it has to free arrays of other shapes, until their work is done.
    ///
    /// To stay within its limit, the pool frees the arrays that have been idle longest. If the
    /// device is full, it frees all idle arrays and tries again.
    pub fn alloc<T: Texel>(&self, shape: impl Into<ArrayShape>) -> Result<Array<T>> {
        let raw = self.alloc_raw(ArrayDescriptor::new::<T>(shape.into()))?;
        // SAFETY: the array was made for `T`.
        Ok(unsafe { Array::from_raw(raw) })
    }

    /// Locks the cache, or fails in a forked child and during exit.
    fn enter(&self) -> Result<MutexGuard<'_, ArrayCache>> {
        require_usable(self.context.driver().is_usable()).map(|()| self.cache.lock())
    }

    fn alloc_raw(&self, descriptor: ArrayDescriptor) -> Result<RawArray> {
        let reused = self.enter()?.reuse(descriptor, &self.label);
        let (id, memory) = reused.map_or_else(|| self.grow(descriptor), Ok)?;
        self.cache.lock().note_peaks();
        let (cache, (allocation, pending)) = (Arc::downgrade(&self.cache), memory.into_parts());
        let recycle =
            move |allocation, pending| take_back(&cache, id, IdleArray::new(allocation, pending));
        // SAFETY: only that work uses the memory, and an `IdleArray` keeps the work that it is
        // given.
        Ok(unsafe { RawArray::lease(allocation, pending, Box::new(recycle)) })
    }

    fn grow(&self, descriptor: ArrayDescriptor) -> Result<(u64, IdleArray)> {
        let known = self.cache.lock().known_bytes(&descriptor);
        let bytes = known.map_or_else(|| descriptor.padded_bytes(&self.context), Ok)?;
        let (id, evicted) = self.cache.lock().reserve(descriptor, bytes, &self.label)?;
        // Without this wait, a host that runs ahead would hold any multiple of the limit.
        let freed = log_shrink(evicted).try_for_each(|idle| idle.pending().wait());
        let create = || {
            self.cache.lock().driver_calls += 1;
            ArrayAllocation::new(&self.context, descriptor)
        };
        let created = freed.and_then(|()| create()).or_else(|error| {
            let retry = error.kind() == ErrorKind::OutOfMemory && self.trim() > 0;
            if retry { create() } else { Err(error) }
        });
        let allocation = created.map_err(|error| {
            let mut cache = self.cache.lock();
            cache.close(id, None);
            match error.kind() {
                ErrorKind::OutOfMemory => cache.out_of_memory(bytes, None),
                _ => error,
            }
        })?;
        tracing::debug!(pool = NAME, bytes, shape = %descriptor.shape, "grew");
        Ok((id, IdleArray::new(allocation, Pending::new())))
    }

    /// The pool's figures. Requested bytes leave padding out, and the largest free run is the
    /// largest idle array.
    pub fn stats(&self) -> Stats {
        self.enter().map(|cache| cache.stats()).unwrap_or_default()
    }

    /// The live arrays by label, largest first.
    pub fn labels(&self) -> Vec<LabelUsage> {
        self.enter().map(|cache| cache.labels()).unwrap_or_default()
    }

    /// The most that the pool may reserve.
    pub fn limit(&self) -> Option<usize> {
        self.enter().ok()?.limit
    }

    /// Changes the limit. What is over it goes back to the driver as it becomes free.
    pub fn set_limit(&self, bytes: impl Into<Option<usize>>) {
        let limit = bytes.into();
        if let Ok(cache) = self.enter() {
            keep_within_limit(cache, |cache| cache.limit = limit);
        }
    }

    /// Gives up every idle array, and returns their bytes. It does not wait: each is freed in the
    /// background once its work is done.
    pub fn trim(&self) -> usize {
        let Ok(mut cache) = self.enter() else { return 0 };
        let before = cache.reserved_bytes();
        let (_evicted, bytes) = (cache.shrink_to(0), before - cache.reserved_bytes());
        drop(cache);
        tracing::debug!(pool = NAME, bytes, "trimmed");
        bytes
    }
}

/// An array that outlives its pool is simply freed.
fn take_back(cache: &Weak<Mutex<ArrayCache>>, id: u64, memory: IdleArray) {
    if let Some(cache) = cache.upgrade() {
        keep_within_limit(cache.lock(), |cache| cache.close(id, Some(memory)));
    }
}

fn keep_within_limit(mut cache: MutexGuard<'_, ArrayCache>, change: impl FnOnce(&mut ArrayCache)) {
    change(&mut cache);
    let evicted = cache.limit.map(|limit| cache.shrink_to(limit));
    drop(cache);
    log_shrink(evicted.unwrap_or_default()).for_each(drop);
}

fn log_shrink(evicted: Vec<IdleArray>) -> impl Iterator<Item = IdleArray> {
    if !evicted.is_empty() {
        tracing::debug!(pool = NAME, arrays = evicted.len(), "shrank");
    }
    evicted.into_iter()
}

impl fmt::Debug for ArrayPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArrayPool({:?} on {:?})", self.label, self.context.device())
    }
}
