//! A GPU runtime on the CUDA driver API.

mod instance;
pub mod profile;
mod runtime;
#[cfg(feature = "sim")]
pub mod sim;
mod size;

pub use custrata_driver::*;
pub use {custrata_info as info, custrata_pool as pool, custrata_storage as storage};

pub use crate::instance::exports::*;
pub use crate::runtime::{Runtime, RuntimeBuilder, RuntimeLock};
pub use crate::size::{GIB, KIB, MIB, format_size, parse_size};
