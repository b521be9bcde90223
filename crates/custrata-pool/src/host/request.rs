//! What an allocation asks for, and the size of segment that it calls for.

use std::ops::Range;

use custrata_driver::plumbing::{ALIGNMENT, HUGE_PAGE, PINNED_ALIGNMENT};
use custrata_driver::{Error, ErrorKind, Result};

/// Segments start and end at multiples of this.
pub(super) const PAGE: usize = PINNED_ALIGNMENT;
/// From this size a block is whole pages, as direct disk I/O needs.
const PAGED_FROM: usize = 64 << 10;
/// Up to this size, blocks share segments of whole huge pages.
pub(super) const SHARED_UP_TO: usize = 1 << 20;
/// A pool grows ahead of need by at most this fraction of its size, or one huge page.
pub(super) const GROWTH_FRACTION: usize = 128;
/// A pool grows ahead of need by at most this fraction of its limit, as one small block can keep a
/// whole segment from being given back.
const LIMIT_FRACTION: usize = 16;

/// What kind of user a block has. Each kind has an arena of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ArenaKind {
    #[default]
    Ordinary,
    /// Stored objects under a [budget](super::budget).
    Budgeted,
}

impl ArenaKind {
    pub(super) const ALL: [Self; 2] = [Self::Ordinary, Self::Budgeted];

    pub(super) fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

/// Which free runs a block may be placed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// Any run that holds the block.
    Any,
    /// A run of at most this length.
    Within(usize),
    /// A run of at most this length, all of which the block takes.
    Whole(usize),
}

/// What a handle to a pool adds to each request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub(super) label: u32,
    pub(super) alignment: usize,
    /// Takes pending blocks before it grows, and calls no reclaimer.
    pub(super) reuse_first: bool,
    pub(super) kind: ArenaKind,
    /// Passes the budget's ceiling rather than compact.
    pub(super) may_overdraw: bool,
}

impl Options {
    pub(super) fn relocating(self) -> Self {
        Self { reuse_first: true, may_overdraw: true, ..self }
    }

    pub(super) fn labelled(self, label: u32) -> Self {
        Self { label, ..self }
    }

    pub(super) fn aligned(self, alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() || alignment > HUGE_PAGE {
            let message =
                format!("cannot align to {alignment} bytes; use a power of two up to 2 MiB");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { alignment, ..self })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct HostRequest {
    /// The size that the caller asked for.
    pub(super) bytes: usize,
    /// The size, rounded up for placement.
    pub(super) len: usize,
    pub(super) alignment: usize,
    pub(super) label: u32,
    pub(super) kind: ArenaKind,
    pub(super) fit: Fit,
    /// The pool may grow past the budget's ceiling for this block.
    pub(super) may_overdraw: bool,
}

impl HostRequest {
    pub(super) fn new(bytes: usize, options: Options) -> Self {
        let unit = if bytes < PAGED_FROM { ALIGNMENT } else { PAGE };
        let len = bytes.clamp(1, isize::MAX as usize).next_multiple_of(unit);
        let alignment = options.alignment.max(unit);
        let Options { label, kind, may_overdraw, .. } = options;
        Self { bytes, len, alignment, label, kind, fit: Fit::Any, may_overdraw }
    }

    /// Where the block would lie in these addresses, if it fits.
    pub(super) fn within(&self, start: u64, end: u64) -> Option<Range<u64>> {
        let (span, start) = (end - start, start.next_multiple_of(self.alignment as u64));
        (end.checked_sub(start)? >= self.len as u64).then_some(())?;
        match self.fit {
            Fit::Within(most) | Fit::Whole(most) if span > most as u64 => None,
            Fit::Whole(_) => Some(start..end),
            Fit::Any | Fit::Within(_) => Some(start..start + self.len as u64),
        }
    }

    /// The smallest segment that is sure to hold the block.
    pub(super) fn least_segment(&self) -> usize {
        self.len.next_multiple_of(PAGE) + self.alignment.saturating_sub(PAGE)
    }

    /// The segment to grow by, which is at most `most` unless the block needs more.
    pub(super) fn segment(&self, reserved: usize, most: usize) -> usize {
        let step = reserved / GROWTH_FRACTION;
        let wanted = match self.len {
            ..=SHARED_UP_TO => step.max(1).next_multiple_of(HUGE_PAGE).min(most) / PAGE * PAGE,
            // Whole blocks, so that more of the same size leave no remainder.
            len => step.min(most) / len * len,
        };
        wanted.max(self.least_segment())
    }
}

/// The largest segment that a pool may grow by for a block that needs less.
pub(super) fn most_ahead(reserved: usize, limit: usize) -> usize {
    (limit / LIMIT_FRACTION).min(limit.saturating_sub(reserved))
}
