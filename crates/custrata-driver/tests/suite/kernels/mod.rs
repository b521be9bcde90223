//! Modules, variables, and launches beyond the plain one.

mod functions;
mod globals;
mod images;
#[cfg(feature = "nvrtc")]
mod nvrtc;
mod scheduling;
mod tensor_maps;

use std::fmt::Debug;

use custrata_driver::sys::CUdevice_attribute;
use custrata_driver::{Error, ErrorKind, Module, Result};
use custrata_sim::Simulator;
use custrata_testkit::Gpu;

const BASIC: &str = include_str!("basic.ptx");
const HOPPER: &str = include_str!("hopper.ptx");

/// The interpreter has no bulk copies through tensor maps.
fn register(sim: &Simulator) {
    sim.register_kernel("move_tile", |k| {
        let origin = [k.arg(2)?, k.arg(3)?];
        let tile = k.read_tile::<u32>(0, &origin)?;
        k.write_tile(1, &[0, 0], &tile)
    });
}

fn load(gpu: &Gpu, image: impl AsRef<[u8]>) -> Result<Module> {
    gpu.sim.iter().for_each(register);
    // SAFETY: the tests load text, and binary images that are well formed.
    unsafe { gpu.context.load_module(image) }
}

/// The kernels that need compute capability 9.0; without it, it says that the test is skipped.
fn load_hopper(gpu: &Gpu) -> Result<Option<Module>> {
    if gpu.device().raw_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? == 0 {
        eprintln!("skipped: it needs compute capability 9.0");
        return Ok(None);
    }
    load(gpu, HOPPER).map(Some)
}

/// Checks that the outcome is an error of this kind that says `words`, and returns it.
#[track_caller]
fn refused(outcome: Result<impl Debug>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// Runs `narrow` from an image of `basic.cu`.
fn check_basic(gpu: &Gpu, module: &Module) -> Result<()> {
    let (narrow, stream) = (module.function("narrow")?, gpu.stream()?);
    let mut out = stream.alloc::<u32>(1)?;
    // SAFETY: the kernel writes one word.
    unsafe { stream.launch(&narrow, 1, &mut out) }?;
    assert_eq!(stream.download(&out)?, [96]);
    assert_eq!(stream.download(&module.global::<f32>("halves")?)?, [0.5, -1.5, 0.0]);
    assert_eq!(module.function("scale")?.parameter_sizes(), Some(&[8, 8][..]));
    assert_eq!(module.function("tiled")?.attributes().static_shared_bytes, 40 << 10);
    Ok(())
}
