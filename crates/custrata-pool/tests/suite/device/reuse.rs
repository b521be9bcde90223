//! Memory is used again only behind the work that still uses it.

use std::sync::mpsc;

use custrata_driver::Result;
use custrata_pool::DevicePool;
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers};

use super::{WORDS, address, filled, holds, limited};

on_both_drivers!(a_block_that_another_stream_reads_is_reused_only_behind_it);
fn a_block_that_another_stream_reads_is_reused_only_behind_it(gpu: &Gpu) -> Result<()> {
    for (limit, is_reused) in [(None, false), (Some(16 * MIB), true)] {
        let pool = DevicePool::builder(&gpu.context).limit(limit).build()?;
        let (a, b) = (pool.new_stream()?, gpu.stream()?);
        let (first, mut seen) = (filled(&a, 4 * MIB, 1)?, b.alloc(1024)?);
        let (stall, place) = (Stall::new(&b)?, address(&first));
        b.copy(&first.slice(..1024)?, &mut seen)?;
        drop(first);
        let second = filled(&a, 4 * MIB, 2)?;
        assert_eq!(address(&second) == place, is_reused);
        drop(stall);
        assert!(holds(&b, &seen, 1)?);
    }
    Ok(())
}

on_both_drivers!(a_block_whose_other_stream_was_already_waited_for_is_reused_at_once);
fn a_block_whose_other_stream_was_already_waited_for_is_reused_at_once(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, DevicePool::new(&gpu.context)?);
    let (compute, loader) = (pool.new_stream()?, gpu.stream()?);
    let mut seen = loader.alloc(2 * WORDS)?;
    kernels.delay(&loader, LATE)?;
    for round in 0..5 {
        let mut batch = compute.alloc(2 * WORDS)?;
        loader.fill(&mut batch, round)?;
        compute.copy(&batch, &mut seen)?;
    }
    assert!(holds(&compute, &seen, 4)?);
    assert_eq!(pool.stats().peak_reserved_bytes, 2 * MIB);
    Ok(())
}

on_both_drivers!(a_new_stream_with_an_old_handle_waits_for_the_old_work);
fn a_new_stream_with_an_old_handle_waits_for_the_old_work(gpu: &Gpu) -> Result<()> {
    let (kernels, pool, observer) = (gpu.kernels()?, limited(gpu, 2)?, gpu.stream()?);
    let (old, mut seen) = (pool.new_stream()?, observer.alloc(2 * WORDS)?);
    let first = filled(&old, 2 * WORDS, 1)?;
    kernels.delay(&old, LATE)?;
    old.copy(&first, &mut seen)?;
    let handle = old.with_raw((), |raw| raw)?;
    drop((first, old));
    let new = pool.new_stream()?;
    assert_ne!(new.with_raw((), |raw| raw)?, handle, "the pending block keeps its stream");
    let second = filled(&new, 2 * WORDS, 2)?;
    assert!(holds(&new, &second, 2)? && holds(&observer, &seen, 1)?);

    // Another library destroys its stream whenever it likes, and then the handle does come round.
    let (mut raw, mut handles) = (std::ptr::null_mut(), Vec::new());
    let mut blocks = vec![second];
    let mut seen = [observer.alloc(4)?, observer.alloc(4)?];
    for (value, seen) in (3..).zip(&mut seen) {
        // SAFETY: the output is a live local, and the stream is destroyed after its handle.
        unsafe {
            gpu.context.call(|driver| driver.cuStreamCreate(&raw mut raw, 1))?;
            let theirs = pool.attach(&gpu.context.borrow_stream(raw)?)?;
            blocks.clear();
            blocks.push(filled(&theirs, 2 * WORDS, value)?);
            kernels.delay(&theirs, LATE)?;
            theirs.copy(&blocks[0].slice(..4)?, seen)?;
            drop(theirs);
            gpu.context.call(|driver| driver.cuStreamDestroy(raw))?;
        }
        handles.push(raw);
    }
    assert!(handles[0] == handles[1] || gpu.sim.is_none());
    assert!(holds(&observer, &seen[0], 3)? && holds(&observer, &seen[1], 4)?);
    Ok(())
}

on_both_drivers!(finished_blocks_of_other_streams_come_before_growth);
fn finished_blocks_of_other_streams_come_before_growth(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    drop(filled(&a, 4 * WORDS, 1)?);
    // Unlike the stream's own `synchronize`, this tells the pool nothing.
    gpu.context.synchronize()?;
    let _larger = b.alloc::<u32>(6 * WORDS)?;
    assert_eq!(pool.stats().reserved_bytes, 6 * MIB);
    Ok(())
}

on_both_drivers!(growth_comes_before_a_wait_for_another_stream);
fn growth_comes_before_a_wait_for_another_stream(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    let _stall = Stall::new(&a)?;
    drop(filled(&a, 2 * WORDS, 1)?);
    assert_eq!(pool.stats().pending_bytes, 2 * MIB);
    let free_of_a = b.alloc::<u32>(2 * WORDS)?;
    assert!(free_of_a.resource().conflicts(custrata_driver::plumbing::Access::Write).is_empty());
    assert_eq!(pool.stats().reserved_bytes, 4 * MIB);
    Ok(())
}

on_both_drivers!(a_block_allocated_on_one_stream_and_first_used_on_another_waits);
fn a_block_allocated_on_one_stream_and_first_used_on_another_waits(gpu: &Gpu) -> Result<()> {
    let (kernels, a, b) = (gpu.kernels()?, limited(gpu, 2)?.new_stream()?, gpu.stream()?);
    kernels.delay(&a, LATE)?;
    drop(filled(&a, 1024, 1)?);
    let mut again = a.alloc::<u32>(1024)?;
    b.fill(&mut again, 2)?;
    a.synchronize()?;
    assert!(holds(&b, &again, 2)?);
    Ok(())
}

on_both_drivers!(free_neighbours_merge_across_streams);
fn free_neighbours_merge_across_streams(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, limited(gpu, 64)?);
    let streams = [pool.new_stream()?, pool.new_stream()?];
    let mut blocks = Vec::new();
    for turn in 0..64 {
        blocks.push(streams[turn % 2].alloc::<u32>(WORDS)?);
    }
    let (start, calls) = (address(&blocks[0]), pool.stats().driver_calls);
    kernels.delay(&streams[0], LATE)?;
    for (turn, mut block) in blocks.into_iter().enumerate() {
        streams[turn % 2].fill(&mut block.slice_mut(..16)?, 1)?;
    }
    assert_eq!(pool.stats().largest_free_bytes, 64 * MIB);
    let mut large = streams[1].alloc::<u32>(48 * WORDS)?;
    assert_eq!(address(&large), start);
    assert_eq!(pool.stats().driver_calls, calls, "it took more than asking about the streams");
    streams[1].fill(&mut large.slice_mut(..16)?, 2)?;
    streams[0].synchronize()?;
    assert_eq!(streams[1].download(&large.slice(..16)?)?, [2; 16]);
    Ok(())
}

on_both_drivers!(a_pool_that_is_dropped_or_trimmed_leaves_running_work_its_memory);
fn a_pool_that_is_dropped_or_trimmed_leaves_running_work_its_memory(gpu: &Gpu) -> Result<()> {
    for trims in [false, true] {
        let (pool, plain) = (DevicePool::new(&gpu.context)?, gpu.stream()?);
        let (stream, mut seen) = (pool.attach(&plain)?, plain.alloc(1024)?);
        let stall = Stall::new(&stream)?;
        stream.copy(&filled(&stream, 1024, 6)?, &mut seen)?;
        if trims {
            assert_eq!((pool.trim(), pool.stats().reserved_bytes), (2 * MIB, 2 * MIB));
        }
        drop((pool, stream));
        drop(stall);
        assert!(holds(&plain, &seen, 6)?);
    }
    Ok(())
}

on_both_drivers!(a_host_function_may_drop_a_buffer_while_the_pool_is_in_use);
fn a_host_function_may_drop_a_buffer_while_the_pool_is_in_use(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let (buffer, (dropped, was_dropped)) = (filled(&stream, WORDS, 1)?, mpsc::channel());
    stream.host_function(move || {
        drop(buffer);
        dropped.send(()).unwrap();
    })?;
    while was_dropped.try_recv().is_err() {
        drop(stream.alloc::<u8>(MIB)?);
    }
    gpu.device().wait_for_cleanup();
    assert_eq!(pool.stats().live_blocks, 0);
    Ok(())
}

on_both_drivers!(an_awaited_block_that_is_first_used_on_another_stream_waits);
fn an_awaited_block_that_is_first_used_on_another_stream_waits(gpu: &Gpu) -> Result<()> {
    let (pool, other) = (limited(gpu, 2)?, gpu.stream()?);
    let stream = pool.new_stream()?;
    let place = address(&filled(&stream, WORDS, 1)?);
    let mut again = pool.alloc_async(&stream, WORDS).wait()?;
    other.fill(&mut again, 2)?;
    stream.synchronize()?;
    assert!(address(&again) == place && holds(&other, &again, 2)?);
    Ok(())
}

on_both_drivers!(what_is_left_on_both_sides_of_a_cut_still_waits_for_a_third_stream);
fn what_is_left_on_both_sides_of_a_cut_still_waits_for_a_third_stream(gpu: &Gpu) -> Result<()> {
    let (pool, user) = (limited(gpu, 2)?, gpu.stream()?);
    let (stream, writers) = (pool.new_stream()?, [gpu.stream()?, gpu.stream()?]);
    let (_first, mut block) = (stream.alloc::<u8>(256)?, stream.alloc::<u32>(WORDS)?);
    let stall = Stall::new(&user)?;
    user.fill(&mut block, 1)?;
    // The block is then free at once for its own stream, and for no other.
    stream.wait_for(&user.checkpoint()?)?;
    drop(block);
    assert!(pool.stats().pending_bytes >= MIB);

    let middle = pool.aligned(4096)?.attach(&stream)?.alloc::<u32>(64)?;
    let mut sides = [stream.alloc::<u32>(64)?, stream.alloc(4096)?];
    assert!(address(&sides[0]) < address(&middle) && address(&middle) < address(&sides[1]));
    writers.iter().zip(&mut sides).try_for_each(|(writer, side)| writer.fill(side, 2))?;
    drop(stall);
    user.synchronize()?;
    assert!(holds(&user, &sides[0], 2)? && holds(&user, &sides[1], 2)?);
    Ok(())
}

on_both_drivers!(a_poisoned_block_is_free_for_every_stream_once_cleanup_has_ended);
fn a_poisoned_block_is_free_for_every_stream_once_cleanup_has_ended(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).poison(true).build()?;
    drop(filled(&pool.new_stream()?, 64, 1)?);
    gpu.device().wait_for_cleanup();
    assert_eq!(pool.stats().pending_bytes, 0);
    Ok(())
}
