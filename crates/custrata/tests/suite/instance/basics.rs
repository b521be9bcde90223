//! Streams, limits, fences and timing.

use custrata::info::attribute;
use custrata::{ContextFlags, ErrorKind, LaunchConfig, MIB, Placement, Result};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::runtime;

on_both_drivers!(an_instance_has_its_own_stream_or_a_borrowed_one);
fn an_instance_has_its_own_stream_or_a_borrowed_one(gpu: &Gpu) -> Result<()> {
    let (runtime, foreign) = (runtime(gpu)?, gpu.stream()?);
    // SAFETY: `foreign` outlives the handle.
    let borrowed = unsafe { gpu.context.borrow_stream(foreign.share_raw()?) }?;
    let (own, lent) = (runtime.instance()?, runtime.instance_on(&borrowed)?);
    assert_eq!((lent.stream(), lent.placement()), (&borrowed, Placement::WholeDevice));
    assert_ne!(own.stream(), runtime.instance()?.stream());
    assert_ne!(lent.id(), runtime.instance_on(&borrowed)?.id());
    assert_eq!(own.clone(), own);

    let mut values = lent.stream().alloc::<i32>(1000)?;
    lent.fill(&mut values, -2)?;
    assert_eq!((own.sum(&values)?, lent.sum(&values)?), (-2000, -2000));
    drop((lent, borrowed));
    foreign.synchronize()
}

on_both_drivers!(isolated a_stream_of_another_context_is_refused);
fn a_stream_of_another_context_is_refused(gpu: &Gpu) -> Result<()> {
    let other = gpu.device().new_context(ContextFlags::default())?.new_stream()?;
    assert_eq!(runtime(gpu)?.instance_on(&other).unwrap_err().kind(), ErrorKind::ContextMismatch);
    Ok(())
}

on_both_drivers!(the_limits_are_the_devices);
fn the_limits_are_the_devices(gpu: &Gpu) -> Result<()> {
    let (instance, info) = (runtime(gpu)?.instance()?, gpu.device().info()?);
    let (limits, sms) = (instance.limits(), info.sm_count);
    let threads = info.attribute(attribute::MAX_THREADS_PER_MULTIPROCESSOR)? as usize;
    let blocks = info.attribute(attribute::MAX_BLOCKS_PER_MULTIPROCESSOR)? as usize;
    assert_eq!((limits.sm_count, limits.concurrency), (sms, sms * threads));
    let resident = [0, 1, 129, 1024, 1025].map(|block| limits.resident_blocks(block));
    assert_eq!(resident, [0, blocks, threads / 160, threads / 1024, 0].map(|each| each * sms));

    let (spin, [_, y, _], [_, _, z]) =
        (gpu.kernels()?.module.function("spin")?, limits.max_grid, limits.max_block);
    let largest = |more: u32| {
        [
            LaunchConfig::new(1, limits.max_threads_per_block + more),
            LaunchConfig::new((1, y + more), 1),
            LaunchConfig::new(1, (1, 1, z + more)),
            LaunchConfig::new(1, 1).shared_bytes(limits.max_shared_bytes + more as usize),
        ]
        // SAFETY: the kernel touches nothing.
        .map(|shape| unsafe { instance.stream().launch(&spin, shape, 0_u64) }.map_err(|e| e.kind()))
    };
    assert_eq!((largest(0), largest(1)), ([Ok(()); 4], [Err(ErrorKind::InvalidLaunch); 4]));
    Ok(())
}

on_both_drivers!(a_fence_waits_for_one_instance_or_for_all);
fn a_fence_waits_for_one_instance_or_for_all(gpu: &Gpu) -> Result<()> {
    let (runtime, kernels) = (runtime(gpu)?, gpu.kernels()?);
    let mut instances = runtime.partition(&[1, 1])?;
    instances.push(runtime.instance()?);
    for instance in &instances {
        kernels.delay(instance.stream(), LATE)?;
        instance.fence("one")?;
        assert!(instance.stream().is_idle()?, "{instance:?}");
    }
    for late in &instances {
        kernels.delay(late.stream(), LATE)?;
        runtime.fence("all")?;
        assert!(late.stream().is_idle()?, "{late:?}, {:?}", late.placement());
    }
    Ok(())
}

on_both_drivers!(launches_and_copies_are_timed_by_events);
fn launches_and_copies_are_timed_by_events(gpu: &Gpu) -> Result<()> {
    let (instance, kernels) = (runtime(gpu)?.instance()?, gpu.kernels()?);
    let (from, mut to) = (instance.stream().zeros::<u8>(MIB)?, instance.stream().alloc(MIB)?);
    let launch = instance.stream().time(|stream| kernels.delay(stream, LATE))?;
    let copy = instance.stream().time(|stream| stream.copy(&from, &mut to))?;
    let (copied, launched) = (copy.elapsed()?, launch.elapsed()?);
    assert!(launch.is_done()? && copy.is_done()?);
    // The simulator has no timing.
    if gpu.sim.is_none() {
        assert!(launched >= LATE * 9 / 10 && !copied.is_zero(), "{launched:?}, {copied:?}");
    }
    let failed = instance.stream().time(|stream| stream.copy(&from.slice(1..)?, &mut to));
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::LengthMismatch);
    Ok(())
}
