//! Awaited allocations from the device pool.

use std::task::Waker;

use custrata_driver::plumbing::{Pending, Resource, bytes_of};
use custrata_driver::{Buffer, Completion, DeviceBuffer, Pod, Stream};

use super::DevicePool;
use super::client::{BufferClient, Client};
use crate::wait_queue::waiting_docs;

impl DevicePool {
    /// Allocates for `stream` as [`Stream::alloc`] does, but waits while the pool is full.
    ///
    #[doc = waiting_docs!()]
    #[must_use = "the buffer is freed unless it is awaited"]
    pub fn alloc_async<T: Pod + Send>(
        &self,
        stream: &Stream,
        len: usize,
    ) -> Completion<DeviceBuffer<T>> {
        Completion::started_by(|| {
            let (bytes, client) =
                (bytes_of::<T>(len)?, BufferClient::new(Client::new(self, stream)?));
            let (pool, attached) = (self.clone(), stream.with_allocator(client.clone()));
            let take_free = || {
                let (block, stamp) = client.hit(bytes)?;
                let is_idle = stamp <= stream.timeline().completed();
                let pending = if is_idle { Pending::new() } else { stream.now().into() };
                // SAFETY: the block is the client's, has the bytes, and only this stream used it.
                Some(unsafe { Buffer::from_resource(Resource::new(client, block, pending), len) })
            };
            let allocate = move || {
                attached.alloc(len).or_else(|refusal| {
                    pool.wake_on_free(&Waker::from(pool.pool.hooks.wait_queue.clone()));
                    pool.context().check_fault().and(Err(refusal))
                })
            };
            self.pool.hooks.wait_queue.request(bytes, || self.usable_limit(), take_free, allocate)
        })
    }

    fn usable_limit(&self) -> Option<usize> {
        let allocator = self.pool.enter().ok()?.chunks.lock();
        allocator.limit.map(|_| allocator.ceiling() as usize)
    }
}
