//! Hits, figures, alignment, threads and peers.

use std::thread;

use custrata_driver::{ErrorKind, Result};
use custrata_pool::DevicePool;
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, MIB, on_both_drivers, simulate};

use super::{WORDS, address, checkerboard, filled, holds, limited};

on_both_drivers!(a_freed_block_is_used_again_with_no_driver_call);
fn a_freed_block_is_used_again_with_no_driver_call(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let first = address(&filled(&stream, 1000, 1)?);
    let calls = || (pool.stats().driver_calls, gpu.sim.as_ref().map(Simulator::calls));
    let before = calls();
    for _ in 0..100 {
        assert_eq!(address(&stream.alloc::<u32>(1000)?), first);
    }
    assert_eq!(calls(), before);
    Ok(())
}

on_both_drivers!(the_figures_follow_the_blocks);
fn the_figures_follow_the_blocks(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    assert_eq!(pool.stats(), Default::default());
    let (small, large) = (a.alloc::<u8>(100)?, a.alloc::<u8>(3 * MIB)?);
    let stats = pool.stats();
    assert_eq!((stats.requested_bytes, stats.live_blocks), (3 * MIB + 100, 2));
    assert_eq!((stats.reserved_bytes, stats.largest_free_bytes), (4 * MIB, MIB - 256));

    // The peak is that of the sum, not the sum of each stream's.
    drop(large);
    let other = b.alloc::<u8>(2 * MIB)?;
    assert_eq!(pool.stats().peak_requested_bytes, 3 * MIB + 100);
    let last = a.alloc::<u8>(MIB + 1)?;
    drop((small, other, last));
    let stats = pool.stats();
    assert_eq!((stats.requested_bytes, stats.peak_requested_bytes), (0, 3 * MIB + 101));
    assert_eq!((stats.cached_bytes, stats.largest_free_bytes), (4 * MIB, 4 * MIB));

    assert_eq!(pool.trim(), 4 * MIB);
    assert_eq!((pool.stats().reserved_bytes, pool.stats().peak_reserved_bytes), (0, 4 * MIB));
    Ok(())
}

on_both_drivers!(blocks_are_aligned_as_asked);
fn blocks_are_aligned_as_asked(gpu: &Gpu) -> Result<()> {
    for virtual_memory in [true, false] {
        let pool = DevicePool::builder(&gpu.context).virtual_memory(virtual_memory).build()?;
        let (stream, mut kept) = (gpu.stream()?, Vec::new());
        for alignment in [1, 512, 64 * KIB, 2 * MIB, 4 * KIB] {
            let aligned = pool.aligned(alignment)?.attach(&stream)?;
            for len in [1, 300 * KIB, 3] {
                let buffer = aligned.zeros::<u8>(len)?;
                assert!(address(&buffer).is_multiple_of(alignment.max(256) as u64));
                kept.push(buffer);
            }
        }
        for bad in [0, 768, 4 * MIB] {
            assert_eq!(pool.aligned(bad).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
    Ok(())
}

on_both_drivers!(a_new_thread_can_launch_on_a_block_that_needed_no_driver_call);
fn a_new_thread_can_launch_on_a_block_that_needed_no_driver_call(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, DevicePool::new(&gpu.context)?);
    let stream = pool.new_stream()?;
    drop(filled(&stream, 1024, 1)?);
    let calls = pool.stats().driver_calls;
    let worker = move || {
        let mut values = stream.alloc::<u32>(1024)?;
        assert_eq!(pool.stats().driver_calls, calls);
        stream.fill(&mut values, 4)?;
        kernels.increase(&stream, &mut values, 3)?;
        holds(&stream, &values, 7)
    };
    assert!(thread::spawn(worker).join().unwrap()?);
    Ok(())
}

on_both_drivers!(buffers_keep_their_pool_alive);
fn buffers_keep_their_pool_alive(gpu: &Gpu) -> Result<()> {
    let values = filled(&DevicePool::new(&gpu.context)?.new_stream()?, 64, 9)?;
    assert!(holds(&gpu.stream()?, &values, 9)?);
    Ok(())
}

on_both_drivers!(short_lived_streams_share_one_page);
fn short_lived_streams_share_one_page(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    for round in 0..50 {
        let stream = pool.new_stream()?;
        assert!(holds(&stream, &filled(&stream, 64, round)?, round)?);
    }
    assert_eq!(pool.stats().peak_reserved_bytes, 2 * MIB);
    Ok(())
}

on_both_drivers!(each_pool_allocates_on_its_own_device);
fn each_pool_allocates_on_its_own_device(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let pools = [DevicePool::new(&gpu.context)?, DevicePool::new(&second)?];
    let (near, far) = (pools[0].new_stream()?, pools[1].new_stream()?);
    let (small, large) = (filled(&near, 64, 1)?, filled(&far, 3 * WORDS, 2)?);
    assert!(holds(&near, &small, 1)? && holds(&far, &large, 2)?);
    if let Some(sim) = &gpu.sim {
        assert_eq!([sim.used_memory(0), sim.used_memory(1)], [2 * MIB, 4 * MIB]);
    }
    assert_eq!(pools[0].attach(&far).unwrap_err().kind(), ErrorKind::ContextMismatch);
    Ok(())
}

on_both_drivers!(an_allowed_peer_reaches_present_and_future_memory);
fn an_allowed_peer_reaches_present_and_future_memory(gpu: &Gpu) -> Result<()> {
    let Some(peer) = gpu.second_context()? else { return Ok(()) };
    let (kernels, theirs) = (custrata_testkit::Kernels::load(&peer)?, peer.new_stream()?);
    let plain = DevicePool::builder(&gpu.context).virtual_memory(false).build()?;
    for pool in [limited(gpu, 12)?, plain] {
        let ours = pool.new_stream()?;
        let mut buffers = checkerboard(&ours)?;
        buffers.push(filled(&ours, 6 * WORDS, 1)?);
        let refused = kernels.increase(&theirs, &mut buffers[0], 1);
        for refusal in [refused.unwrap_err(), pool.attach(&theirs).unwrap_err()] {
            assert_eq!(refusal.kind(), ErrorKind::ContextMismatch);
            assert!(refusal.to_string().contains("`DevicePool::allow_peer`"), "{refusal}");
        }
        pool.allow_peer(&peer)?;
        pool.set_limit(None);
        buffers.push(filled(&ours, 2 * WORDS, 1)?);
        for buffer in &mut buffers {
            let last = buffer.len() - 8..buffer.len();
            kernels.increase(&theirs, &mut buffer.slice_mut(last.clone())?, 1)?;
            assert_eq!(ours.download(&buffer.slice(last)?)?, [2; 8]);
        }
    }
    Ok(())
}

#[test]
fn a_device_without_virtual_memory_gets_a_pool_of_plain_allocations() {
    simulate(Simulator::builder().attribute(102, 0), |gpu| {
        let pool = DevicePool::new(&gpu.context)?;
        let stream = pool.new_stream()?;
        let buffers: Result<Vec<_>> = (0..100).map(|i| filled(&stream, 1000, i)).collect();
        assert!(holds(&stream, &buffers?[42], 42)?);
        assert_eq!(gpu.sim.as_ref().unwrap().calls_to("cuMemAlloc"), 1);
        Ok(())
    });
}
