//! Hard and soft limits, and giving way to pools.

use std::sync::{Arc, Mutex};
use std::thread;

use custrata_driver::{ErrorKind, Result};
use custrata_pool::{DevicePool, HostPool, PinnedPool};
use custrata_storage::{NoRoom, Storage, StorageBuilder, Stored, Tier};
use custrata_testkit::waits::assert_blocks;
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers};

use super::{LEN, PART, Rig, assert_patterns, eventually, pattern, pattern_of, refused};

fn builder(gpu: &Gpu) -> Result<StorageBuilder> {
    Ok(Storage::builder(&DevicePool::new(&gpu.context)?, &PinnedPool::new(&gpu.context)?))
}

on_both_drivers!(contradictory_settings_are_refused_by_name);
fn contradictory_settings_are_refused_by_name(gpu: &Gpu) -> Result<()> {
    let base = || builder(gpu).unwrap();
    let cases = [
        (base().device_budget(1).device_soft_limit(2), "device_soft_limit"),
        (base().pinned_soft_limit(2).pinned_budget(1), "pinned_soft_limit"),
        (base().host_budget(1).host_soft_limit(2), "host_soft_limit"),
        (base().disk_budget(1), "cache_dir"),
    ];
    for (builder, name) in cases {
        assert!(refused(builder.build(), ErrorKind::InvalidInput).to_string().contains(name));
    }
    let storage = base().build()?;
    refused(storage.insert(&[1])?.persist("key"), ErrorKind::InvalidInput);
    refused(storage.insert(&[1])?.evict_to(Tier::Disk), ErrorKind::InvalidInput);
    Ok(())
}

on_both_drivers!(without_a_disk_full_tiers_refuse_more_and_lose_nothing);
fn without_a_disk_full_tiers_refuse_more_and_lose_nothing(gpu: &Gpu) -> Result<()> {
    let storage = builder(gpu)?.pinned_budget(2 * PART).host_budget(3 * PART).build()?;
    let mut parts = (0..5).map(|i| storage.insert(&pattern(i))).collect::<Result<Vec<_>>>()?;
    let error = refused(storage.insert(&pattern(5)), ErrorKind::OutOfMemory);
    assert_eq!(error.detail::<NoRoom>().unwrap().asked_bytes, PART);
    assert!(error.to_string().contains("cache folder"), "{error}");
    assert_patterns(&parts, 0)?;
    parts.pop();
    parts.push(storage.insert(&pattern(4))?);
    drop(parts);
    let stats = storage.stats();
    assert_eq!((stats.objects, stats.pinned.bytes, stats.host.bytes), (0, 0, 0));
    Ok(())
}

on_both_drivers!(tiers_above_their_soft_limits_are_trimmed_in_the_background);
fn tiers_above_their_soft_limits_are_trimmed_in_the_background(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| {
        builder.device_soft_limit(3 * PART).pinned_soft_limit(2 * PART).host_soft_limit(PART)
    })?;
    let parts = rig.parts(10)?;
    let all = parts.iter().map(|part| part.write(&rig.stream)).collect::<Result<Vec<_>>>()?;
    assert_eq!(rig.storage.stats().device.bytes, 10 * PART);
    all.into_iter().try_for_each(|mut guard| rig.kernels.increase(&rig.stream, &mut guard, 1))?;
    let used = || {
        [Tier::Device, Tier::Pinned, Tier::Host].map(|tier| rig.storage.stats().tier(tier).bytes)
    };
    eventually(|| used() == [3 * PART, 2 * PART, PART]);
    rig.storage.set_soft_limit(Tier::Device, 0)?;
    eventually(|| used() == [0, 2 * PART, PART]);
    assert_patterns(&parts, 1)
}

on_both_drivers!(memory_that_is_still_in_use_on_the_gpu_is_not_counted_twice);
fn memory_that_is_still_in_use_on_the_gpu_is_not_counted_twice(gpu: &Gpu) -> Result<()> {
    // One object is cleared on the device, and the other uploaded in a batch.
    comes_in_after(gpu, |storage| storage.zeros(2 * LEN))?;
    comes_in_after(gpu, |storage| storage.insert(&[1; 2 * LEN]))
}

fn comes_in_after(gpu: &Gpu, large: fn(&Storage) -> Result<Stored<u32>>) -> Result<()> {
    let (rig, other) = (Rig::new(gpu, 2)?, gpu.stream()?);
    // They cannot share a block, and the pool has room for both.
    let (small, large) = (rig.storage.scratch(LEN)?, large(&rig.storage)?);
    rig.increase(&small, 0)?;
    let mut copy = other.alloc(2 * LEN)?;
    let stall = Stall::new(&rig.stream)?;
    rig.increase(&small, 1)?;
    other.copy(&large.read(&other)?, &mut copy)?;
    for _ in 0..20 {
        assert!(!other.is_idle()?, "it came in before the other had left");
    }
    drop(stall);
    other.synchronize()
}

on_both_drivers!(an_adopted_buffer_is_used_only_once_its_memory_is_free);
fn an_adopted_buffer_is_used_only_once_its_memory_is_free(gpu: &Gpu) -> Result<()> {
    let (rig, other) = (Rig::new(gpu, 1)?, gpu.stream()?);
    let (leaving, buffer) = (rig.storage.scratch(LEN)?, rig.pool.attach(&other)?.zeros(LEN)?);
    let stall = Stall::new(&rig.stream)?;
    rig.increase(&leaving, 1)?;
    let adopted = rig.storage.adopt(buffer)?;
    rig.kernels.increase(&other, &mut adopted.write(&other)?, 1)?;
    assert!(!other.done().wait_timeout(LATE));
    drop(stall);
    other.synchronize()
}

on_both_drivers!(an_array_is_restored_only_once_its_memory_is_free);
fn an_array_is_restored_only_once_its_memory_is_free(gpu: &Gpu) -> Result<()> {
    let bytes = gpu.context.array_bytes::<u32>([32, 32])?;
    let rig = Rig::with(gpu, |builder| builder.device_budget(bytes))?;
    let array = rig.storage.adopt_array(rig.stream.upload_array(&pattern(0), [32, 32])?)?;
    let leaving = rig.storage.scratch(bytes / 4)?;
    rig.increase(&leaving, 1)?;
    assert_blocks(&rig.stream, || {
        rig.increase(&leaving, 1)?;
        array.read(&rig.stream).map(drop)
    })
}

on_both_drivers!(an_ordinary_allocation_makes_the_storage_spill);
fn an_ordinary_allocation_makes_the_storage_spill(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).limit(16 * MIB).build()?;
    let rig = Rig::on(gpu, pool, |builder| builder)?;
    let parts = (0..5).map(|_| rig.storage.zeros::<u32>(MIB)).collect::<Result<Vec<_>>>()?;
    // The fifth object finds the pool full, though no budget is.
    (1..)
        .zip(&parts)
        .try_for_each(|(i, part)| rig.stream.fill(&mut part.write(&rig.stream)?, i))?;
    assert_eq!(rig.storage.stats().device.bytes, 16 * MIB);

    let held = parts[4].read(&rig.stream)?;
    let buffer = rig.stream.alloc::<u8>(4 * MIB)?;
    assert_eq!(rig.storage.stats().device.bytes, 12 * MIB);
    refused(rig.stream.alloc::<u8>(12 * MIB), ErrorKind::OutOfMemory);
    drop((held, buffer));
    for (i, part) in (1..).zip(&parts) {
        assert!(part.read_host()?.iter().step_by(4099).all(|&value| value == i));
    }
    Ok(())
}

on_both_drivers!(ordinary_host_allocations_make_the_storage_spill);
fn ordinary_host_allocations_make_the_storage_spill(gpu: &Gpu) -> Result<()> {
    let (device, pinned) = (DevicePool::new(&gpu.context)?, PinnedPool::new(&gpu.context)?);
    let (host, folder) = (HostPool::new(), tempfile::tempdir()?);
    pinned.set_limit(2 * MIB);
    host.set_limit(2 * MIB);
    let storage =
        Storage::builder(&device, &pinned).host_pool(&host).cache_dir(folder.path()).build()?;
    let parts =
        (0..2).map(|i| storage.insert(&pattern_of(i, MIB / 4))).collect::<Result<Vec<_>>>()?;
    let first = pinned.alloc::<u8>(2 * MIB)?;
    assert!(parts.iter().all(|part| part.tier() == Some(Tier::Host)));
    let second = host.alloc::<u8>(2 * MIB)?;
    assert!(parts.iter().all(|part| part.tier() == Some(Tier::Disk)));
    drop((first, second));
    assert_patterns(&parts, 0)
}

on_both_drivers!(a_spill_on_another_thread_follows_a_slow_write);
fn a_spill_on_another_thread_follows_a_slow_write(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).limit(8 * MIB).build()?;
    let rig = Rig::on(gpu, pool, |builder| builder)?;
    let mut buffer = rig.stream.alloc::<u32>(2 * MIB)?;
    rig.kernels.delay(&rig.stream, LATE)?;
    rig.stream.fill(&mut buffer, 7)?;
    let stored = rig.storage.adopt(buffer)?;

    let needs_the_memory = || rig.pool.new_stream()?.zeros::<u32>(2 * MIB).map(drop);
    thread::scope(|scope| scope.spawn(needs_the_memory).join().unwrap())?;
    assert_eq!(stored.tier(), Some(Tier::Pinned));
    assert!(stored.read_host()?.iter().step_by(4099).all(|&value| value == 7));
    Ok(())
}

on_both_drivers!(a_buffer_that_finds_no_capacity_is_handed_back);
fn a_buffer_that_finds_no_capacity_is_handed_back(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let refusal = rig.storage.adopt(rig.stream.upload(&pattern_of(1, LEN + 1))?).unwrap_err();
    assert_eq!(refusal.error().kind(), ErrorKind::OutOfMemory);
    assert!(rig.stream.download(&refusal.into_inner())? == pattern_of(1, LEN + 1));
    assert_eq!(rig.storage.stats().objects, 0);
    Ok(())
}

on_both_drivers!(counters_and_the_observer_follow_each_move);
fn counters_and_the_observer_follow_each_move(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (parts, moves) = (rig.parts(2)?, Arc::new(Mutex::new(Vec::new())));
    let seen = moves.clone();
    rig.storage.set_observer(Some(Arc::new(move |it| {
        seen.lock().unwrap().push((it.from.unwrap(), it.to, it.bytes, it.stream.is_some()));
        Box::new(())
    })));
    rig.increase(&parts[0], 1)?;
    // It is written back once; after that its copy in pinned memory is clean.
    [0, 1, 0, 1].into_iter().try_for_each(|i| parts[i].read(&rig.stream).map(drop))?;

    let (stats, part) = (rig.storage.stats(), PART as u64);
    let (device, pinned) = (stats.device, stats.pinned);
    assert_eq!((device.hits, device.misses, device.evictions, device.hit_rate()), (1, 4, 3, 0.2));
    assert_eq!(
        (device.bytes_in, device.bytes_out, stats.uploaded_bytes),
        (4 * part, part, 4 * part)
    );
    assert_eq!((pinned.hits, pinned.misses, pinned.bytes_in, pinned.bytes), (4, 0, part, 2 * PART));
    let (up, down) =
        ((Tier::Pinned, Tier::Device, PART, true), (Tier::Device, Tier::Pinned, PART, true));
    assert_eq!(*moves.lock().unwrap(), [up, down, up, up, up]);
    Ok(())
}
