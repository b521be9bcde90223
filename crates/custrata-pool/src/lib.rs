//! Memory pools for CUDA.

mod device;
mod host;

pub use crate::device::exports::*;
pub use crate::host::exports::*;
