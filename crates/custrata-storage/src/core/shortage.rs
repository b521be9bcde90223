//! Why a tier has no capacity, and whether waiting could give it some.

use custrata_driver::Error;

use super::{TierId, TierState};

/// What could end a shortage, from the least hopeful to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outlook {
    Hopeless,
    /// The release of a guard, a pin or a graph.
    Held,
    /// The turn of an earlier request, whose objects are in the way.
    Behind,
    /// The end of other requests' transfers.
    InTransit,
}

#[derive(Clone, Debug)]
pub(crate) enum Cause {
    /// The request is larger than the device or the machine.
    PhysicalMemory,
    /// The request is larger than the budget.
    Budget,
    /// Too little can be evicted.
    InUse,
    /// What could be evicted has no capacity further down.
    Below(Box<Shortage>),
    /// The tier's pool, or the disk, is fuller than the budget knows.
    Full(Error),
    /// A victim could not be saved, or the tier cannot be written.
    Failed(Error),
}

#[derive(Clone, Debug)]
pub(crate) struct Shortage {
    pub(crate) tier: TierId,
    pub(crate) asked_bytes: usize,
    /// The budget, or the physical memory if that is the cause.
    pub(crate) limit: usize,
    pub(crate) used_bytes: usize,
    pub(crate) cause: Cause,
    pub(crate) outlook: Outlook,
    /// The shortage lasts at least until the table's `changed_bytes` has reached this.
    pub(super) until_changed_bytes: u128,
}

impl Shortage {
    pub(super) fn new(tier: TierId, state: &TierState, asked_bytes: usize, cause: Cause) -> Self {
        let (limit, used_bytes) = (state.stats.budget, state.stats.bytes);
        Self {
            tier,
            asked_bytes,
            limit,
            used_bytes,
            cause,
            outlook: Outlook::Hopeless,
            until_changed_bytes: 0,
        }
    }

    /// The shortage at the end of the chain of causes.
    pub(crate) fn root(&self) -> &Self {
        match &self.cause {
            Cause::Below(below) => below.root(),
            _ => self,
        }
    }

    /// Combines the shortages of two tiers, either of which would have served. It keeps the more
    /// specific cause, and the better outlook.
    pub(super) fn or(self, other: Self) -> Self {
        let rank = |shortage: &Self| match shortage.cause {
            Cause::PhysicalMemory | Cause::Budget => (0, shortage.limit),
            Cause::InUse => (1, 0),
            Cause::Below(_) | Cause::Full(_) | Cause::Failed(_) => (2, 0),
        };
        let outlook = self.outlook.max(other.outlook);
        let until_changed_bytes = self.until_changed_bytes.min(other.until_changed_bytes);
        Self {
            outlook,
            until_changed_bytes,
            ..if rank(&self) > rank(&other) { self } else { other }
        }
    }
}
