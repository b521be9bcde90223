//! A heap of the pool for each stream of the framework, and another while the stream is captured.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use custrata::Result;
use custrata::pool::{DevicePool, FencedAllocator};

use super::graphs::Graphs;
use super::streams::{KeptStream, KeptStreams, StreamHandle};

/// Identifies a cache. A key never passes to another stream while its cache is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CacheKey {
    pub(super) stream: StreamName,
    /// The [id](Graphs::id) of the graphs that the memory is for.
    pub(super) graphs: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum StreamName {
    /// A stream that is kept alive, or a stream within a capture.
    StreamHandle(StreamHandle),
    /// A per-thread default stream.
    Thread(ThreadId),
    /// The driver's id of a stream that its owner may destroy.
    Id(u64),
}

impl CacheKey {
    #[inline]
    pub(super) fn of(handle: StreamHandle, graphs: Option<&Graphs>) -> Self {
        let stream = match handle {
            StreamHandle::PER_THREAD => StreamName::Thread(thread::current().id()),
            _ => StreamName::StreamHandle(handle),
        };
        Self { stream, graphs: graphs.map(Graphs::id) }
    }
}

pub(super) struct StreamCache {
    pub(super) allocator: FencedAllocator,
    pub(super) handle: StreamHandle,
    graphs: Option<Graphs>,
}

impl StreamCache {
    /// A stream that is not kept is never touched: its freed memory serves other streams only once
    /// the whole device has been [waited for](StreamCache::release).
    pub(super) fn new(
        pool: &DevicePool,
        handle: StreamHandle,
        kept: Option<Arc<KeptStream>>,
        graphs: Option<Graphs>,
        all_kept: &Arc<KeptStreams>,
    ) -> Result<Self> {
        let (replayers, all_kept) = (graphs.clone(), all_kept.clone());
        let fence = move |proxy| {
            // SAFETY: the pool gives a living stream of its context.
            let fence = |stream: &Arc<KeptStream>| unsafe { stream.fence(proxy) };
            kept.as_ref().is_some_and(|own| match &replayers {
                None => fence(own),
                // Programs read a graph's results on any stream, and declare none.
                Some(graphs) => graphs.are_gone() && all_kept.all().iter().all(fence),
            })
        };
        // SAFETY: a block is used by its own stream, by replays, which end before their graph is
        // gone, and by recorded streams, whose work is done before the block is freed.
        let allocator = unsafe { pool.fenced_allocator(fence) }?;
        Ok(Self { allocator, handle, graphs })
    }

    fn has_graph(&self) -> bool {
        self.graphs.as_ref().is_some_and(|graphs| !graphs.are_gone())
    }

    pub(super) fn has_outlived_its_graphs(&self) -> bool {
        self.graphs.as_ref().is_some_and(Graphs::are_gone)
    }

    /// Lets the rest of the pool have the freed memory, unless a graph may still use it.
    ///
    /// # Safety
    /// When `wait_for_device` returns true, all work that was submitted before it is done.
    pub(super) unsafe fn release(&self, wait_for_device: impl FnOnce() -> bool) {
        if !self.has_graph() && !self.allocator.flush() {
            // SAFETY: by the caller's promise.
            unsafe { self.allocator.flush_after(wait_for_device) };
        }
    }

    /// Whether the cache has no live block and no unfenced memory, and so can be closed. It makes
    /// no driver call.
    pub(super) fn is_idle(self: &Arc<Self>) -> bool {
        // SAFETY: the wait claims nothing.
        Arc::strong_count(self) == 1 && unsafe { self.allocator.flush_after(|| false) }
    }
}
