//! The interpreter, through the simulator. What a GPU can run too is run on both.

mod contracts;
mod instructions;
mod mistakes;
mod programs;
mod reports;
mod syntax;

use custrata_driver::{Function, LaunchConfig, Result, Stream};
use custrata_testkit::Gpu;

fn load(gpu: &Gpu, ptx: &str, name: &str) -> Result<(Stream, Function)> {
    // SAFETY: it is PTX.
    Ok((gpu.stream()?, unsafe { gpu.context.load_module(ptx) }?.function(name)?))
}

/// Runs a kernel that takes one pointer to words, and gives those afterwards.
fn run(
    gpu: &Gpu,
    (ptx, name): (&str, &str),
    shape: LaunchConfig,
    words: &[u32],
) -> Result<Vec<u32>> {
    let (stream, kernel) = load(gpu, ptx, name)?;
    let mut words = stream.upload(words)?;
    // SAFETY: on a GPU, the tests run only kernels that stay within the words.
    unsafe { stream.launch(&kernel, shape, &mut words) }?;
    stream.download(&words)
}
