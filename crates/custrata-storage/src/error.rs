//! The details of this crate's errors.

use std::fmt;

use custrata_driver::plumbing::catch_panic;
use custrata_driver::{Error, ErrorKind, Result};

use crate::Tier;

/// The detail of an [`ErrorKind::OutOfMemory`] from a tier's budget.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub struct NoRoom {
    /// The tier that is full.
    pub tier: Tier,
    /// The bytes that had to come in.
    pub asked_bytes: usize,
    /// The tier's hard limit. For a set that is too large for the host, that of both host tiers.
    /// For one that is larger than the device's or the machine's memory, the size of that.
    pub budget: usize,
    /// The bytes that were in the tier.
    pub used_bytes: usize,
    /// Why an object could not be moved down.
    #[source]
    pub(crate) cause: Option<Error>,
    /// `budget` is the size of the device or the machine, which no setting could raise.
    pub(crate) is_physical: bool,
}

impl fmt::Display for NoRoom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tier, asked_bytes, budget, used_bytes, cause, is_physical } = self;
        if *is_physical {
            return write!(
                f,
                "no room for {asked_bytes} bytes in {tier} memory, of which there are {budget} in \
                 all; use smaller parts"
            );
        }
        write!(f, "no room for {asked_bytes} bytes in the {tier} budget of {budget}")?;
        match cause {
            _ if asked_bytes > budget => write!(f, "; raise it, or use smaller parts"),
            Some(cause) => write!(f, ", as its {used_bytes} bytes cannot move down: {cause}"),
            None => write!(
                f,
                ", as its {used_bytes} bytes are in use or have no lower tier to go to; \
                 drop guards or views, raise a budget, or set a cache folder"
            ),
        }
    }
}

impl From<NoRoom> for Error {
    fn from(no_room: NoRoom) -> Self {
        Self::new(ErrorKind::OutOfMemory, no_room)
    }
}

/// Turns a panic in a loader, `save` or `load` into an error, so that no object is left half moved.
pub(crate) fn contain_panic<R>(code: impl FnOnce() -> R) -> Result<R> {
    catch_panic("a stored object's own code", code)
}
