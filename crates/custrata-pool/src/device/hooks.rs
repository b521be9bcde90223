//! Optional work on allocating and freeing: recording, poisoning, waking waiters and trimming.
//! While all of it is off, the fast path pays one load of a flag word.

use std::sync::{Arc, Weak};
use std::task::Waker;

use custrata_driver::plumbing::sync::{AtomicU32, Mutex, Ordering};
use custrata_driver::plumbing::{Block, Pending};
use custrata_driver::{Result, Stream};

use super::heap::{STITCHED, StreamHeap, is_loan};
use super::recording::Recorder;
use super::{DevicePool, Pool};
use crate::hooks::{Reclaim, Reclaimers};
use crate::wait_queue::WaitQueue;

const RECORDING: u32 = 1;
const POISONING: u32 = 1 << 1;
const AWAITED: u32 = 1 << 2;
const OVER_LIMIT: u32 = 1 << 3;
const TRIM_QUEUED: u32 = 1 << 4;

#[derive(Default)]
pub(super) struct Hooks {
    flags: AtomicU32,
    /// The stream that writes the poison.
    poisoner: Option<Stream>,
    recorders: Mutex<Vec<Arc<Recorder>>>,
    wakers: Mutex<Vec<Waker>>,
    pub(super) reclaimers: Reclaimers,
    pub(super) wait_queue: Arc<WaitQueue>,
}

impl DevicePool {
    /// Adds a reclaimer, which the pool asks to free memory before it fails.
    #[doc(hidden)]
    pub fn add_reclaimer(&self, reclaimer: Weak<dyn Reclaim>) {
        self.pool.hooks.reclaimers.add(reclaimer);
    }

    /// Wakes `waker` once, when a block is next freed or the limit changes. Try to allocate after
    /// this call, or a wake-up can be missed.
    #[doc(hidden)]
    pub fn wake_on_free(&self, waker: &Waker) {
        let mut wakers = self.pool.hooks.wakers.lock();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.pool.hooks.set(AWAITED, true);
    }
}

impl Hooks {
    pub(super) fn new(poisoner: Option<Stream>) -> Self {
        let flags = AtomicU32::new(if poisoner.is_some() { POISONING } else { 0 });
        Self { flags, poisoner, ..Self::default() }
    }

    #[inline]
    pub(super) fn any(&self) -> bool {
        self.has(u32::MAX)
    }

    #[inline]
    fn has(&self, flags: u32) -> bool {
        self.flags.load(Ordering::Acquire) & flags != 0
    }

    /// Returns whether the flag was set before.
    fn set(&self, flag: u32, on: bool) -> bool {
        let before = if on {
            self.flags.fetch_or(flag, Ordering::SeqCst)
        } else {
            self.flags.fetch_and(!flag, Ordering::SeqCst)
        };
        before & flag != 0
    }

    pub(super) fn is_poisoning(&self) -> bool {
        self.has(POISONING)
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.has(OVER_LIMIT)
    }

    pub(super) fn set_over_limit(&self, is_over: bool) {
        self.set(OVER_LIMIT, is_over);
    }

    pub(super) fn add_recorder(&self, recorder: Arc<Recorder>) {
        let mut recorders = self.recorders.lock();
        recorders.push(recorder);
        self.set(RECORDING, true);
    }

    pub(super) fn remove_recorder(&self, recorder: &Arc<Recorder>) {
        let mut recorders = self.recorders.lock();
        recorders.retain(|known| !Arc::ptr_eq(known, recorder));
        self.set(RECORDING, !recorders.is_empty());
    }

    pub(super) fn record(&self, event: impl Fn(&Recorder)) {
        if self.has(RECORDING) {
            self.recorders.lock().iter().for_each(|recorder| event(recorder));
        }
    }

    pub(super) fn wake(&self) {
        if self.has(AWAITED) {
            let mut wakers = self.wakers.lock();
            self.set(AWAITED, false);
            let woken = std::mem::take(&mut *wakers);
            drop(wakers);
            woken.into_iter().for_each(Waker::wake);
        }
    }
}

impl Pool {
    /// Frees any block of `heap`. It neither waits nor calls the driver.
    #[inline(never)]
    pub(super) fn release(
        self: &Arc<Self>,
        heap: &Arc<StreamHeap>,
        block: &Block,
        pending: Pending,
    ) {
        let block = &if is_loan(block) { self.heaps.lock().own_block(heap, block) } else { *block };
        let mut locked = heap.lock();
        let pieces = locked.retire(block, &pending);
        let Some(poisoner) = self.hooks.poisoner.clone() else {
            locked.give_back(&pieces, &pending);
            drop(locked);
            self.shrink_stitches_after(block);
            return self.after_free();
        };
        let runs: Vec<_> = pieces.iter().map(|&piece| locked.placement.run(piece)).collect();
        drop(locked);
        self.shrink_stitches_after(block);
        let (pool, heap) = (self.clone(), heap.clone());
        self.context.device().cleanup().defer(pending, move || {
            // SAFETY: the pieces are held, and their work is done.
            let outcome = runs.iter().try_for_each(|run| unsafe { poison(&poisoner, run.range()) });
            if let Err(error) = outcome.and_then(|()| poisoner.synchronize()) {
                tracing::warn!(%error, "a freed block could not be poisoned");
            }
            heap.lock().give_back(&pieces, &poisoner.timeline().last_point().into());
            pool.after_free();
        });
    }

    /// A free must not wait for the lock, so if the cache is locked, a later call shrinks it.
    fn shrink_stitches_after(&self, freed: &Block) {
        if freed.token == STITCHED
            && let Some(mut allocator) = self.chunks.try_lock()
        {
            allocator.stitches.shrink();
        }
    }

    /// Tells those who wait for memory to be freed.
    #[cold]
    pub(super) fn after_free(self: &Arc<Self>) {
        self.hooks.wake();
        if self.hooks.is_over_limit() && !self.hooks.set(TRIM_QUEUED, true) {
            let pool = self.clone();
            self.context.device().cleanup().defer(Pending::new(), move || {
                pool.hooks.set(TRIM_QUEUED, false);
                pool.trim_to_limit();
            });
        }
    }
}

/// # Safety
/// The range is device memory that nothing else uses until the stream is done.
unsafe fn poison(stream: &Stream, range: std::ops::Range<u64>) -> Result<()> {
    let len = (range.end - range.start) as usize;
    // SAFETY: by the caller's promise.
    stream.submit(&[], |driver, raw| unsafe {
        driver.cuMemsetD8Async(range.start, DevicePool::POISON, len, raw)
    })
}
