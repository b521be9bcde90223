//! Shadow memory: for each range of an allocation, its last write and the reads since.
//!
//! An access races with a recorded one, of which at least one is a write, unless the recorded
//! operation [precedes](OperationInfo::precedes) it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rangemap::RangeMap;

use crate::schedule::{Operation, OperationInfo};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Read { "read" } else { "write" })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct History {
    /// Whether the bytes hold a value that the program gave them.
    is_written: bool,
    write: Option<Arc<OperationInfo>>,
    /// The reads since the write, but for those that precede another of them.
    reads: Vec<Arc<OperationInfo>>,
}

/// Every byte of the allocation has a history.
#[derive(Debug)]
pub(crate) struct Shadow(RangeMap<usize, History>);

impl Shadow {
    /// `is_written` is for bytes that have their values from the start.
    pub(crate) fn new(len: usize, is_written: bool) -> Self {
        Self([(0..len.max(1), History { is_written, ..History::default() })].into())
    }

    /// The histories within `range`, each with the part of `range` that has it.
    fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &History)> {
        let Range { start, end } = range;
        let histories = self.0.overlapping(range).filter(move |_| start < end);
        histories.map(move |(run, history)| (run.start.max(start)..run.end.min(end), history))
    }

    fn update(&mut self, range: Range<usize>, change: impl Fn(&mut History)) {
        let old = Vec::from_iter(self.within(range).map(|(run, history)| (run, history.clone())));
        for (run, mut history) in old {
            change(&mut history);
            self.0.insert(run, history);
        }
    }

    /// Records an access, and returns an earlier operation that it races with.
    pub(crate) fn record(
        &mut self,
        range: Range<usize>,
        access: Access,
        operation: &Operation,
    ) -> Option<Arc<OperationInfo>> {
        let conflict = self.within(range.clone()).find_map(|(_, history)| {
            let reads = history.reads.iter().filter(|_| access == Access::Write);
            history.write.iter().chain(reads).find(|earlier| !earlier.precedes(operation)).cloned()
        });
        if access == Access::Read {
            self.update(range, |history| {
                history.reads.retain(|read| !read.precedes(operation));
                history.reads.push(operation.info.clone());
            });
        } else if !range.is_empty() {
            let write = Some(operation.info.clone());
            self.0.insert(range, History { is_written: true, write, reads: Vec::new() });
        }
        conflict
    }

    pub(crate) fn mark_unwritten(&mut self, range: Range<usize>) {
        self.update(range, |history| history.is_written = false);
    }

    pub(crate) fn unwritten(&self, range: Range<usize>) -> Vec<Range<usize>> {
        self.within(range).filter(|(_, history)| !history.is_written).map(|(run, _)| run).collect()
    }

    pub(crate) fn written(&self) -> Vec<Range<usize>> {
        let written = self.0.iter().filter(|(_, history)| history.is_written);
        written.map(|(run, _)| run.clone()).collect()
    }

    /// Whether a write to the range may have been unfinished at `time`.
    pub(crate) fn was_being_written(&self, range: Range<usize>, time: u64) -> bool {
        let mut writes = self.within(range).filter_map(|(_, history)| history.write.as_ref());
        writes.any(|write| write.observed_at.load(Ordering::Relaxed) > time)
    }

    /// An operation on these bytes that the host does not know to be finished.
    pub(crate) fn unobserved(&self) -> Option<Arc<OperationInfo>> {
        let histories = self.0.iter().map(|(_, history)| history);
        let mut operations = histories.flat_map(|it| it.write.iter().chain(&it.reads));
        operations.find(|operation| !operation.is_observed()).cloned()
    }
}
