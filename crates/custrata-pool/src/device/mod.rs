//! The device pool.

pub(crate) mod exports {}
