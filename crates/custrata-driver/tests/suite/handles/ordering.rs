//! Work on several streams is ordered by the buffers that it uses.

use std::thread;

use custrata_driver::{EventFlags, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers, simulate};

const LEN: usize = 1 << 14;

on_both_drivers!(a_read_waits_for_a_write_on_another_stream);
fn a_read_waits_for_a_write_on_another_stream(gpu: &Gpu) -> Result<()> {
    let (kernels, writer, reader) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let mut values = writer.zeros::<u32>(LEN)?;
    kernels.delay(&writer, LATE)?;
    kernels.increase(&writer, &mut values, 7)?;
    assert_eq!(reader.download(&values)?, [7; LEN]);
    Ok(())
}

on_both_drivers!(a_write_waits_for_readers_on_every_stream);
fn a_write_waits_for_readers_on_every_stream(gpu: &Gpu) -> Result<()> {
    let (kernels, writer) = (gpu.kernels()?, gpu.stream()?);
    let mut source = writer.upload(&[1_u32; LEN])?;
    let mut copies = Vec::new();
    for _ in 0..3 {
        let reader = gpu.stream()?;
        let mut copy = reader.alloc::<u32>(LEN)?;
        kernels.delay(&reader, LATE)?;
        reader.copy(&source, &mut copy)?;
        copies.push(copy);
    }
    writer.fill(&mut source, 2)?;
    assert_eq!(writer.download(&source)?, [2; LEN]);
    for copy in &copies {
        assert_eq!(writer.download(copy)?, [1; LEN]);
    }
    Ok(())
}

on_both_drivers!(writes_pass_round_a_ring_of_streams);
fn writes_pass_round_a_ring_of_streams(gpu: &Gpu) -> Result<()> {
    let (kernels, streams) = (gpu.kernels()?, [gpu.stream()?, gpu.stream()?, gpu.stream()?]);
    let mut values = streams[0].zeros::<u32>(256)?;
    for stream in streams.iter().cycle().take(300) {
        kernels.increase(stream, &mut values, 1)?;
    }
    assert_eq!(streams[1].download(&values)?, [300; 256]);
    Ok(())
}

on_both_drivers!(readers_do_not_wait_for_each_other);
fn readers_do_not_wait_for_each_other(gpu: &Gpu) -> Result<()> {
    let (slow, quick) = (gpu.stream()?, gpu.stream()?);
    let source = quick.upload(&[3_u32; 16])?;
    let (mut late, mut soon) = (slow.alloc::<u32>(16)?, gpu.context.alloc_pinned::<u32>(16)?);
    let stall = Stall::new(&slow)?;
    slow.copy(&source, &mut late)?;
    quick.copy(&source, &mut soon)?;
    assert_eq!(*soon.read()?, [3; 16]);
    assert!(!slow.is_idle()?);
    drop(stall);
    Ok(())
}

on_both_drivers!(halves_written_by_two_threads_are_both_waited_for);
fn halves_written_by_two_threads_are_both_waited_for(gpu: &Gpu) -> Result<()> {
    let (kernels, main) = (gpu.kernels()?, gpu.stream()?);
    let mut values = main.zeros::<u32>(128)?;
    let (left, right) = values.split_at_mut(64)?;
    thread::scope(|scope| {
        let workers = [left, right].map(|mut half| {
            let kernels = &kernels;
            scope.spawn(move || {
                let stream = gpu.stream()?;
                (0..200).try_for_each(|_| kernels.increase(&stream, &mut half, 1))
            })
        });
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })?;
    assert_eq!(main.download(&values)?, [200; 128]);
    Ok(())
}

on_both_drivers!(the_host_waits_for_copies_of_a_pinned_buffer);
fn the_host_waits_for_copies_of_a_pinned_buffer(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (mut pinned, mut device) = (gpu.context.alloc_pinned::<u32>(LEN)?, stream.alloc(LEN)?);
    pinned.write()?.fill(1);
    kernels.delay(&stream, LATE)?;
    stream.copy(&pinned, &mut device)?;
    pinned.write()?.fill(2);
    kernels.delay(&stream, LATE)?;
    stream.copy(&device, &mut pinned)?;
    assert_eq!(*pinned.read()?, [1; LEN]);
    Ok(())
}

on_both_drivers!(foreign_work_is_ordered_by_the_buffers_that_it_names);
fn foreign_work_is_ordered_by_the_buffers_that_it_names(gpu: &Gpu) -> Result<()> {
    let (kernels, ours, theirs) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let mut values = ours.alloc::<u32>(LEN)?;
    kernels.delay(&ours, LATE)?;
    ours.fill(&mut values, 1)?;
    let address = values.address();
    // SAFETY: the buffer has `LEN` words, and is named.
    theirs.with_raw(&mut values, |raw| unsafe {
        gpu.driver().cuMemsetD32Async(address, 9, LEN, raw)
    })??;
    assert_eq!(ours.download(&values)?, [9; LEN]);
    Ok(())
}

on_both_drivers!(checkpoints_and_events_hold_a_stream_back);
fn checkpoints_and_events_hold_a_stream_back(gpu: &Gpu) -> Result<()> {
    let (first, second, third) = (gpu.stream()?, gpu.stream()?, gpu.stream()?);
    let event = gpu.context.new_event(EventFlags::DISABLE_TIMING)?;
    let before = first.checkpoint()?;
    let stall = Stall::new(&first)?;
    second.wait_for(&first.checkpoint()?)?;
    second.record(&event)?;
    third.wait_for_event(&event)?;
    let after = third.checkpoint()?;
    before.synchronize()?;
    thread::sleep(LATE);
    for _ in 0..20 {
        assert!(!after.is_done()? && !event.is_done()?);
    }
    drop(stall);
    after.synchronize()?;
    assert!(event.is_done()?);
    Ok(())
}

#[test]
fn one_stream_needs_no_events_and_two_recycle_theirs() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, kernels) = (gpu.sim.as_ref().unwrap(), gpu.kernels()?);
        let streams = [gpu.stream()?, gpu.stream()?];
        let mut values = streams[0].zeros::<u32>(4)?;
        (0..100).try_for_each(|_| kernels.increase(&streams[0], &mut values, 1))?;
        assert_eq!(sim.calls_to("cuEventRecord") + sim.calls_to("cuStreamWaitEvent"), 0);

        for stream in streams.iter().cycle().take(4000) {
            kernels.increase(stream, &mut values, 1)?;
        }
        assert_eq!(sim.calls_to("cuStreamWaitEvent"), 3999);
        assert!(sim.calls_to("cuEventCreate") < 1000, "{}", sim.calls_to("cuEventCreate"));
        Ok(())
    });
}
