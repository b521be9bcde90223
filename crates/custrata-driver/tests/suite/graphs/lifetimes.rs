//! What a graph keeps alive, and what may be dropped when.

use std::sync::mpsc;

use custrata_driver::sys::CUresult;
use custrata_driver::{ErrorKind, Result, Temporaries};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, LATE, on_both_drivers, simulate};

use super::{LEN, kind_of};

on_both_drivers!(a_graph_keeps_its_buffers_and_modules_alive);
fn a_graph_keeps_its_buffers_and_modules_alive(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (input, mut result) = (stream.upload(&[4_u32; LEN])?, stream.alloc::<u32>(LEN)?);
    let graph = stream.capture(|stream| {
        let mut temporary = stream.zeros::<u32>(LEN)?;
        kernels.increase(stream, &mut temporary, 3)?;
        kernels.add(stream, &input, &temporary, &mut result)
    })?;
    drop((kernels, input));
    gpu.device().wait_for_cleanup();
    if let Some(sim) = &gpu.sim {
        assert_eq!((sim.calls_to("cuModuleUnload"), sim.calls_to("cuMemFree")), (0, 0));
    }
    stream.replay(&graph)?;
    assert_eq!(stream.download(&result)?, [7; LEN]);
    Ok(())
}

on_both_drivers!(a_graph_dropped_with_replays_pending_still_runs_them);
fn a_graph_dropped_with_replays_pending_still_runs_them(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (input, mut result) = (stream.upload(&[4_u32; LEN])?, stream.alloc::<u32>(LEN)?);
    let graph = stream.capture(|stream| stream.copy(&input, &mut result))?;
    kernels.delay(&stream, LATE)?;
    stream.replay(&graph)?;
    drop((graph, input));
    gpu.device().wait_for_cleanup();
    assert_eq!(stream.download(&result)?, [4; LEN]);
    Ok(())
}

on_both_drivers!(a_buffer_outlives_its_graph_without_a_captured_event);
fn a_buffer_outlives_its_graph_without_a_captured_event(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let mut values = stream.zeros::<u32>(LEN)?;
    drop(stream.capture(|stream| stream.fork()?.fill(&mut values, 1))?);
    drop(values);
    gpu.device().wait_for_cleanup();
    assert_eq!(stream.download(&stream.zeros::<u8>(4 * KIB)?)?, [0; 4 * KIB]);
    Ok(())
}

on_both_drivers!(graphs_buffers_and_modules_are_dropped_during_a_capture);
fn graphs_buffers_and_modules_are_dropped_during_a_capture(gpu: &Gpu) -> Result<()> {
    let (kernels, spare_module, stream) = (gpu.kernels()?, gpu.kernels()?, gpu.stream()?);
    let (mut values, mut spare) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let pinned = gpu.context.alloc_pinned::<u32>(LEN)?;
    let first = stream.capture(|stream| spare_module.increase(stream, &mut spare, 1))?;
    stream.replay(&first)?;
    let unloads = || gpu.sim.as_ref().map(|sim| sim.calls_to("cuModuleUnload"));
    let second = stream.capture(|stream| {
        kernels.increase(stream, &mut values, 1)?;
        drop((first, pinned, spare, spare_module));
        gpu.device().wait_for_cleanup();
        assert!(unloads().is_none_or(|count| count == 0), "unloading waits for the capture's end");
        kernels.increase(stream, &mut values, 2)
    })?;
    gpu.device().wait_for_cleanup();
    assert!(unloads().is_none_or(|count| count == 1));
    stream.replay(&second)?;
    assert_eq!(stream.download(&values)?, [3; LEN]);
    Ok(())
}

on_both_drivers!(a_graph_is_dropped_in_a_host_function);
fn a_graph_is_dropped_in_a_host_function(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let graph = Temporaries::new(&stream).capture(|s| s.zeros::<u32>(LEN).map(drop))?;
    stream.replay(&graph)?;
    let (inner, (sender, outcome)) = (stream.clone(), mpsc::channel());
    stream.host_function(move || _ = sender.send(inner.replay(&graph)))?;
    assert_eq!(kind_of(outcome.recv().unwrap()), ErrorKind::NotAllowed);
    stream.synchronize()
}

on_both_drivers!(an_owner_hears_of_writes_and_of_the_last_graph_letting_go);
fn an_owner_hears_of_writes_and_of_the_last_graph_letting_go(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut a, mut b) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    assert!(!a.resource().when_out_of_graphs(|| unreachable!()));
    let writer = stream.capture(|stream| stream.fill(&mut a, 1))?;
    let reader = stream.capture(|stream| stream.copy(&a, &mut b))?;
    let (sender, heard) = mpsc::channel();
    assert!(a.resource().when_out_of_graphs(move || _ = sender.send(())));
    [&writer, &reader, &reader].into_iter().try_for_each(|graph| stream.replay(graph))?;
    assert_eq!((a.resource().writing_replays(), b.resource().writing_replays()), (1, 2));
    drop(writer);
    assert!(heard.try_recv().is_err() && a.resource().is_in_graph());
    drop(reader);
    assert!(heard.try_recv().is_ok() && !a.resource().is_in_graph());
    Ok(())
}

#[test]
fn a_failure_of_any_driver_call_leaks_nothing_and_spoils_no_later_graph() {
    let mut is_within_the_work = true;
    for skip in 0.. {
        simulate(Simulator::builder(), |gpu| {
            let (stream, sim) = (gpu.stream()?, gpu.sim.as_ref().unwrap());
            let (mut a, mut b) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
            let mut work = || {
                let mut graph = stream.capture(|stream| stream.fill(&mut a, 1))?;
                graph.update(|stream| {
                    stream.fork()?.fill(&mut a, 2)?;
                    stream.copy(&a, &mut b)
                })?;
                stream.replay(&graph)
            };
            sim.fail_call(skip, CUresult::CUDA_ERROR_UNKNOWN);
            _ = work();
            is_within_the_work = sim.cancel_failures() == 0;
            work()?;
            assert_eq!(stream.download(&b)?, [2; LEN]);
            gpu.context.synchronize()
        });
        if !is_within_the_work {
            return assert!(skip > 10);
        }
    }
}
