//! instance.

pub(crate) mod exports {}
