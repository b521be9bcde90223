//! Execution instances and the built-in kernels.

mod basics;
mod builtins;
mod partition;
mod scratch;
mod state;
mod team;

use custrata::{Module, Result, Runtime};
use custrata_testkit::Gpu;

fn runtime(gpu: &Gpu) -> Result<Runtime> {
    Runtime::builder().context(&gpu.context).build()
}

/// The kernels of `kernels.cu`.
fn module(gpu: &Gpu) -> Result<Module> {
    // SAFETY: it is PTX.
    unsafe { gpu.context.load_module(include_str!("kernels.ptx")) }
}
