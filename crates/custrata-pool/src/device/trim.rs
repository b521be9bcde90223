//! Giving memory back: on request, under a lowered limit, and when the pool goes.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use custrata_driver::plumbing::{Pending, in_host_function};

use super::{DevicePool, Pool};

/// A chunk or a stitch that the pool no longer lists, and the work that may still use it.
type Leaving = (Arc<dyn Send + Sync>, Pending);

impl DevicePool {
    /// The most that the pool may reserve, if it has a limit.
    pub fn limit(&self) -> Option<usize> {
        self.pool.enter().ok()?.supply.lock().limit
    }

    /// Changes the most that the pool may reserve. Virtual memory comes in pages, usually of
    /// 2 MiB, so only whole pages of the limit are used.
    ///
    /// Live blocks are never touched. A pool above its new limit gives back what it can now, and
    /// the rest as blocks are freed.
    pub fn set_limit(&self, bytes: impl Into<Option<usize>>) {
        let (limit, Ok(pool)) = (bytes.into(), self.pool.enter()) else { return };
        pool.supply.lock().limit = limit;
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
        // Set first, so that a block freed meanwhile asks for another round.
        self.hooks.set_over_limit(true);
        let ceiling = self.supply.lock().ceiling();
        self.trim(ceiling);
    }

    /// Gives back idle chunks, the highest first, until at most `keep` bytes are left.
    pub(super) fn trim(&self, keep: u64) -> u64 {
        if !self.context.driver().is_usable() {
            return 0;
        }
        self.publish_for(None);
        // Recursive, so that no trim waits for one that is stalled in the driver.
        let _trimming = self.trimming.read_recursive();
        let mut supply = self.supply.lock();
        let before: u64 = supply.chunks.values().map(|chunk| chunk.len()).sum();
        let mut lanes = self.lanes.lock();
        let mut left = before;
        let mut chunks = Vec::new();
        if left > keep {
            let smallest = supply.chunks.values().map(|chunk| chunk.len()).min().unwrap_or(0);
            let mut survey = lanes.survey_all(smallest, None);
            // These would stay reserved, and be of use to no one.
            let busy = supply.stitches.iter().filter(|stitch| !stitch.is_idle());
            let pinned: HashSet<_> = busy.flat_map(|s| &s.chunks).map(|c| c.home.start).collect();
            let free = survey.extents();
            let idle = free.iter().flat_map(|extent| supply.chunks_within(extent));
            let mut idle: Vec<_> = idle.filter(|c| !pinned.contains(&c.home.start)).collect();
            let mut chosen = Vec::new();
            while let Some(chunk) = idle.pop().filter(|_| left > keep) {
                left -= chunk.len();
                chosen.push(chunk.clone());
            }
            chunks
                .extend(chosen.into_iter().rev().map(|chunk| (survey.remove(&chunk.home), chunk)));
        }
        for (_, chunk) in &chunks {
            supply.chunks.remove(&chunk.home.start);
            lanes.walls.remove(&chunk.home.start);
        }
        lanes.close_unused();
        drop(lanes);
        let (kept, broken): (Vec<_>, _) =
            mem::take(&mut supply.stitches).into_iter().partition(|stitch| {
                stitch.chunks.iter().all(|chunk| supply.chunks.contains_key(&chunk.home.start))
            });
        supply.stitches = kept.into();
        self.hooks.set_over_limit(left > supply.ceiling());
        drop(supply);

        let stitches = broken.into_iter().map(|stitch| (stitch.uses(), stitch));
        stitches.for_each(|(uses, stitch)| self.dismiss((stitch, uses)));
        chunks.into_iter().for_each(|(used, chunk)| self.dismiss((chunk, used.into_pending())));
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

    fn dismiss(&self, (leaving, pending): Leaving) {
        if in_host_function() || !pending.points().iter().all(|point| self.is_done(point)) {
            self.context.device().cleanup().defer(pending, move || drop(leaving));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let (supply, lanes) = (self.supply.get_mut(), mem::take(self.lanes.get_mut()));
        let (stitches, chunks) = (mem::take(&mut supply.stitches), mem::take(&mut supply.chunks));
        let mut pending = Pending::new();
        if self.context.driver().is_usable() {
            pending.extend(stitches.iter().flat_map(|stitch| stitch.uses()));
            pending.extend(lanes.all.iter().flat_map(|lane| lane.heap.lock().all_uses()));
        }
        let leaving = (lanes, stitches, chunks, self.memory.clone());
        self.context.device().cleanup().defer(pending, move || drop(leaving));
    }
}
