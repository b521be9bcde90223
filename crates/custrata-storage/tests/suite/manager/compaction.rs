//! The host pools move idle replicas to keep to their budgets, and pin little in a steady state.

use std::ops::Range;
use std::thread;

use custrata_driver::Result;
use custrata_pool::{DevicePool, HostPool, PinnedPool, Stats};
use custrata_storage::{Storage, StorageBuilder, Stored, Tier};
use custrata_testkit::{Gpu, KIB, LATE, MIB, on_both_drivers};
use fastrand::Rng;
use tempfile::TempDir;

const BUDGET: usize = 96 * MIB;
const SMALL: usize = 64 * KIB;

fn builder(gpu: &Gpu, pinned: &PinnedPool) -> Result<StorageBuilder> {
    let builder = Storage::builder(&DevicePool::new(&gpu.context)?, pinned);
    Ok(builder.pinned_budget(BUDGET).host_budget(0))
}

/// An object, and the value that fills it.
type Marked = (Stored<u8>, u8);

fn store(storage: &Storage, size: usize, mark: usize) -> Result<Marked> {
    let mark = (mark % 251) as u8;
    storage.insert(&vec![mark; size]).map(|object| (object, mark))
}

/// Stores `bytes` in objects of `size`, and keeps every fourth.
fn scatter(storage: &Storage, bytes: usize, size: usize) -> Result<Vec<Marked>> {
    let all = (0..bytes / size).map(|i| store(storage, size, i)).collect::<Result<Vec<_>>>()?;
    Ok(all.into_iter().step_by(4).collect())
}

fn assert_intact(objects: &[Marked]) -> Result<()> {
    for (object, mark) in objects {
        assert!(*object.read_host()? == vec![*mark; object.len()]);
    }
    Ok(())
}

#[track_caller]
fn assert_under_ceiling(stats: Stats, budget: usize) {
    let ceiling = budget + budget / 8 + 16 * MIB + 256 * stats.live_blocks;
    assert!(stats.peak_reserved_bytes <= ceiling, "{stats:?}");
}

on_both_drivers!(objects_that_cannot_leave_are_moved_and_nothing_is_evicted);
fn objects_that_cannot_leave_are_moved_and_nothing_is_evicted(gpu: &Gpu) -> Result<()> {
    for (quota, lowest) in [(usize::MAX, Tier::Pinned), (KIB, Tier::Disk)] {
        let (pool, folder) = (PinnedPool::new(&gpu.context)?, TempDir::new()?);
        let storage = builder(gpu, &pool)?.cache_dir(folder.path()).disk_budget(quota).build()?;
        let mut kept = scatter(&storage, BUDGET, SMALL)?;
        kept.iter().for_each(|(object, _)| object.set_lowest_tier(lowest));
        kept.push(store(&storage, BUDGET / 4 * 3, 1)?);
        assert_eq!(storage.stats().pinned.evictions, 0);
        assert_under_ceiling(pool.stats(), BUDGET);
        assert_intact(&kept)?;
    }
    Ok(())
}

on_both_drivers!(a_pools_limit_is_reached_only_by_what_is_stored);
fn a_pools_limit_is_reached_only_by_what_is_stored(gpu: &Gpu) -> Result<()> {
    let pool = PinnedPool::builder(&gpu.context).limit(BUDGET).build()?;
    let storage = builder(gpu, &pool)?.build()?;
    let mut kept = scatter(&storage, BUDGET, SMALL)?;
    kept.push(store(&storage, BUDGET / 2, 1)?);
    assert_intact(&kept)
}

on_both_drivers!(objects_smaller_than_a_page_are_moved_in_pageable_memory);
fn objects_smaller_than_a_page_are_moved_in_pageable_memory(gpu: &Gpu) -> Result<()> {
    let (pool, budget) = (HostPool::new(), 48 * MIB);
    let builder = builder(gpu, &PinnedPool::new(&gpu.context)?)?.pinned_budget(0);
    let storage = builder.host_pool(&pool).host_budget(budget).build()?;
    let mut kept = scatter(&storage, budget, KIB)?;
    kept.push(store(&storage, budget / 4 * 3, 1)?);
    assert_under_ceiling(pool.stats(), budget);
    assert_intact(&kept)
}

on_both_drivers!(what_guards_hold_stays_and_the_pool_shrinks_once_they_are_gone);
fn what_guards_hold_stays_and_the_pool_shrinks_once_they_are_gone(gpu: &Gpu) -> Result<()> {
    let pool = PinnedPool::new(&gpu.context)?;
    let storage = builder(gpu, &pool)?.build()?;
    let kept = scatter(&storage, BUDGET, SMALL)?;
    let guards = kept.iter().map(|(it, _)| it.write_host()).collect::<Result<Vec<_>>>()?;
    let _large = store(&storage, BUDGET / 2, 1)?;
    assert!(pool.stats().reserved_bytes >= BUDGET + BUDGET / 2);
    guards.into_iter().for_each(|mut guard| guard.fill(7));
    let _more = store(&storage, BUDGET / 4, 1)?;
    assert!(pool.stats().reserved_bytes <= BUDGET + BUDGET / 8 + 17 * MIB);
    assert_intact(&Vec::from_iter(kept.into_iter().map(|(object, _)| (object, 7))))
}

on_both_drivers!(a_move_follows_the_download_that_fills_the_object);
fn a_move_follows_the_download_that_fills_the_object(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (PinnedPool::new(&gpu.context)?, gpu.stream()?);
    let storage = builder(gpu, &pool)?.build()?;
    let all = (0..BUDGET / MIB).map(|i| store(&storage, MIB, i)).collect::<Result<Vec<_>>>()?;
    for (object, _) in all.iter().step_by(4) {
        drop(object.write(&stream)?);
    }
    gpu.kernels()?.delay(&stream, LATE)?;
    for (object, _) in all.iter().step_by(4) {
        stream.fill(&mut object.write(&stream)?, 9)?;
        object.evict()?;
    }
    let kept = Vec::from_iter(all.into_iter().step_by(4).map(|(object, _)| (object, 9)));
    let _large = store(&storage, BUDGET / 4 * 3, 1)?;
    assert_under_ceiling(pool.stats(), BUDGET);
    assert_intact(&kept)
}

on_both_drivers!(storages_that_share_a_pool_move_each_others_objects_while_they_are_read);
fn storages_that_share_a_pool_move_each_others_objects_while_they_are_read(
    gpu: &Gpu,
) -> Result<()> {
    let pool = PinnedPool::new(&gpu.context)?;
    let [first, second] = [builder(gpu, &pool)?.build()?, builder(gpu, &pool)?.build()?];
    let kept = scatter(&first, BUDGET, SMALL)?;
    let _full = store(&second, BUDGET, 1)?;
    thread::scope(|scope| {
        let reader = scope.spawn(|| (0..4).try_for_each(|_| assert_intact(&kept)));
        store(&first, BUDGET / 8 * 5, 1)?;
        reader.join().unwrap()
    })?;
    assert_under_ceiling(pool.stats(), 2 * BUDGET);
    assert_intact(&kept)
}

/// Stores parts of twice the budget, and returns the pool's driver calls in each writing pass.
fn calls_per_pass(
    gpu: &Gpu,
    (storage, pool): (&Storage, &PinnedPool),
    sizes: Range<usize>,
    passes: usize,
) -> Result<Vec<u64>> {
    let (stream, mut random) = (gpu.stream()?, Rng::with_seed(1));
    let (mut parts, mut left) = (Vec::new(), 2 * BUDGET);
    while left >= sizes.end {
        let size = random.usize(sizes.clone());
        parts.push(storage.zeros::<u8>(size)?);
        left -= size;
    }
    let pass = |_| {
        let before = pool.stats().driver_calls;
        storage.scan_mut(&parts, &stream).try_for_each(|part| part.map(drop))?;
        Ok(pool.stats().driver_calls - before)
    };
    (0..passes).map(pass).collect()
}

on_both_drivers!(a_scan_over_uneven_parts_seldom_pins_once_warm);
fn a_scan_over_uneven_parts_seldom_pins_once_warm(gpu: &Gpu) -> Result<()> {
    let pool = PinnedPool::new(&gpu.context)?;
    let builder = builder(gpu, &pool)?.device_budget(BUDGET / 3).host_budget(2 * BUDGET);
    let storage = builder.build()?;
    let calls = calls_per_pass(gpu, (&storage, &pool), 2 * MIB..12 * MIB, 16)?;
    // Unpinning for each part that fits no free block takes dozens.
    assert!(calls[8..].iter().sum::<u64>() <= 16, "{calls:?}");

    // Parts of another size still get the tier.
    let before = storage.stats().pinned.bytes_in;
    calls_per_pass(gpu, (&storage, &pool), 13 * MIB..13 * MIB + 1, 2)?;
    assert!(storage.stats().pinned.bytes_in - before > BUDGET as u64 / 2);
    Ok(())
}
