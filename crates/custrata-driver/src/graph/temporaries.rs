//! Scratch memory that captured work reuses, within a graph and between graphs.
//!
//! A buffer made in such a capture only borrows a block, and the graph records its uses as uses
//! of the block. So the ordinary ordering covers reuse: by an edge within a graph, and by a wait
//! between the replays of two.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{Graph, GraphSource};
use crate::base::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};
use crate::core::tracking::{Access, Allocator, Block, Owner, Pending, Resource};
use crate::{Context, Error, ErrorKind, Result, Stream};

/// A request takes a block up to this many times its size. Graphs for smaller batches then fit
/// the blocks of larger ones, yet a small buffer cannot tie up a huge block.
const MOST_SLACK: usize = 4;

/// Device memory that several graphs use for their temporaries. Clones are cheap.
///
/// In [`Temporaries::capture`], the memory of a dropped buffer serves later allocations of that
/// capture and of every other. Replays of graphs that share memory wait for each other, on any
/// streams. The memory is given back when this and all its graphs are dropped.
///
/// A buffer takes the smallest idle block of 1 to 4 times its size, and blocks are not split. Its
/// values are unspecified at the start of each replay.
#[derive(Clone)]
pub struct Temporaries(Arc<TemporariesInner>);

struct TemporariesInner {
    stream: Stream,
    /// The blocks that no buffer uses, by size and address.
    idle: Mutex<BTreeMap<(usize, u64), Arc<Resource>>>,
    bytes: AtomicUsize,
}

impl Temporaries {
    /// Starts with no memory, and takes what it needs from the stream's allocator.
    pub fn new(stream: &Stream) -> Self {
        let (idle, bytes) = Default::default();
        Self(Arc::new(TemporariesInner { stream: stream.clone(), idle, bytes }))
    }

    /// As [`Stream::capture`]. Capture the graph with the largest buffers first.
    ///
    /// # Errors
    /// Also [`NotAllowed`](ErrorKind::NotAllowed) if a buffer that the closure allocated outlives
    /// it, since other graphs would overwrite it. Allocate inputs and results beforehand.
    pub fn capture(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        GraphSource { stream: self.0.stream.clone(), temporaries: Some(self.clone()) }.capture(work)
    }

    /// The memory that has been allocated so far.
    pub fn bytes(&self) -> usize {
        self.0.bytes.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Temporaries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Temporaries({} bytes)", self.bytes())
    }
}

impl TemporariesInner {
    fn take(&self, bytes: usize) -> Result<Arc<Resource>> {
        let fitting = (bytes, 0)..=(bytes.saturating_mul(MOST_SLACK), u64::MAX);
        if let Some((_, block)) = self.idle.lock().extract_if(fitting, |_, _| true).next() {
            return Ok(block);
        }
        let block = Resource::allocate(self.stream.allocator(), bytes)?;
        self.bytes.fetch_add(block.block().bytes, Ordering::Relaxed);
        Ok(block)
    }
}

/// The allocator of one capture.
pub(super) struct TemporariesAllocator {
    shared: Arc<TemporariesInner>,
    /// The blocks that the capture's buffers use, by address.
    lent: Mutex<BTreeMap<u64, Arc<Resource>>>,
    closed: AtomicBool,
}

impl TemporariesAllocator {
    pub(super) fn new(temporaries: Temporaries) -> Arc<Self> {
        Arc::new(Self { shared: temporaries.0, lent: Mutex::default(), closed: false.into() })
    }

    /// The block under a buffer of this capture, or under a part of one.
    pub(super) fn block_of(&self, buffer: &Resource) -> Option<Arc<Resource>> {
        let (address, lent) = (buffer.block().address, self.lent.lock());
        let (start, block) = lent.range(..=address).next_back()?;
        (address - start < block.block().bytes as u64).then(|| block.clone())
    }

    /// Stops lending. Every buffer should be gone by now.
    pub(super) fn close(&self) -> Result<()> {
        self.closed.store(true, Ordering::SeqCst);
        if self.lent.lock().is_empty() {
            return Ok(());
        }
        let message = "a buffer in shared temporaries outlived its capture, and other graphs \
                       would overwrite it; allocate it before the capture";
        Err(Error::new(ErrorKind::NotAllowed, message))
    }
}

// SAFETY: a lent block stays allocated, and its next user inherits the work of the last.
unsafe impl Owner for TemporariesAllocator {
    fn context(&self) -> &Context {
        self.shared.stream.allocator().context()
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        let Some(whole) = self.lent.lock().remove(&block.address) else { return };
        whole.inherit(pending);
        self.shared.idle.lock().insert((whole.block().bytes, block.address), whole);
    }

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.shared.stream.allocator().is_accessible_from(from)
    }

    fn access_remedy(&self) -> &'static str {
        self.shared.stream.allocator().access_remedy()
    }
}

// SAFETY: the block is another allocator's, is large enough, and no other buffer has it. The host
// never dereferences it, so a replay of another graph can only change values that are unspecified.
unsafe impl Allocator for TemporariesAllocator {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        if self.closed.load(Ordering::SeqCst) {
            return Err(super::ended());
        }
        let whole = self.shared.take(bytes)?;
        let (block, pending) = (Block { bytes, ..*whole.block() }, whole.conflicts(Access::Write));
        self.lent.lock().insert(block.address, whole);
        Ok((block, pending))
    }
}
