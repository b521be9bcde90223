//! Timing only some of a kernel's launches, since a timed event costs a third of a launch.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use custrata_driver::plumbing::Work;

use super::recorder::Stamp;

/// Past this, all are forgotten, and timed again.
const MOST_KINDS: usize = 4096;

/// Tells launches apart by stream, label, kernel and shape.
pub(super) struct Kinds(RandomState);

impl Kinds {
    pub(super) fn new() -> Self {
        Self(RandomState::new())
    }

    pub(super) fn of(&self, stream: u64, label: Option<&str>, work: Work<'_>) -> Option<u64> {
        let Work::Launch { function, grid, block, shared_bytes } = work else { return None };
        Some(self.0.hash_one((stream, label, function.name(), [grid, block], shared_bytes)))
    }
}

/// By kind, the events around the last timed launch, and how many more launches they stand for.
#[derive(Default)]
pub(super) struct Samples(HashMap<u64, ([Arc<Stamp>; 2], u32)>);

impl Samples {
    /// The events that stand for a launch, unless it is its turn to be timed.
    pub(super) fn reuse(&mut self, kind: u64) -> Option<[Arc<Stamp>; 2]> {
        let (stamps, left) = self.0.get_mut(&kind)?;
        *left = left.checked_sub(1)?;
        Some(stamps.clone())
    }

    /// Gives back the events that `stamps` replace.
    pub(super) fn renew(
        &mut self,
        kind: u64,
        stamps: [Arc<Stamp>; 2],
        uses: u32,
    ) -> Option<[Arc<Stamp>; 2]> {
        if self.0.len() >= MOST_KINDS {
            self.0.clear();
        }
        self.0.insert(kind, (stamps, uses)).map(|(replaced, _)| replaced)
    }
}
