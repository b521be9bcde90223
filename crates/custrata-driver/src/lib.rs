//! Safe handles for the CUDA driver, which order work across streams by themselves.
//!
//! - Passing `&buffer` to a copy or a launch is a read, and `&mut buffer` a write. Work on another
//!   stream, or the host, waits for exactly the uses that it conflicts with.
//! - Dropping a handle never waits and never fails. What the GPU still uses is freed later.
//! - Handles are `Send + Sync`, keep their parents alive, and work from any thread.
//!
//! What is `unsafe` is what foreign code does: loading a module, launching a kernel, and sharing
//! handles or memory with other libraries and processes.
//!
//! ```
//! use custrata_driver::Device;
//!
//! # let driver = custrata_sim::Simulator::new().driver();
//! // let driver = custrata_driver::Driver::load()?;
//! let context = Device::new(&driver, 0)?.primary_context()?;
//! let (first, second) = (context.new_stream()?, context.new_stream()?);
//!
//! let source = first.upload(&[1.0_f32, 2.0, 3.0])?;
//! let mut copy = second.alloc::<f32>(3)?;
//! second.copy(&source, &mut copy)?; // waits for the upload
//! drop(source); // freed once the copy is done
//! assert_eq!(first.download(&copy)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), custrata_driver::Error>(())
//! ```

mod array;
mod base;
mod completion;
mod core;
mod graph;
#[cfg(any(feature = "cuda-driver-sys", feature = "cudarc"))]
pub mod interop;
mod kernel;
mod memory;
mod transfer;

pub use bytemuck::{Pod, Zeroable};
pub use custrata_info as info;
pub use custrata_sys::{self as sys, Driver};

pub use crate::array::exports::*;
pub use crate::base::error::{Error, ErrorKind, LengthMismatch, Result};
pub use crate::completion::Completion;
pub use crate::core::exports::*;
pub use crate::graph::exports::*;
pub use crate::kernel::exports::*;
pub use crate::memory::exports::*;

/// What custrata's own crates share. It may change in any release.
#[doc(hidden)]
pub mod plumbing {
    pub use crate::array::plumbing::*;
    pub use crate::base::fork::{ForkGuard, require_usable};
    pub use crate::base::handle::{Raw, fresh_id};
    pub use crate::base::host_memory::{available_memory, total_memory};
    pub use crate::base::os::{HUGE_PAGE, Pages, disk_total_and_free, page_size};
    pub use crate::base::panics::catch_panic;
    pub use crate::base::thread_role::in_host_function;
    pub use crate::base::threads::copy_pool::{copy_threads, for_each_piece};
    pub use crate::base::threads::{BlockingPool, ForkJoinPool};
    pub use crate::base::{interrupt, sync};
    pub use crate::completion::Promise;
    pub use crate::core::cleanup::Cleanup;
    pub use crate::core::observe::{LaunchedKernel, Observer, Submitted, Work};
    pub use crate::core::tracking::*;
    pub use crate::kernel::plumbing::*;
    pub use crate::memory::plumbing::*;
    pub use crate::transfer::plumbing::*;
}
