//! Attributes, occupancy, and functions of other libraries.

use std::sync::Arc;

use custrata_driver::sys::CUfunction_attribute as Attribute;
use custrata_driver::{CachePreference, ErrorKind, Function, LaunchConfig, Result};
use custrata_sim::{Simulator, Version};
use custrata_testkit::{Gpu, KIB, LATE, on_both_drivers, simulate};

use super::{BASIC, load, refused};

fn raw_attribute(function: &Function, attribute: Attribute) -> Result<i32> {
    let (mut value, raw) = (0, function.as_raw());
    // SAFETY: the function is loaded, and the pointer is to a live local.
    function.context().call(|d| unsafe { d.cuFuncGetAttribute(&raw mut value, attribute, raw) })?;
    Ok(value)
}

on_both_drivers!(a_function_tells_its_attributes);
fn a_function_tells_its_attributes(gpu: &Gpu) -> Result<()> {
    let module = load(gpu, BASIC)?;
    let it = module.function("narrow")?.attributes();
    let fixed = (it.max_threads_per_block, it.static_shared_bytes, it.local_bytes, it.cluster);
    assert_eq!((fixed, it.ptx_target), ((96, 0, 0, None), 60), "{it:?}");
    assert!((1..=32).contains(&it.registers) && it.binary_target >= 70, "{it:?}");
    assert_eq!(module.function("scale")?.attributes().constant_bytes, 16);
    Ok(())
}

on_both_drivers!(cache_hints_are_set);
fn cache_hints_are_set(gpu: &Gpu) -> Result<()> {
    let tiled = load(gpu, BASIC)?.function("tiled")?;
    let carveout = Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    for (percent, raw) in [(Some(50), 50), (None, -1)] {
        tiled.set_shared_carveout(percent)?;
        assert_eq!(raw_attribute(&tiled, carveout)?, raw);
    }
    refused(tiled.set_shared_carveout(Some(101)), ErrorKind::InvalidInput, "101");
    tiled.set_cache_preference(CachePreference::Shared)
}

on_both_drivers!(occupancy_agrees_with_the_arithmetic);
fn occupancy_agrees_with_the_arithmetic(gpu: &Gpu) -> Result<()> {
    let (module, sm) = (load(gpu, BASIC)?, gpu.device().info()?.architecture()?);
    for function in [module.function("scale")?, module.function("tiled")?] {
        let it = function.attributes();
        for (threads, dynamic) in [(1, 0), (33, 0), (256, 0), (1024, 0), (64, 9000), (64, 56 * KIB)]
        {
            let usage = custrata_info::KernelUsage::new().registers(it.registers);
            let usage = usage.shared_bytes(it.static_shared_bytes + dynamic);
            let expected = sm.occupancy(usage, threads)?.blocks_per_sm;
            assert_eq!(function.blocks_per_sm(threads, dynamic)?, expected, "{threads}, {usage:?}");
        }
        for (threads, dynamic) in [(0, 0), (1025, 0), (u32::MAX, 0), (32, usize::MAX)] {
            assert_eq!(function.blocks_per_sm(threads, dynamic)?, 0, "{threads}, {dynamic}");
        }
    }
    Ok(())
}

on_both_drivers!(a_launch_over_elements_picks_the_block_that_fills_an_sm);
fn a_launch_over_elements_picks_the_block_that_fills_an_sm(gpu: &Gpu) -> Result<()> {
    let (module, stream) = (load(gpu, BASIC)?, gpu.stream()?);
    let tiled = module.function("tiled")?;
    assert_eq!(module.function("scale")?.best_block_size(), 256);
    assert_eq!(module.function("narrow")?.best_block_size(), 96);
    let resident = |threads| Result::<u32>::Ok(threads * tiled.blocks_per_sm(threads, 0)?);
    let best = tiled.best_block_size();
    assert!(resident(best)? > resident(256)? && resident(best)? >= resident(1024)?, "{best}");

    let queries =
        || gpu.sim.as_ref().map(|it| it.calls_to("cuOccupancyMaxActiveBlocksPerMultiprocessor"));
    let (before, mut out) = (queries(), stream.alloc::<u32>(1)?);
    // SAFETY: the kernel writes one word.
    unsafe { stream.launch(&tiled, 5000, &mut out) }?;
    assert_eq!((stream.download(&out)?, queries()), (vec![best], before));
    Ok(())
}

on_both_drivers!(a_borrowed_function_keeps_its_owner_until_its_launch_is_done);
fn a_borrowed_function_keeps_its_owner_until_its_launch_is_done(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let owner = Arc::new(load(gpu, BASIC)?.function("narrow")?);
    let (raw, watched) = (owner.as_raw(), Arc::downgrade(&owner));
    // SAFETY: the owner keeps the function loaded.
    let borrowed = unsafe { Function::from_raw(&gpu.context, raw, owner) }?;
    assert_eq!((borrowed.name(), borrowed.parameter_sizes()), ("narrow", Some(&[8][..])));
    let mut out = stream.alloc::<u32>(1)?;
    kernels.delay(&stream, LATE)?;
    // SAFETY: the kernel writes one word.
    unsafe { stream.launch(&borrowed, 1, &mut out) }?;
    assert_eq!(watched.strong_count(), 1);
    drop(borrowed);
    gpu.device().wait_for_cleanup();
    assert_eq!((watched.strong_count(), stream.is_idle()?), (0, true));
    assert_eq!(stream.download(&out)?, [96]);
    Ok(())
}

on_both_drivers!(a_borrower_never_lowers_the_shared_memory_limit);
fn a_borrower_never_lowers_the_shared_memory_limit(gpu: &Gpu) -> Result<()> {
    let (ours, stream) = (load(gpu, BASIC)?.function("narrow")?, gpu.stream()?);
    // SAFETY: the owner keeps the function loaded.
    let theirs = unsafe { Function::from_raw(&gpu.context, ours.as_raw(), ours.clone()) }?;
    let mut out = stream.alloc::<u32>(1)?;
    for (function, kib) in [(&ours, 64), (&theirs, 50), (&ours, 64)] {
        let config = LaunchConfig::new(1, 3).shared_bytes(kib * KIB);
        // SAFETY: the kernel writes one word.
        unsafe { stream.launch(function, config, &mut out) }?;
    }
    assert_eq!(stream.download(&out)?, [3]);
    Ok(())
}

#[test]
fn the_oldest_driver_checks_arguments_against_the_ptx() {
    simulate(Simulator::builder().version(Version::OLDEST), |gpu| {
        let (scale, stream) = (load(gpu, BASIC)?.function("scale")?, gpu.stream()?);
        // SAFETY: it is not launched.
        let outcome = unsafe { stream.launch(&scale, 1, (0_u64, 0_u32)) };
        refused(outcome, ErrorKind::InvalidLaunch, "[8, 8]");
        // SAFETY: the owner keeps the function loaded.
        let borrowed = unsafe { Function::from_raw(&gpu.context, scale.as_raw(), scale.clone()) }?;
        assert_eq!(borrowed.parameter_sizes(), None);
        Ok(())
    });
}
