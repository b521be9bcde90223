//! Dropping never waits, never fails, and never frees what the GPU still uses.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use custrata_driver::{Device, ErrorKind, EventFlags, Result};
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::{Gpu, MIB, Stall, kernels, on_both_drivers, simulate};

on_both_drivers!(everything_can_be_dropped_behind_a_stalled_stream);
fn everything_can_be_dropped_behind_a_stalled_stream(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, observer) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let mut pinned = gpu.context.alloc_pinned::<u32>(MIB / 4)?;
    pinned.write()?.fill(4);
    let (mut middle, mut result) = (stream.alloc(pinned.len())?, stream.alloc(pinned.len())?);
    let stall = Stall::new(&stream)?;
    stream.copy(&pinned, &mut middle)?;
    kernels.increase(&stream, &mut middle, 1)?;
    stream.copy(&middle, &mut result)?;
    let end = stream.checkpoint()?;
    drop((pinned, middle, kernels, stream));
    assert!(!end.is_done()?, "dropping waited for the stream");
    drop(stall);
    assert!(observer.download(&result)?.iter().all(|&value| value == 5));
    Ok(())
}

on_both_drivers!(a_host_function_may_drop_a_buffer_but_not_call_the_driver);
fn a_host_function_may_drop_a_buffer_but_not_call_the_driver(gpu: &Gpu) -> Result<()> {
    let (stream, inner) = (gpu.stream()?, gpu.stream()?);
    let buffer = stream.zeros::<u8>(MIB)?;
    let (sender, receiver) = mpsc::channel();
    stream.host_function(|| panic!("this harms nothing"))?;
    stream.host_function(move || {
        drop(buffer);
        sender.send(inner.synchronize()).unwrap();
    })?;
    for _ in 0..20 {
        drop(stream.alloc::<u8>(MIB)?);
    }
    assert_eq!(receiver.recv().unwrap().unwrap_err().kind(), ErrorKind::NotAllowed);
    Ok(())
}

#[test]
fn after_a_fault_handles_drop_quietly_simulated() {
    simulate(Simulator::builder(), after_a_fault_handles_drop_quietly);
}

#[test]
#[ignore = "needs a GPU"]
fn after_a_fault_handles_drop_quietly_real_faulting() {
    custrata_testkit::in_own_process(|| {
        let device = Device::new(&custrata_driver::Driver::load().unwrap(), 0).unwrap();
        let gpu = Gpu { context: device.primary_context().unwrap(), sim: None };
        after_a_fault_handles_drop_quietly(&gpu).unwrap();
    });
}

fn after_a_fault_handles_drop_quietly(gpu: &Gpu) -> Result<()> {
    let trap = gpu.kernels()?.module.function("trap")?;
    let handles = || {
        let stream = gpu.stream()?;
        let buffers = [stream.zeros::<u8>(64)?, stream.zeros(64)?, stream.zeros(64)?];
        Result::<_>::Ok((stream, buffers, gpu.context.new_event(EventFlags::empty())?))
    };
    let (calm, unwinding) = (handles()?, handles()?);
    let (never_called, dropped) = mpsc::channel();
    let stall = Stall::new(&calm.0)?;
    // SAFETY: the kernel touches no memory.
    unsafe { calm.0.launch(&trap, 1, ()) }?;
    calm.0.host_function(move || never_called.send(()).unwrap())?;
    drop(stall);

    let first = calm.0.synchronize().unwrap_err();
    assert_eq!(first.kind(), ErrorKind::DeviceFault);
    assert_eq!(dropped.recv_timeout(Duration::from_secs(10)), Err(RecvTimeoutError::Disconnected));
    drop(calm);
    let unwound = catch_unwind(AssertUnwindSafe(move || {
        let _handles = unwinding;
        panic!("unwinding on purpose");
    }));
    assert!(unwound.is_err());
    gpu.device().wait_for_cleanup();
    assert_eq!(gpu.stream().unwrap_err().to_string(), first.to_string());
    assert_eq!(gpu.context.fault().and_then(|fault| fault.status()), first.status());
    Ok(())
}

#[test]
fn no_call_reaches_a_driver_that_has_shut_down() -> Result<()> {
    let sim = Simulator::new();
    let stream = Device::new(&sim.driver(), 0)?.primary_context()?.new_stream()?;
    let (buffer, checkpoint) = (stream.zeros::<u8>(MIB)?, stream.checkpoint()?);
    sim.shut_down();
    assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::ShutDown);
    let (calls, device) = (sim.calls(), stream.context().device().clone());
    drop((buffer, checkpoint, stream));
    device.wait_for_cleanup();
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(sim.calls(), calls);
    Ok(())
}

#[test]
fn whichever_call_fails_nothing_is_wrong_or_leaked() {
    let program = |sim: &Simulator| {
        let context = Device::new(&sim.driver(), 0)?.primary_context()?;
        let (kernels, a, b) =
            (kernels::Kernels::load(&context)?, context.new_stream()?, context.new_stream()?);
        let (mut values, mut pinned) = (a.upload(&[1_u32; 8])?, context.alloc_pinned(8)?);
        kernels.increase(&b, &mut values, 1)?;
        a.copy(&values, &mut pinned)?;
        b.fill(&mut values, 0)?;
        assert_eq!(*pinned.read()?, [2; 8]);
        Result::<()>::Ok(())
    };
    for status in [CUresult::CUDA_ERROR_UNKNOWN, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS] {
        for skip in 0.. {
            let sim = Simulator::builder().seed(skip).build();
            sim.fail_call(skip, status);
            let outcome = program(&sim);
            assert_eq!(sim.finish(), [], "call {skip} failing with {status} gave {outcome:?}");
            if sim.cancel_failures() > 0 {
                assert!(outcome.is_ok() && skip > 100);
                break;
            }
        }
    }
}
