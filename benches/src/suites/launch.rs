//! What safety costs on a launch.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use custrata::{Error, ErrorKind, LaunchConfig, Result, Stream};
use custrata_testkit::Kernels;

use crate::bench::{Bench, Goal, nanoseconds, timed};

/// Few enough that the queue never fills, which would time the GPU instead of the call.
pub const BURST: u64 = 256;

/// The host's time for `rounds` bursts of launches.
pub fn bursts(
    rounds: u64,
    stream: &Stream,
    mut launch: impl FnMut() -> Result<()>,
) -> Result<Duration> {
    (0..rounds).map(|_| stream.synchronize().and_then(|()| timed(BURST, &mut launch))).sum()
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let context = bench.context.clone();
    let (kernel, stream) =
        (Kernels::load(&context)?.module.function("empty")?, context.new_stream()?);
    let (a, b, mut c) =
        (stream.zeros::<f32>(256)?, stream.zeros::<f32>(256)?, stream.zeros::<f32>(256)?);
    let mut addresses = [a.address(), b.address(), c.address()];
    let mut pointers = addresses.each_mut().map(|address| ptr::from_mut(address).cast::<c_void>());
    let raw_stream = stream.with_raw((), |raw| raw)?;
    let _current = context.make_current()?;

    let mut tracked = |rounds| {
        // SAFETY: the kernel does nothing.
        bursts(rounds, &stream, || unsafe {
            stream.launch(&kernel, LaunchConfig::new(1, 32), (&a, &b, &mut c))
        })
    };
    let mut raw_launches = |rounds| {
        let (driver, kernel, arguments) =
            (context.driver(), kernel.as_raw(), pointers.as_mut_ptr());
        // SAFETY: the kernel does nothing, its context is current, and the stream is alive.
        bursts(rounds, &stream, || unsafe {
            Ok(driver.cuLaunchKernel(
                kernel,
                1,
                1,
                1,
                32,
                1,
                1,
                0,
                raw_stream,
                arguments,
                ptr::null_mut(),
            )?)
        })
    };
    let [ours, raw] = bench
        .close_race("three buffers", [&mut tracked, &mut raw_launches])?
        .map(|time| time / BURST as f64);
    let baseline = format!("`cuLaunchKernel` {}", nanoseconds(raw));
    bench.report(
        "Launch with three tracked buffers",
        &nanoseconds(ours),
        &baseline,
        ours / raw,
        Goal::AtMost(1.05),
    );

    if bench.sim.is_none() {
        let mut peer = cudarc_launches().map_err(failed)?;
        let [ours, peer] = bench
            .close_race("beside cudarc", [&mut tracked, &mut peer])?
            .map(|time| time / BURST as f64);
        let baseline = format!("cudarc {}", nanoseconds(peer));
        bench.report(
            "Launch with three tracked buffers, times faster",
            &nanoseconds(ours),
            &baseline,
            peer / ours,
            Goal::AtLeast(1.3),
        );
    }
    Ok(())
}

fn failed(error: cudarc::driver::DriverError) -> Error {
    Error::new(ErrorKind::Other, error)
}

/// The same bursts through cudarc's safe path, on a stream of its own.
fn cudarc_launches() -> Result<impl FnMut(u64) -> Result<Duration>, cudarc::driver::DriverError> {
    use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
    let context = CudaContext::new(0)?;
    let kernel =
        context.load_module(custrata_testkit::kernels::PTX.into())?.load_function("empty")?;
    let stream = context.new_stream()?;
    let [a, b, c] = [(); 3].map(|()| stream.alloc_zeros::<f32>(256));
    let (a, b, mut c) = (a?, b?, c?);
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    Ok(move |rounds| {
        let burst = |_| {
            stream.synchronize().map_err(failed)?;
            // SAFETY: the kernel does nothing.
            timed(BURST, || unsafe {
                stream
                    .launch_builder(&kernel)
                    .arg(&a)
                    .arg(&b)
                    .arg(&mut c)
                    .launch(config)
                    .map(drop)
                    .map_err(failed)
            })
        };
        (0..rounds).map(burst).sum()
    })
}
