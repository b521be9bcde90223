//! What a request can wait for.

use custrata_driver::Error;

use super::policy::Id;
use super::{Member, Outlook, Place, Shortage};

/// Why a request cannot go on.
#[derive(Clone, Debug)]
pub(crate) enum Wait {
    /// A guard holds the object.
    Held(Member),
    /// Another request is moving the object.
    Moving(Member),
    /// An earlier request waits for the object.
    Behind(Member),
    /// An earlier request waits for capacity there.
    Turn(Place),
    Capacity(Shortage),
}

impl Wait {
    /// Whether only an earlier request is in the way.
    pub(crate) fn is_for_turn(&self) -> bool {
        matches!(
            self,
            Self::Behind(_)
                | Self::Turn(_)
                | Self::Capacity(Shortage { outlook: Outlook::Behind, .. })
        )
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Refusal {
    /// The request would have to wait for something that its policy does not wait for.
    Blocked(Wait),
    Failed(Error),
}

/// What a sleeping request is woken by, and what a barrier stands on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blocker {
    /// Any change: the capacity that a request lacks may be several tiers down.
    Capacity,
    /// Unique or shared access to an object.
    Object(Id, bool),
    Turn(Place),
}

impl Blocker {
    pub(super) fn of_wait(wait: &Wait) -> Self {
        match wait {
            Wait::Held(member) | Wait::Moving(member) | Wait::Behind(member) => Self::of(*member),
            Wait::Turn(place) => Self::Turn(*place),
            Wait::Capacity(_) => Self::Capacity,
        }
    }

    pub(super) fn of(member: Member) -> Self {
        Self::Object(member.id, member.is_unique)
    }

    pub(super) fn both(id: Id) -> [Self; 2] {
        [true, false].map(|is_unique| Self::Object(id, is_unique))
    }
}
