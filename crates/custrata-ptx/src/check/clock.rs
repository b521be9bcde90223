//! Sparse vector clocks that share their structure.
//!
//! A lock or a counter passes a clock from thread to thread, and each thread adds a little. The
//! clock is a persistent trie, so a join costs only what differs, and such a chain does not take
//! quadratic time.

use std::rc::Rc;

const RADIX_BITS: u32 = 3;
const RADIX: usize = 1 << RADIX_BITS;

/// For each block, warp or thread, the time before which its accesses are known to be done. A key
/// without a leaf has time 0.
#[derive(Clone, Default)]
pub(crate) struct VectorClock(Option<Rc<Node>>);

enum Node {
    Leaf { key: u64, time: u32 },
    Branch([VectorClock; RADIX]),
}

fn digit(key: u64, depth: u32) -> usize {
    (key >> (depth * RADIX_BITS)) as usize % RADIX
}

impl VectorClock {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn get(&self, wanted: u64) -> u32 {
        let (mut clock, mut depth) = (self, 0);
        loop {
            match clock.0.as_deref() {
                Some(Node::Branch(children)) => clock = &children[digit(wanted, depth)],
                Some(&Node::Leaf { key, time }) if key == wanted => return time,
                _ => return 0,
            }
            depth += 1;
        }
    }

    pub(crate) fn raise(&mut self, key: u64, time: u32) {
        if self.get(key) < time {
            self.join(&Self(Some(Rc::new(Node::Leaf { key, time }))));
        }
    }

    pub(crate) fn join(&mut self, other: &Self) {
        if !other.is_empty() {
            *self = self.joined(other, 0);
        }
    }

    fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Rc::as_ptr) == other.0.as_ref().map(Rc::as_ptr)
    }

    /// The subtree for a digit. A leaf acts as a branch whose only child is the leaf itself.
    fn child(&self, index: usize, depth: u32) -> Option<&Self> {
        match self.0.as_deref()? {
            Node::Branch(children) => Some(&children[index]),
            Node::Leaf { key, .. } => (digit(*key, depth) == index).then_some(self),
        }
    }

    /// The join of two subtrees. Where that equals an input, the input is reused, so that later
    /// joins can stop at equal pointers.
    fn joined(&self, other: &Self, depth: u32) -> Self {
        match (self.0.as_deref(), other.0.as_deref()) {
            (None, _) => return other.clone(),
            (_, None) => return self.clone(),
            _ if self.is(other) => return self.clone(),
            (Some(Node::Leaf { key: a, time: s }), Some(Node::Leaf { key: b, time: t }))
                if a == b =>
            {
                return if s > t { self.clone() } else { other.clone() };
            }
            _ => {}
        }
        let empty = Self::default();
        let children: [Self; RADIX] = std::array::from_fn(|index| {
            let [a, b] = [self, other].map(|clock| clock.child(index, depth).unwrap_or(&empty));
            a.joined(b, depth + 1)
        });
        let is_unchanged = |clock: &&Self| {
            (0..RADIX).all(|index| children[index].is(clock.child(index, depth).unwrap_or(&empty)))
        };
        let unchanged = [other, self].into_iter().find(is_unchanged).cloned();
        unchanged.unwrap_or_else(|| Self(Some(Rc::new(Node::Branch(children)))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_takes_the_later_time_of_each_key() {
        let (mut a, mut b) = (VectorClock::default(), VectorClock::default());
        for key in 0..500 {
            a.raise(key * 64, key as u32);
            b.raise((key + 250) * 64, 300);
        }
        a.join(&b);
        for key in 0..800 {
            let expected = u32::max(
                if key < 500 { key } else { 0 },
                if (250..750).contains(&key) { 300 } else { 0 },
            );
            assert_eq!([a.get(u64::from(key) * 64), a.get(u64::from(key) * 64 + 1)], [expected, 0]);
        }
    }
}
