//! Every call runs in its handle's context, whatever is current on the thread.

use std::thread;

use custrata_driver::{Context, ContextFlags, Device, Result, Stream};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, Kernels, MIB, on_both_drivers};

/// Allocates, copies, launches and drops 1 MiB buffers.
fn work(stream: &Stream, kernels: &Kernels) -> Result<()> {
    let (source, mut copy) = (stream.zeros::<u32>(MIB / 4)?, stream.alloc(MIB / 4)?);
    stream.copy(&source, &mut copy)?;
    kernels.increase(stream, &mut copy.slice_mut(..8)?, 6)?;
    assert_eq!(stream.download(&copy.slice(..9)?)?, [6, 6, 6, 6, 6, 6, 6, 6, 0]);
    Ok(())
}

on_both_drivers!(a_new_thread_launches_on_a_buffer_made_elsewhere);
fn a_new_thread_launches_on_a_buffer_made_elsewhere(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(1024)?;
    thread::scope(|s| s.spawn(|| kernels.increase(&stream, &mut values, 1)).join().unwrap())?;
    assert_eq!(stream.download(&values)?, [1; 1024]);
    Ok(())
}

on_both_drivers!(isolated contexts_take_turns_on_one_thread);
fn contexts_take_turns_on_one_thread(gpu: &Gpu) -> Result<()> {
    let mut contexts = vec![gpu.context.clone(), gpu.device().new_context(ContextFlags::empty())?];
    contexts.extend(gpu.second_context()?);
    for context in &contexts {
        let (stream, kernels) = (context.new_stream()?, Kernels::load(context)?);
        for other in &contexts {
            let _current = other.make_current()?;
            work(&stream, &kernels)?;
            assert_eq!(Context::current(gpu.driver())?.as_ref(), Some(other));
            assert_eq!(Device::current(gpu.driver())?.as_ref(), Some(other.device()));
        }
    }
    assert_eq!(Device::current(gpu.driver())?, None);
    if let Some(sim) = &gpu.sim {
        contexts.iter().for_each(|context| context.device().wait_for_cleanup());
        let _held = contexts[2].new_stream()?.alloc::<u8>(MIB)?;
        assert_eq!([sim.used_memory(0), sim.used_memory(1)], [0, MIB]);
    }
    Ok(())
}

on_unused_devices!(a_worker_on_the_last_device_touches_no_other);
fn a_worker_on_the_last_device_touches_no_other(
    first: &Device,
    _: Option<&Simulator>,
) -> Result<()> {
    let last = Device::new(first.driver(), Device::count(first.driver())? - 1)?;
    let worker = || {
        let stream = last.new_stream()?;
        work(&stream, &Kernels::load(stream.context())?)?;
        assert_eq!(first.primary_state()?.active, *first == last);
        assert_eq!(Context::current_raw(last.driver())?, None);
        Result::<()>::Ok(())
    };
    thread::scope(|scope| scope.spawn(worker).join().unwrap())?;
    last.wait_for_cleanup();
    assert!(!first.primary_state()?.active && !last.primary_state()?.active);
    Ok(())
}
