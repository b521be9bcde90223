//! Deferred frees: blocks that the framework has freed, and that its other streams still use.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use custrata::Event;
use custrata::plumbing::Block;
use custrata::plumbing::sync::{AtomicBool, Mutex, Ordering};

use super::private::{PrivatePool, range_of};
use super::stream_cache::StreamCache;
use super::streams::ForeignStream;

/// A block that has been handed out.
pub(super) struct LiveBlock {
    pub(super) block: Block,
    pub(super) asked_bytes: usize,
    pub(super) cache: Arc<StreamCache>,
    /// The private pool whose segment holds the block. Without one, the block is the cache's own.
    pub(super) private: Option<Arc<PrivatePool>>,
    /// The streams that the framework has recorded on the block. They outlive the block.
    pub(super) others: Vec<ForeignStream>,
}

struct DeferredBlock {
    live: LiveBlock,
    /// An event for each stream that has left `live.others`.
    events: Vec<Event>,
}

/// How hard to look for blocks whose work is done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Collect {
    UpToFirstBusy,
    All,
    Wait,
}

/// These blocks are not reused behind a wait on the GPU, which would end the overlap that the
/// program used a second stream for.
#[derive(Default)]
pub(super) struct DeferredFrees {
    blocks: Mutex<VecDeque<DeferredBlock>>,
    any: AtomicBool,
}

impl LiveBlock {
    /// # Safety
    /// Only the block's own stream may still use it.
    #[inline]
    unsafe fn free(&self) {
        match &self.private {
            Some(pool) => pool.free(&self.block),
            // SAFETY: the block is the cache's, whose fence sees its own stream.
            None => unsafe { self.cache.allocator.free(&self.block) },
        }
    }
}

impl DeferredBlock {
    /// A stream that is being captured gets its event once the capture is over.
    fn record_events(&mut self) {
        // SAFETY: the framework keeps a recorded stream alive, as its own allocator needs too.
        let record = |stream: &ForeignStream| unsafe { stream.record_event() };
        self.live.others.retain(|stream| record(stream).map(|e| self.events.push(e)).is_none());
    }

    fn try_to_free(&mut self, how: Collect) -> bool {
        self.record_events();
        self.events.retain(|event| match how {
            Collect::Wait => event.synchronize().is_err(),
            _ => !event.is_done().unwrap_or(false),
        });
        let is_done = self.live.others.is_empty() && self.events.is_empty();
        if is_done {
            // SAFETY: the other streams' work is done.
            unsafe { self.live.free() };
        }
        is_done
    }
}

impl DeferredFrees {
    /// Frees a block, now or once its other streams' work so far is done.
    ///
    /// # Safety
    /// No later work uses the block.
    #[inline]
    pub(super) unsafe fn free(&self, live: LiveBlock) {
        if live.others.is_empty() {
            // SAFETY: no other stream was recorded.
            return unsafe { live.free() };
        }
        let mut freed = DeferredBlock { live, events: Vec::new() };
        freed.record_events();
        let mut blocks = self.blocks.lock();
        blocks.push_back(freed);
        self.any.store(true, Ordering::Relaxed);
    }

    /// Frees the blocks whose work is done.
    #[inline]
    pub(super) fn collect(&self, how: Collect) {
        if self.any.load(Ordering::Relaxed) {
            self.collect_some(how);
        }
    }

    pub(super) fn ranges(&self) -> Vec<Range<u64>> {
        self.blocks.lock().iter().map(|freed| range_of(&freed.live.block)).collect()
    }

    fn collect_some(&self, how: Collect) {
        let mut blocks = self.blocks.lock();
        match how {
            Collect::UpToFirstBusy => {
                while blocks.pop_front_if(|freed| freed.try_to_free(how)).is_some() {}
            }
            _ => blocks.retain_mut(|freed| !freed.try_to_free(how)),
        }
        self.any.store(!blocks.is_empty(), Ordering::Relaxed);
    }
}
