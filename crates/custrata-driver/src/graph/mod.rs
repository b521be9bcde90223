//! Graphs and stream capture.

pub(crate) mod exports {}

pub(crate) mod plumbing {}
