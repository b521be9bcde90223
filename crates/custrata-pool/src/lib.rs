//! Memory pools for CUDA.

mod device;
mod host;
mod labels;
mod placement;
mod stats;

pub use crate::device::exports::*;
pub use crate::host::exports::*;
pub use crate::stats::{LabelUsage, OutOfMemory, Stats};
