//! What an array pool holds. Nothing here calls the driver or waits.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use custrata_driver::Error;
use custrata_driver::plumbing::{ArrayAllocation, ArrayDescriptor, Pending, fresh_id};

use crate::{LabelUsage, OutOfMemory, Stats};

/// Memory that no live array has. Dropping it frees the memory after its work.
pub(super) struct IdleArray {
    allocation: Arc<ArrayAllocation>,
    pending: Pending,
    /// False once the memory has been handed to a new array.
    owned: bool,
}

impl IdleArray {
    pub(super) fn new(allocation: Arc<ArrayAllocation>, pending: Pending) -> Self {
        Self { allocation, pending, owned: true }
    }

    pub(super) fn pending(&self) -> &Pending {
        &self.pending
    }

    pub(super) fn into_parts(mut self) -> (Arc<ArrayAllocation>, Pending) {
        self.owned = false;
        (self.allocation.clone(), mem::take(&mut self.pending))
    }
}

impl Drop for IdleArray {
    fn drop(&mut self) {
        if self.owned {
            self.allocation.clone().free_after(mem::take(&mut self.pending));
        }
    }
}

/// The pool's arrays of one shape and format. The class is removed with its last array.
struct ShapeClass {
    padded_bytes: usize,
    arrays: usize,
    idle: BTreeSet<u64>,
}

struct LiveArray {
    descriptor: ArrayDescriptor,
    label: Arc<str>,
}

#[derive(Default)]
pub(super) struct ArrayCache {
    pub(super) limit: Option<usize>,
    pub(super) driver_calls: u64,
    classes: HashMap<ArrayDescriptor, ShapeClass>,
    live: HashMap<u64, LiveArray>,
    /// Ordered by when each array was dropped.
    idle: BTreeMap<u64, IdleArray>,
    idle_bytes: usize,
    /// Only the running totals are kept up to date.
    totals: Stats,
}

impl ArrayCache {
    pub(super) fn known_bytes(&self, descriptor: &ArrayDescriptor) -> Option<usize> {
        self.classes.get(descriptor).map(|class| class.padded_bytes)
    }

    /// Takes the idle array of this class whose work has had the longest to finish.
    pub(super) fn reuse(
        &mut self,
        descriptor: ArrayDescriptor,
        label: &Arc<str>,
    ) -> Option<(u64, IdleArray)> {
        let class = self.classes.get_mut(&descriptor)?;
        let idle = self.idle.remove(&class.idle.pop_first()?)?;
        self.idle_bytes -= class.padded_bytes;
        Some((self.open(descriptor, label), idle))
    }

    /// Counts a new array as live, and gives the idle arrays that have to be freed for it to fit.
    pub(super) fn reserve(
        &mut self,
        descriptor: ArrayDescriptor,
        padded_bytes: usize,
        label: &Arc<str>,
    ) -> Result<(u64, Vec<IdleArray>), Error> {
        let rest = self.limit.unwrap_or(usize::MAX).checked_sub(padded_bytes);
        let Some(rest) = rest.filter(|&rest| self.totals.reserved_bytes - self.idle_bytes <= rest)
        else {
            return Err(self.out_of_memory(padded_bytes, self.limit));
        };
        let evicted = self.shrink_to(rest);
        let class = ShapeClass { padded_bytes, arrays: 0, idle: BTreeSet::new() };
        let class = self.classes.entry(descriptor).or_insert(class);
        class.arrays += 1;
        self.totals.reserved_bytes += class.padded_bytes;
        Ok((self.open(descriptor, label), evicted))
    }

    fn open(&mut self, descriptor: ArrayDescriptor, label: &Arc<str>) -> u64 {
        let id = fresh_id();
        self.live.insert(id, LiveArray { descriptor, label: label.clone() });
        self.totals.requested_bytes += descriptor.packed_bytes();
        id
    }

    /// Call after an allocation has succeeded.
    pub(super) fn note_peaks(&mut self) {
        let totals = &mut self.totals;
        totals.peak_requested_bytes = totals.peak_requested_bytes.max(totals.requested_bytes);
        totals.peak_reserved_bytes = totals.peak_reserved_bytes.max(totals.reserved_bytes);
    }

    /// Ends a live array. `memory` is `None` if the driver failed to make the array.
    pub(super) fn close(&mut self, id: u64, memory: Option<IdleArray>) {
        let Some(LiveArray { descriptor, .. }) = self.live.remove(&id) else { return };
        self.totals.requested_bytes -= descriptor.packed_bytes();
        match (memory, self.classes.get_mut(&descriptor)) {
            (Some(idle), Some(class)) => {
                let now = fresh_id();
                class.idle.insert(now);
                self.idle.insert(now, idle);
                self.idle_bytes += class.padded_bytes;
            }
            _ => _ = self.forget(&descriptor, id),
        }
    }

    /// Stops counting one array, and gives its size.
    fn forget(&mut self, descriptor: &ArrayDescriptor, id: u64) -> usize {
        let Some(class) = self.classes.get_mut(descriptor) else { return 0 };
        let bytes = class.padded_bytes;
        class.idle.remove(&id);
        class.arrays -= 1;
        if class.arrays == 0 {
            self.classes.remove(descriptor);
        }
        self.totals.reserved_bytes -= bytes;
        bytes
    }

    /// Gives up idle arrays, the longest idle first, until at most `bytes` are reserved.
    pub(super) fn shrink_to(&mut self, bytes: usize) -> Vec<IdleArray> {
        let mut evicted = Vec::new();
        while self.totals.reserved_bytes > bytes
            && let Some((id, idle)) = self.idle.pop_first()
        {
            self.idle_bytes -= self.forget(idle.allocation.descriptor(), id);
            self.driver_calls += 1;
            evicted.push(idle);
        }
        evicted
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.totals.reserved_bytes
    }

    pub(super) fn stats(&self) -> Stats {
        let (live_blocks, driver_calls) = (self.live.len(), self.driver_calls);
        let mut stats = Stats { live_blocks, driver_calls, ..self.totals };
        for idle in self.idle.values() {
            let bytes = self.known_bytes(idle.allocation.descriptor()).unwrap_or(0);
            match idle.pending.points().iter().all(|point| point.is_known_done()) {
                true => stats.cached_bytes += bytes,
                false => stats.pending_bytes += bytes,
            }
            stats.largest_free_bytes = stats.largest_free_bytes.max(bytes);
        }
        stats
    }

    pub(super) fn labels(&self) -> Vec<LabelUsage> {
        let sized = |live: &LiveArray| self.known_bytes(&live.descriptor).unwrap_or(0);
        LabelUsage::tally(self.live.values().map(|live| (&*live.label, sized(live))))
    }

    pub(super) fn out_of_memory(&self, bytes: usize, limit: Option<usize>) -> Error {
        OutOfMemory::error("array", bytes, limit, self.stats(), self.labels())
    }
}
