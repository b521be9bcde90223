//! The device pool.
//!
//! The chunk allocator owns the physical memory, and hands its addresses to heaps. Each stream has
//! a heap with its own lock. A freed block stays in its stream's heap, with a *stamp*: the count on
//! the stream's timeline after which no work uses the block. The same stream can reuse the block
//! at once, which is a *hit*. Another stream needs the stamp to be done, or waits for it on the
//! GPU. On a *miss*, `slow_path` borrows from the shared heap, steals from another stream's heap,
//! grows the pool, or stitches idle chunks together.
//!
//! Lock order: the chunk allocator, the list of heaps, then heaps. Only the holder of the list
//! waits for a second heap. Only the chunk allocator's lock is held across driver calls, none of
//! which wait for work.

mod accounting;
mod awaiting;
mod builder;
mod chunk_allocator;
mod client;
mod fenced;
mod hazards;
mod headroom;
mod heap;
mod heaps;
mod hooks;
mod last_use;
mod lending;
mod loans;
mod locked_heaps;
mod memory;
mod order;
mod paging;
mod raw;
mod recording;
mod report;
mod request;
mod slow_path;
mod spin_lock;
mod steal;
mod stitch;
mod trim;

pub(crate) mod exports {
    pub use super::DevicePool;
    pub use super::builder::DevicePoolBuilder;
    #[doc(hidden)]
    pub use super::fenced::FencedAllocator;
    pub use super::raw::{RawAllocator, RawBlock};
    pub use super::recording::TraceRecording;
    pub use super::report::{Segment, SegmentState};
}

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{Mutex, RwLock};
use custrata_driver::plumbing::{Allocator, require_usable};
use custrata_driver::{Context, Error, ErrorKind, Result, Stream};

use self::chunk_allocator::ChunkAllocator;
use self::client::{BufferClient, Client};
use self::heaps::Heaps;
use self::hooks::Hooks;
use self::memory::Memory;
use self::report::LeakReport;
use crate::labels::Labels;
use crate::placement::UNIT;

/// The most that a block can be aligned to, which every device's pages are.
const LARGEST_ALIGNMENT: usize = 2 << 20;

/// A pool of device memory, which makes allocating and freeing cost nanoseconds.
///
/// A freed block stays with its stream, which can use it again at once. Other streams get it
/// when its work is done or, if memory is short, behind a wait on the GPU. Clones are cheap, and
/// are the same pool; its memory goes back once the last clone, stream and buffer are dropped.
///
/// ```
/// use custrata_pool::DevicePool;
///
/// # let driver = custrata_sim::Simulator::new().driver();
/// # let context = custrata_driver::Device::new(&driver, 0)?.primary_context()?;
/// let pool = DevicePool::builder(&context).limit(64 << 20).build()?;
/// let stream = pool.new_stream()?;
/// let values = stream.zeros::<f32>(1000)?;
/// assert_eq!(pool.stats().requested_bytes, 4000);
/// # Ok::<(), custrata_driver::Error>(())
/// ```
#[derive(Clone)]
pub struct DevicePool {
    _leak_report: Option<Arc<LeakReport>>,
    pool: Arc<Pool>,
    label: u32,
    alignment: u64,
}

/// What all handles, attached streams and live buffers share.
struct Pool {
    context: Context,
    hooks: Hooks,
    memory: Arc<Memory>,
    chunks: Mutex<ChunkAllocator>,
    /// Read-locked during each trim, whose chunks are in no heap but still count as reserved.
    trimming: RwLock<()>,
    heaps: Mutex<Heaps>,
    labels: Mutex<Labels>,
}

impl DevicePool {
    /// An empty pool with no limit.
    pub fn new(context: &Context) -> Result<Self> {
        Self::builder(context).build()
    }

    /// The context that the memory belongs to.
    pub fn context(&self) -> &Context {
        &self.pool.context
    }

    /// Creates a stream that allocates from the pool.
    pub fn new_stream(&self) -> Result<Stream> {
        self.attach(&self.context().new_stream()?)
    }

    /// The same stream, with [`Stream::alloc`] and the calls like it served by the pool.
    pub fn attach(&self, stream: &Stream) -> Result<Stream> {
        Ok(stream.with_allocator(BufferClient::new(Client::new(self, stream)?)))
    }

    /// An allocator that reuses any freed block, oldest first and with the work that still uses it,
    /// before it grows the pool. It calls no reclaimer.
    #[doc(hidden)]
    pub fn reuse_first_allocator(&self, stream: &Stream) -> Result<Arc<dyn Allocator>> {
        Ok(BufferClient::new(Client::reusing_first(self, stream)?))
    }

    /// A handle that does not delay the leak report, which comes when the other handles are gone.
    #[doc(hidden)]
    #[must_use]
    pub fn without_leak_report(&self) -> Self {
        Self { _leak_report: None, ..self.clone() }
    }

    /// The same pool, through a handle whose streams and allocators label their blocks. Labels
    /// show in errors, traces and reports.
    #[must_use]
    pub fn labelled(&self, label: &str) -> Self {
        let label = self.pool.enter().map_or(0, |pool| pool.labels.lock().id(label));
        Self { label, ..self.clone() }
    }

    /// The same pool, through a handle whose streams and allocators align their blocks to `bytes`:
    /// a power of two, up to 2 MiB. Every block is aligned to at least 256.
    pub fn aligned(&self, bytes: usize) -> Result<Self> {
        if !bytes.is_power_of_two() || bytes > LARGEST_ALIGNMENT {
            let message = format!("cannot align to {bytes} bytes; use a power of two up to 2 MiB");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { alignment: UNIT.max(bytes as u64), ..self.clone() })
    }

    /// Lets streams of `peer` use all the pool's memory, present and future.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] if the peer's device cannot access this one.
    pub fn allow_peer(&self, peer: &Context) -> Result<()> {
        if peer == self.context() {
            Ok(())
        } else {
            self.pool.enter()?.chunks.lock().allow_peer(peer)
        }
    }
}

impl Pool {
    /// Fails in a forked child and during exit, where no lock may be taken.
    fn enter(&self) -> Result<&Self> {
        require_usable(self.context.driver().is_usable()).map(|()| self)
    }
}

impl fmt::Debug for DevicePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DevicePool({:?})", self.context().device())
    }
}
