//! The handles through which a storage's host tiers allocate.

use std::collections::VecDeque;

use custrata_driver::{PinnedBuffer, Result};
use custrata_pool::{HostPool, PinnedPool, Stats};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, LATE, MIB, on_both_drivers, seeded_on_both_drivers, simulate};
use fastrand::Rng;

const BUDGET: usize = 64 * MIB;

fn assert_under_ceiling(stats: Stats, budget: usize) {
    assert!(stats.peak_reserved_bytes <= budget + budget / 8 + 17 * MIB, "{stats:?}");
}

fn filling(tier: &PinnedPool, size: usize) -> Result<Vec<PinnedBuffer<u8>>> {
    (0..BUDGET / size).map(|_| tier.alloc(size)).collect()
}

/// Fills the budget with blocks of `size`, replaces each twice, and expects no change to the pool.
fn assert_steady<B>(size: usize, alloc: impl Fn() -> Result<B>, stats: impl Fn() -> Stats) {
    let mut held: VecDeque<_> = (0..BUDGET / size).map(|_| alloc().unwrap()).collect();
    let warm = stats().driver_calls;
    for _ in 0..2 * held.len() {
        held.pop_front();
        held.push_back(alloc().unwrap());
    }
    assert_eq!(stats().driver_calls, warm, "parts of {size} bytes");
    assert_under_ceiling(stats(), BUDGET);
}

on_both_drivers!(equal_parts_obtain_no_memory_once_warm_whatever_came_before);
fn equal_parts_obtain_no_memory_once_warm_whatever_came_before(gpu: &Gpu) -> Result<()> {
    let pinned = PinnedPool::new(&gpu.context)?.budgeted(BUDGET);
    let host = HostPool::new().budgeted(BUDGET);
    for size in [5000, BUDGET, 64 * KIB + 1, 20 * MIB, 700 * KIB, MIB + 1, MIB, 3 * MIB] {
        assert_steady(size, || pinned.alloc::<u8>(size), || pinned.stats());
        assert_steady(size, || host.alloc::<u8>(size), || host.stats());
    }
    Ok(())
}

on_both_drivers!(stale_segments_go_before_those_in_steady_use);
fn stale_segments_go_before_those_in_steady_use(gpu: &Gpu) -> Result<()> {
    let tier = PinnedPool::new(&gpu.context)?.budgeted(BUDGET);
    drop(tier.alloc::<u8>(60 * MIB)?);
    drop(tier.alloc::<u8>(24 * MIB)?);
    let round = || [2 * MIB, 4 * MIB].into_iter().try_for_each(|n| tier.alloc::<u8>(n).map(drop));
    round()?;
    let warm = tier.stats().driver_calls;
    round()?;
    assert_eq!(tier.stats().driver_calls, warm);
    Ok(())
}

seeded_on_both_drivers!(large_blocks_within_the_budget_are_never_refused, 4);
/// The simulator reports any reuse or unpinning that is not ordered after a block's fill.
fn large_blocks_within_the_budget_are_never_refused(gpu: &Gpu, seed: u64) -> Result<()> {
    let tier = PinnedPool::new(&gpu.context)?.budgeted(BUDGET);
    let (streams, mut random) = ([gpu.stream()?, gpu.stream()?], Rng::with_seed(seed));
    let mut held: Vec<PinnedBuffer<u8>> = Vec::new();
    for stream in streams.iter().cycle().take(80) {
        let spread = MIB << random.u8(..6);
        let size = MIB + random.usize(1..spread);
        while tier.stats().requested_bytes + size > BUDGET {
            held.swap_remove(random.usize(..held.len()));
        }
        let mut block = tier.alloc(size)?;
        stream.fill(&mut block.slice_mut(..KIB)?, 1)?;
        held.push(block);
    }
    assert_under_ceiling(tier.stats(), BUDGET);
    Ok(())
}

on_both_drivers!(the_ceiling_waits_for_pending_blocks_that_do_not_fit);
fn the_ceiling_waits_for_pending_blocks_that_do_not_fit(gpu: &Gpu) -> Result<()> {
    let tier = PinnedPool::new(&gpu.context)?.budgeted(BUDGET);
    let (stream, blocks) = (gpu.stream()?, filling(&tier, BUDGET / 2)?);
    gpu.kernels()?.delay(&stream, LATE)?;
    for mut block in blocks {
        stream.fill(&mut block.slice_mut(..KIB)?, 1)?;
    }
    let _whole = tier.alloc::<u8>(BUDGET)?;
    assert_under_ceiling(tier.stats(), BUDGET);
    Ok(())
}

on_both_drivers!(scattered_blocks_that_cannot_move_get_no_request_refused);
fn scattered_blocks_that_cannot_move_get_no_request_refused(gpu: &Gpu) -> Result<()> {
    let tier = PinnedPool::new(&gpu.context)?.budgeted(BUDGET);
    let survivors: Vec<_> = filling(&tier, 64 * KIB)?.into_iter().step_by(8).collect();
    tier.alloc::<u8>(BUDGET / 2)?;
    drop(survivors);
    let _whole = tier.alloc::<u8>(BUDGET)?;
    assert!(tier.stats().reserved_bytes <= BUDGET + BUDGET / 8 + 17 * MIB);
    Ok(())
}

#[test]
fn the_pageable_pool_gives_back_the_pages_between_small_blocks() -> Result<()> {
    let tier = HostPool::new().budgeted(BUDGET);
    let blocks = (0..1024).map(|_| tier.alloc::<u8>(64 * KIB)).collect::<Result<Vec<_>>>()?;
    let mut survivors: Vec<_> = blocks.into_iter().step_by(2).collect();
    survivors.iter_mut().for_each(|block| block.fill(1));
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    let (before, _large) = (mappings(), tier.alloc::<u8>(BUDGET / 2)?);
    tier.trim();
    assert_eq!(tier.stats().reserved_bytes, BUDGET);
    assert!(mappings() < before + survivors.len() / 2);
    assert!(survivors.iter().all(|block| **block == [1; 64 * KIB]));
    assert_under_ceiling(tier.stats(), BUDGET);
    Ok(())
}

on_both_drivers!(ordinary_buffers_are_outside_the_budget_and_keep_their_cache);
fn ordinary_buffers_are_outside_the_budget_and_keep_their_cache(gpu: &Gpu) -> Result<()> {
    let pool = PinnedPool::new(&gpu.context)?;
    let tier = pool.budgeted(BUDGET);
    let address = pool.alloc::<u8>(2 * BUDGET)?.address();
    for size in [2 * MIB, 4 * MIB, 8 * MIB] {
        let mut held = Vec::new();
        for _ in 0..BUDGET / size {
            held.push(tier.alloc::<u8>(size)?);
            let calls = pool.stats().driver_calls;
            assert_eq!(pool.alloc::<u8>(2 * BUDGET)?.address(), address);
            assert_eq!(pool.stats().driver_calls, calls);
        }
    }
    assert_eq!(pool.stats().peak_requested_bytes, 3 * BUDGET);
    Ok(())
}

#[test]
fn an_unused_ordinary_cache_makes_way_for_stored_objects() -> Result<()> {
    let pool = HostPool::new();
    drop(pool.alloc::<u8>(2 * BUDGET)?);
    let tier = pool.budgeted(BUDGET);
    let _held = (0..16).map(|_| tier.alloc::<u8>(4 * MIB)).collect::<Result<Vec<_>>>()?;
    assert_eq!(pool.stats().reserved_bytes, BUDGET);
    Ok(())
}

on_both_drivers!(at_the_limit_both_kinds_use_each_others_free_memory);
fn at_the_limit_both_kinds_use_each_others_free_memory(gpu: &Gpu) -> Result<()> {
    for ordinary_first in [true, false] {
        let pool = PinnedPool::builder(&gpu.context).limit(8 * MIB).build()?;
        let tier = pool.budgeted(8 * MIB);
        let (first, second) = if ordinary_first { (&pool, &tier) } else { (&tier, &pool) };
        drop(first.alloc::<u8>(8 * MIB)?);
        let held = [second.alloc::<u8>(4 * MIB)?, second.alloc(4 * MIB)?];
        assert_eq!((pool.stats().driver_calls, pool.labels()[0].blocks), (1, 2));
        drop(held);
        assert_eq!(pool.trim(), 8 * MIB);
    }
    Ok(())
}

#[test]
fn the_budgets_of_one_pool_add_up_while_their_handles_live() {
    simulate(Simulator::builder(), |gpu| {
        let pool = PinnedPool::new(&gpu.context)?;
        let [first, second] = [(); 2].map(|()| pool.budgeted(BUDGET));
        drop((filling(&first, 8 * MIB)?, filling(&second, 8 * MIB)?));
        let _held = first.alloc::<u8>(2 * MIB)?;
        assert_eq!(pool.stats().reserved_bytes, 2 * BUDGET + 2 * MIB);
        drop(second);
        let _more = first.alloc::<u8>(2 * MIB)?;
        assert!(pool.stats().reserved_bytes < BUDGET + BUDGET / 2);
        Ok(())
    });
}
