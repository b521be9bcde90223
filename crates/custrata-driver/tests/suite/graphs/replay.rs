//! A replay is ordered against every other use of its buffers.

use std::thread;

use custrata_driver::{ErrorKind, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers, simulate};

use super::{LEN, kind_of};

on_both_drivers!(a_replay_waits_for_earlier_uses_and_later_ones_wait_for_it);
fn a_replay_waits_for_earlier_uses_and_later_ones_wait_for_it(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, other) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let (mut input, mut output) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let graph = stream.capture(|stream| {
        kernels.delay(stream, LATE)?;
        stream.copy(&input, &mut output)
    })?;
    kernels.delay(&other, 2 * LATE)?;
    other.fill(&mut input, 1)?;
    stream.replay(&graph)?;
    other.fill(&mut input, 2)?;
    assert_eq!(gpu.stream()?.download(&output)?, [1; LEN]);
    Ok(())
}

on_both_drivers!(a_replay_is_refused_while_the_host_has_a_view);
fn a_replay_is_refused_while_the_host_has_a_view(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut from, mut to) = (gpu.context.alloc_pinned(LEN)?, gpu.context.alloc_pinned(LEN)?);
    let graph = stream.capture(|stream| stream.copy::<u32>(&from, &mut to))?;
    let mut writing = from.write()?;
    assert_eq!(kind_of(stream.replay(&graph)), ErrorKind::Busy);
    writing.fill(3);
    drop(writing);
    let reading = to.read()?;
    assert_eq!(kind_of(stream.replay(&graph)), ErrorKind::Busy);
    assert_eq!(*reading, [0; LEN]);
    drop(reading);
    stream.replay(&graph)?;
    assert_eq!(*to.read()?, [3; LEN]);
    Ok(())
}

on_both_drivers!(views_opened_between_another_threads_replays_never_change);
fn views_opened_between_another_threads_replays_never_change(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut counter = gpu.context.alloc_pinned::<u32>(1)?;
    let graph =
        stream.capture(|s| (0..20).try_for_each(|_| kernels.increase(s, &mut counter, 1)))?;
    thread::scope(|scope| {
        let replayer = scope.spawn(|| {
            for _ in 0..50 {
                while let Err(error) = stream.replay(&graph) {
                    assert_eq!(error.kind(), ErrorKind::Busy);
                    thread::yield_now();
                }
            }
        });
        while !replayer.is_finished() {
            let view = counter.read()?;
            let before = view[0];
            stream.synchronize()?;
            assert_eq!(std::hint::black_box(&view)[0], before);
            drop(view);
            thread::yield_now();
        }
        assert_eq!(*counter.read()?, [1000]);
        Ok(())
    })
}

/// Only the simulator's queue is known to block at one exact submission.
#[test]
fn a_view_opened_during_a_replays_submission_waits_for_that_replay() {
    /// What fills the queue behind a stall.
    const ROOM: usize = 1020;
    simulate(Simulator::builder(), |gpu| {
        let (stream, sim) = (gpu.stream()?, gpu.sim.as_ref().unwrap());
        let (mut filler, mut result) = (stream.alloc::<u8>(1)?, gpu.context.alloc_pinned(1)?);
        let graph = stream.capture(|stream| stream.fill(&mut result, 1_u32))?;
        let stall = Stall::new(&stream)?;
        (0..ROOM).try_for_each(|_| stream.fill(&mut filler, 0))?;
        thread::scope(|scope| {
            let replayer = scope.spawn(|| stream.replay(&graph).unwrap());
            while sim.calls_to("cuGraphLaunch") == 0 {
                thread::yield_now();
            }
            scope.spawn(move || {
                thread::sleep(LATE);
                assert!(!replayer.is_finished(), "the replay was to block on the full queue");
                drop(stall);
            });
            assert_eq!(*result.read()?, [1]);
            Ok(())
        })
    });
}

on_both_drivers!(replays_from_several_threads_are_ordered);
fn replays_from_several_threads_are_ordered(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(LEN)?;
    let ones = stream.capture(|stream| kernels.increase(stream, &mut values, 1))?;
    let tens = stream.capture(|stream| kernels.increase(stream, &mut values, 10))?;
    thread::scope(|scope| {
        for graph in [&ones, &ones, &tens, &tens] {
            let own = gpu.stream().unwrap();
            scope.spawn(move || (0..50).for_each(|_| own.replay(graph).unwrap()));
        }
    });
    assert_eq!(stream.download(&values)?, [1100; LEN]);
    Ok(())
}

on_both_drivers!(a_graph_replays_only_in_its_own_context);
fn a_graph_replays_only_in_its_own_context(gpu: &Gpu) -> Result<()> {
    let Some(other) = gpu.second_context()? else { return Ok(()) };
    let graph = gpu.stream()?.capture(|_| Ok(()))?;
    assert_eq!(kind_of(other.new_stream()?.replay(&graph)), ErrorKind::ContextMismatch);
    Ok(())
}
