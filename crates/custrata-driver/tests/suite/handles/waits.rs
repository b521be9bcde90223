//! Waits whose absence shows in no buffer's values.

use custrata_driver::plumbing::interrupt::interruptible;
use custrata_driver::{EventFlags, Result, Stream, Temporaries, TextureDescriptor, ViewMut};
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::waits::assert_put_off;
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers, simulate};

fn fill(mut memory: impl ViewMut<Element = u32>, stream: &Stream) -> Result<()> {
    stream.fill(&mut memory, 1)
}

#[test]
fn memory_goes_back_to_the_driver_only_after_its_work() {
    assert_put_off("cuMemFree", |gpu| gpu.context.alloc(4), fill);
    assert_put_off("cuMemFree", |gpu| gpu.context.alloc_managed(4), fill);
    let array = |gpu: &Gpu| gpu.context.alloc_array::<u32>([4, 4]);
    assert_put_off("cuArrayDestroy", array, |mut array, stream| stream.fill_region(&mut array, 1));
}

#[test]
fn a_buffer_that_a_host_function_drops_goes_only_after_its_work() {
    let make = |gpu: &Gpu| Ok((gpu.context.alloc(4)?, gpu.stream()?));
    assert_put_off("cuMemFree", make, |(mut buffer, other), stream| {
        stream.fill(&mut buffer, 1_u8)?;
        other.host_function(move || drop(buffer))?;
        other.synchronize()
    });
}

#[test]
fn graphs_and_textures_are_destroyed_only_after_their_work() {
    let graph = |gpu: &Gpu| gpu.stream()?.capture(|stream| fill(stream.alloc(4)?, stream));
    assert_put_off("cuGraphExecDestroy", graph, |graph, stream| stream.replay(&graph));
    let textures: [fn(&Gpu) -> _; 2] = [
        |gpu| gpu.context.alloc_pitched::<u32, 2>([2, 2])?.texture(&TextureDescriptor::new()),
        |gpu| gpu.context.alloc_array::<u32>([2, 2])?.texture(&TextureDescriptor::new()),
    ];
    for make in textures {
        assert_put_off("cuTexObjectDestroy", make, |it, stream| stream.with_raw(&it, |_| ()));
    }
}

#[test]
fn a_module_is_unloaded_only_after_the_work_on_its_kernels_and_variables() {
    assert_put_off("cuModuleUnload", Gpu::kernels, |kernels, stream| kernels.delay(stream, LATE));
    let ptx = include_str!("../kernels/basic.ptx");
    // SAFETY: it is PTX.
    let variable = |gpu: &Gpu| unsafe { gpu.context.load_module(ptx) }?.global("counter");
    assert_put_off("cuModuleUnload", variable, fill);
}

#[test]
fn a_dropped_buffer_of_the_drivers_pool_is_free_once_cleanup_has_ended() {
    simulate(Simulator::builder(), |gpu| {
        let (pool, other) = (gpu.context.driver_pool()?, gpu.stream()?);
        let stream = pool.attach(&gpu.stream()?)?;
        fill(stream.alloc(4)?, &other)?;
        gpu.device().wait_for_cleanup();
        assert_eq!(gpu.sim.as_ref().unwrap().used_memory(0), 0);
        Ok(())
    });
}

on_both_drivers!(a_stream_is_not_done_before_what_it_was_told_to_wait_for);
fn a_stream_is_not_done_before_what_it_was_told_to_wait_for(gpu: &Gpu) -> Result<()> {
    let (first, second) = (gpu.stream()?, gpu.stream()?);
    let stall = Stall::new(&first)?;
    second.wait_for(&first.checkpoint()?)?;
    let mut done = second.done();
    assert!(!done.wait_timeout(LATE));
    drop(stall);
    done.wait()
}

on_both_drivers!(the_time_between_two_events_waits_for_both);
fn the_time_between_two_events_waits_for_both(gpu: &Gpu) -> Result<()> {
    let (kernels, streams) = (gpu.kernels()?, [gpu.stream()?, gpu.stream()?]);
    let new_event = || gpu.context.new_event(EventFlags::empty());
    let events = [new_event()?, new_event()?];
    for late in &streams {
        kernels.delay(late, LATE)?;
        streams.iter().zip(&events).try_for_each(|(stream, event)| stream.record(event))?;
        events[1].elapsed_since(&events[0])?;
        assert!(events[0].is_done()? && events[1].is_done()?);
    }
    Ok(())
}

on_both_drivers!(replays_follow_an_outside_checkpoint_that_an_update_waited_for);
fn replays_follow_an_outside_checkpoint_that_an_update_waited_for(gpu: &Gpu) -> Result<()> {
    let (stream, other) = (gpu.stream()?, gpu.stream()?);
    let mut values = stream.alloc::<u32>(4)?;
    let mut graph = stream.capture(|stream| stream.fill(&mut values, 1))?;
    let stall = Stall::new(&other)?;
    let checkpoint = other.checkpoint()?;
    graph.update(|stream| stream.wait_for(&checkpoint).and(stream.fill(&mut values, 2)))?;
    stream.replay(&graph)?;
    assert!(!stream.done().wait_timeout(LATE));
    drop(stall);
    assert_eq!(stream.download(&values)?, [2; 4]);
    Ok(())
}

on_both_drivers!(shared_temporaries_are_ordered_against_streams_outside_their_capture);
fn shared_temporaries_are_ordered_against_streams_outside_their_capture(gpu: &Gpu) -> Result<()> {
    let (stream, outside) = (gpu.stream()?, gpu.stream()?);
    let temporaries = Temporaries::new(&stream);
    let graph = temporaries.capture(|stream| stream.zeros::<u32>(4).map(drop))?;
    let use_outside = || temporaries.capture(|inside| outside.fill(&mut inside.alloc(4)?, 1_u32));

    let stall = Stall::new(&outside)?;
    let _first = use_outside()?;
    stream.replay(&graph)?;
    assert!(!stream.done().wait_timeout(LATE));
    drop(stall);

    let stall = Stall::new(&stream)?;
    stream.replay(&graph)?;
    let _second = use_outside()?;
    assert!(!outside.done().wait_timeout(LATE));
    drop(stall);
    Ok(())
}

#[test]
fn a_dropped_streams_work_is_seen_to_end_so_that_nothing_waits_for_it() {
    simulate(Simulator::builder(), |gpu| {
        let mut values = gpu.stream()?.zeros::<u32>(4)?;
        gpu.device().wait_for_cleanup();
        gpu.stream()?.fill(&mut values, 1)?;
        assert_eq!(gpu.sim.as_ref().unwrap().calls_to("cuStreamWaitEvent"), 0);
        Ok(())
    });
}

#[test]
fn work_on_a_shared_stream_that_no_event_can_stand_for_is_waited_for() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
        let mut values = stream.alloc::<u32>(4)?;
        stream.share_raw()?;
        sim.fail_function("cuEventRecord", 0, CUresult::CUDA_ERROR_UNKNOWN);
        stream.fill(&mut values, 1)?;
        assert_eq!(sim.calls_to("cuStreamSynchronize"), 1);
        Ok(())
    });
}

/// The GPU may be using the slice, which the caller is about to get back.
#[test]
fn a_failed_wait_for_a_copy_of_a_region_to_a_slice_is_made_again() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
        let array = stream.upload_array(&[1_u32; 4], [2, 2])?;
        let before = sim.calls_to("cuStreamSynchronize");
        sim.fail_function("cuStreamSynchronize", 0, CUresult::CUDA_ERROR_UNKNOWN);
        assert!(stream.download_array(&array).is_err());
        assert_eq!(sim.calls_to("cuStreamSynchronize"), before + 2);
        Ok(())
    });
}

on_both_drivers!(an_interrupted_wait_fails_and_the_work_goes_on);
fn an_interrupted_wait_fails_and_the_work_goes_on(gpu: &Gpu) -> Result<()> {
    if custrata_testkit::is_sanitized() {
        return Ok(());
    }
    let (stream, other, values) = (gpu.stream()?, gpu.stream()?, vec![2_u32; 100_000]);
    let (mut buffer, dropped) = (stream.upload(&values)?, stream.alloc::<u32>(4)?);
    let stall = Stall::new(&stream)?;
    stream.fill(&mut buffer, 1)?;
    fill(dropped, &stream)?;
    let outcomes = [
        interruptible(|| true, || stream.now().wait().is_err()),
        interruptible(|| true, || other.download(&buffer).is_err()),
        interruptible(|| true, || other.copy_from_host(&values, &mut buffer).is_err()),
    ];
    assert_eq!(outcomes, [(true, true); 3]);
    assert!(interruptible(|| true, || gpu.device().wait_for_cleanup()).1);
    drop(stall);
    let (found, is_interrupted) = interruptible(|| false, || other.download(&buffer));
    assert!(found? == vec![1; values.len()] && !is_interrupted);
    Ok(())
}
