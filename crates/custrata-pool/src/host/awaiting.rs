//! Awaited allocations from the pools of host memory.

use custrata_driver::plumbing::{Block, Pending, Resource, bytes_of};
use custrata_driver::{Buffer, Completion, PinnedBuffer, Pod, Result};

use super::handle::HostClient;
use super::pageable::{HostBuffer, HostPool};
use super::pinned::PinnedPool;
use super::pool::Source;
use crate::wait_queue::waiting_docs;

impl<S: Source> HostClient<S> {
    /// `wrap` gets a block that holds `len` elements, and that nothing uses.
    fn request<T, B: Send + 'static>(
        &self,
        len: usize,
        wrap: impl FnOnce(Block) -> B,
        allocate: impl Fn() -> Result<B> + Send + 'static,
    ) -> Completion<B> {
        Completion::started_by(|| {
            let (core, bytes) = (&self.core, bytes_of::<T>(len)?);
            let take_free = || core.take_free(bytes, self.options).map(wrap);
            core.wait_queue.request(bytes, || core.limit(), take_free, allocate)
        })
    }
}

impl PinnedPool {
    /// As [`alloc`](Self::alloc), but waits while the pool is full. Work may still use the buffer,
    /// which [`Buffer::writable`] waits for.
    ///
    #[doc = waiting_docs!()]
    #[must_use = "the buffer is freed unless it is awaited"]
    pub fn alloc_async<T: Pod + Send>(&self, len: usize) -> Completion<PinnedBuffer<T>> {
        let (pool, client) = (self.clone(), &self.0.client);
        // SAFETY: the block is the client's pinned memory, large enough, and unused.
        let wrap = |block| unsafe {
            Buffer::from_resource(Resource::new(client.clone(), block, Pending::new()), len)
        };
        client.request::<T, _>(len, wrap, move || {
            pool.alloc(len).or_else(|refusal| pool.context().check_fault().and(Err(refusal)))
        })
    }
}

impl HostPool {
    /// As [`alloc`](Self::alloc), but waits while the pool is full.
    ///
    #[doc = waiting_docs!()]
    #[must_use = "the buffer is freed unless it is awaited"]
    pub fn alloc_async<T: Pod + Send>(&self, len: usize) -> Completion<HostBuffer<T>> {
        let pool = self.clone();
        // SAFETY: the block is this pool's, large enough, and unused.
        let wrap = |block| unsafe { self.wrap(block, len) };
        self.0.client.request::<T, _>(len, wrap, move || pool.alloc(len))
    }
}
