//! Waiting for capacity exactly when a release could free some, whichever limit is in the way.

use std::time::Duration;

use custrata_driver::{ErrorKind, Result};
use custrata_pool::DevicePool;
use custrata_sim::Simulator;
use custrata_storage::{NoRoom, Tier};
use custrata_testkit::{Gpu, MIB, on_both_drivers, simulate};

use super::acquiring::await_a_waiter;
use super::futures::drive;
use super::{LEN, PART, Rig, loading, pattern, pattern_of, refused};

on_both_drivers!(capacity_that_guards_hold_in_a_full_pool_is_waited_for);
fn capacity_that_guards_hold_in_a_full_pool_is_waited_for(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).limit(2 * MIB).build()?;
    let rig = Rig::on(gpu, pool, |builder| builder)?;
    let [first, second] = [rig.storage.zeros::<u8>(2 * MIB)?, rig.storage.zeros(2 * MIB)?];
    let held = first.read(&rig.stream)?;
    let request = || rig.storage.acquire(second.shared(), &rig.stream);
    refused(request().wait(), ErrorKind::OutOfMemory);
    drive(request(), || {
        await_a_waiter(&rig.storage);
        drop(held);
    })
    .map(drop)
}

on_both_drivers!(capacity_that_guards_hold_in_a_lower_tier_is_waited_for);
fn capacity_that_guards_hold_in_a_lower_tier_is_waited_for(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| {
        builder.device_budget(4 * LEN).pinned_budget(4 * LEN).host_budget(0).disk_budget(0)
    })?;
    let zeros = || rig.storage.zeros::<u32>(LEN);
    let (written, in_the_way, wanted) = (zeros()?, zeros()?, zeros()?);
    rig.increase(&written, 1)?;
    let held = in_the_way.read_host()?;
    drive(rig.storage.acquire(wanted.shared(), &rig.stream), || {
        await_a_waiter(&rig.storage);
        drop(held);
    })?;
    assert!(*written.read_host()? == [1; LEN]);
    Ok(())
}

on_both_drivers!(a_guard_whose_release_cannot_help_is_not_waited_for);
fn a_guard_whose_release_cannot_help_is_not_waited_for(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let parts = rig.parts(3)?;
    parts[0].set_lowest_tier(Tier::Device);
    rig.increase(&parts[0], 0)?;
    let on_host = parts[1].read_host()?;
    let request = rig.storage.acquire(parts[2].shared(), &rig.stream);
    refused(request.wait_timeout(Duration::from_secs(2)), ErrorKind::OutOfMemory);
    assert!(*on_host == pattern(1));
    Ok(())
}

on_both_drivers!(an_object_larger_than_the_machine_evicts_nothing);
fn an_object_larger_than_the_machine_evicts_nothing(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| builder)?;
    let (parts, scratch) = (rig.parts(2)?, rig.storage.scratch(LEN)?);
    rig.increase(&scratch, 1)?;
    let (huge, before) = (rig.storage.zeros::<u8>(1 << 60)?, rig.storage.stats());
    let on_device = refused(huge.read(&rig.stream), ErrorKind::OutOfMemory);
    let on_host = refused(huge.read_host(), ErrorKind::OutOfMemory);
    assert_eq!((scratch.tier(), parts[0].tier()), (Some(Tier::Device), Some(Tier::Pinned)));
    assert_eq!(rig.storage.stats(), before);
    for error in [on_device, on_host] {
        assert_eq!(error.detail::<NoRoom>().unwrap().asked_bytes, 1 << 60);
        assert!(error.to_string().ends_with("in all; use smaller parts"), "{error}");
    }
    Ok(())
}

#[test]
fn an_array_gets_the_memory_that_evicted_buffers_leave_in_the_pool() {
    simulate(Simulator::builder().device_memory(8 * MIB), |gpu| {
        let (rig, texels) = (Rig::with(gpu, |builder| builder)?, pattern_of(1, 256 * 256));
        let array = rig.storage.adopt_array(rig.stream.upload_array(&texels, [256, 256])?)?;
        array.evict()?;
        let buffers =
            (0..4).map(|_| rig.storage.zeros::<u8>(2 * MIB)).collect::<Result<Vec<_>>>()?;
        buffers.iter().try_for_each(|buffer| buffer.read(&rig.stream).map(drop))?;
        assert_eq!(rig.pool.stats().reserved_bytes, 8 * MIB);

        assert!(rig.stream.download_array(&array.read(&rig.stream)?)? == texels);
        assert_eq!(buffers.iter().filter(|buffer| buffer.is_in(Tier::Device)).count(), 3);
        Ok(())
    });
}

on_both_drivers!(a_members_spare_copy_gives_way_to_a_victim);
fn a_members_spare_copy_gives_way_to_a_victim(gpu: &Gpu) -> Result<()> {
    let rig = Rig::without_disk(gpu, [2, 2])?;
    let (parts, written) = (rig.parts(2)?, rig.storage.zeros(LEN)?);
    rig.download(&parts[0])?;
    rig.increase(&written, 1)?;
    rig.storage.acquire([parts[0].shared(), parts[1].shared()], &rig.stream).wait().map(drop)
}

on_both_drivers!(caching_a_lazy_object_does_not_take_its_victims_capacity);
fn caching_a_lazy_object_does_not_take_its_victims_capacity(gpu: &Gpu) -> Result<()> {
    let rig = Rig::without_disk(gpu, [1, 1])?;
    let (written, lazy) = (rig.storage.zeros(LEN)?, rig.storage.lazy(LEN, loading(pattern(1)))?);
    rig.increase(&written, 1)?;
    rig.download(&lazy).map(drop)
}

on_both_drivers!(an_objects_own_spill_file_gives_way_to_its_key);
fn an_objects_own_spill_file_gives_way_to_its_key(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |it| it.disk_budget(96 * PART))?;
    let part = rig.storage.insert(&pattern_of(0, 64 * LEN))?;
    part.evict_to(Tier::Disk)?;
    part.read_host()?;
    part.persist("key")
}
