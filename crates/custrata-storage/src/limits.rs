//! Limits of the operating system that both the disk tier and users' files have to respect.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// How many descriptors the process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX)
}

/// How long after a file's timestamp another change is sure to get a different one. `nanoseconds`
/// is the timestamp's fraction, which is 0 on file systems that store only seconds.
pub(crate) fn timestamp_resolution(nanoseconds: i64) -> Duration {
    // Timestamps come from a kernel clock that ticks at least every 10 ms, and may lag a tick.
    if nanoseconds == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) }
}
