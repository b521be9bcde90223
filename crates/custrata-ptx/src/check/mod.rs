//! Finds races and unwritten reads.
//!
//! Each access leaves a [`AccessRecord`] in a [`Shadow`] of its memory. A later access races with a record
//! that does not happen before it, as the PTX memory model defines that, so the order in which the
//! threads ran does not matter.
//!
//! A block has a counter that each synchronisation advances, and a record holds its value. A barrier
//! of a whole block or warp only notes the counter. Other synchronisation passes [`VectorClock`]s on.

mod clock;
mod order;
mod shadow;

pub(crate) use self::clock::VectorClock;
pub(crate) use self::order::{Accessor, BlockOrder, Releases, WarpOrder};
pub(crate) use self::shadow::{AccessKind, AccessRecord, Conflict, Run, Shadow};
