//! What an allocation remembers of its accesses, as runs of bytes with the same history.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::schedule::{Operation, Stamp};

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

#[derive(Clone, Debug, Default)]
struct Run {
    end: usize,
    written: bool,
    write: Option<Arc<Stamp>>,
    /// Since the write, the last on each lane.
    reads: Vec<Arc<Stamp>>,
}

impl Run {
    fn stamps(&self) -> impl Iterator<Item = &Arc<Stamp>> {
        self.write.iter().chain(&self.reads)
    }
}

/// The runs cover the whole allocation.
#[derive(Debug)]
pub(crate) struct Shadow(BTreeMap<usize, Run>);

impl Shadow {
    pub(crate) fn new(len: usize) -> Self {
        Self(BTreeMap::from([(0, Run { end: len, ..Run::default() })]))
    }

    /// For bytes that have their values from the start.
    pub(crate) fn initialised(len: usize) -> Self {
        Self(BTreeMap::from([(0, Run { end: len, written: true, ..Run::default() })]))
    }

    /// Makes runs start and end at the ends of `range`.
    fn cut(&mut self, range: &Range<usize>) {
        for at in [range.start, range.end] {
            if let Some((_, run)) = self.0.range_mut(..at).next_back().filter(|(_, r)| r.end > at) {
                let tail = run.clone();
                run.end = at;
                self.0.insert(at, tail);
            }
        }
    }

    /// Records an access, and returns an earlier one that it races with.
    pub(crate) fn record(
        &mut self,
        range: Range<usize>,
        access: Access,
        operation: &Operation,
    ) -> Option<Arc<Stamp>> {
        self.cut(&range);
        let mut rival = None;
        for (_, run) in self.0.range_mut(range.clone()) {
            let reads = run.reads.iter().filter(|_| access == Access::Write);
            let unordered = run.write.iter().chain(reads).find(|stamp| !stamp.precedes(operation));
            rival = rival.or(unordered.cloned());
            if access == Access::Read {
                run.reads.retain(|read| !read.precedes(operation));
                run.reads.push(operation.stamp.clone());
            }
        }
        if access == Access::Write {
            self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
            let write = Some(operation.stamp.clone());
            self.0.insert(range.start, Run { end: range.end, written: true, write, reads: vec![] });
        }
        rival
    }

    /// Marks a range as holding nothing meaningful.
    pub(crate) fn forget(&mut self, range: Range<usize>) {
        self.cut(&range);
        self.0.range_mut(range).for_each(|(_, run)| run.written = false);
    }

    pub(crate) fn unwritten(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        self.cut(&range);
        let gaps = self.0.range(range).filter(|(_, run)| !run.written);
        gaps.map(|(start, run)| *start..run.end).collect()
    }

    pub(crate) fn written(&self) -> Vec<Range<usize>> {
        self.0.iter().filter(|(_, run)| run.written).map(|(start, run)| *start..run.end).collect()
    }

    /// Whether a write to the range may have been unfinished at that time.
    pub(crate) fn was_being_written(&mut self, range: Range<usize>, time: u64) -> bool {
        self.cut(&range);
        let mut writes = self.0.range(range).filter_map(|(_, run)| run.write.as_ref());
        writes.any(|write| write.observed_at.load(Ordering::Relaxed) > time)
    }

    /// An access that the host does not know to be finished.
    pub(crate) fn unobserved(&self) -> Option<Arc<Stamp>> {
        self.0.values().flat_map(Run::stamps).find(|stamp| !stamp.is_observed()).cloned()
    }
}
