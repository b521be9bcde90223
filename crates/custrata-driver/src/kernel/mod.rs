//! Modules, their functions, and launches.

pub(crate) mod args;
mod compiled;
mod config;
mod cubin;
mod function;
mod global;
mod image;
mod jit;
pub(crate) mod launch;
mod link;
mod module;
#[cfg(feature = "nvrtc")]
mod nvrtc;
mod occupancy;
mod scheduling;
mod table;
mod tensor_map;
mod with_raw;

pub(crate) mod exports {
    pub use super::args::{Arg, ArgList, Indirect};
    pub use super::compiled::Compiled;
    pub use super::config::{Dim3, LaunchConfig};
    pub use super::function::{Function, FunctionAttributes};
    pub use super::global::Global;
    pub use super::jit::{CompileError, JitOptions};
    pub use super::launch::ArgumentMismatch;
    pub use super::module::Module;
    #[cfg(feature = "nvrtc")]
    pub use super::nvrtc::{CudaSource, Nvrtc};
    pub use super::table::Table;
    pub use super::tensor_map::{TensorElement, TensorLayout, TensorMap};
}

pub(crate) mod plumbing {
    pub use super::image::declared_parameter_sizes;
}
