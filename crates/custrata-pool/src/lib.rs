//! Memory pools for CUDA.

mod array;
mod device;
mod hooks;
mod host;
mod labels;
mod placement;
mod room;
mod stats;

pub use crate::array::{ArrayPool, ArrayPoolBuilder};
pub use crate::device::exports::*;
#[doc(hidden)]
pub use crate::hooks::Reclaim;
pub use crate::host::exports::*;
#[doc(hidden)]
pub use crate::stats::format_size;
pub use crate::stats::{LabelUsage, OutOfMemory, Stats};
