//! Many small heaps, which borrow the blocks that do not fit their own memory.

use std::sync::atomic::Ordering;
use std::thread;

use custrata_driver::{DeviceBuffer, Result, Stream};
use custrata_pool::{DevicePool, SegmentState};
use custrata_testkit::traces::Random;
use custrata_testkit::{Gpu, MIB, Stall, on_both_drivers, seeded_on_both_drivers};

use super::fenced::Framework;
use super::model::{Marked, check_empty};
use super::{WORDS, address, filled, holds, limited};

/// Eight streams, each with 2 MiB of its own that a buffer fills. They borrow their next blocks.
fn full_heaps(pool: &DevicePool) -> Result<(Vec<Stream>, Vec<DeviceBuffer<u32>>)> {
    let streams = (0..8).map(|_| pool.new_stream()).collect::<Result<Vec<_>>>()?;
    let buffers = streams.iter().map(|stream| stream.alloc(2 * WORDS)).collect::<Result<_>>()?;
    Ok((streams, buffers))
}

fn bytes_that_are(pool: &DevicePool, state: SegmentState) -> usize {
    pool.layout().iter().filter(|segment| segment.state == state).map(|s| s.bytes).sum()
}

on_both_drivers!(a_freed_loan_is_pending_until_its_work_ends_and_serves_its_own_stream);
fn a_freed_loan_is_pending_until_its_work_ends_and_serves_its_own_stream(gpu: &Gpu) -> Result<()> {
    [false, true].into_iter().try_for_each(|is_slow| reuse_a_freed_loan(gpu, is_slow))
}

fn reuse_a_freed_loan(gpu: &Gpu, takes_the_slow_path: bool) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (streams, _full) = full_heaps(&pool)?;
    let mut loan = pool.labelled("loan").attach(&streams[0])?.alloc::<u32>(2 * WORDS)?;
    assert_eq!((pool.labels()[1].label.as_str(), pool.labels()[1].bytes), ("loan", 2 * MIB));
    let (start, stall) = (address(&loan), Stall::new(&streams[0])?);
    streams[0].fill(&mut loan, 1)?;
    drop(loan);
    assert_eq!((pool.stats().pending_bytes, pool.labels().len()), (2 * MIB, 1));
    assert_eq!(bytes_that_are(&pool, SegmentState::Pending), 2 * MIB);

    let _recording = takes_the_slow_path.then(|| pool.record_trace("/dev/null")).transpose()?;
    let mut halves = [streams[0].alloc::<u32>(WORDS)?, streams[0].alloc(WORDS)?];
    assert_eq!(halves.each_ref().map(address), [start, start + MIB as u64]);
    halves.iter_mut().try_for_each(|half| streams[1].fill(half, 2))?;
    drop(stall);
    gpu.context.synchronize()?;
    assert!(holds(&streams[1], &halves[0], 2)? && holds(&streams[1], &halves[1], 2)?);
    Ok(())
}

on_both_drivers!(freed_loans_are_trimmed_or_dropped_only_after_their_work);
fn freed_loans_are_trimmed_or_dropped_only_after_their_work(gpu: &Gpu) -> Result<()> {
    for trims in [true, false] {
        let pool = DevicePool::new(&gpu.context)?;
        let (streams, _full) = full_heaps(&pool)?;
        drop(filled(&streams[0], 2 * WORDS, 1)?);
        assert!(!trims || pool.trim() == 2 * MIB);
    }
    gpu.context.device().wait_for_cleanup();
    gpu.context.synchronize()
}

on_both_drivers!(streams_that_overflow_in_turn_share_their_loans);
fn streams_that_overflow_in_turn_share_their_loans(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (streams, _full) = full_heaps(&pool)?;
    for (value, stream) in (0..).zip(streams.iter().cycle().take(64)) {
        assert!(holds(stream, &filled(stream, 4 * WORDS, value)?, value)?);
    }
    assert!(pool.stats().peak_reserved_bytes <= 20 * MIB * 5 / 3);
    Ok(())
}

on_both_drivers!(a_stream_keeps_a_loan_that_it_needs_again_and_again);
fn a_stream_keeps_a_loan_that_it_needs_again_and_again(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (streams, _full) = full_heaps(&pool)?;
    // SAFETY: the fence has no work to follow, as nothing uses the blocks.
    let allocator = unsafe { pool.fenced_allocator(|_| true) }?;
    let own = allocator.miss(2 * MIB, |_| Ok(()))?;
    let mut misses = 0;
    for _ in 0..100 {
        let hit = allocator.hit(MIB);
        misses += usize::from(hit.is_none());
        let block =
            hit.map_or_else(|| allocator.miss(MIB, |work| streams[0].wait_for_pending(work)), Ok)?;
        // SAFETY: nothing has used it.
        unsafe { allocator.free(&block) };
    }
    // SAFETY: nothing has used it.
    unsafe { allocator.free(&own) };
    assert!((2..=10).contains(&misses), "{misses} misses");
    Ok(())
}

on_both_drivers!(a_loan_that_no_fence_covers_serves_no_other_stream);
fn a_loan_that_no_fence_covers_serves_no_other_stream(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let (streams, _full) = full_heaps(&pool)?;
    let framework = Framework::new(&pool)?;
    let (own, loan) = (framework.written(2)?, framework.written(2)?);
    framework.can_fence.store(false, Ordering::SeqCst);
    framework.free(&loan);
    let others = (0..24).map(|turn| filled(&streams[turn % 8], 2 * WORDS, 2));
    assert!(others.collect::<Result<Vec<_>>>()?.iter().all(|other| address(other) != loan.address));
    framework.can_fence.store(true, Ordering::SeqCst);
    framework.free(&own);
    Ok(())
}

/// Small blocks on many streams, most of which stay on their own stream.
fn run(pool: &DevicePool, seed: u64, streams: usize, steps: u32) -> Result<()> {
    let streams = (0..streams).map(|_| pool.new_stream()).collect::<Result<Vec<_>>>()?;
    let (random, mut live) = (&mut Random(seed), Vec::<(Marked, usize)>::new());
    for step in 0..steps {
        let (own, chosen) = (random.below(streams.len()), random.below(live.len()));
        match random.below(40) {
            0..22 if live.len() < 8 * streams.len() => {
                let buffer = streams[own].alloc(1 + random.below(WORDS))?;
                live.push_mut((Marked(buffer, 0), own)).0.mark(&streams[own], step)?;
            }
            0..36 if !live.is_empty() => drop(live.swap_remove(chosen)),
            36 if !live.is_empty() => live[chosen].0.mark(&streams[own], step)?,
            37 | 38 if !live.is_empty() => live[chosen].0.check(&streams[live[chosen].1])?,
            _ if random.below(16) == 0 => _ = pool.trim(),
            _ => _ = pool.layout(),
        }
    }
    live.iter().try_for_each(|(block, own)| block.check(&streams[*own]))
}

seeded_on_both_drivers!(loans_pass_between_streams_only_behind_their_work, 4);
fn loans_pass_between_streams_only_behind_their_work(gpu: &Gpu, seed: u64) -> Result<()> {
    let builder = DevicePool::builder(&gpu.context).virtual_memory(seed % 4 < 3);
    let pool = builder.limit(512 * MIB).build()?;
    run(&pool, seed, 12, 2000)?;
    check_empty(&pool)
}

seeded_on_both_drivers!(threads_borrow_and_return_at_once, 2);
fn threads_borrow_and_return_at_once(gpu: &Gpu, seed: u64) -> Result<()> {
    let pool = limited(gpu, 512)?;
    thread::scope(|scope| {
        let (pool, seeds) = (&pool, [1, 2, 3, 4].map(|thread| seed * 4 + thread));
        let threads = seeds.map(|seed| scope.spawn(move || run(pool, seed, 3, 600)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    check_empty(&pool)
}
