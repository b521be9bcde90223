//! The profiler and debug mode. Both act on a whole context, so each real test has a process.

mod environment;
mod output;
mod records;

use custrata::{ErrorKind, KernelFault, LaunchConfig, Result, Stream};
use custrata_testkit::{Gpu, Kernels, LATE, on_both_drivers};

fn launch_empty(kernels: &Kernels, stream: &Stream, times: usize) -> Result<()> {
    let empty = kernels.module.function("empty")?;
    // SAFETY: the kernel does nothing.
    let launch =
        || unsafe { stream.launch(&empty, LaunchConfig::new(1, 32), (0_u64, 0_u64, 0_u64)) };
    (0..times).try_for_each(|_| launch())
}

fn launch_trap(kernels: &Kernels, stream: &Stream) -> Result<()> {
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&kernels.module.function("trap")?, LaunchConfig::new(2, 64), ()) }
}

on_both_drivers!(isolated debug_mode_waits_for_each_launch_but_not_in_a_capture);
fn debug_mode_waits_for_each_launch_but_not_in_a_capture(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    // Loading a kernel may wait for a stalled stream.
    launch_empty(&kernels, &stream, 1)?;
    gpu.context.set_debug_mode(true);
    kernels.delay(&stream, LATE)?;
    assert!(stream.is_idle()?);
    stream.replay(&stream.capture(|stream| kernels.delay(stream, LATE))?)?;
    assert!(stream.is_idle()?);
    gpu.context.set_debug_mode(false);
    let _stall = custrata_testkit::Stall::new(&stream)?;
    launch_empty(&kernels, &stream, 1)?;
    assert!(!stream.is_idle()?);
    Ok(())
}

on_both_drivers!(isolated debug_mode_names_the_kernel_faulting);
fn debug_mode_names_the_kernel_faulting(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    gpu.context.set_debug_mode(true);
    launch_empty(&kernels, &stream, 1)?;
    let error = launch_trap(&kernels, &stream).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceFault);
    let fault = error.detail::<KernelFault>().unwrap();
    assert_eq!((&*fault.kernel, fault.grid, fault.block), ("trap", [2, 1, 1], [64, 1, 1]));
    assert!(error.to_string().contains("`trap`") && error.status().is_some(), "{error}");
    gpu.context.synchronize().unwrap_err();
    Ok(())
}

on_both_drivers!(isolated debug_mode_does_not_blame_the_next_kernel_faulting);
fn debug_mode_does_not_blame_the_next_kernel_faulting(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    launch_trap(&kernels, &stream)?;
    gpu.context.set_debug_mode(true);
    let error = kernels.delay(&stream, LATE).unwrap_err();
    assert!(
        error.kind() == ErrorKind::DeviceFault && error.detail::<KernelFault>().is_none(),
        "{error}"
    );
    Ok(())
}

on_both_drivers!(isolated work_that_never_ends_is_counted_as_lost_faulting);
fn work_that_never_ends_is_counted_as_lost_faulting(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let profiler = custrata::profile::Profiler::start(&gpu.context)?;
    launch_empty(&kernels, &stream, 2)?;
    stream.synchronize()?;
    assert_eq!(profiler.report().records().len(), 2);
    launch_trap(&kernels, &stream)?;
    let report = profiler.finish();
    assert_eq!((report.records().len(), report.lost()), (2, 1), "{report}");
    Ok(())
}
