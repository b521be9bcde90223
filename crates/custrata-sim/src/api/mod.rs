//! The driver's functions, as methods of `Call` that bear their names.
//!
//! A method is `unsafe` only if it follows a raw pointer, and then its contract is that of the
//! driver function.

#![allow(nonstandard_style, clippy::too_many_arguments, clippy::missing_safety_doc)]

pub(crate) mod array;
mod batch;
pub(crate) mod context;
pub(crate) mod copy;
mod device;
pub(crate) mod event;
pub(crate) mod graph;
mod host_function;
pub(crate) mod launch;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod stream;
