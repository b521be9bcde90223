//! Runs CUDA kernels on the CPU, from their PTX, and checks what they do.
//!
//! [`Module::parse`] reads the text, and [`Kernel::run`] runs one launch. Global memory, textures
//! and output come from a [`Host`]. `custrata-sim` is one, and is the way to use this crate in tests.
//! This crate's own API serves the simulator, and may change in any release.
//!
//! A warp runs at a time, over registers that are 32 lanes wide. Accesses out of bounds, misaligned
//! or to unwritten memory, races and divergent barriers each give a [`Finding`]. An instruction that
//! is not implemented fails the launch that reaches it.
//!
//! ```
//! let text = ".version 8.0 .target sm_70 .entry k(.param .u32 n, .param .u64 p) { ret; }";
//! let module = custrata_ptx::Module::parse(text)?;
//! let kernel = module.kernels().next().unwrap();
//! assert_eq!((kernel.name(), kernel.parameters()), ("k", vec![(0, 4), (8, 8)]));
//! # Ok::<(), custrata_ptx::ParseError>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod exec;
mod float;
mod host;
mod ir;
mod lower;
mod module;
mod syntax;

pub use host::{Access, Finding, FindingKind, Host, Launch, Permission, Region};
pub use module::{Kernel, Module, Variable};
pub use syntax::ParseError;
