//! The runtime as a whole.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use custrata::plumbing::available_memory;
use custrata::sim::Simulator;
use custrata::{Device, ErrorKind, KIB, MIB, Result, Runtime, RuntimeBuilder};
use custrata_testkit::waits::assert_blocks;
use custrata_testkit::{Gpu, LATE, in_own_process, on_both_drivers};

fn on(gpu: &Gpu) -> RuntimeBuilder {
    Runtime::builder().context(&gpu.context)
}

on_both_drivers!(data_four_times_the_budgets_goes_through_every_tier);
fn data_four_times_the_budgets_goes_through_every_tier(gpu: &Gpu) -> Result<()> {
    const LEN: usize = 16 * KIB;
    let folder = tempfile::tempdir()?;
    let (cache, budget) = (folder.path().join("made/if/missing"), 4 * LEN * size_of::<u32>());
    let builder =
        on(gpu).device_budget(budget).pinned_budget(budget).host_budget(budget).cache_dir(&cache);
    let (runtime, kernels) = (builder.clone().build()?, gpu.kernels()?);
    fs::write(cache.join("not ours"), "kept")?;
    let (storage, stream) = (runtime.storage(), runtime.stream());
    let parts = (0..16).map(|n| storage.insert(&[n; LEN])).collect::<Result<Vec<_>>>()?;
    for part in storage.scan_mut(&parts, &stream).passes(2) {
        kernels.increase(&stream, &mut part?, 100)?;
    }
    for (part, n) in parts.iter().zip(200_u32..) {
        assert!(part.read_host()?.iter().all(|&value| value == n));
    }
    let stats = storage.stats();
    assert!(
        [stats.device, stats.pinned, stats.host]
            .iter()
            .all(|tier| (1..=budget).contains(&tier.peak_bytes))
    );
    assert!(stats.disk.bytes_in > 0);
    drop((parts, stream));
    runtime.shutdown()?;
    builder.build()?.shutdown()?;
    assert_eq!(fs::read_to_string(cache.join("not ours"))?, "kept");
    Ok(())
}

on_both_drivers!(streams_come_in_turn_and_allocate_under_the_pools_limit);
fn streams_come_in_turn_and_allocate_under_the_pools_limit(gpu: &Gpu) -> Result<()> {
    let runtime = on(gpu).streams(2).device_pool_limit(8 * MIB).host_pool_limit(2 * MIB).build()?;
    let [first, second, third] = [(); 3].map(|()| runtime.stream());
    assert!(first != second && first == third);
    let _held = first.alloc::<u8>(6 * MIB)?;
    assert_eq!(second.alloc::<u8>(4 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(
        runtime.host_pool().alloc::<u8>(3 * MIB).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    let description = runtime.describe();
    for line in
        ["streams            2\n", "device_budget      7 MiB\n", "host_pool_limit    2 MiB\n"]
    {
        assert!(description.contains(line), "{description}");
    }
    Ok(())
}

on_both_drivers!(a_device_has_one_shared_runtime_with_one_lock);
fn a_device_has_one_shared_runtime_with_one_lock(gpu: &Gpu) -> Result<()> {
    let (shared, separate) = (Runtime::shared(gpu.device())?, on(gpu).build()?);
    let object = shared.storage().insert(&[1_u8])?;
    let objects = |runtime: &Runtime| runtime.storage().stats().objects;
    assert_eq!([objects(&Runtime::shared(gpu.device())?), objects(&separate)], [1, 0]);

    let released = AtomicBool::new(false);
    thread::scope(|scope| {
        let _lock = shared.lock();
        scope.spawn(|| {
            let again = Runtime::shared(gpu.device()).unwrap();
            let _lock = again.lock();
            assert!(released.load(Ordering::SeqCst));
        });
        thread::sleep(LATE);
        released.store(true, Ordering::SeqCst);
    });
    shared.shutdown()?;
    assert_eq!(*object.read_host()?, [1]);
    let fresh = Runtime::shared(gpu.device())?;
    assert_eq!(objects(&fresh), 0);
    fresh.shutdown()
}

#[test]
fn shutdown_waits_for_work_and_frees_all() -> Result<()> {
    let sim = Simulator::builder().devices(2).build();
    let runtime = Runtime::builder().driver(&sim.driver()).device(1).build()?;
    assert_eq!((runtime.device(), sim.used_memory(1)), (&Device::new(&sim.driver(), 1)?, 0));
    let (stream, (sender, ran)) = (runtime.stream(), std::sync::mpsc::channel());
    let object = runtime.storage().insert(&[1_u8; KIB])?;
    stream.copy(&object.read(&stream)?, &mut stream.alloc(KIB)?)?;
    stream.host_function(move || sender.send(()).unwrap())?;
    drop((object, stream));
    runtime.shutdown()?;
    assert_eq!((ran.try_recv(), sim.used_memory(1)), (Ok(()), 0));
    assert_eq!(sim.finish(), []);
    Ok(())
}

on_both_drivers!(a_guards_texture_is_cached_until_its_array_is_evicted);
fn a_guards_texture_is_cached_until_its_array_is_evicted(gpu: &Gpu) -> Result<()> {
    let (runtime, descriptor) = (on(gpu).build()?, custrata::TextureDescriptor::new());
    let stream = runtime.stream();
    let stored = runtime.storage().adopt_array(stream.upload_array(&[1_u32; 12], [4, 3])?)?;
    for round in 1..=2 {
        for _ in 0..3 {
            stored.read(&stream)?.texture(&descriptor)?;
        }
        stored.evict()?;
        stream.synchronize()?;
        gpu.device().wait_for_cleanup();
        assert_eq!(runtime.storage().stats().device.bytes, 0);
        if let Some(sim) = &gpu.sim {
            let calls = ["cuTexObjectCreate", "cuTexObjectDestroy"].map(|name| sim.calls_to(name));
            assert_eq!(calls, [round; 2]);
        }
    }
    Ok(())
}

on_both_drivers!(shutdown_waits_for_streams_that_are_not_the_runtimes);
fn shutdown_waits_for_streams_that_are_not_the_runtimes(gpu: &Gpu) -> Result<()> {
    let runtime = Runtime::builder().context(&gpu.context).build()?;
    assert_blocks(&gpu.stream()?, || runtime.shutdown())
}

fn host_budgets(runtime: &Runtime) -> usize {
    let stats = runtime.storage().stats();
    stats.pinned.budget + stats.host.budget
}

#[test]
fn the_default_budgets_of_several_runtimes_fit_the_machine_together() {
    in_own_process(|| {
        let (driver, available) = (Simulator::new().driver(), available_memory().unwrap());
        let start = || Runtime::builder().driver(&driver).build().unwrap();
        let runtimes = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(start)).map(|thread| thread.join().unwrap())
        });
        let budgets = runtimes.each_ref().map(host_budgets);
        assert!(budgets.iter().sum::<usize>() < available, "{budgets:?} of {available}");
        assert!(budgets.iter().all(|&budget| budget > available / 1000), "{budgets:?}");

        drop(runtimes);
        assert!(host_budgets(&start()) > available / 2);
    });
}

#[test]
fn default_budgets_leave_room_for_given_ones_that_the_machine_can_hold() {
    in_own_process(|| {
        let (driver, available) = (Simulator::new().driver(), available_memory().unwrap());
        let builder = || Runtime::builder().driver(&driver);
        let default = || host_budgets(&builder().build().unwrap());
        let _unlimited = builder().pinned_budget(usize::MAX).host_budget(0).build().unwrap();
        assert!(default() > available / 2);
        let _half = builder().pinned_budget(available / 2).host_budget(0).build().unwrap();
        assert!(default() < available / 2);
    });
}

#[test]
fn a_runtime_bounds_its_host_pools_by_its_budgets() -> Result<()> {
    const BUDGET: usize = 64 * MIB;
    for (pinned, host) in [(BUDGET, 0), (0, BUDGET)] {
        let builder = Runtime::builder().driver(&Simulator::new().driver());
        let runtime = builder.pinned_budget(pinned).host_budget(host).build()?;
        for count in [32, 8, 2, 1] {
            let store = |_| runtime.storage().insert_with::<u8>(BUDGET / count, |_| Ok(()));
            (0..count).map(store).collect::<Result<Vec<_>>>()?;
        }
        let pools = [runtime.pinned_pool().stats(), runtime.host_pool().stats()];
        let peak: usize = pools.iter().map(|pool| pool.peak_reserved_bytes).sum();
        assert!(peak <= BUDGET + BUDGET / 8 + 17 * MIB, "{peak}");
    }
    Ok(())
}
