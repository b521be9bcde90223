//! Pools during and after graph captures.

use std::{ptr, thread};

use custrata_driver::sys::CUstreamCaptureMode;
use custrata_driver::{ErrorKind, Result, Stream, Temporaries};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_testkit::{Gpu, KIB, LATE, MIB, on_both_drivers};

const PATTERN: u8 = 0xa5;

fn holds_only(
    stream: &Stream,
    buffer: &custrata_driver::DeviceBuffer<u8>,
    value: u8,
) -> Result<bool> {
    Ok(stream.download(buffer)? == vec![value; buffer.len()])
}

on_both_drivers!(a_buffer_dropped_after_its_graph_leaves_the_pool_usable);
fn a_buffer_dropped_after_its_graph_leaves_the_pool_usable(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (stream, other) = (pool.new_stream()?, pool.new_stream()?);
    let mut long_lived = stream.zeros::<u8>(MIB)?;
    drop(stream.capture(|stream| stream.fork()?.fill(&mut long_lived, 1))?);
    drop(long_lived);
    assert_eq!(pool.stats().live_blocks, 0);
    assert!(holds_only(&other, &other.zeros(4 * KIB)?, 0)?);
    Ok(())
}

on_both_drivers!(a_graphs_temporary_is_not_handed_out_until_the_graph_goes);
fn a_graphs_temporary_is_not_handed_out_until_the_graph_goes(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let graph = stream.capture(|stream| stream.zeros::<u8>(MIB).map(drop))?;
    let mut later = stream.alloc::<u8>(MIB)?;
    stream.fill(&mut later, PATTERN)?;
    (0..10).try_for_each(|_| stream.replay(&graph))?;
    assert!(holds_only(&stream, &later, PATTERN)?);
    assert_eq!(pool.stats().requested_bytes, 2 * MIB);
    drop(graph);
    assert_eq!(pool.stats().requested_bytes, MIB);
    Ok(())
}

on_both_drivers!(a_dropped_graphs_memory_is_reused_only_behind_its_replays);
fn a_dropped_graphs_memory_is_reused_only_behind_its_replays(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) =
        (gpu.kernels()?, DevicePool::builder(&gpu.context).limit(2 * MIB).build()?);
    let (stream, other) = (pool.new_stream()?, pool.new_stream()?);
    let graph = stream.capture(|stream| {
        kernels.delay(stream, LATE)?;
        stream.zeros::<u8>(2 * MIB).map(drop)
    })?;
    other.replay(&graph)?;
    drop(graph);
    let mut later = stream.alloc::<u8>(2 * MIB)?;
    stream.fill(&mut later, PATTERN)?;
    other.synchronize()?;
    assert!(holds_only(&stream, &later, PATTERN)?);
    Ok(())
}

on_both_drivers!(a_replay_waits_for_the_last_user_of_a_block_taken_in_the_capture);
fn a_replay_waits_for_the_last_user_of_a_block_taken_in_the_capture(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, DevicePool::new(&gpu.context)?);
    let (stream, other) = (pool.new_stream()?, pool.new_stream()?);
    let (mut old, mut copy) = (stream.alloc::<u8>(MIB)?, stream.alloc::<u8>(MIB)?);
    let address = old.address();
    stream.fill(&mut old, PATTERN)?;
    kernels.delay(&stream, LATE)?;
    stream.copy(&old, &mut copy)?;
    other.replay(&stream.capture(|stream| {
        drop(old);
        assert_eq!(stream.zeros::<u8>(MIB)?.address(), address);
        Ok(())
    })?)?;
    other.synchronize()?;
    assert!(holds_only(&stream, &copy, PATTERN)?);
    Ok(())
}

on_both_drivers!(pools_free_search_and_trim_during_a_capture);
fn pools_free_search_and_trim_during_a_capture(gpu: &Gpu) -> Result<()> {
    let (pool, pinned) = (DevicePool::new(&gpu.context)?, PinnedPool::new(&gpu.context)?);
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    let (older, mut result) = (a.zeros::<u8>(8 * MIB)?, pinned.alloc::<u8>(KIB)?);
    let mut read_here = a.alloc::<u8>(8 * MIB)?;
    a.fill(&mut read_here.slice_mut(..1)?, PATTERN)?;
    let graph = a.capture(|captured| {
        let mut temporary = captured.alloc::<u8>(KIB)?;
        captured.fill(&mut temporary, PATTERN)?;
        captured.copy(&read_here.slice(..1)?, &mut temporary.slice_mut(..1)?)?;
        drop((older, read_here, pinned.alloc::<u8>(8 * MIB)?));
        drop(b.zeros::<u8>(8 * MIB)?);
        pool.trim();
        pinned.trim();
        assert_eq!(pool.attach(captured).unwrap_err().kind(), ErrorKind::NotAllowed);
        captured.copy(&temporary, &mut result)
    })?;
    a.replay(&graph)?;
    assert_eq!(*result.read()?, [PATTERN; KIB]);
    Ok(())
}

on_both_drivers!(isolated the_pool_does_not_harm_another_librarys_capture);
fn the_pool_does_not_harm_another_librarys_capture(gpu: &Gpu) -> Result<()> {
    let (driver, _current) = (gpu.driver(), gpu.context.make_current()?);
    for mode in [
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
    ] {
        let pool = DevicePool::new(&gpu.context)?;
        let (a, b) = (pool.new_stream()?, pool.new_stream()?);
        let (raw, mut graph) = (a.share_raw()?, ptr::null_mut());
        let older = a.zeros::<u8>(8 * MIB)?;
        // SAFETY: the stream is alive.
        unsafe { driver.cuStreamBeginCapture(raw, mode) }?;
        drop(older);
        let here = b.zeros::<u8>(8 * MIB)?;
        let there = thread::scope(|s| s.spawn(|| b.zeros::<u8>(8 * MIB)).join().unwrap())?;
        // SAFETY: the stream is alive, and the graph is ours.
        unsafe {
            driver.cuStreamEndCapture(raw, &raw mut graph)?;
            driver.cuGraphDestroy(graph)?;
        }
        assert!(holds_only(&b, &here, 0)? && holds_only(&b, &there, 0)?);
    }
    Ok(())
}

on_both_drivers!(graphs_that_share_temporaries_fit_a_pool_that_holds_one);
fn graphs_that_share_temporaries_fit_a_pool_that_holds_one(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).limit(4 * MIB).build()?;
    let stream = pool.new_stream()?;
    let layers = |stream: &Stream| (0..3).try_for_each(|_| stream.zeros::<u8>(3 * MIB).map(drop));
    assert_eq!(stream.capture(layers).unwrap_err().kind(), ErrorKind::OutOfMemory);
    let temporaries = Temporaries::new(&stream);
    let graphs = [temporaries.capture(layers)?, temporaries.capture(layers)?];
    graphs.iter().try_for_each(|graph| stream.replay(graph))?;
    assert_eq!(pool.stats().requested_bytes, 3 * MIB);
    drop((temporaries, graphs));
    assert_eq!(pool.stats().requested_bytes, 0);
    Ok(())
}
