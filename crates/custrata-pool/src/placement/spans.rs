//! Giving offsets to a placement, and taking them away.

use std::ops::Range;

use super::{Class, Node, Placement, Run, Slot, State};

impl Placement {
    /// Adds free offsets that never merge with a span beside them.
    pub(crate) fn add_span(&mut self, range: Range<u64>) -> Run {
        let block = self.add_block(range, |_| false);
        self.free(block, 0)
    }

    /// Adds offsets as one live block, and joins them to the spans that they touch wherever
    /// `joins_at` agrees.
    pub(crate) fn add_block(&mut self, range: Range<u64>, joins_at: impl Fn(u64) -> bool) -> Slot {
        let Range { start, end } = range;
        self.bytes += end - start;
        let top = self.new_edge(end);
        let block = self.insert_below(top, range, 0, State::Live);
        let bottom = self.new_edge(start);
        self.link(bottom, block);
        match joins_at(start).then(|| self.ends.remove(&start)).flatten() {
            Some(end_below) => self.join(end_below, bottom),
            None => _ = self.starts.insert(start, bottom),
        }
        match joins_at(end).then(|| self.starts.remove(&end)).flatten() {
            Some(start_above) => self.join(top, start_above),
            None => _ = self.ends.insert(end, top),
        }
        block
    }

    /// Takes a run's offsets away, be it live or free.
    pub(crate) fn remove(&mut self, slot: Slot) {
        let Node { offset, len, below, above, state, .. } = self.nodes[slot];
        if state == State::Free {
            self.remove_free(slot);
        }
        self.bytes -= len;
        self.drop_node(slot);
        if self.nodes[below].state == State::Edge {
            self.starts.remove(&offset);
            self.drop_node(below);
        } else {
            let edge = self.new_edge(offset);
            self.link(below, edge);
            self.ends.insert(offset, edge);
        }
        if self.nodes[above].state == State::Edge {
            self.ends.remove(&(offset + len));
            self.drop_node(above);
        } else {
            let edge = self.new_edge(offset + len);
            self.link(edge, above);
            self.starts.insert(offset + len, edge);
        }
    }

    /// Whether it has no offsets at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    /// How many offsets it has, live or free.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the run is all of its span.
    pub(crate) fn is_whole_span(&self, slot: Slot) -> bool {
        let Node { below, above, .. } = self.nodes[slot];
        self.nodes[below].state == State::Edge && self.nodes[above].state == State::Edge
    }

    /// Whether the run is the last of its span, and not the first.
    pub(crate) fn ends_span(&self, slot: Slot) -> bool {
        self.nodes[self.nodes[slot].above].state == State::Edge && !self.is_whole_span(slot)
    }

    /// Makes a second block of all but the first `len` of a block, if there is more.
    pub(crate) fn split(&mut self, block: Slot, len: u64) -> Option<Run> {
        let Node { offset, len: whole, above, .. } = self.nodes[block];
        (len < whole).then(|| {
            self.nodes[block].len = len;
            let rest = self.insert_below(above, offset + len..offset + whole, 0, State::Live);
            self.run(rest)
        })
    }

    /// Frees all but the first `len` of a block that nothing has used.
    pub(crate) fn shorten(&mut self, block: Slot, len: u64) {
        if let Some(rest) = self.split(block, len) {
            self.free(rest.slot, 0);
        }
    }

    /// The free runs at the ends of spans, which alone can merge with another placement's.
    pub(crate) fn outer_runs(&self) -> impl Iterator<Item = Run> {
        let firsts = self.starts.values().map(|&edge| self.nodes[edge].above);
        let lasts = self.ends.values().map(|&edge| self.nodes[edge].below);
        let outer = firsts.chain(lasts.filter(|&last| !self.is_whole_span(last)));
        outer.filter_map(|slot| self.if_free(slot))
    }

    /// Has the free run that ends at `end`, the end of a span, used last. Where the span grows
    /// from there, the same requests then get the same places however far it has grown.
    pub(crate) fn set_frontier(&mut self, end: u64) {
        self.frontier = end;
        let old = self.members(Class::LAST).next().map(|slot| self.run(slot));
        let new = self.ends.get(&end).and_then(|&edge| self.if_free(self.nodes[edge].below));
        for run in [old, new].into_iter().flatten() {
            self.resize(run.slot, run.range());
        }
    }

    fn if_free(&self, slot: Slot) -> Option<Run> {
        (self.nodes[slot].state == State::Free).then(|| self.run(slot))
    }

    fn new_edge(&mut self, offset: u64) -> Slot {
        self.nodes[Slot::NONE].below = Slot::NONE;
        self.insert_below(Slot::NONE, offset..offset, 0, State::Edge)
    }

    /// Drops the two edges between spans that touch.
    fn join(&mut self, end: Slot, start: Slot) {
        self.link(self.nodes[end].below, self.nodes[start].above);
        self.drop_node(end);
        self.drop_node(start);
    }

    /// Drops a node, and leaves its neighbours' links to the caller.
    fn drop_node(&mut self, slot: Slot) {
        self.nodes[slot] = Node { next: self.vacant, ..Node::VACANT };
        self.vacant = slot;
    }
}
