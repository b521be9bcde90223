//! Replaying a graph of many kernels, against the same graph made and launched with raw calls.

use std::ptr;

use custrata::sys::{CUgraphExec, CUstream, CUstreamCaptureMode, CallError};
use custrata::{DeviceBuffer, Driver, Function, LaunchConfig, Result, Stream};
use custrata_testkit::Kernels;

use crate::bench::{Bench, Goal, nanoseconds, timed};

const KERNELS: usize = 1000;

/// Each kernel reads two neighbours in a ring of buffers, and writes the next.
fn roles(buffers: usize) -> impl Iterator<Item = [usize; 3]> {
    (0..KERNELS).map(move |kernel| [0, 1, 2].map(|role| (kernel + role) % buffers))
}

fn launch_all(stream: &Stream, kernel: &Function, buffers: &mut [DeviceBuffer<u32>]) -> Result<()> {
    roles(buffers.len()).try_for_each(|roles| {
        let [a, b, c] = buffers.get_disjoint_mut(roles).expect("three buffers or more");
        // SAFETY: the kernel takes three pointers, and touches nothing.
        unsafe { stream.launch(kernel, LaunchConfig::new(1, 1), (&*a, &*b, c)) }
    })
}

/// # Safety
/// The stream is alive and its context current.
unsafe fn capture_raw(
    (driver, stream): (&Driver, CUstream),
    kernel: &Function,
    buffers: &[DeviceBuffer<u32>],
) -> Result<CUgraphExec, CallError> {
    let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: by the caller's promise; the kernel takes three pointers, and touches nothing.
    unsafe {
        driver.cuStreamBeginCapture(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        for roles in roles(buffers.len()) {
            let mut addresses = roles.map(|buffer| buffers[buffer].address());
            let mut pointers = addresses.each_mut().map(|address| ptr::from_mut(address).cast());
            let (raw, arguments, extra) = (kernel.as_raw(), pointers.as_mut_ptr(), ptr::null_mut());
            driver.cuLaunchKernel(raw, 1, 1, 1, 1, 1, 1, 0, stream, arguments, extra)?;
        }
        driver.cuStreamEndCapture(stream, &raw mut graph)?;
        driver.cuGraphInstantiateWithFlags(&raw mut executable, graph, 0)?;
        driver.cuGraphDestroy(graph)?;
    }
    Ok(executable)
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let context = bench.context.clone();
    let (driver, _current) = (context.driver(), context.make_current()?);
    let (kernel, stream) =
        (Kernels::load(&context)?.module.function("empty")?, context.new_stream()?);
    let per_kernel = |seconds| nanoseconds(seconds / KERNELS as f64);

    for count in [3, KERNELS] {
        let mut buffers = (0..count).map(|_| stream.zeros(1)).collect::<Result<Vec<_>>>()?;
        let mut graph = stream.capture(|stream| launch_all(stream, &kernel, &mut buffers))?;
        // SAFETY: `with_raw` lends a live stream, with its context current.
        let capture = |raw| unsafe { capture_raw((driver, raw), &kernel, &buffers) };
        let executable = stream.with_raw(0_u32, capture)??;

        // Each round waits, so that no work of ours on the host hides behind the GPU's.
        let mut ours =
            |rounds| timed(rounds, || stream.replay(&graph).and_then(|()| stream.synchronize()));
        let mut raw = |rounds| {
            stream.with_raw(0_u32, |raw| {
                // SAFETY: the stream and the executable are alive.
                timed(rounds, || unsafe {
                    driver.cuGraphLaunch(executable, raw)?;
                    Ok(driver.cuStreamSynchronize(raw)?)
                })
            })?
        };
        let [ours, raw] = bench.close_race(&format!("replay/{count}"), [&mut ours, &mut raw])?;
        let work =
            format!("Replay of {KERNELS} kernels over {count} buffers, a kernel, against raw");
        bench.report(&work, &per_kernel(ours), &per_kernel(raw), ours / raw, Goal::AtMost(1.05));
        // SAFETY: it is ours, and its launches are done.
        unsafe { driver.cuGraphExecDestroy(executable) }?;

        let buffers = std::cell::RefCell::new(buffers);
        let work = |stream: &Stream| launch_all(stream, &kernel, &mut buffers.borrow_mut());
        let mut update = |rounds| timed(rounds, || graph.update(work));
        let mut anew = |rounds| timed(rounds, || stream.capture(work).map(drop));
        let [update, anew] = bench.race(&format!("update/{count}"), [&mut update, &mut anew])?;
        let work =
            format!("Update of that graph over {count} buffers, a kernel, against a new one");
        bench.report(&work, &per_kernel(update), &per_kernel(anew), update / anew, Goal::None);
    }
    Ok(())
}
