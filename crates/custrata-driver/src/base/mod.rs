//! The lowest layer, which knows no GPU handle: errors, locks, threads and the operating system.

pub(crate) mod error;
pub(crate) mod fork;
pub(crate) mod handle;
pub(crate) mod host_memory;
pub mod interrupt;
pub(crate) mod os;
pub(crate) mod panics;
pub(crate) mod retry;
pub mod sync;
pub(crate) mod thread_role;
pub(crate) mod threads;
