//! The lowest layer, which knows no GPU handle: errors, locks, threads and the operating system.

pub(crate) mod error;
pub(crate) mod host_memory;
pub mod interrupt;
pub(crate) mod os;
pub mod sync;
pub(crate) mod threads;
