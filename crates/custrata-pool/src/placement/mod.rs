//! Where blocks go: a two-level segregated fit on plain offsets, which knows no driver.
//!
//! A [`Placement`] owns disjoint spans of offsets, each cut into live and free runs. Free
//! neighbours always merge. Allocating and freeing take constant time.

#![forbid(unsafe_code)]

mod bins;
mod spans;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::iter;
use std::ops::{Index, IndexMut, Range};

use self::bins::{Bins, Class};

/// Every offset and length is a multiple of this.
pub(crate) const UNIT: u64 = custrata_driver::plumbing::ALIGNMENT as u64;
/// How many runs of one class a quick search compares.
const SEARCH_DEPTH: usize = 8;

/// Names a run. A live run keeps its slot until it is freed; a free one, until the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(pub(crate) u32);

impl Slot {
    /// Its node takes the writes that would otherwise need a branch.
    const NONE: Self = Self(0);
}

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Live,
    Free,
    /// An empty node at each end of a span.
    Edge,
    Vacant,
}

#[derive(Clone, Copy, Debug)]
struct Node {
    offset: u64,
    len: u64,
    stamp: u64,
    /// The neighbours by offset.
    below: Slot,
    above: Slot,
    /// The neighbours in the class's list; `next` also links vacant nodes.
    previous: Slot,
    next: Slot,
    class: Class,
    state: State,
}

impl Node {
    const VACANT: Self = Self {
        offset: 0,
        len: 0,
        stamp: 0,
        below: Slot::NONE,
        above: Slot::NONE,
        previous: Slot::NONE,
        next: Slot::NONE,
        class: Class::LAST,
        state: State::Vacant,
    };

    #[inline]
    fn fits(&self, len: u64, alignment: u64) -> bool {
        let padding = self.offset.wrapping_neg() & (alignment - 1);
        self.len >= len.saturating_add(padding)
    }
}

#[derive(Debug)]
struct Nodes(Vec<Node>);

impl Index<Slot> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, slot: Slot) -> &Node {
        &self.0[slot.0 as usize]
    }
}

impl IndexMut<Slot> for Nodes {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Node {
        &mut self.0[slot.0 as usize]
    }
}

/// Live and free runs of offsets.
#[derive(Debug)]
#[repr(C)] // What every allocation touches comes first, and takes few cache lines.
pub(crate) struct Placement {
    nodes: Nodes,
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
            nodes: Nodes(vec![Node::VACANT]),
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
        self.search(len, alignment, SEARCH_DEPTH).map(|slot| self.cut_first(slot, len, alignment))
    }

    /// As [`Placement::allocate`], but overlooks nothing, and so may visit many runs.
    pub(crate) fn allocate_thoroughly(&mut self, len: u64, alignment: u64) -> Option<Run> {
        self.search(len, alignment, usize::MAX).map(|slot| self.cut_first(slot, len, alignment))
    }

    /// A well-fitting free run that is at most `most` long. It overlooks none.
    #[inline]
    pub(crate) fn best_fit(&self, len: u64, alignment: u64, most: u64) -> Option<Run> {
        let within = |slot| Some(self.run(slot)).filter(|run| run.len <= most);
        let quick = self.search(len, alignment, SEARCH_DEPTH).and_then(within);
        quick.or_else(|| self.search(len, alignment, usize::MAX).and_then(within))
    }

    /// The request's own class goes first: rounding up at once wastes up to a third.
    #[inline(always)]
    fn search(&self, len: u64, alignment: u64, depth: usize) -> Option<Slot> {
        let mut class = self.bins.at_least(Class::of(len))?;
        loop {
            let (mut best, mut best_key) = (None, (u64::MAX, 0));
            for slot in self.members(class).take(depth) {
                let node = &self.nodes[slot];
                if node.fits(len, alignment) && (node.len, node.offset) < best_key {
                    (best, best_key) = (Some(slot), (node.len, node.offset));
                }
            }
            if best.is_some() {
                return best;
            }
            class = self.bins.above(class)?;
        }
    }

    #[inline]
    fn members(&self, class: Class) -> impl Iterator<Item = Slot> {
        let some = |slot| (slot != Slot::NONE).then_some(slot);
        iter::successors(some(self.bins.head(class)), move |&slot| some(self.nodes[slot].next))
    }

    #[inline(always)]
    fn cut_first(&mut self, free: Slot, len: u64, alignment: u64) -> Run {
        let offset = (self.nodes[free].offset + (alignment - 1)) & !(alignment - 1);
        self.cut(free, offset..offset + len)
    }

    /// Makes a block of `range`, which lies within the free run.
    #[inline(always)]
    pub(crate) fn cut(&mut self, free: Slot, range: Range<u64>) -> Run {
        let Run { offset, len, stamp, .. } = self.run(free);
        debug_assert!(self.nodes[free].state == State::Free && !range.is_empty());
        debug_assert!(offset <= range.start && range.end <= offset + len);
        if offset < range.start {
            let padding = self.insert_below(free, offset..range.start, stamp, State::Free);
            self.insert_free(padding);
        }
        let block_len = range.end - range.start;
        let slot = if range.end == offset + len {
            self.remove_free(free);
            let node = &mut self.nodes[free];
            (node.offset, node.len, node.state) = (range.start, block_len, State::Live);
            free
        } else {
            self.resize(free, range.end..offset + len);
            self.insert_below(free, range.clone(), stamp, State::Live)
        };
        Run { slot, offset: range.start, len: block_len, stamp }
    }

    /// Frees a block, and returns the free run that it is now part of.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: Slot, mut stamp: u64) -> Run {
        let Node { offset, len, below, above, state, .. } = self.nodes[block];
        debug_assert_eq!(state, State::Live);
        let (mut range, mut slot) = (offset..offset + len, block);
        for neighbour in [below, above] {
            let node = &self.nodes[neighbour];
            if node.state == State::Free {
                range = range.start.min(node.offset)..range.end.max(node.offset + node.len);
                stamp = stamp.max(node.stamp);
                if slot != block {
                    self.remove_free(slot);
                }
                self.vacate(slot);
                slot = neighbour;
            }
        }
        let node = &mut self.nodes[slot];
        (node.stamp, node.state) = (stamp, State::Free);
        if slot == block {
            self.insert_free(slot);
        } else {
            self.resize(slot, range.clone());
        }
        Run { slot, offset: range.start, len: range.end - range.start, stamp }
    }

    /// The run in this slot.
    #[inline]
    pub(crate) fn run(&self, slot: Slot) -> Run {
        let Node { offset, len, stamp, .. } = self.nodes[slot];
        Run { slot, offset, len, stamp }
    }

    /// A live block's stamp means nothing here, so its owner can keep a note in it.
    #[inline]
    pub(crate) fn set_stamp(&mut self, block: Slot, stamp: u64) {
        self.nodes[block].stamp = stamp;
    }

    /// The live blocks, in no order.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Run> {
        let live = |(index, node): (u32, &Node)| (node.state == State::Live).then_some(Slot(index));
        (0..).zip(&self.nodes.0).filter_map(live).map(|slot| self.run(slot))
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
        let classes = iter::successors(Some(Class::of(len)), |&class| self.bins.above(class));
        let slots = classes.flat_map(move |class| self.members(class).take(depth));
        slots.filter(move |&slot| self.nodes[slot].fits(len, alignment)).map(|slot| self.run(slot))
    }

    /// The free runs of at least `len`, longest class first.
    pub(crate) fn long_runs(&self, len: u64) -> impl Iterator<Item = Run> {
        let is_candidate = move |run: &Run| self.nodes[run.slot].class >= Class::of(len);
        self.free_runs().take_while(is_candidate).filter(move |run| run.len >= len)
    }

    /// The length of the longest free run.
    pub(crate) fn largest_free(&self) -> u64 {
        let runs = self.bins.descending().take(2).flat_map(|class| self.members(class));
        runs.map(|slot| self.nodes[slot].len).max().unwrap_or(0)
    }

    #[inline]
    fn class_of(&self, range: &Range<u64>) -> Class {
        if range.end == self.frontier { Class::LAST } else { Class::of(range.end - range.start) }
    }

    /// Moves the ends of a free run.
    #[inline(always)]
    fn resize(&mut self, free: Slot, range: Range<u64>) {
        let class = self.class_of(&range);
        let node = &mut self.nodes[free];
        (node.offset, node.len) = (range.start, range.end - range.start);
        if node.class != class {
            self.remove_free(free);
            self.insert_free_in(free, class);
        }
    }

    #[inline(always)]
    fn insert_free(&mut self, free: Slot) {
        self.insert_free_in(free, self.class_of(&self.run(free).range()));
    }

    #[inline(always)]
    fn insert_free_in(&mut self, free: Slot, class: Class) {
        let next = self.bins.head(class);
        let node = &mut self.nodes[free];
        (node.class, node.previous, node.next) = (class, Slot::NONE, next);
        self.nodes[next].previous = free;
        self.bins.fill(class, free);
    }

    #[inline(always)]
    fn remove_free(&mut self, free: Slot) {
        let Node { previous, next, class, .. } = self.nodes[free];
        self.nodes[next].previous = previous;
        match (previous, next) {
            (Slot::NONE, Slot::NONE) => self.bins.empty(class),
            (Slot::NONE, _) => self.bins.fill(class, next),
            _ => self.nodes[previous].next = next,
        }
    }

    /// Makes a node, which is in no class's list.
    #[inline(always)]
    fn insert_below(&mut self, above: Slot, range: Range<u64>, stamp: u64, state: State) -> Slot {
        if self.vacant == Slot::NONE {
            self.add_vacant();
        }
        let (slot, below) = (self.vacant, self.nodes[above].below);
        let (offset, len) = (range.start, range.end - range.start);
        self.vacant = self.nodes[slot].next;
        self.nodes[slot] = Node { offset, len, stamp, below, above, state, ..Node::VACANT };
        self.link(below, slot);
        self.link(slot, above);
        slot
    }

    #[cold]
    fn add_vacant(&mut self) {
        self.vacant = Slot(self.nodes.0.len() as u32);
        self.nodes.0.push(Node::VACANT);
    }

    #[inline]
    fn link(&mut self, below: Slot, above: Slot) {
        self.nodes[below].above = above;
        self.nodes[above].below = below;
    }

    /// Drops a node that is in no class's list.
    #[inline(always)]
    fn vacate(&mut self, slot: Slot) {
        let node = &mut self.nodes[slot];
        let (below, above) = (node.below, node.above);
        (node.state, node.next) = (State::Vacant, self.vacant);
        self.vacant = slot;
        self.link(below, above);
    }
}
