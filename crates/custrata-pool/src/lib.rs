//! Memory pools for CUDA.
//!
//! A pool belongs to the process that made it. In a forked child, and once exit has begun, it takes
//! no lock: it refuses to allocate, ignores changes, and shows as empty and without a limit.

mod array;
mod device;
mod hooks;
mod host;
mod labels;
mod placement;
mod prefetch;
mod stats;
mod wait_queue;

pub use crate::array::{ArrayPool, ArrayPoolBuilder};
pub use crate::device::exports::*;
#[doc(hidden)]
pub use crate::hooks::Reclaim;
pub use crate::host::exports::*;
#[doc(hidden)]
pub use crate::stats::format_size;
pub use crate::stats::{LabelUsage, OutOfMemory, Stats};
