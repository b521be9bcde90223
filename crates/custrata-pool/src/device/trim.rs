//! Giving memory back: on request, under a lowered limit, and when the pool goes.

use std::collections::BTreeMap;
use std::mem;

use custrata_driver::plumbing::{Pending, in_host_function};

use super::chunk_allocator::ChunkAllocator;
use super::last_use::is_done;
use super::{DevicePool, Pool};

impl DevicePool {
    /// The most that the pool may reserve, if it has a limit.
    pub fn limit(&self) -> Option<usize> {
        self.pool.enter().ok()?.chunks.lock().limit
    }

    /// Changes the most that the pool may reserve. Virtual memory comes in pages, usually of
    /// 2 MiB, so only whole pages of the limit are used.
    ///
    /// Live blocks are never touched. A pool above its new limit gives back what it can now, and
    /// the rest as blocks are freed.
    pub fn set_limit(&self, bytes: impl Into<Option<usize>>) {
        let (limit, Ok(pool)) = (bytes.into(), self.pool.enter()) else { return };
        pool.chunks.lock().limit = limit;
        pool.trim_to_limit();
        pool.hooks.wake();
    }

    /// Gives every chunk without a live block back to the driver, and returns their size. Those
    /// that work still uses go once it is done, and count as reserved until then.
    pub fn trim(&self) -> usize {
        self.pool.trim(0) as usize
    }
}

impl Pool {
    pub(super) fn trim_to_limit(&self) {
        // Set before trimming, so that a block freed meanwhile asks for another round.
        self.hooks.set_over_limit(true);
        let ceiling = self.chunks.lock().ceiling();
        self.trim(ceiling);
    }

    /// Gives back idle chunks, the highest first, until at most `keep` bytes are left.
    pub(super) fn trim(&self, keep: u64) -> u64 {
        if !self.context.driver().is_usable() {
            return 0;
        }
        self.flush_for(None);
        // A recursive read never queues behind a writer, and so behind a trim stalled in the
        // driver.
        let _trimming = self.trimming.read_recursive();
        let mut allocator = self.chunks.lock();
        let before: u64 = allocator.chunks.values().map(|chunk| chunk.len()).sum();
        let mut heaps = self.heaps.lock();
        heaps.ceiling = allocator.ceiling();
        let mut left = before;
        let mut chunks = Vec::new();
        if left > keep {
            let smallest = allocator.chunks.values().map(|chunk| chunk.len()).min().unwrap_or(0);
            let mut locked = heaps.lock_long_runs(smallest, None);
            let free = locked.extents();
            let mut idle: Vec<_> =
                free.iter().flat_map(|extent| allocator.chunks_within(extent)).collect();
            let mut chosen = Vec::new();
            while let Some(chunk) = idle.pop().filter(|_| left > keep) {
                left -= chunk.len();
                chosen.push(chunk.clone());
            }
            chunks.extend(
                chosen.into_iter().rev().map(|chunk| (locked.remove(&chunk.primary), chunk)),
            );
        }
        for listed in &heaps.all {
            // What the streams needed before says little about what comes after a trim.
            let mut heap = listed.lock();
            (heap.was_stolen_from, heap.lender) = (false, None);
            heap.account.revoke_credit();
        }
        heaps.totals.forget_recent_peak();
        for (_, chunk) in &chunks {
            allocator.remove(&chunk.primary);
            heaps.segment_starts.remove(&chunk.primary.start);
        }
        heaps.close_unused();
        drop(heaps);
        let ChunkAllocator { chunks: kept, stitches, .. } = &mut *allocator;
        let (whole, parts) = stitches.release(|chunk| !kept.contains_key(&chunk.primary.start));
        stitches.shrink();
        self.hooks.set_over_limit(left > allocator.ceiling());
        drop(allocator);

        let chunks: BTreeMap<_, _> = chunks
            .into_iter()
            .map(|(used, chunk)| (chunk.primary.start, (chunk, used.into_pending())))
            .collect();
        whole.into_iter().for_each(|stitch| self.release_after(stitch.uses(), stitch));
        for part in parts {
            // Work through a stitch is work on its chunks.
            let uses = part.chunks().into_iter().flat_map(|chunk| chunks[&chunk.start].1.clone());
            self.release_after(uses.collect(), part);
        }
        chunks.into_values().for_each(|(chunk, used)| self.release_after(used, chunk));
        if left < before {
            tracing::debug!(bytes = before - left, reserved = left, "the device pool was trimmed");
        }
        before - left
    }

    /// Blocks until the memory that is on its way back to the driver is there.
    pub(super) fn wait_for_returns(&self) {
        if !in_host_function() {
            drop(self.trimming.write());
        }
        self.context.device().wait_for_cleanup();
    }

    /// Drops a chunk or a stitch that the pool no longer lists, once its work is done.
    fn release_after(&self, pending: Pending, unlisted: impl Send + 'static) {
        if in_host_function() || !pending.points().iter().all(is_done) {
            self.context.device().cleanup().defer(pending, move || drop(unlisted));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let (allocator, heaps) = (self.chunks.get_mut(), mem::take(self.heaps.get_mut()));
        let (stitches, chunks) =
            (mem::take(&mut allocator.stitches), mem::take(&mut allocator.chunks));
        let mut pending = Pending::new();
        if self.context.driver().is_usable() {
            pending.extend(stitches.iter().flat_map(|stitch| stitch.uses()));
            pending.extend(heaps.all.iter().flat_map(|heap| heap.lock().all_uses()));
        }
        let everything = (heaps, stitches, chunks, self.memory.clone());
        self.context.device().cleanup().defer(pending, move || drop(everything));
    }
}
