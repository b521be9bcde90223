//! What every pool reports about itself, when asked and when it runs out.

use std::fmt;

use custrata_driver::{Error, ErrorKind};

/// How many labels an [`OutOfMemory`] names.
const LABELS_NAMED: usize = 5;

/// A pool's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// What the live blocks asked for.
    pub requested_bytes: usize,
    /// What the pool holds, in use or not. The limit applies to this.
    pub reserved_bytes: usize,
    /// The highest that `requested_bytes` has been.
    pub peak_requested_bytes: usize,
    /// The highest that `reserved_bytes` has been.
    pub peak_reserved_bytes: usize,
    /// Free, and not used by any work.
    pub cached_bytes: usize,
    /// Free, but last used by work that has not been seen to finish.
    pub pending_bytes: usize,
    /// The longest free run of addresses.
    pub largest_free_bytes: usize,
    /// The number of live blocks.
    pub live_blocks: usize,
    /// The driver calls that the pool has made to get, map and return memory.
    pub driver_calls: u64,
}

/// The live blocks that share a label.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LabelUsage {
    /// Empty for the blocks without a label.
    pub label: String,
    /// The memory that the blocks take.
    pub bytes: usize,
    /// The number of blocks.
    pub blocks: usize,
}

impl LabelUsage {
    /// Sums blocks, each a label and a size, by label. The largest comes first.
    pub(crate) fn tally<'a>(blocks: impl IntoIterator<Item = (&'a str, usize)>) -> Vec<Self> {
        let mut sums = std::collections::BTreeMap::<&str, (usize, usize)>::new();
        for (label, bytes) in blocks {
            let sum = sums.entry(label).or_default();
            *sum = (sum.0 + bytes, sum.1 + 1);
        }
        let usage =
            |(label, (bytes, blocks)): (&str, _)| Self { label: label.into(), bytes, blocks };
        let mut usages: Vec<_> = sums.into_iter().map(usage).collect();
        usages.sort_by_key(|usage| std::cmp::Reverse(usage.bytes));
        usages
    }
}

impl fmt::Display for LabelUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.label.as_str() {
            "" => f.write_str("unlabelled")?,
            label => write!(f, "{label:?}")?,
        }
        let plural = if self.blocks == 1 { "" } else { "s" };
        write!(f, " {} in {} block{plural}", format_size(self.bytes), self.blocks)
    }
}

/// The detail of a pool's [`ErrorKind::OutOfMemory`]. The pool stays usable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size of the refused request.
    pub asked_bytes: usize,
    /// The pool's limit, if that was in the way. Otherwise the device or the system had no more.
    pub limit: Option<usize>,
    /// The pool's figures at the time.
    pub stats: Stats,
    /// The labels that hold the most memory, largest first.
    pub largest_labels: Vec<LabelUsage>,
    pool: &'static str,
    /// What the pool can use of its limit.
    usable_limit: Option<usize>,
}

impl OutOfMemory {
    /// [`OutOfMemory::new`] as an error.
    pub(crate) fn error(
        pool: &'static str,
        asked_bytes: usize,
        limit: Option<usize>,
        stats: Stats,
        labels: Vec<LabelUsage>,
    ) -> Error {
        Self::new(pool, asked_bytes, limit, stats, labels).into_error()
    }

    /// `pool` reads like "device", and `labels` come from [`LabelUsage::tally`].
    pub(crate) fn new(
        pool: &'static str,
        asked_bytes: usize,
        limit: Option<usize>,
        stats: Stats,
        mut labels: Vec<LabelUsage>,
    ) -> Self {
        labels.truncate(LABELS_NAMED);
        Self { asked_bytes, limit, stats, largest_labels: labels, pool, usable_limit: limit }
    }

    pub(crate) fn with_usable_limit(self, bytes: usize) -> Self {
        Self { usable_limit: self.limit.map(|_| bytes), ..self }
    }

    pub(crate) fn into_error(self) -> Error {
        Error::new(ErrorKind::OutOfMemory, self)
    }

    /// Whether freeing the pool's live blocks could let the refused request succeed.
    pub(crate) fn could_fit(&self) -> bool {
        let most = self.usable_limit.unwrap_or(self.stats.reserved_bytes);
        self.stats.live_blocks > 0 && self.asked_bytes <= most
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pool, stats, .. } = self;
        write!(
            f,
            "the {pool} pool is out of memory: no room for {}",
            format_size(self.asked_bytes)
        )?;
        match self.limit {
            Some(limit) => write!(f, " under its limit of {}", format_size(limit))?,
            None => write!(f, ", and no more {pool} memory is to be had")?,
        }
        if let Some(usable) = self.usable_limit.filter(|&usable| Some(usable) < self.limit) {
            write!(f, " ({} in whole pages)", format_size(usable))?;
        }
        write!(
            f,
            "; of {} reserved, {} is live, {} cached and {} pending, and the largest free run is {}",
            format_size(stats.reserved_bytes),
            format_size(stats.requested_bytes),
            format_size(stats.cached_bytes),
            format_size(stats.pending_bytes),
            format_size(stats.largest_free_bytes),
        )?;
        if self.largest_labels.iter().any(|usage| !usage.label.is_empty()) {
            let labels: Vec<_> = self.largest_labels.iter().map(ToString::to_string).collect();
            write!(f, "; the largest labels are {}", labels.join(", "))?;
        }
        f.write_str(match self.limit {
            Some(_) => "; free buffers or raise the limit",
            None => "; free buffers, trim other pools or stop other processes",
        })
    }
}

impl std::error::Error for OutOfMemory {}

/// Bytes as people read them, to two decimals at most.
#[doc(hidden)]
pub fn format_size(bytes: usize) -> String {
    const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let number = (bytes as f64 / 1024_f64.powi(power as i32) * 100.0).round() / 100.0;
    format!("{number} {}", UNITS[power])
}
