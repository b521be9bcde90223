//! Vector clocks over stream queues.

/// For each queue, the tick of the last operation that the clock covers. The entries are sorted by
/// queue id, and a queue without an entry has tick 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct VectorClock(Vec<(u64, u64)>);

impl VectorClock {
    /// Pairs of a queue id and a tick.
    pub(crate) fn entries(&self) -> &[(u64, u64)] {
        &self.0
    }

    fn position(&self, queue: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&queue, |entry| entry.0)
    }

    pub(crate) fn get(&self, queue: u64) -> u64 {
        self.position(queue).map_or(0, |index| self.0[index].1)
    }

    pub(crate) fn set(&mut self, queue: u64, tick: u64) {
        match self.position(queue) {
            Ok(index) => self.0[index].1 = tick,
            Err(index) => self.0.insert(index, (queue, tick)),
        }
    }

    /// Takes the later tick of each queue.
    pub(crate) fn join(&mut self, other: &Self) {
        if self.0.is_empty() {
            return self.0.clone_from(&other.0);
        }
        for &(queue, tick) in &other.0 {
            match self.position(queue) {
                Ok(index) => self.0[index].1 = tick.max(self.0[index].1),
                Err(index) => self.0.insert(index, (queue, tick)),
            }
        }
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(u64, u64) -> bool) {
        self.0.retain(|&(queue, tick)| keep(queue, tick));
    }
}
