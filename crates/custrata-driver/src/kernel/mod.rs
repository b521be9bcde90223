//! Modules, their functions, and launches.

pub(crate) mod args;
mod config;
pub(crate) mod launch;
mod module;

pub(crate) mod exports {
    pub use super::args::{Arg, ArgList, Indirect};
    pub use super::config::{Dim3, LaunchConfig};
    pub use super::launch::ArgumentMismatch;
    pub use super::module::{Function, Module};
}
