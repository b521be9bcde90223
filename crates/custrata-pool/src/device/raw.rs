//! The untyped allocator, for code that tracks its own uses of memory.

use std::fmt;
use std::num::NonZero;

use custrata_driver::plumbing::{Block, Pending};
use custrata_driver::{Result, Stream};

use super::DevicePool;
use super::client::Client;

/// Allocates and frees untyped blocks in one stream's order, as `cuMemAllocAsync` does. It is for
/// frameworks and foreign code: nothing tracks what uses a block.
///
/// ```
/// # let driver = custrata_sim::Simulator::new().driver();
/// # let context = custrata_driver::Device::new(&driver, 0)?.primary_context()?;
/// let pool = custrata_pool::DevicePool::new(&context)?;
/// let allocator = pool.raw_allocator(&context.new_stream()?)?;
/// let block = allocator.allocate(4096)?;
/// assert_eq!(block.address() % 256, 0);
/// // SAFETY: the block is this pool's, and nothing uses it from here on.
/// unsafe { allocator.free(block) };
/// # Ok::<(), custrata_driver::Error>(())
/// ```
pub struct RawAllocator {
    client: Client,
    /// The stream's id. As it is never 0, an `Option<RawBlock>` is no larger than a block.
    heap: NonZero<u64>,
    stream: Stream,
}

/// Untyped device memory. It is valid until it is [freed](RawAllocator::free), or until the pool
/// and all its allocators are dropped. Dropping a block leaks it until then.
#[derive(Debug)]
#[must_use = "a block that is not freed is leaked"]
pub struct RawBlock {
    address: u64,
    len: usize,
    token: u64,
    /// The id of the stream that the block was allocated for.
    heap: NonZero<u64>,
    #[expect(clippy::box_collection, reason = "most blocks have none, and stay small")]
    other_streams: Option<Box<Vec<Stream>>>,
}

impl DevicePool {
    /// An untyped allocator for work on `stream`.
    pub fn raw_allocator(&self, stream: &Stream) -> Result<RawAllocator> {
        let client = Client::new(self, stream)?;
        if let Some(raw_streams) = client.heap.lock().order.raw_streams() {
            raw_streams.push(stream.clone());
        }
        let heap = NonZero::new(client.heap_id).expect("no stream has the id 0");
        Ok(RawAllocator { client, heap, stream: stream.clone() })
    }
}

impl RawAllocator {
    /// The stream in whose order blocks come and go.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Allocates memory for the stream's work from now on. Earlier work on the stream may still
    /// be using it, so another stream has to wait for this one before using the block.
    ///
    /// A block of 0 bytes has address 0.
    #[inline]
    pub fn allocate(&self, bytes: usize) -> Result<RawBlock> {
        let (address, token) = match self.hit(bytes) {
            Some((address, token)) => (address.get(), token),
            None => self.miss(bytes).map(|block| (block.address, block.token))?,
        };
        Ok(RawBlock { address, len: bytes, token, heap: self.heap, other_streams: None })
    }

    /// A block's address and token. They come back in registers, which a whole block would not.
    #[inline(never)]
    fn hit(&self, bytes: usize) -> Option<(NonZero<u64>, u64)> {
        let (block, _) = self.client.hit(NonZero::new(bytes)?.get())?;
        Some((NonZero::new(block.address)?, block.token))
    }

    #[cold]
    fn miss(&self, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return Ok(Block::default());
        }
        let (block, pending) = self.client.miss(bytes)?;
        let followed = self.stream.wait_for_pending(&pending);
        followed.inspect_err(|_| self.client.free_slowly(&self.client.heap, &block, pending))?;
        Ok(block)
    }

    /// Frees a block after all work so far on this allocator's stream, on the stream that it was
    /// allocated for, and on those that it was [used on](RawBlock::record_use). It never waits.
    ///
    /// # Safety
    /// The block came from an allocator of this pool, and no other work uses it, now or later.
    #[inline]
    pub unsafe fn free(&self, block: RawBlock) {
        let is_private = block.heap == self.heap && block.other_streams.is_none();
        if is_private && self.free_quickly(block.address, block.len, block.token) {
            return;
        }
        self.free_slowly(block);
    }

    #[inline(never)]
    fn free_quickly(&self, address: u64, len: usize, token: u64) -> bool {
        // The stream's next count covers all its work so far. A heap that needs the block makes
        // that count through `Order::raw_stream`.
        let stamp = self.client.timeline.submitted() + 1;
        len > 0
            && self.client.driver.is_usable()
            && self.client.free_quickly(&Block::new(address, len, token), stamp)
    }

    #[cold]
    fn free_slowly(&self, block: RawBlock) {
        if block.len == 0 || !self.client.driver.is_usable() {
            return;
        }
        let streams = block.other_streams.iter().flat_map(|streams| streams.iter());
        let mut pending: Pending = streams.chain([&self.stream]).map(Stream::now).collect();
        let heap = self.client.pool.heaps.lock().find(block.heap.get());
        let Some(heap) = heap else { return };
        if heap.id != self.client.heap.id {
            let last_use = heap.lock().work_so_far();
            pending.extend(last_use.into_pending());
        }
        self.client.free_slowly(&heap, &block.parts(), pending);
    }
}

impl Drop for RawAllocator {
    fn drop(&mut self) {
        if self.client.driver.is_usable() {
            // Makes the count that freed blocks refer to, while the stream is known to be alive.
            self.stream.now();
            let stream = self.client.heap.lock().order.raw_streams().and_then(Vec::pop);
            drop(stream);
        }
    }
}

impl fmt::Debug for RawAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawAllocator({:?})", self.stream)
    }
}

impl RawBlock {
    /// Where the block starts.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the block has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Says that `stream` uses the block too. Once freed, the block is not used again before all
    /// that `stream` was given until then is done.
    pub fn record_use(&mut self, stream: &Stream) {
        if stream.id() != self.heap.get() {
            let streams = self.other_streams.get_or_insert_default();
            if !streams.contains(stream) {
                streams.push(stream.clone());
            }
        }
    }

    #[inline]
    fn parts(&self) -> Block {
        Block::new(self.address, self.len, self.token)
    }
}
