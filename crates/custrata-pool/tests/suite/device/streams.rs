//! Many streams in one pool: what they share, what they keep, and what a miss asks of the driver.

use custrata_driver::Result;
use custrata_pool::{DevicePool, RawAllocator};
use custrata_sim::Simulator;
use custrata_testkit::traces::{RECORDED, Trace};
use custrata_testkit::{Gpu, MIB, Stall, on_both_drivers, simulate};

use super::{WORDS, filled, limited, replay};

fn allocators(gpu: &Gpu, pool: &DevicePool, count: usize) -> Result<Vec<RawAllocator>> {
    (0..count).map(|_| pool.raw_allocator(&gpu.stream()?)).collect()
}

/// Checks the third pass of a trace: the pool's size, and its driver calls for 1,000 events.
fn check(trace: &Trace, streams: usize, most_reserved: f64, most_calls: usize) {
    simulate(Simulator::builder(), |gpu| {
        let (sim, pool) = (gpu.sim.as_ref().unwrap(), DevicePool::new(&gpu.context)?);
        let allocators = allocators(gpu, &pool, streams)?;
        let asked = || sim.calls_to("cuStreamQuery") + sim.calls_to("cuMemCreate");
        (0..2).try_for_each(|_| replay(trace, &allocators).map(drop))?;
        let before = asked();
        replay(trace, &allocators)?;
        let calls = (asked() - before) as usize * 1000 / trace.events.len();
        assert!(calls <= most_calls, "{calls} calls in 1,000 events on {streams} streams");
        let stats = pool.stats();
        assert_eq!(stats.peak_requested_bytes, trace.peak_live());
        let ratio = stats.peak_reserved_bytes as f64 / stats.peak_requested_bytes as f64;
        assert!(ratio <= most_reserved, "{ratio} times the live bytes on {streams} streams");
        Ok(())
    });
}

#[test]
fn streams_with_random_blocks_seldom_take_from_each_other() {
    for (streams, most_reserved) in [(4, 1.3), (16, 1.65), (64, 1.7)] {
        check(&Trace::random(streams), streams, most_reserved, 25);
    }
}

#[test]
fn streams_that_each_train_a_model_seldom_take_from_each_other() {
    let resnet = Trace::parse(RECORDED[2].1);
    for (streams, most_reserved) in [(4, 1.08), (16, 1.15)] {
        check(&resnet.interleaved(streams), streams, most_reserved, 5);
    }
}

#[test]
fn many_streams_with_random_blocks_fit_a_limit_of_half_above_their_peak() {
    for streams in [16, 64] {
        simulate(Simulator::builder(), |gpu| {
            let trace = Trace::random(streams);
            let pool =
                DevicePool::builder(&gpu.context).limit(trace.peak_live() * 3 / 2).build()?;
            replay(&trace, &allocators(gpu, &pool, streams)?).map(drop)
        });
    }
}

on_both_drivers!(streams_that_take_turns_at_a_large_block_share_it);
fn streams_that_take_turns_at_a_large_block_share_it(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let streams = (0..16).map(|_| pool.new_stream()).collect::<Result<Vec<_>>>()?;
    for stream in streams.iter().cycle().take(64) {
        stream.fill(&mut stream.alloc::<u32>(64 * WORDS)?.slice_mut(..16)?, 1)?;
        stream.synchronize()?;
    }
    assert_eq!(pool.stats().peak_reserved_bytes, 64 * MIB);
    Ok(())
}

on_both_drivers!(asking_about_another_stream_is_not_a_call_for_memory);
fn asking_about_another_stream_is_not_a_call_for_memory(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    drop(filled(&pool.new_stream()?, 2 * WORDS, 1)?);
    gpu.context.synchronize()?;
    let calls = pool.stats().driver_calls;
    let _taken = pool.new_stream()?.alloc::<u8>(2 * MIB)?;
    assert_eq!(pool.stats().driver_calls, calls);
    Ok(())
}

on_both_drivers!(a_miss_in_a_full_pool_asks_about_few_of_many_busy_streams);
fn a_miss_in_a_full_pool_asks_about_few_of_many_busy_streams(gpu: &Gpu) -> Result<()> {
    let (pool, leader) = (limited(gpu, 32 * 64)?, gpu.stream()?);
    let streams = (0..32).map(|_| pool.new_stream()).collect::<Result<Vec<_>>>()?;
    let blocks = streams.iter().map(|stream| stream.alloc::<u32>(64 * WORDS));
    let (blocks, thief) = (blocks.collect::<Result<Vec<_>>>()?, pool.new_stream()?);
    let stall = Stall::new(&leader)?;
    for (stream, mut block) in streams.iter().zip(blocks) {
        stream.wait_for(&leader.checkpoint()?)?;
        stream.fill(&mut block.slice_mut(..16)?, 1)?;
    }
    let asked = || gpu.sim.as_ref().map_or(0, |sim| sim.calls_to("cuStreamQuery"));
    let before = asked();
    let mut stolen = thief.alloc::<u32>(64 * WORDS)?;
    thief.fill(&mut stolen.slice_mut(..16)?, 2)?;
    assert!(asked() - before <= 4);
    drop(stall);
    gpu.context.synchronize()?;
    assert_eq!(thief.download(&stolen.slice(..16)?)?, [2; 16]);
    Ok(())
}

on_both_drivers!(a_peak_counts_nothing_that_a_long_running_stream_has_freed);
fn a_peak_counts_nothing_that_a_long_running_stream_has_freed(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (steady, other) = (pool.new_stream()?, pool.new_stream()?);
    (0..1000).try_for_each(|_| steady.alloc::<u8>(3000).map(drop))?;
    let _kept = other.alloc::<u8>(2000)?;
    assert_eq!(pool.stats().peak_requested_bytes, 3000);
    drop(steady.alloc::<u8>(1500)?);
    assert_eq!(pool.stats().peak_requested_bytes, 3500);
    Ok(())
}

#[test]
fn hundreds_of_streams_with_a_small_block_each_share_their_pages() {
    simulate(Simulator::builder(), |gpu| {
        let pool = limited(gpu, 64)?;
        let buffers = (0..400).map(|_| pool.new_stream()?.alloc::<u8>(MIB / 128));
        let _buffers = buffers.collect::<Result<Vec<_>>>()?;
        assert_eq!(pool.stats().peak_reserved_bytes, 4 * MIB);
        Ok(())
    });
}
