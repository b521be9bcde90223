//! CUDA driver bindings, and a table of driver functions that is filled at run time.
//!
//! This layer is thin and unsafe: it finds a driver, asks for each function at the version of
//! its prototype, and turns statuses into [`CallError`]s. It owns nothing on the GPU.
//!
//! ```
//! match custrata_sys::Driver::load() {
//!     Ok(driver) => println!("CUDA {}", driver.version()),
//!     Err(error) => println!("{error}"),
//! }
//! ```

mod driver;
mod error;
mod loader;
#[doc(hidden)]
pub mod process;
#[doc(hidden)]
pub mod setting;
mod table;

#[allow(missing_docs, missing_debug_implementations, nonstandard_style, unused, clippy::all)]
#[allow(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn)]
#[path = "generated/types.rs"]
mod types;

#[path = "generated/functions.rs"]
mod functions;

pub use driver::{Driver, Version};
pub use error::{Attempt, CallError, LoadError, Problem};
pub use types::*;
#[doc(hidden)]
pub use {
    driver::{Declared, Provider},
    loader::load_from_candidates,
    table::{Function, Prototypes},
};
