//! A simulated CUDA driver that is stricter than the hardware, for testing GPU code with no GPU.
//!
//! It moves real bytes, runs stream work late and in a seeded order, recycles handles and
//! addresses, and fails on demand. It reports each mistake that a GPU would let pass as a
//! [`Violation`]. It does not imitate timing. A launch runs its module's PTX, unless a Rust closure
//! is registered under the kernel's name.
//!
//! ```
//! let sim = custrata_sim::Simulator::builder().devices(2).seed(7).build();
//! let driver = sim.driver(); // give this to the code under test
//! assert_eq!(sim.finish(), []);
//! ```

mod api;
mod builtin;
mod clock;
mod contract;
mod devices;
mod entry;
mod environment;
mod execution;
mod handles;
mod image;
mod injection;
mod interpreter;
mod kernel;
mod memory;
mod os;
mod schedule;
mod simulator;
mod state;
mod violation;

pub use custrata_sys::{CUresult, Driver, Version};
pub use environment::SettingError;
pub use execution::Fault;
pub use kernel::Launch;
pub use simulator::{Builder, Simulator};
pub use violation::{Violation, ViolationKind};

/// What the shared library needs. It may change in any release.
#[doc(hidden)]
pub mod plumbing {
    pub use crate::api::stream::with_per_thread_stream;
    pub use crate::environment::number as number_in_environment;
}
