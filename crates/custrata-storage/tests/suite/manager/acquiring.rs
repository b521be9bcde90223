//! Guards, working sets, and the ways to wait.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use custrata_driver::{ErrorKind, Result};
use custrata_pool::DevicePool;
use custrata_storage::{NoRoom, Storage, Stored, Tier};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

use super::{LEN, PART, Rig, assert_patterns, pattern, refused};

const SHORT: Duration = Duration::from_millis(5);
const LONG: Duration = Duration::from_secs(20);

/// Returns once some acquire has begun to wait.
pub(super) fn await_a_waiter(storage: &Storage) {
    super::eventually(|| storage.stats().device.waits > 0);
}

on_both_drivers!(the_host_and_the_device_see_each_others_writes);
fn the_host_and_the_device_see_each_others_writes(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let part = rig.storage.insert(&pattern(0))?;
    rig.kernels.delay(&rig.stream, LATE)?;
    rig.increase(&part, 1)?;
    assert!(*part.read_host()? == pattern(1));
    assert!(rig.download(&part)? == pattern(1));
    part.write_host()?.copy_from_slice(&pattern(7));
    assert!(!part.is_in(Tier::Device));
    assert!(rig.download(&part)? == pattern(7));
    Ok(())
}

on_both_drivers!(a_host_write_waits_for_the_upload_that_reads_it);
fn a_host_write_waits_for_the_upload_that_reads_it(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (parts, mut copy) = (rig.parts(2)?, rig.stream.alloc(LEN)?);
    // The upload is delayed, as it reuses the memory of a part whose kernel is delayed.
    rig.kernels.delay(&rig.stream, LATE)?;
    rig.increase(&parts[0], 1)?;
    rig.stream.copy(&parts[1].read(&rig.stream)?, &mut copy)?;
    parts[1].write_host()?.fill(0);
    assert!(rig.stream.download(&copy)? == pattern(1));
    Ok(())
}

on_both_drivers!(readers_share_and_a_writer_excludes);
fn readers_share_and_a_writer_excludes(gpu: &Gpu) -> Result<()> {
    let Rig { storage, stream, .. } = &Rig::new(gpu, 2)?;
    let part = storage.insert(&pattern(0))?;
    let readers = (part.read(stream)?, part.read(stream)?, part.read_host()?);
    refused(storage.acquire(part.unique(), stream).try_now(), ErrorKind::Busy);
    refused(storage.acquire_on_host(part.unique()).wait_timeout(SHORT), ErrorKind::TimedOut);
    drop(readers);

    let writer = storage.acquire(part.unique(), stream).try_now()?;
    refused(storage.acquire(part.shared(), stream).wait_timeout(SHORT), ErrorKind::TimedOut);
    refused(storage.acquire_on_host(part.shared()).try_now(), ErrorKind::Busy);
    drop(writer);
    storage.acquire(part.shared(), stream).wait_timeout(Duration::MAX).map(drop)
}

on_both_drivers!(a_reader_waits_for_a_writer_on_another_thread_and_stream);
fn a_reader_waits_for_a_writer_on_another_thread_and_stream(gpu: &Gpu) -> Result<()> {
    let (rig, other) = (Rig::new(gpu, 2)?, gpu.stream()?);
    let part = rig.storage.insert(&pattern(0))?;
    let mut guard = part.write(&rig.stream)?;
    thread::scope(|scope| {
        let reader = scope.spawn(|| other.download(&part.read(&other)?));
        await_a_waiter(&rig.storage);
        rig.kernels.delay(&rig.stream, LATE)?;
        rig.kernels.increase(&rig.stream, &mut guard, 5)?;
        scope.spawn(move || drop(guard));
        assert!(reader.join().unwrap()? == pattern(5));
        Ok(())
    })
}

on_both_drivers!(capacity_that_guards_hold_is_waited_for_only_with_a_timeout);
fn capacity_that_guards_hold_is_waited_for_only_with_a_timeout(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let (parts, stream) = (rig.parts(3)?, &rig.stream);
    let held = (parts[0].read(stream)?, parts[1].read(stream)?);
    let error = refused(parts[2].read(stream), ErrorKind::OutOfMemory);
    let NoRoom { tier, asked_bytes, budget, used_bytes, .. } = error.detail().cloned().unwrap();
    assert_eq!((tier, asked_bytes, budget, used_bytes), (Tier::Device, PART, 2 * PART, 2 * PART));

    let request = || rig.storage.acquire(parts[2].shared(), stream);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| request().wait_timeout(LONG));
        await_a_waiter(&rig.storage);
        let error = refused(request().wait_timeout(SHORT), ErrorKind::TimedOut);
        assert!(error.detail::<NoRoom>().is_some());
        drop(held);
        assert!(stream.download(&waiter.join().unwrap()?)? == pattern(2));
        Ok(())
    })
}

on_both_drivers!(a_request_that_can_never_fit_fails_at_once_and_evicts_nothing);
fn a_request_that_can_never_fit_fails_at_once_and_evicts_nothing(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [2, 4, 4])?;
    let parts = rig.parts(4)?;
    let held = parts[0].read(&rig.stream)?;
    drop(parts[1].read(&rig.stream)?);
    let all: Vec<_> = parts.iter().map(Stored::shared).collect();
    let outcome = rig.storage.acquire(all, &rig.stream).wait_timeout(LONG);
    let message = refused(outcome, ErrorKind::OutOfMemory).to_string();
    assert!(message.contains("16384 bytes") && message.contains("budget of 8192"), "{message}");
    let nine: Vec<_> = (0..9).map(|_| rig.storage.zeros::<u32>(LEN)).collect::<Result<_>>()?;
    let on_host = rig.storage.acquire_on_host(Vec::from_iter(nine.iter().map(Stored::shared)));
    refused(on_host.wait_timeout(LONG), ErrorKind::OutOfMemory);
    let two = [parts[2].shared(), parts[3].shared()];
    refused(rig.storage.acquire(two, &rig.stream).wait(), ErrorKind::OutOfMemory);
    assert_eq!(rig.storage.stats().device.evictions, 0);
    drop(held);

    refused(rig.storage.zeros::<u64>(usize::MAX / 2), ErrorKind::OutOfMemory);
    let huge = rig.storage.zeros::<u8>(isize::MAX as usize)?;
    refused(huge.read(&rig.stream), ErrorKind::OutOfMemory);
    refused(huge.read_host(), ErrorKind::OutOfMemory);
    assert!(parts.iter().all(|part| part.is_in(Tier::Pinned)));
    Ok(())
}

on_both_drivers!(a_working_set_comes_in_its_own_shape);
fn a_working_set_comes_in_its_own_shape(gpu: &Gpu) -> Result<()> {
    let Rig { storage, stream, kernels, .. } = &Rig::new(gpu, 3)?;
    let (a, sum) = (storage.insert(&[1, 2])?, storage.zeros::<u32>(2)?);
    let set = ([a.shared(), a.shared()], sum.unique());
    let ([first, second], mut total) = storage.acquire(set, stream).wait()?;
    kernels.add(stream, &first, &second, &mut total)?;
    drop(total);
    let both = storage.acquire_on_host(vec![a.shared(), sum.shared()]).wait()?;
    assert_eq!([&*both[0], &*both[1]], [[1, 2], [2, 4]]);

    refused(storage.acquire((sum.shared(), sum.unique()), stream).wait(), ErrorKind::InvalidInput);
    assert!(
        storage.acquire(Vec::from_iter(None.map(Stored::<u8>::shared)), stream).wait()?.is_empty()
    );
    Ok(())
}

on_both_drivers!(threads_with_overlapping_sets_and_a_small_budget_all_finish);
fn threads_with_overlapping_sets_and_a_small_budget_all_finish(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [3, 1, 1])?;
    let parts = rig.parts(6)?;
    let work = |thread: usize| {
        let stream = gpu.stream()?;
        (0..6).try_for_each(|step| {
            let pair = [step, (step + 1 + thread) % 6].map(|i| parts[i].unique());
            let mut guards = rig.storage.acquire(pair, &stream).wait_timeout(LONG)?;
            guards.iter_mut().try_for_each(|guard| rig.kernels.increase(&stream, guard, 1))
        })
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3, 4].map(|thread| scope.spawn(move || work(thread)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    rig.assert_within_budgets();
    assert_patterns(&parts, 10)
}

on_both_drivers!(neither_releasing_nor_evicting_nor_dropping_waits_for_the_gpu);
fn neither_releasing_nor_evicting_nor_dropping_waits_for_the_gpu(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let mut parts = rig.parts(2)?;
    rig.increase(&parts[0], 0)?;
    let stall = Stall::new(&rig.stream)?;
    parts.iter().try_for_each(|part| rig.increase(part, 1))?;
    parts.pop();
    refused(rig.storage.acquire_on_host(parts[0].shared()).try_now(), ErrorKind::Busy);
    refused(
        rig.storage.acquire_on_host(parts[0].unique()).wait_timeout(SHORT),
        ErrorKind::TimedOut,
    );
    assert!(!rig.stream.is_idle()?);
    drop(stall);
    assert_patterns(&parts, 1)
}

on_both_drivers!(a_guard_outlives_its_handle_and_its_storage);
fn a_guard_outlives_its_handle_and_its_storage(gpu: &Gpu) -> Result<()> {
    let (guard, on_host) = {
        let rig = Rig::new(gpu, 1)?;
        let part = rig.storage.insert(&pattern(3))?;
        (part.read(&rig.stream)?, part.read_host()?)
    };
    assert!(gpu.stream()?.download(&guard)? == pattern(3) && *on_host == pattern(3));
    Ok(())
}

on_both_drivers!(a_host_function_may_drop_guards_but_not_acquire);
fn a_host_function_may_drop_guards_but_not_acquire(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (mut parts, (send, receive)) = (rig.parts(2)?, mpsc::channel());
    let (guard, other) = (parts.remove(0).read(&rig.stream)?, parts[0].clone());
    rig.stream.host_function(move || {
        drop(guard);
        send.send(other.read_host().map(drop)).unwrap();
    })?;
    rig.stream.synchronize()?;
    refused(receive.recv().unwrap(), ErrorKind::NotAllowed);
    assert!(rig.download(&parts[0])? == pattern(1));
    Ok(())
}

on_both_drivers!(empty_objects_go_through_every_tier);
fn empty_objects_go_through_every_tier(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [0, 1, 1])?;
    let (none, weightless) = (rig.storage.insert::<u64>(&[])?, rig.storage.insert(&[(); 5])?);
    for tier in [Tier::Pinned, Tier::Host, Tier::Disk] {
        assert!(none.write(&rig.stream)?.is_empty() && weightless.write(&rig.stream)?.len() == 5);
        none.evict_to(tier).and(weightless.evict_to(tier))?;
        assert!(none.read_host()?.is_empty() && weightless.read_host()?.len() == 5);
    }
    Ok(())
}

on_both_drivers!(two_devices_share_objects_and_the_lower_tiers);
fn two_devices_share_objects_and_the_lower_tiers(gpu: &Gpu) -> Result<()> {
    let Some(context) = gpu.second_context()? else { return Ok(()) };
    let (pool, kernels) = (DevicePool::new(&context)?, custrata_testkit::Kernels::load(&context)?);
    for host_parts in [2, 0] {
        let (rig, stream) = (Rig::tiered(gpu, [2, host_parts, 0])?, pool.new_stream()?);
        let parts: Vec<_> = (0..5)
            .map(|i| Ok(rig.storage.adopt(rig.stream.upload(&pattern(i))?)?))
            .collect::<Result<_>>()?;
        refused(parts[0].read(&stream), ErrorKind::ContextMismatch);
        let second = rig.storage.add_device(&pool, 3 * PART)?;
        refused(second.add_device(&rig.pool, PART), ErrorKind::InvalidInput);

        for (i, part) in (0..).zip(&parts) {
            rig.increase(part, 1)?;
            kernels.increase(&stream, &mut part.write(&stream)?, 1)?;
            assert!(rig.download(part)? == pattern(i + 2));
        }
        assert_eq!(second.stats().device.peak_bytes, 3 * PART);
        assert_eq!(second.stats().disk, rig.storage.stats().disk);
        rig.assert_within_budgets();
    }
    Ok(())
}
