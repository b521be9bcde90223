//! Where blocks go: a two-level segregated fit on plain offsets, which knows no driver.
//!
//! A [`Placement`] owns disjoint spans of offsets, each cut into live and free runs. Each run has a
//! node, which is linked to the nodes below and above it; an empty edge node ends the list at both
//! ends of a span. A free run is also in the list of its size class. Free neighbours always merge.
//! Allocating and freeing take constant time.

#![forbid(unsafe_code)]

mod bins;
mod lists;
mod spans;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::hint::select_unpredictable;
use std::iter;
use std::ops::Range;

use self::bins::{Bins, Class};
pub(crate) use self::lists::Slot;
use self::lists::{Lists, Node, State};

/// Every offset and length is a multiple of this.
pub(crate) const UNIT: u64 = custrata_driver::plumbing::ALIGNMENT as u64;
/// How many runs of one class a quick search compares.
const SEARCH_DEPTH: usize = 8;

/// A stretch of offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) slot: Slot,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// For a free run, the highest stamp that any part of it was freed with. A block starts with
    /// the stamp of the run that it was cut from.
    pub(crate) stamp: u64,
}

impl Run {
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.len
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.end()
    }

    #[inline]
    pub(crate) fn fits(&self, len: u64, alignment: u64) -> bool {
        let padding = self.offset.wrapping_neg() & (alignment - 1);
        self.len >= len.saturating_add(padding)
    }
}

/// Live and free runs of offsets.
#[derive(Debug)]
#[repr(C)] // What every allocation touches comes first, and takes few cache lines.
pub(crate) struct Placement {
    nodes: Vec<Node>,
    vacant: Slot,
    /// The free run that ends here is used last.
    frontier: u64,
    bins: Bins,
    /// The length of all spans.
    bytes: u64,
    /// The edge nodes, by offset.
    starts: BTreeMap<u64, Slot>,
    ends: BTreeMap<u64, Slot>,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            nodes: vec![Node::VACANT],
            vacant: Slot::NONE,
            bins: Bins::new(),
            frontier: 0,
            bytes: 0,
            starts: BTreeMap::new(),
            ends: BTreeMap::new(),
        }
    }
}

impl Placement {
    /// Cuts a block from a well-fitting free run. `len` is a positive multiple of [`UNIT`], and
    /// `alignment` a power of two. It can overlook a run that only just fits.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, len: u64, alignment: u64) -> Option<Run> {
        let run = self.search(len, alignment, SEARCH_DEPTH)?;
        Some(self.cut_first(&run, len, alignment))
    }

    /// As [`Placement::allocate`], but overlooks nothing, and so may visit many runs.
    pub(crate) fn allocate_thoroughly(&mut self, len: u64, alignment: u64) -> Option<Run> {
        self.search(len, alignment, usize::MAX).map(|run| self.cut_first(&run, len, alignment))
    }

    /// A well-fitting free run that is at most `most` long. It overlooks none.
    #[inline]
    pub(crate) fn best_fit(&self, len: u64, alignment: u64, most: u64) -> Option<Run> {
        let search = |depth| self.search(len, alignment, depth).filter(|run| run.len <= most);
        search(SEARCH_DEPTH).or_else(|| search(usize::MAX))
    }

    /// Finds the shortest fit in the lowest class that has one, looking `depth` runs into each. The
    /// request's own class goes first: rounding up at once wastes up to a third.
    #[inline(always)]
    fn search(&self, len: u64, alignment: u64, depth: usize) -> Option<Run> {
        let class = self.bins.at_least(Class::of(len))?;
        let first = self.run(Slot(self.bins.head(class)));
        if self.nodes[first.slot].next == Slot::NONE && first.fits(len, alignment) {
            return Some(first);
        }
        self.compare_from(class, len, alignment, depth).map(|slot| self.run(slot))
    }

    #[inline(never)]
    fn compare_from(
        &self,
        mut class: Class,
        len: u64,
        alignment: u64,
        depth: usize,
    ) -> Option<Slot> {
        loop {
            let (mut best, mut best_key) = (Slot::NONE, u128::MAX);
            for run in self.members(class).take(depth).map(|slot| self.run(slot)) {
                let key = u128::from(run.len) << 64 | u128::from(run.offset);
                let is_better = run.fits(len, alignment) & (key < best_key);
                (best, best_key) =
                    select_unpredictable(is_better, (run.slot, key), (best, best_key));
            }
            if best != Slot::NONE {
                return Some(best);
            }
            class = self.bins.above(class)?;
        }
    }

    #[inline]
    fn members(&self, class: Class) -> impl Iterator<Item = Slot> {
        let some = |slot| (slot != Slot::NONE).then_some(slot);
        iter::successors(some(Slot(self.bins.head(class))), move |&slot| {
            some(self.nodes[slot].next)
        })
    }

    #[inline(always)]
    fn cut_first(&mut self, free: &Run, len: u64, alignment: u64) -> Run {
        let offset = (free.offset + (alignment - 1)) & !(alignment - 1);
        self.cut_from(free, offset..offset + len)
    }

    /// Makes a block of `range`, which lies within the free run.
    #[inline]
    pub(crate) fn cut(&mut self, free: Slot, range: Range<u64>) -> Run {
        self.cut_from(&self.run(free), range)
    }

    #[inline(always)]
    fn cut_from(&mut self, free: &Run, range: Range<u64>) -> Run {
        debug_assert!(self.nodes[free.slot].state.is_free() && !range.is_empty());
        debug_assert!(free.offset <= range.start && range.end <= free.end());
        if free.offset < range.start {
            self.split_off_below(free.slot, range.start);
        }
        let slot = if range.end == free.end() {
            self.lists().remove_free(free.slot);
            self.nodes[free.slot].state = State::LIVE;
            free.slot
        } else {
            let mut lists = self.lists_with_vacancy();
            lists.nodes[free.slot].offset = range.end;
            lists.reclassify(free.slot, range.end..free.end());
            lists.insert_below(free.slot, range.start, free.stamp)
        };
        Run { slot, offset: range.start, len: range.end - range.start, stamp: free.stamp }
    }

    /// Makes a second free run of what lies below `offset`. The caller reclassifies the rest.
    #[inline(never)]
    fn split_off_below(&mut self, free: Slot, offset: u64) {
        let mut lists = self.lists_with_vacancy();
        let start = std::mem::replace(&mut lists.nodes[free].offset, offset);
        let lower = lists.insert_below(free, start, lists.nodes[free].stamp);
        lists.insert_free(lower, start..offset);
    }

    /// Frees a block, and returns the free run that it is now part of.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: Slot, mut stamp: u64) -> Run {
        let mut lists = self.lists();
        let Node { offset, below, above, state, .. } = lists.nodes[block];
        debug_assert_eq!(state, State::LIVE);
        let (lower, upper) = (&lists.nodes[below], &lists.nodes[above]);
        // Blocks tend to be freed in the order of their offsets, or in the opposite order.
        lists.prefetch(lower.below);
        lists.prefetch(upper.above);
        let (mut range, mut slot) = (offset..upper.offset, block);
        if upper.state.is_free() {
            (range.end, stamp) = (lists.nodes[upper.above].offset, stamp.max(upper.stamp));
            slot = above;
        }
        if lower.state.is_free() {
            (range.start, stamp) = (lower.offset, stamp.max(lower.stamp));
            if slot == block {
                slot = below;
            } else {
                lists.remove_free(below);
                lists.vacate(below);
            }
        }
        let node = &mut lists.nodes[slot];
        (node.offset, node.stamp) = (range.start, stamp);
        if slot == block {
            lists.insert_free(slot, range.clone());
        } else {
            lists.vacate(block);
            lists.reclassify(slot, range.clone());
        }
        Run { slot, offset: range.start, len: range.end - range.start, stamp }
    }

    /// The run in this slot.
    #[inline]
    pub(crate) fn run(&self, slot: Slot) -> Run {
        let Node { offset, stamp, above, .. } = self.nodes[slot];
        Run { slot, offset, len: self.nodes[above].offset - offset, stamp }
    }

    /// Placement ignores a live block's stamp, so the caller can keep a tag there.
    #[inline]
    pub(crate) fn set_stamp(&mut self, block: Slot, stamp: u64) {
        self.nodes[block].stamp = stamp;
    }

    /// The live blocks, in no order.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Run> {
        let live = |(index, node): (u32, &Node)| (node.state == State::LIVE).then_some(Slot(index));
        (0..).zip(&self.nodes).filter_map(live).map(|slot| self.run(slot))
    }

    /// The free runs: the one at the frontier, then the others by falling size class.
    pub(crate) fn free_runs(&self) -> impl Iterator<Item = Run> {
        self.bins.descending().flat_map(|class| self.members(class)).map(|slot| self.run(slot))
    }

    /// The free runs that can hold a block, by rising size class, among the first `depth` of each.
    pub(crate) fn fitting(
        &self,
        len: u64,
        alignment: u64,
        depth: usize,
    ) -> impl Iterator<Item = Run> {
        let classes =
            iter::successors(self.bins.at_least(Class::of(len)), |&class| self.bins.above(class));
        let slots = classes.flat_map(move |class| self.members(class).take(depth));
        slots.map(|slot| self.run(slot)).filter(move |run| run.fits(len, alignment))
    }

    /// The free runs of at least `len`, longest class first.
    pub(crate) fn long_runs(&self, len: u64) -> impl Iterator<Item = Run> {
        let classes = self.bins.descending().take_while(move |&class| class >= Class::of(len));
        let runs = classes.flat_map(|class| self.members(class)).map(|slot| self.run(slot));
        runs.filter(move |run| run.len >= len)
    }

    /// The length of the longest free run.
    pub(crate) fn largest_free(&self) -> u64 {
        let runs = self.bins.descending().take(2).flat_map(|class| self.members(class));
        runs.map(|slot| self.run(slot).len).max().unwrap_or(0)
    }

    /// Makes sure that a node is vacant.
    #[inline(always)]
    fn lists_with_vacancy(&mut self) -> Lists<'_> {
        if self.vacant == Slot::NONE {
            self.add_vacant();
        }
        self.lists()
    }

    #[inline(always)]
    fn lists(&mut self) -> Lists<'_> {
        let Self { nodes, bins, vacant, frontier, .. } = self;
        Lists { nodes, bins, vacant, frontier: *frontier }
    }

    #[cold]
    fn add_vacant(&mut self) {
        assert!(self.nodes.len() < State::FIRST_CLASS as usize, "a heap has too many blocks");
        self.vacant = Slot(self.nodes.len() as u32);
        self.nodes.push(Node::VACANT);
    }
}
