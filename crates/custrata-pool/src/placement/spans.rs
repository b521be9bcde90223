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
        let block = self.lists_with_vacancy().insert_below(top, start, 0);
        let bottom = self.new_edge(start);
        self.lists().link(bottom, block);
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
        let Node { below, above, state, .. } = self.nodes[slot];
        let Run { offset, len, .. } = self.run(slot);
        if state.is_free() {
            self.lists().remove_free(slot);
        }
        self.bytes -= len;
        self.lists().drop_node(slot);
        if self.nodes[below].state == State::EDGE {
            self.starts.remove(&offset);
            self.lists().drop_node(below);
        } else {
            let edge = self.new_edge(offset);
            self.lists().link(below, edge);
            self.ends.insert(offset, edge);
        }
        if self.nodes[above].state == State::EDGE {
            self.ends.remove(&(offset + len));
            self.lists().drop_node(above);
        } else {
            let edge = self.new_edge(offset + len);
            self.lists().link(edge, above);
            self.starts.insert(offset + len, edge);
        }
    }

    /// Whether the placement has no offsets at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    /// How many offsets the placement has, live or free.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the run is all of its span.
    pub(crate) fn is_whole_span(&self, slot: Slot) -> bool {
        let Node { below, above, .. } = self.nodes[slot];
        self.nodes[below].state == State::EDGE && self.nodes[above].state == State::EDGE
    }

    /// Whether the run is the last of its span, and not the first.
    pub(crate) fn ends_span(&self, slot: Slot) -> bool {
        self.nodes[self.nodes[slot].above].state == State::EDGE && !self.is_whole_span(slot)
    }

    /// Makes a second block of all but the first `len` of a block, if there is more.
    pub(crate) fn split(&mut self, block: Slot, len: u64) -> Option<Run> {
        let (whole, above) = (self.run(block), self.nodes[block].above);
        (len < whole.len).then(|| {
            let rest = self.lists_with_vacancy().insert_below(above, whole.offset + len, 0);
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

    /// Makes the free run that ends at `end`, the end of a span, the last choice. If the span grows
    /// from there, the same requests then get the same offsets however far it has grown.
    pub(crate) fn set_frontier(&mut self, end: u64) {
        self.frontier = end;
        let old = self.members(Class::LAST).next().map(|slot| self.run(slot));
        let new = self.ends.get(&end).and_then(|&edge| self.if_free(self.nodes[edge].below));
        for run in [old, new].into_iter().flatten() {
            self.lists().reclassify(run.slot, run.range());
        }
    }

    fn if_free(&self, slot: Slot) -> Option<Run> {
        self.nodes[slot].state.is_free().then(|| self.run(slot))
    }

    fn new_edge(&mut self, offset: u64) -> Slot {
        self.nodes[Slot::NONE].below = Slot::NONE;
        let edge = self.lists_with_vacancy().insert_below(Slot::NONE, offset, 0);
        self.nodes[edge].state = State::EDGE;
        edge
    }

    /// Drops the two edges between spans that touch.
    fn join(&mut self, end: Slot, start: Slot) {
        let (below, above) = (self.nodes[end].below, self.nodes[start].above);
        self.lists().link(below, above);
        self.lists().drop_node(end);
        self.lists().drop_node(start);
    }
}
