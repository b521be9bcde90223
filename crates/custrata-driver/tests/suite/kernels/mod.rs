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
use custrata_sim::{Fault, Launch, Simulator};
use custrata_testkit::Gpu;

const BASIC: &str = include_str!("basic.ptx");
const HOPPER: &str = include_str!("hopper.ptx");

fn register(sim: &Simulator) {
    fn update_word(k: &mut Launch<'_>, at: u64, to: impl Fn(u32) -> u32) -> Result<(), Fault> {
        k.update::<u32>(at, 1, |word| word[0] = to(word[0]))
    }
    sim.register_kernel("scale", |k| {
        let (values, len, factors) = (k.arg(0)?, k.arg(1)?, k.global("factors")?);
        let factors = k.read::<u32>(factors, 4)?;
        k.update::<u32>(values, len, |values| {
            values.iter_mut().zip(factors.iter().cycle()).for_each(|(v, factor)| *v *= factor);
        })
    });
    sim.register_kernel("count", |k| {
        let counter = k.global("counter")?;
        update_word(k, counter, |count| count + 1)
    });
    for name in ["narrow", "tiled"] {
        sim.register_kernel(name, |k| k.arg(0).and_then(|out| k.write(out, &[k.block()[0]])));
    }
    sim.register_kernel("meet", |k| {
        let (arrived, blocks) = (k.arg(0)?, k.grid()[0]);
        update_word(k, arrived, |count| count + blocks)
    });
    sim.register_kernel("call_triple", |k| k.arg(0).and_then(|at| update_word(k, at, |v| 3 * v)));
    for name in ["any_cluster", "fixed_cluster"] {
        sim.register_kernel(name, |k| {
            let (out, [x, y, z]) = (k.arg(0)?, k.cluster());
            k.write(out, &[x, y, z, k.grid()[0]])
        });
    }
    sim.register_kernel("chained", |k| {
        let (value, digit) = (k.arg(0)?, k.arg::<u32>(1)?);
        k.wait_for_previous();
        update_word(k, value, |before| before * 10 + digit)
    });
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
