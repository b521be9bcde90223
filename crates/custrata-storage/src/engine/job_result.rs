//! What a job hands back, and the freeing of memory that the GPU may still use.

use custrata_codec::Plan;
use custrata_driver::plumbing::{Access, Pending, Point};

use super::data::Data;
use super::reentrancy::as_job;
use crate::core::{Garbage, Id, Outcome, TierId};
use crate::error::contain_panic;

/// Capacity, with the GPU work that still uses it.
pub(super) type Drained = (TierId, usize, Pending);

/// What a job has done.
pub(super) struct JobResult {
    pub(super) outcomes: Vec<Outcome<Data>>,
    pub(super) drained: Vec<Drained>,
    /// The codec's plan for each measured object that compresses.
    pub(super) plans: Vec<(Id, Plan)>,
    /// The point of the bulk upload, unless that is known to be done.
    pub(super) bulk_upload: Option<Point>,
}

pub(super) fn free(garbage: Vec<Garbage<Data>>) -> Vec<Drained> {
    as_job(|| garbage.into_iter().map(|it| (it.tier, it.bytes, release(it.memory))).collect())
}

/// Returns the work that still uses the memory.
pub(super) fn release(memory: Data) -> Pending {
    let pending = memory.conflicts(Access::Write);
    if let Err(error) = contain_panic(|| drop(memory)) {
        tracing::error!(%error, "a stored object could not be dropped");
    }
    pending
}

/// Frees a victim whose capacity uploads have taken, all but `surplus` bytes of its tier. Returns the
/// work that those uploads must wait for.
pub(super) fn release_for_upload(
    victim: Data,
    (tier, surplus): (TierId, usize),
    drained: &mut Vec<Drained>,
) -> Pending {
    let pending = release(victim);
    drained.extend((surplus > 0).then(|| (tier, surplus, pending.clone())));
    pending
}
