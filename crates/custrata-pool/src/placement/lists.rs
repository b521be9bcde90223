//! The nodes, and the lists that link them: by offset, by size class, and of vacant nodes.

use std::ops::{Index, IndexMut, Range};

use super::bins::{Bins, Class};
use crate::prefetch::prefetch;

/// Names a run. A live run keeps its slot until it is freed; a free run, until the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(pub(crate) u32);

impl Slot {
    /// Ends a list. Its node takes the writes that would otherwise need a branch.
    pub(super) const NONE: Self = Self(0);
}

/// What a node is. For a free run this is also the back link in its class's list: the slot of the
/// previous member, or for the first member the class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(u32);

impl State {
    /// Slots are below this, and classes are counted from it.
    pub(super) const FIRST_CLASS: u32 = u32::MAX << 16;
    pub(super) const LIVE: Self = Self(u32::MAX - 2);
    pub(super) const EDGE: Self = Self(u32::MAX - 1);
    pub(super) const VACANT: Self = Self(u32::MAX);

    #[inline]
    fn first_in(class: Class) -> Self {
        Self(Self::FIRST_CLASS | u32::from(class.0))
    }

    #[inline]
    fn after(previous: Slot) -> Self {
        Self(previous.0)
    }

    #[inline]
    pub(super) fn is_free(self) -> bool {
        self.0 < Self::LIVE.0
    }
}

/// A run ends at the offset of the node above it. Without a length, two nodes fill a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(super) struct Node {
    pub(super) offset: u64,
    pub(super) stamp: u64,
    /// The neighbours by offset.
    pub(super) below: Slot,
    pub(super) above: Slot,
    pub(super) state: State,
    /// The next free run of the same class, or the next vacant node.
    pub(super) next: Slot,
}

impl Node {
    pub(super) const VACANT: Self = Self {
        offset: 0,
        stamp: 0,
        below: Slot::NONE,
        above: Slot::NONE,
        state: State::VACANT,
        next: Slot::NONE,
    };
}

impl Index<Slot> for [Node] {
    type Output = Node;

    #[inline]
    fn index(&self, slot: Slot) -> &Node {
        &self[slot.0 as usize]
    }
}

impl IndexMut<Slot> for [Node] {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Node {
        &mut self[slot.0 as usize]
    }
}

impl Index<Slot> for Vec<Node> {
    type Output = Node;

    #[inline]
    fn index(&self, slot: Slot) -> &Node {
        &self.as_slice()[slot]
    }
}

impl IndexMut<Slot> for Vec<Node> {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Node {
        &mut self.as_mut_slice()[slot]
    }
}

/// A placement's lists, borrowed for a change. The nodes are a slice, as the compiler would reload
/// a vector's pointer and length after every write to a node.
pub(super) struct Lists<'a> {
    pub(super) nodes: &'a mut [Node],
    pub(super) bins: &'a mut Bins,
    pub(super) vacant: &'a mut Slot,
    pub(super) frontier: u64,
}

impl Lists<'_> {
    #[inline(always)]
    pub(super) fn prefetch(&self, slot: Slot) {
        prefetch(self.nodes.as_ptr().wrapping_add(slot.0 as usize));
    }

    #[inline(always)]
    fn class_of(&self, range: Range<u64>) -> Class {
        if range.end == self.frontier { Class::LAST } else { Class::of(range.end - range.start) }
    }

    /// Puts a free run whose ends have moved first in the list of its new class.
    #[inline(always)]
    pub(super) fn reclassify(&mut self, free: Slot, range: Range<u64>) {
        let class = self.class_of(range);
        if self.nodes[free].state != State::first_in(class) {
            self.remove_free(free);
            self.insert_free_in(free, class);
        }
    }

    #[inline(always)]
    pub(super) fn insert_free(&mut self, free: Slot, range: Range<u64>) {
        self.insert_free_in(free, self.class_of(range));
    }

    #[inline(always)]
    fn insert_free_in(&mut self, free: Slot, class: Class) {
        let next = Slot(self.bins.push(class, free.0));
        let node = &mut self.nodes[free];
        (node.state, node.next) = (State::first_in(class), next);
        self.nodes[next].state = State::after(free);
    }

    #[inline(always)]
    pub(super) fn remove_free(&mut self, free: Slot) {
        let Node { state, next, .. } = self.nodes[free];
        self.nodes[next].state = state;
        match state.0.checked_sub(State::FIRST_CLASS) {
            Some(class) => self.bins.pop(Class(class as u16), next.0),
            None => self.nodes[Slot(state.0)].next = next,
        }
    }

    /// Makes a live node that starts at `offset`. A node must be vacant.
    #[inline(always)]
    pub(super) fn insert_below(&mut self, above: Slot, offset: u64, stamp: u64) -> Slot {
        let slot = *self.vacant;
        debug_assert_ne!(slot, Slot::NONE);
        let below = std::mem::replace(&mut self.nodes[above].below, slot);
        let node = Node { offset, stamp, below, above, state: State::LIVE, next: Slot::NONE };
        *self.vacant = std::mem::replace(&mut self.nodes[slot], node).next;
        self.prefetch(*self.vacant);
        self.nodes[below].above = slot;
        slot
    }

    #[inline(always)]
    pub(super) fn link(&mut self, below: Slot, above: Slot) {
        self.nodes[below].above = above;
        self.nodes[above].below = below;
    }

    /// Drops a node that is in no class's list, and links its neighbours.
    #[inline(always)]
    pub(super) fn vacate(&mut self, slot: Slot) {
        let Node { below, above, .. } = self.nodes[slot];
        self.drop_node(slot);
        self.link(below, above);
    }

    /// Drops a node, and leaves its neighbours' links to the caller.
    #[inline(always)]
    pub(super) fn drop_node(&mut self, slot: Slot) {
        let node = &mut self.nodes[slot];
        (node.state, node.next) = (State::VACANT, *self.vacant);
        *self.vacant = slot;
    }
}
