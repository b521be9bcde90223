//! Says when the folder has to be listed again, which takes time in proportion to its keys.
//!
//! Adding, replacing or removing a key sets the folder's change time, so one `stat` usually shows
//! that the last listing still holds. That time advances in ticks, and a second change within a
//! tick does not show. So a listing is trusted only if it began a whole tick after the time was
//! first seen. The file system's clock is never compared with ours.

use std::io;
use std::path::Path;
use std::time::Duration;

use custrata_driver::plumbing::sync::Instant;

use super::catalog::{self, NamedFile};
use super::os::{Os, if_present};
use crate::limits::timestamp_resolution;

/// Some file systems keep no times for folders, so a listing expires too: after this many times as
/// long as it took, and no sooner than `SHORTEST_LIFE`.
const LIFE_FACTOR: u32 = 100;
const SHORTEST_LIFE: Duration = Duration::from_secs(1);

/// The folder's inode and change time, or `None` while it is missing.
type Stamp = Option<(u64, (i64, i64))>;

#[derive(Debug, Default)]
pub(super) struct ListingCache {
    /// The latest stamp, and when it was first seen.
    seen: Option<(Stamp, Instant)>,
    trusted_until: Option<Instant>,
}

impl ListingCache {
    /// Lists the objects in `folder`. `None` if the last listing still holds.
    pub(super) fn refresh(&mut self, os: &Os, folder: &Path) -> io::Result<Option<Vec<NamedFile>>> {
        let stamp = os.folder_status(folder)?.map(|status| (status.inode, status.changed));
        let start = Instant::now();
        let first_seen = match self.seen {
            Some((same, first_seen)) if same == stamp => first_seen,
            _ => {
                *self = Self { seen: Some((stamp, start)), trusted_until: None };
                start
            }
        };
        if self.trusted_until.is_some_and(|until| start < until) {
            return Ok(None);
        }
        let tick = timestamp_resolution(stamp.map_or(1, |(_, (_, nanoseconds))| nanoseconds));
        let is_settled = first_seen.elapsed() >= tick;
        let objects = if_present(catalog::objects(os, folder))?.unwrap_or_default();
        let life = start.elapsed().saturating_mul(LIFE_FACTOR).max(SHORTEST_LIFE);
        self.trusted_until = start.checked_add(life).filter(|_| is_settled);
        Ok(Some(objects))
    }
}
