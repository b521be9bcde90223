//! The driver's functions, as methods of `Call` that bear their names.
//!
//! A method is `unsafe` only if it follows a raw pointer, and then its contract is that of the
//! driver function.

#![allow(nonstandard_style, clippy::too_many_arguments, clippy::missing_safety_doc)]

pub(crate) mod context;
mod copy;
mod device;
pub(crate) mod event;
mod host_function;
mod launch;
mod memory;
pub(crate) mod module;
pub(crate) mod stream;
mod virtual_memory;
