//! Moving stored objects out of sparse memory, so that it can be given back.
//!
//! The sparsest *regions* are closed to new blocks, and emptied one by one. Each is then open
//! again and takes the blocks of the next, so the pool grows by one region at most meanwhile.
//!
//! The cost is linear in the bytes stored. A region is emptied only if a fixed fraction of it is
//! free, and a scan of all blocks either frees a fixed fraction of the budget, or is not made
//! again until as much has been asked for.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak};

use custrata_driver::plumbing::HUGE_PAGE;

use super::arena::{Arena, SegmentMemory};
use super::pool::{Core, Source};
use super::relocate::{Movable, Relocate};
use super::request::ArenaKind::Budgeted;
use super::request::HostRequest;

/// A region with less than this fraction free is left as it is.
const LEAST_FREE_FRACTION: u64 = 32;

type OwnedBlock<'a> = (Movable, &'a Arc<dyn Relocate>);

/// A segment, or a part of one where parts can be given back.
#[derive(Default)]
struct Region<'a> {
    range: Range<u64>,
    free: u64,
    blocks: Vec<OwnedBlock<'a>>,
    is_held: bool,
}

impl Region<'_> {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// The regions that can be emptied and are worth it, the sparsest first.
fn sparse_regions<'a, M: SegmentMemory>(
    arena: &Arena<M>,
    movable: &HashMap<u64, OwnedBlock<'a>>,
) -> Vec<Region<'a>> {
    let mut regions: Vec<Region> = Vec::new();
    for (run, is_live) in arena.layout() {
        let block = movable.get(&run.offset).filter(|_| is_live);
        let is_held = is_live && block.is_none();
        let may_end = |last: &Region| {
            let is_long = is_live && last.len() >= HUGE_PAGE as u64;
            M::SPLIT_OFF.is_some() && (is_held || last.is_held || is_long)
        };
        if arena.starts_segment(run.offset) || regions.last().is_some_and(may_end) {
            regions.push(Region { range: run.range(), ..Region::default() });
        }
        let Some(region) = regions.last_mut() else { continue };
        region.range.end = run.end();
        region.free += if is_live { 0 } else { run.len };
        region.blocks.extend(block);
        region.is_held |= is_held;
    }
    // Free memory between two held blocks is no gain: its whole pages could be given back already.
    let is_between = |it: &Region| M::SPLIT_OFF.is_some() && it.blocks.is_empty();
    regions
        .retain(|it| !it.is_held && !is_between(it) && it.free * LEAST_FREE_FRACTION >= it.len());
    let density = |it: &Region| (it.len() - it.free) as f64 / it.len() as f64;
    regions.sort_by(|a, b| density(a).total_cmp(&density(b)));
    regions
}

impl<S: Source> Core<S> {
    pub(super) fn add_relocator(&self, relocator: Weak<dyn Relocate>) {
        if self.source.is_usable() {
            let relocators = &mut self.compactor.lock().relocators;
            relocators.retain(|known| known.strong_count() > 0);
            relocators.push(relocator);
        }
    }

    /// Makes idle memory for a budgeted request, and says whether that is worth another try.
    pub(super) fn compact(&self, request: &HostRequest) -> bool {
        let Some(mut compactor) = self.compactor.try_lock() else {
            // Another thread's compaction may be enough for both.
            drop(self.compactor.lock());
            return true;
        };
        let arenas = self.arenas.lock();
        let (stats, budget) = (*arenas[Budgeted].stats(), arenas.budget);
        let over_limit = arenas.over_limit(request.least_segment());
        let excess = arenas.over_ceiling(request).max(over_limit);
        drop(arenas);
        if excess == 0 || stats.cached_bytes + stats.pending_bytes < over_limit {
            return false;
        }
        compactor.backoff_bytes = compactor.backoff_bytes.saturating_sub(request.len);
        if compactor.backoff_bytes > 0 {
            return false;
        }

        let owners = Vec::from_iter(compactor.relocators.iter().filter_map(Weak::upgrade));
        let blocks = owners.iter().flat_map(|it| it.movable().into_iter().map(move |at| (at, it)));
        let small = blocks.filter(|(block, _)| block.bytes <= budget.shared_up_to());
        let movable = small.map(|owned| (owned.0.address, owned)).collect();
        let mut regions = sparse_regions(&self.arenas.lock()[Budgeted], &movable);
        // The last region to be filled may stay nearly empty.
        let mut lacking = excess.saturating_add(budget.batch()) as u64;
        lacking += regions.first().map_or(0, Region::len);
        regions.retain(|region| {
            let is_needed = lacking > 0;
            lacking = lacking.saturating_sub(region.free);
            is_needed
        });
        let has_moved = self.empty(regions);
        if lacking > 0 || !has_moved {
            compactor.backoff_bytes = budget.batch();
        }
        has_moved
    }

    /// Says whether any block has moved.
    fn empty(&self, regions: Vec<Region>) -> bool {
        if regions.iter().all(|region| region.blocks.is_empty()) {
            return false;
        }
        self.drain_budgeted();
        let ranges = BTreeMap::from_iter(regions.iter().map(|it| (it.range.start, it.range.end)));
        let mut closed = self.arenas.lock()[Budgeted].close(&ranges);
        let mut has_moved = false;
        for region in regions {
            // The old blocks go together, or each would take the place of the one before.
            let old = region.blocks.iter().filter_map(|(block, owner)| owner.relocate(*block));
            has_moved |= !Vec::from_iter(old).is_empty();
            self.drain_budgeted();
            let closed = closed.remove(&region.range.start).unwrap_or_default();
            self.arenas.lock()[Budgeted].reopen(closed);
        }
        self.wait_queue.note_change();
        has_moved
    }
}
