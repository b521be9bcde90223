//! What a capture records, and in which order.

use std::{ptr, thread};

use custrata_driver::{Result, Stream};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::LEN;

/// The number of nodes that work submitted now, with these buffers, would directly follow.
macro_rules! dependencies {
    ($stream:expr $(, $buffers:expr)?) => {{
        let stream: &Stream = $stream;
        stream.with_raw((0_u32, $($buffers)?), |raw| frontier_len(stream, raw))??
    }};
}

fn frontier_len(stream: &Stream, raw: custrata_driver::sys::CUstream) -> Result<usize> {
    let mut status = custrata_driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut nodes, mut len) = (ptr::null(), 0);
    // SAFETY: the stream is alive, and each pointer is null or to a live local.
    unsafe {
        let (driver, id, graph) = (stream.context().driver(), ptr::null_mut(), ptr::null_mut());
        driver.cuStreamGetCaptureInfo(raw, &mut status, id, graph, &mut nodes, &mut len)
    }?;
    Ok(len)
}

on_both_drivers!(captured_work_runs_at_each_replay_and_not_before);
fn captured_work_runs_at_each_replay_and_not_before(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(LEN)?;
    let mut pinned = gpu.context.alloc_pinned::<u32>(LEN)?;
    let graph = stream.capture(|stream| {
        kernels.increase(stream, &mut values, 2)?;
        stream.copy(&values, &mut pinned)
    })?;
    assert_eq!(stream.download(&values)?, [0; LEN]);
    for round in 1..4 {
        stream.replay(&graph)?;
        assert_eq!(*pinned.read()?, [2 * round; LEN]);
    }
    Ok(())
}

on_both_drivers!(an_empty_capture_replays_as_nothing);
fn an_empty_capture_replays_as_nothing(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    stream.replay(&stream.capture(|_| Ok(()))?)?;
    stream.synchronize()
}

on_both_drivers!(a_submission_of_several_calls_is_captured_whole);
fn a_submission_of_several_calls_is_captured_whole(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut wide, mut copy) = (stream.alloc::<f64>(100)?, stream.alloc::<f64>(100)?);
    stream.replay(&stream.capture(|main| {
        let side = main.fork()?;
        main.fill(&mut wide, 0.1)?;
        side.copy(&wide, &mut copy)
    })?)?;
    assert_eq!(stream.download(&copy)?, [0.1; 100]);
    Ok(())
}

on_both_drivers!(branches_are_ordered_by_their_buffers_and_need_no_join);
fn branches_are_ordered_by_their_buffers_and_need_no_join(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (mut a, mut b) = (stream.alloc::<u32>(LEN)?, stream.alloc::<u32>(LEN)?);
    let mut sum = stream.alloc::<u32>(LEN)?;
    let graph = stream.capture(|main| {
        let (left, right) = (main.fork()?, main.fork()?);
        kernels.delay(&left, LATE)?;
        left.fill(&mut a, 1)?;
        right.fill(&mut b, 2)?;
        kernels.add(main, &a, &b, &mut sum)?;
        right.fill(&mut b, 9)
    })?;
    stream.replay(&graph)?;
    assert_eq!((stream.download(&sum)?, stream.download(&b)?), (vec![3; LEN], vec![9; LEN]));
    Ok(())
}

on_both_drivers!(a_capture_has_only_the_edges_that_it_needs);
fn a_capture_has_only_the_edges_that_it_needs(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let [a, b, c] = [(); 3].map(|()| stream.zeros::<u32>(LEN));
    let (mut a, mut b, mut c) = (a?, b?, c?);
    let graph = stream.capture(|main| {
        let side = main.fork()?;
        main.fill(&mut a, 1)?;
        main.copy(&a, &mut b)?;
        assert_eq!(dependencies!(main, (&mut a, &mut b)), 1, "one stream is a straight line");
        assert_eq!(dependencies!(&side, &mut c), 0, "branches are independent");
        side.fill(&mut c, 1)?;
        main.join(&side)?;
        assert_eq!(dependencies!(main), 2);
        Ok(())
    })?;
    stream.replay(&graph)
}

on_both_drivers!(joins_and_checkpoints_order_what_buffers_do_not);
fn joins_and_checkpoints_order_what_buffers_do_not(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let values = stream.zeros::<u32>(LEN)?;
    // SAFETY: the buffer outlives the work, and the joins below order its uses.
    let untracked = |s: &Stream| unsafe { kernels.increase_untracked(s, values.address(), LEN) };
    let work = |main: &Stream| {
        let (late, other) = (main.fork()?, main.fork()?);
        kernels.delay(&late, LATE)?;
        untracked(&late)?;
        other.wait_for(&late.checkpoint()?)?;
        untracked(&other)?;
        main.join(&other)?;
        untracked(main)?;
        let last = main.fork()?;
        untracked(&last)?;
        main.join(&last)
    };
    work(&stream)?;
    stream.replay(&stream.capture(work)?)?;
    assert_eq!(stream.download(&values)?, [8; LEN]);
    Ok(())
}

on_both_drivers!(replays_follow_an_outside_checkpoint_that_the_capture_waited_for);
fn replays_follow_an_outside_checkpoint_that_the_capture_waited_for(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, other) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    kernels.delay(&other, LATE)?;
    let checkpoint = other.checkpoint()?;
    let mut values = stream.alloc::<u32>(LEN)?;
    stream.replay(&stream.capture(|stream| {
        stream.wait_for(&checkpoint)?;
        stream.fill(&mut values, 1)
    })?)?;
    stream.synchronize()?;
    assert!(checkpoint.is_done()?);
    Ok(())
}

on_both_drivers!(threads_capture_branches_of_one_graph);
fn threads_capture_branches_of_one_graph(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (&gpu.kernels()?, gpu.stream()?);
    let mut buffers = (0..4).map(|_| stream.zeros::<u32>(LEN)).collect::<Result<Vec<_>>>()?;
    let graph = stream.capture(|main| {
        thread::scope(|scope| {
            for buffer in &mut buffers {
                let branch = main.fork()?;
                scope.spawn(move || {
                    (0..9).for_each(|_| kernels.increase(&branch, buffer, 1).unwrap())
                });
            }
            Ok(())
        })
    })?;
    stream.replay(&graph)?;
    for buffer in &buffers {
        assert_eq!(stream.download(buffer)?, [9; LEN]);
    }
    Ok(())
}

on_both_drivers!(other_streams_run_and_are_waited_for_during_a_capture);
fn other_streams_run_and_are_waited_for_during_a_capture(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(LEN)?;
    let graph = stream.capture(|captured| {
        kernels.increase(captured, &mut values, 10)?;
        kernels.increase(&stream, &mut values, 1)?;
        assert_eq!(stream.download(&values)?, [1; LEN]);
        Ok(())
    })?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&values)?, [11; LEN]);
    Ok(())
}

on_both_drivers!(an_update_changes_arguments_in_place_and_shapes_anew);
fn an_update_changes_arguments_in_place_and_shapes_anew(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (mut a, mut b) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(2 * LEN)?);
    let instantiations = || gpu.sim.as_ref().map(|sim| sim.calls_to("cuGraphInstantiateWithFlags"));
    let mut graph = stream.capture(|s| kernels.increase(s, &mut a, 1))?;
    kernels.delay(&stream, LATE)?;
    stream.replay(&graph)?;

    graph.update(|s| kernels.increase(s, &mut b, 5))?;
    assert!(matches!(instantiations(), None | Some(1)));
    // compute-sanitizer crashes if the old graph is destroyed beside the next replay.
    assert!(gpu.sim.as_ref().is_none_or(|sim| sim.calls_to("cuGraphDestroy") == 1));
    assert!(!a.resource().is_in_graph() && b.resource().is_in_graph());
    stream.replay(&graph)?;

    graph.update(|s| (0..2).try_for_each(|_| kernels.increase(s, &mut b, 10)))?;
    assert!(matches!(instantiations(), None | Some(2)));
    stream.replay(&graph)?;

    assert!(graph.update(Stream::synchronize).is_err());
    stream.replay(&graph)?;
    assert_eq!((stream.download(&a)?, stream.download(&b)?), (vec![1; LEN], vec![45; 2 * LEN]));
    Ok(())
}
