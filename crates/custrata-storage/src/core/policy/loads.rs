//! A segment tree over a scan's steps: it adds to a range of them, and finds a range's greatest.

use std::ops::Range;

#[derive(Clone, Copy, Debug, Default)]
struct TreeNode {
    /// What has been added to all steps below it.
    added: u64,
    /// The greatest load below it, without what its ancestors add.
    most: u64,
}

#[derive(Debug)]
pub(super) struct Loads {
    /// The root is 1, and node `n` has the children `2n` and `2n + 1`.
    nodes: Vec<TreeNode>,
    len: usize,
}

impl Loads {
    pub(super) fn new(loads: &[u64]) -> Self {
        let leaves = loads.len().next_power_of_two();
        let mut nodes = vec![TreeNode::default(); 2 * leaves];
        for (leaf, &load) in nodes[leaves..].iter_mut().zip(loads) {
            *leaf = TreeNode { added: load, most: load };
        }
        (1..leaves)
            .rev()
            .for_each(|n| nodes[n].most = nodes[2 * n].most.max(nodes[2 * n + 1].most));
        Self { nodes, len: loads.len() }
    }

    fn all(&self) -> Range<usize> {
        0..self.nodes.len() / 2
    }

    /// 0 for no steps.
    pub(super) fn most(&self, steps: &Range<usize>) -> u64 {
        self.most_below(1, self.all(), steps).unwrap_or(0)
    }

    fn most_below(&self, n: usize, span: Range<usize>, steps: &Range<usize>) -> Option<u64> {
        let middle = span.start.midpoint(span.end);
        if span.start.max(steps.start) >= span.end.min(steps.end) {
            None
        } else if steps.start <= span.start && span.end <= steps.end {
            Some(self.nodes[n].most)
        } else {
            let left = self.most_below(2 * n, span.start..middle, steps);
            let most = left.max(self.most_below(2 * n + 1, middle..span.end, steps));
            most.map(|most| most + self.nodes[n].added)
        }
    }

    pub(super) fn add(&mut self, steps: &Range<usize>, bytes: u64) {
        self.add_below(1, self.all(), steps, bytes);
    }

    fn add_below(&mut self, n: usize, span: Range<usize>, steps: &Range<usize>, bytes: u64) {
        let middle = span.start.midpoint(span.end);
        if steps.start <= span.start && span.end <= steps.end {
            self.nodes[n].added += bytes;
            self.nodes[n].most += bytes;
        } else if span.start.max(steps.start) < span.end.min(steps.end) {
            self.add_below(2 * n, span.start..middle, steps, bytes);
            self.add_below(2 * n + 1, middle..span.end, steps, bytes);
            let below = self.nodes[2 * n].most.max(self.nodes[2 * n + 1].most);
            self.nodes[n].most = below + self.nodes[n].added;
        }
    }

    pub(super) fn into_vec(mut self) -> Vec<u64> {
        (2..self.nodes.len()).for_each(|n| self.nodes[n].added += self.nodes[n / 2].added);
        self.nodes[self.all().end..][..self.len].iter().map(|leaf| leaf.added).collect()
    }
}
