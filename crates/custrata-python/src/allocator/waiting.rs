//! Freed blocks that other streams than their own still use.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use custrata::Event;
use custrata::plumbing::Block;
use custrata::plumbing::sync::{AtomicBool, Mutex, Ordering};

use super::lanes::Lane;
use super::private::{PrivatePool, range_of};
use super::streams::ForeignStream;

/// A block that has been handed out.
pub(super) struct Live {
    pub(super) block: Block,
    pub(super) asked_bytes: usize,
    pub(super) lane: Arc<Lane>,
    /// The pool whose segment it is part of. Otherwise it is a whole block of the lane.
    pub(super) private: Option<Arc<PrivatePool>>,
    /// The streams that the framework has recorded on it. They stay alive until it is freed.
    pub(super) others: Vec<ForeignStream>,
}

struct Freed {
    live: Live,
    /// One for each stream that has left `live.others`.
    events: Vec<Event>,
}

/// How hard to look for blocks whose work is done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    UpToFirstBusy,
    All,
    Wait,
}

/// They are not reused behind a wait on the GPU, which would end the overlap that the program
/// used a second stream for.
#[derive(Default)]
pub(super) struct Waiting {
    blocks: Mutex<VecDeque<Freed>>,
    any: AtomicBool,
}

impl Live {
    /// # Safety
    /// Only the block's own stream may still use it.
    #[inline]
    unsafe fn free(&self) {
        match &self.private {
            Some(pool) => pool.free(&self.block),
            // SAFETY: the block is the lane's, whose fence sees its own stream.
            None => unsafe { self.lane.allocator.free(&self.block) },
        }
    }
}

impl Freed {
    /// A stream that is being captured is marked once its capture is over.
    fn mark_streams(&mut self) {
        // SAFETY: the framework keeps a recorded stream alive, as its own allocator needs too.
        let mark = |stream: &ForeignStream| unsafe { stream.record_event() };
        self.live.others.retain(|stream| mark(stream).map(|e| self.events.push(e)).is_none());
    }

    fn try_to_free(&mut self, effort: Effort) -> bool {
        self.mark_streams();
        self.events.retain(|event| match effort {
            Effort::Wait => event.synchronize().is_err(),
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

impl Waiting {
    /// Frees a block, now or once its other streams' work so far is done.
    ///
    /// # Safety
    /// No later work uses the block.
    #[inline]
    pub(super) unsafe fn free(&self, live: Live) {
        if live.others.is_empty() {
            // SAFETY: no other stream was recorded.
            return unsafe { live.free() };
        }
        let mut freed = Freed { live, events: Vec::new() };
        freed.mark_streams();
        let mut blocks = self.blocks.lock();
        blocks.push_back(freed);
        self.any.store(true, Ordering::Relaxed);
    }

    /// Frees the blocks whose work is done.
    #[inline]
    pub(super) fn collect(&self, effort: Effort) {
        if self.any.load(Ordering::Relaxed) {
            self.collect_some(effort);
        }
    }

    pub(super) fn ranges(&self) -> Vec<Range<u64>> {
        self.blocks.lock().iter().map(|freed| range_of(&freed.live.block)).collect()
    }

    fn collect_some(&self, effort: Effort) {
        let mut blocks = self.blocks.lock();
        match effort {
            Effort::UpToFirstBusy => {
                while blocks.pop_front_if(|freed| freed.try_to_free(effort)).is_some() {}
            }
            _ => blocks.retain_mut(|freed| !freed.try_to_free(effort)),
        }
        self.any.store(!blocks.is_empty(), Ordering::Relaxed);
    }
}
