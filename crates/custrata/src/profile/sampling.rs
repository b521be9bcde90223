//! Timing only some of a kernel's launches, since a timed event costs a third of a launch.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use custrata_driver::plumbing::Work;

use super::recorder::TimedEvent;

/// Past this many kinds of launch, the samples are cleared, and each kind is timed again.
const MAX_SAMPLES: usize = 4096;

/// Computes a launch's kind: a hash of its stream, label, kernel and shape.
pub(super) struct LaunchHasher(RandomState);

impl LaunchHasher {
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
pub(super) struct Samples(HashMap<u64, ([Arc<TimedEvent>; 2], u32)>);

impl Samples {
    /// The events whose time a launch of this kind takes, or `None` if the launch must be timed.
    pub(super) fn reuse(&mut self, kind: u64) -> Option<[Arc<TimedEvent>; 2]> {
        let (events, left) = self.0.get_mut(&kind)?;
        *left = left.checked_sub(1)?;
        Some(events.clone())
    }

    /// Stores a new sample for the next `uses` launches, and returns the events that it replaces.
    pub(super) fn renew(
        &mut self,
        kind: u64,
        events: [Arc<TimedEvent>; 2],
        uses: u32,
    ) -> Option<[Arc<TimedEvent>; 2]> {
        if self.0.len() >= MAX_SAMPLES {
            self.0.clear();
        }
        self.0.insert(kind, (events, uses)).map(|(replaced, _)| replaced)
    }
}
