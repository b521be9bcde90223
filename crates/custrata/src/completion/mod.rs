//! completion.

pub(crate) mod exports {}
