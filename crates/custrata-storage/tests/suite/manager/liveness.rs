//! No request waits for what it does not need, and nothing runs without end.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, Condvar, Mutex, mpsc};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use custrata_driver::{ErrorKind, Result};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_storage::disk::{Fault, FaultHook, Operation, Options};
use custrata_storage::{Storage, Stored, Tier};
use custrata_testkit::{Gpu, MIB, on_both_drivers};

use super::acquiring::await_a_waiter;
use super::futures::drive;
use super::{LEN, PART, Rig, assert_patterns, eventually, loading, pattern, refused};

/// Holds up chosen file operations while it is shut.
#[derive(Clone, Default)]
struct Gate(Arc<(Mutex<bool>, Condvar, AtomicUsize)>);

impl Gate {
    fn options(&self, holds_up: fn(Operation) -> bool) -> Options {
        let gate = self.0.clone();
        let wait = move |operation| {
            let (is_shut, opened, held) = &*gate;
            let is_shut = is_shut.lock().unwrap();
            if *is_shut && holds_up(operation) {
                held.fetch_add(1, Ordering::SeqCst);
                drop(opened.wait_while(is_shut, |is_shut| *is_shut));
            }
            None
        };
        Options { faults: Some(FaultHook::new(wait)), ..Options::default() }
    }

    /// Shuts the gate until the result is dropped.
    fn shut(&self) -> impl Sized {
        struct Shut(Gate);
        impl Drop for Shut {
            fn drop(&mut self) {
                *self.0.0.0.lock().unwrap() = false;
                self.0.0.1.notify_all();
            }
        }
        *self.0.0.lock().unwrap() = true;
        Shut(self.clone())
    }

    fn await_held(&self, count: usize) {
        eventually(|| self.0.2.load(Ordering::SeqCst) >= count);
    }
}

fn is_read(operation: Operation) -> bool {
    matches!(operation, Operation::Read { .. })
}

on_both_drivers!(an_upload_from_memory_does_not_wait_for_others_disk_reads);
fn an_upload_from_memory_does_not_wait_for_others_disk_reads(gpu: &Gpu) -> Result<()> {
    let gate = Gate::default();
    let rig = Rig::with(gpu, |builder| builder.disk_options(gate.options(is_read)))?;
    let (on_disk, in_memory) = (rig.parts(40)?, rig.parts(3)?);
    on_disk.iter().try_for_each(|part| part.evict_to(Tier::Disk))?;
    in_memory[2].evict_to(Tier::Host)?;
    let ask = |part: &Stored<u32>| rig.storage.acquire(part.shared(), &rig.stream);

    let shut = gate.shut();
    let mut slow = Vec::from_iter(on_disk[..20].iter().map(|it| Box::pin(ask(it).into_future())));
    let mut nobody = Context::from_waker(Waker::noop());
    assert!(slow.iter_mut().all(|future| future.as_mut().poll(&mut nobody).is_pending()));
    on_disk[20..].iter().try_for_each(|part| part.prefetch(&rig.stream))?;
    gate.await_held(4);
    assert!(rig.download(&in_memory[0])? == pattern(0));
    in_memory[1..].iter().try_for_each(|part| drive(ask(part), || {}).map(drop))?;
    drop(shut);
    slow.into_iter().try_for_each(|future| drive(future, || {}).map(drop))?;
    assert_patterns(&on_disk, 0)
}

on_both_drivers!(a_batch_from_pageable_memory_does_not_wait_for_others_disk_reads);
fn a_batch_from_pageable_memory_does_not_wait_for_others_disk_reads(gpu: &Gpu) -> Result<()> {
    let gate = Gate::default();
    let rig = Rig::with(gpu, |builder| {
        builder.pinned_budget(0).host_budget(2 * PART).disk_options(gate.options(is_read))
    })?;
    // Too large for host memory, so their reads hold the staging buffers.
    let large = || Ok(rig.storage.adopt(rig.stream.upload(&[1_u32; 3 * LEN])?)?);
    let (on_disk, in_memory) =
        ([(); 2].map(|()| large()).into_iter().collect::<Result<Vec<_>>>()?, rig.parts(2)?);
    on_disk.iter().try_for_each(|part| part.evict_to(Tier::Disk))?;

    let _shut = gate.shut();
    on_disk.iter().try_for_each(|part| part.prefetch(&rig.stream))?;
    gate.await_held(2);
    let set = rig.storage.acquire([in_memory[0].shared(), in_memory[1].shared()], &rig.stream);
    let [_, second] = drive(set, || {})?;
    assert!(rig.stream.download(&second)? == pattern(1));
    Ok(())
}

on_both_drivers!(a_sets_loaders_and_disk_reads_run_at_the_same_time);
fn a_sets_loaders_and_disk_reads_run_at_the_same_time(gpu: &Gpu) -> Result<()> {
    let (gate, all_loading) = (Gate::default(), Arc::new(Barrier::new(4)));
    let rig = Rig::with(gpu, |builder| builder.disk_options(gate.options(is_read)))?;
    let mut parts = rig.parts(4)?;
    // Far enough apart on the disk to need a read each.
    for part in &parts {
        part.evict_to(Tier::Disk)?;
        rig.storage.insert(&[0_u32; 12 * LEN])?.evict_to(Tier::Disk)?;
    }
    for i in 4..8 {
        let all_loading = all_loading.clone();
        parts.push(rig.storage.lazy(LEN, move |elements| {
            all_loading.wait();
            loading(pattern(i))(elements)
        })?);
    }
    let all = rig.storage.acquire(Vec::from_iter(parts.iter().map(Stored::shared)), &rig.stream);
    thread::scope(|scope| {
        let shut = gate.shut();
        let acquire = scope.spawn(|| all.wait());
        gate.await_held(4);
        drop(shut);
        acquire.join().unwrap()
    })?;
    assert_patterns(&parts, 0)
}

on_both_drivers!(readers_go_on_while_an_object_is_persisted);
fn readers_go_on_while_an_object_is_persisted(gpu: &Gpu) -> Result<()> {
    let gate = Gate::default();
    let options = gate.options(|operation| matches!(operation, Operation::Write { .. }));
    let rig = Rig::with(gpu, |builder| builder.disk_options(options))?;
    let parts = rig.parts(1)?;
    thread::scope(|scope| {
        let shut = gate.shut();
        let persist = scope.spawn(|| parts[0].persist("key"));
        gate.await_held(1);
        assert!(rig.download(&parts[0])? == pattern(0));
        assert_patterns(&parts, 0)?;
        refused(rig.storage.acquire_on_host(parts[0].unique()).try_now(), ErrorKind::Busy);
        drop(shut);
        persist.join().unwrap()
    })
}

on_both_drivers!(dropping_polling_and_prefetching_leave_the_disk_to_other_threads);
fn dropping_polling_and_prefetching_leave_the_disk_to_other_threads(gpu: &Gpu) -> Result<()> {
    let (caller, is_watching) = (thread::current().id(), Arc::new(AtomicBool::new(false)));
    let ((tell, told), watching) = (mpsc::channel(), is_watching.clone());
    let watch = FaultHook::new(move |operation| {
        if watching.load(Ordering::SeqCst) && thread::current().id() == caller {
            _ = tell.send(operation);
        }
        None
    });
    let rig = Rig::with(gpu, |builder| {
        let builder = builder.device_budget(PART).pinned_budget(PART).host_budget(0);
        builder.disk_options(Options { faults: Some(watch), ..Options::default() })
    })?;
    let parts = rig.parts(6)?;
    rig.increase(&parts[5], 1)?;
    is_watching.store(true, Ordering::SeqCst);
    for part in &parts[..3] {
        drive(rig.storage.acquire(part.unique(), &rig.stream), || {})?;
    }
    parts[3].prefetch(&rig.stream)?;
    eventually(|| parts[3].is_in(Tier::Device));
    drop(parts);
    eventually(|| rig.storage.stats().disk.bytes == 0);
    assert_eq!(Vec::from_iter(told.try_iter()), []);
    Ok(())
}

on_both_drivers!(evicting_and_flushing_do_not_hang_behind_the_callers_guard);
fn evicting_and_flushing_do_not_hang_behind_the_callers_guard(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    part.persist("key")?;
    let mut held = part.write_host()?;
    part.evict().and(part.evict_to(Tier::Pinned))?;
    refused(part.evict_to(Tier::Disk), ErrorKind::Busy);
    assert!(refused(part.flush(), ErrorKind::Busy).to_string().contains("held by a guard"));
    refused(part.persist("other"), ErrorKind::Busy);

    thread::scope(|scope| {
        let flush = scope.spawn(|| part.flush());
        thread::sleep(Duration::from_millis(700));
        held[0] = 9;
        drop(held);
        flush.join().unwrap()
    })?;
    assert_eq!(rig.storage.open::<u32>("key")?.unwrap().read_host()?[0], 9);
    Ok(())
}

on_both_drivers!(a_loaders_helper_thread_may_allocate_from_a_full_pool);
fn a_loaders_helper_thread_may_allocate_from_a_full_pool(gpu: &Gpu) -> Result<()> {
    let (device, pinned) = (DevicePool::new(&gpu.context)?, PinnedPool::new(&gpu.context)?);
    pinned.set_limit(4 * MIB);
    let storage = Storage::builder(&device, &pinned).build()?;
    let spillable = storage.insert(&vec![7_u8; 2 * MIB])?;
    let lazy = storage.lazy(2 * MIB, move |bytes: &mut [u8]| {
        let allocate =
            |bytes| thread::scope(|scope| scope.spawn(|| pinned.alloc::<u8>(bytes)).join());
        allocate(2 * MIB).unwrap()?;
        // Only evicting the very object that is loading could serve this.
        refused(allocate(4 * MIB).unwrap(), ErrorKind::OutOfMemory);
        bytes.fill(1);
        Ok(())
    })?;
    assert_eq!((lazy.read_host()?[MIB], spillable.tier()), (1, Some(Tier::Host)));
    Ok(())
}

on_both_drivers!(freeing_an_ordinary_buffer_wakes_an_acquire_that_waits_for_its_pool);
fn freeing_an_ordinary_buffer_wakes_an_acquire_that_waits_for_its_pool(gpu: &Gpu) -> Result<()> {
    let rig = Rig::on(gpu, DevicePool::builder(&gpu.context).limit(4 * MIB).build()?, |it| it)?;
    let [kept, wanted] = [rig.storage.zeros::<u8>(2 * MIB)?, rig.storage.zeros(2 * MIB)?];
    let (_held, buffer) = (kept.read(&rig.stream)?, rig.stream.alloc::<u8>(2 * MIB)?);
    drive(rig.storage.acquire(wanted.shared(), &rig.stream), || {
        await_a_waiter(&rig.storage);
        drop(buffer);
    })
    .map(drop)
}

on_both_drivers!(tiers_that_cannot_get_below_their_soft_limits_come_to_rest);
fn tiers_that_cannot_get_below_their_soft_limits_come_to_rest(gpu: &Gpu) -> Result<()> {
    let (tries, is_broken) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(true)));
    let (counted, broken) = (tries.clone(), is_broken.clone());
    let refuse = FaultHook::new(move |operation| {
        let fails = matches!(operation, Operation::Write { .. }) && broken.load(Ordering::SeqCst);
        counted.fetch_add(fails.into(), Ordering::SeqCst);
        fails.then_some(Fault::Errno(libc::EIO))
    });
    let rig = Rig::with(gpu, |builder| {
        let builder = builder.pinned_budget(8 * PART).host_budget(8 * PART);
        let builder = builder.pinned_soft_limit(4 * PART).host_soft_limit(4 * PART);
        builder.disk_options(Options { faults: Some(refuse), ..Options::default() })
    })?;
    let parts = rig.parts(14)?;
    eventually(|| {
        let before = tries.load(Ordering::SeqCst);
        thread::sleep(Duration::from_millis(300));
        before > 0 && tries.load(Ordering::SeqCst) == before
    });
    is_broken.store(false, Ordering::SeqCst);
    assert_patterns(&parts, 0)?;
    eventually(|| rig.storage.stats().pinned.bytes + rig.storage.stats().host.bytes <= 8 * PART);
    Ok(())
}

on_both_drivers!(a_lack_of_pinned_memory_to_pass_through_evicts_nothing_from_the_device);
fn a_lack_of_pinned_memory_to_pass_through_evicts_nothing_from_the_device(gpu: &Gpu) -> Result<()> {
    let (device, pinned) = (DevicePool::new(&gpu.context)?, PinnedPool::new(&gpu.context)?);
    pinned.set_limit(2 * MIB);
    let storage = Storage::builder(&device, &pinned).pinned_budget(0).host_budget(0).build()?;
    let (stream, resident) = (device.new_stream()?, storage.zeros::<u8>(MIB)?);
    drop(resident.read(&stream)?);
    let (lazy, buffer) = (storage.lazy(LEN, loading(pattern(1)))?, pinned.alloc::<u8>(2 * MIB)?);
    assert!(refused(lazy.read(&stream), ErrorKind::OutOfMemory).to_string().contains("pinned"));
    assert_eq!(storage.stats().device.evictions, 0);
    drop(buffer);
    assert!(stream.download(&lazy.read(&stream)?)? == pattern(1));
    assert_eq!(storage.stats().uploaded_bytes, PART as u64);
    Ok(())
}

on_both_drivers!(objects_can_be_read_when_the_folder_cannot_be_written);
fn objects_can_be_read_when_the_folder_cannot_be_written(gpu: &Gpu) -> Result<()> {
    let is_broken = Arc::new(AtomicBool::new(false));
    let broken = is_broken.clone();
    let refuse = FaultHook::new(move |operation| {
        let fails = matches!(operation, Operation::Write { .. }) && broken.load(Ordering::SeqCst);
        fails.then_some(Fault::Errno(libc::EROFS))
    });
    let rig = Rig::with(gpu, |builder| {
        let builder = builder.device_budget(2 * PART).pinned_budget(2 * PART).host_budget(2 * PART);
        builder.disk_options(Options { faults: Some(refuse), ..Options::default() })
    })?;
    let parts = rig.parts(10)?;
    is_broken.store(true, Ordering::SeqCst);
    refused(rig.storage.insert(&pattern(10)), ErrorKind::Io);
    for (i, part) in (0..).zip(&parts) {
        assert!(rig.download(part)? == pattern(i));
    }
    Ok(())
}

on_both_drivers!(what_a_loader_owns_may_use_the_storage_as_it_is_dropped);
fn what_a_loader_owns_may_use_the_storage_as_it_is_dropped(gpu: &Gpu) -> Result<()> {
    struct Last(Stored<u32>);
    impl Drop for Last {
        fn drop(&mut self) {
            _ = self.0.read_host();
        }
    }
    let (rig, (done, is_done)) = (Rig::without_disk(gpu, [1, 1])?, mpsc::channel());
    let last = Last(rig.storage.zeros(LEN)?);
    let lazy =
        rig.storage.lazy(LEN, move |_: &mut [u32]| last.0.read_host().map(drop).or(Ok(())))?;
    lazy.read_host()?;
    thread::spawn(move || (drop(lazy), done.send(())));
    is_done.recv_timeout(Duration::from_secs(20)).expect("the drop to return");
    Ok(())
}
