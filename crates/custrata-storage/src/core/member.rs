//! The objects that a request names, and the numbers that order requests and reuses.

use smallvec::SmallVec;

use super::policy::Id;

/// A request's place in the order of arrival, from 1.
pub(crate) type Ticket = u64;

/// The ticket of a hit, which counts as later than every request.
pub(crate) const NO_TICKET: Ticket = Ticket::MAX;

/// A reuse distance at which anything may be evicted.
pub(crate) const ANY_DISTANCE: u64 = 0;
/// A reuse distance at which only replicas that are not worth keeping may be evicted.
pub(super) const NEVER_REUSED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AccessMode {
    Shared,
    Unique,
    Overwriting,
}

/// One object of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub(crate) id: Id,
    pub(crate) is_unique: bool,
    /// Its holder replaces all of it, so its value need not be fetched.
    pub(crate) overwrites: bool,
}

impl Member {
    #[inline]
    pub(crate) fn new(id: Id, is_unique: bool) -> Self {
        Self { id, is_unique, overwrites: false }
    }

    #[inline]
    pub(super) fn wanted(self) -> AccessMode {
        match (self.overwrites, self.is_unique) {
            (true, _) => AccessMode::Overwriting,
            (_, true) => AccessMode::Unique,
            _ => AccessMode::Shared,
        }
    }
}

/// Sorted, and each object once.
pub(crate) type Members = SmallVec<[Member; 2]>;
