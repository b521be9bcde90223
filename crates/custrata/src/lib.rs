//! A GPU runtime on the CUDA driver API: safe handles, memory pools and out-of-core storage.
//!
//! Start from [`Runtime`]. Work goes onto a [`Stream`], where `&buffer` is a read and
//! `&mut buffer` a write; uses on different streams are ordered by themselves. [`storage`] runs
//! data larger than the GPU, and [`pool`] holds the allocators.
//!
//! ```
//! # let driver = custrata_sim::Simulator::new().driver();
//! // let driver = custrata::Driver::load()?;
//! let gpu = custrata::Runtime::builder().driver(&driver).build()?;
//! let values = gpu.stream().upload(&[1_u32, 2, 3])?;
//! assert_eq!(gpu.stream().download(&values)?, [1, 2, 3]);
//! # Ok::<(), custrata::Error>(())
//! ```

mod instance;
pub mod profile;
mod runtime;
#[cfg(feature = "sim")]
pub mod sim;
mod size;

pub use custrata_driver::*;
pub use {custrata_pool as pool, custrata_storage as storage};

pub use crate::instance::exports::*;
pub use crate::runtime::{Runtime, RuntimeBuilder, RuntimeLock, RuntimeStats};
pub use crate::size::{GIB, KIB, MIB, MemoryLimit, format_size, parse_size};
