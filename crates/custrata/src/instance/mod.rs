//! Execution instances.

pub(crate) mod exports {}

/// A runtime's built-in kernels, which are loaded on first use.
pub(crate) type LazyModule = custrata_driver::plumbing::sync::Mutex<Option<crate::Module>>;
