//! Created contexts, their settings, and asking for a fault.

use std::time::{Duration, Instant};

use custrata_driver::sys::Version;
use custrata_driver::{
    CachePreference, Context, ContextFlags, Device, ErrorKind, Limit, Result, SharedBankSize,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, Kernels, MIB, Stall, on_both_drivers};

on_both_drivers!(isolated a_created_context_has_its_flags_and_its_own_resources);
fn a_created_context_has_its_flags_and_its_own_resources(gpu: &Gpu) -> Result<()> {
    let flags = ContextFlags::SCHEDULE_YIELD | ContextFlags::KEEP_LOCAL_MEMORY;
    let context = gpu.device().new_context(flags)?;
    assert_eq!(Context::current(gpu.driver())?, None);
    assert_eq!(context.flags()?, flags);
    assert!(!context.is_primary() && gpu.context.is_primary() && context != gpu.context);
    assert_eq!(context.api_version()?, Version::new(3, 2));
    let memory = context.memory_info()?;
    assert!(0 < memory.free_bytes && memory.free_bytes <= memory.total_bytes);

    let (kernels, stream) = (Kernels::load(&context)?, context.new_stream()?);
    drop(context);
    let mut values = stream.zeros::<u32>(8)?;
    kernels.increase(&stream, &mut values, 2)?;
    let refusal = gpu.kernels()?.increase(&gpu.stream()?, &mut values, 1).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ContextMismatch);
    stream.context().synchronize()?;
    assert!(stream.is_idle()?);
    assert_eq!(stream.download(&values)?, [2; 8]);
    Ok(())
}

on_both_drivers!(contradictory_or_unknown_flags_are_refused);
fn contradictory_or_unknown_flags_are_refused(gpu: &Gpu) -> Result<()> {
    let both = ContextFlags::SCHEDULE_SPIN | ContextFlags::SCHEDULE_YIELD;
    for flags in [both, ContextFlags::from_bits_retain(1 << 20)] {
        let refusals =
            [gpu.device().new_context(flags).err(), gpu.device().set_primary_flags(flags).err()];
        assert_eq!(refusals.map(|e| e.map(|e| e.kind())), [Some(ErrorKind::InvalidInput); 2]);
    }
    Ok(())
}

on_both_drivers!(isolated limits_read_back_and_a_refusal_changes_nothing);
fn limits_read_back_and_a_refusal_changes_nothing(gpu: &Gpu) -> Result<()> {
    let context = &gpu.context;
    assert_eq!(context.limit(Limit::StackSize)?, 1024);
    assert_eq!(context.limit(Limit::HeapSize)?, 8 * MIB);
    for (limit, value) in [
        (Limit::StackSize, 2048),
        (Limit::PrintfBufferSize, 32 * MIB),
        (Limit::HeapSize, 16 * MIB),
        (Limit::PendingLaunchCount, 4096),
        (Limit::L2FetchGranularity, 32),
        (Limit::PersistingL2Size, 0),
    ] {
        context.set_limit(limit, value)?;
        assert_eq!(context.limit(limit)?, value, "{limit:?}");
    }
    let refusal = context.set_limit(Limit::StackSize, 64 * MIB).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput, "{refusal}");
    assert!(refusal.to_string().contains("67108864 for StackSize"), "{refusal}");
    assert_eq!(context.limit(Limit::StackSize)?, 2048);

    let major =
        custrata_driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    let expected = (gpu.device().raw_attribute(major)? >= 9).then_some(ErrorKind::Unsupported);
    assert_eq!(context.set_limit(Limit::DeviceSyncDepth, 4).err().map(|e| e.kind()), expected);
    Ok(())
}

on_both_drivers!(isolated the_cache_preference_changes_but_banks_are_fixed);
fn the_cache_preference_changes_but_banks_are_fixed(gpu: &Gpu) -> Result<()> {
    use CachePreference::{Equal, L1, Shared};
    for preference in [Shared, L1, Equal, CachePreference::None] {
        gpu.context.set_cache_preference(preference)?;
        assert_eq!(gpu.context.cache_preference()?, preference);
    }
    gpu.context.set_shared_bank_size(SharedBankSize::EightBytes)?;
    assert_eq!(gpu.context.shared_bank_size()?, SharedBankSize::FourBytes);
    Ok(())
}

on_both_drivers!(asking_for_a_fault_does_not_wait);
fn asking_for_a_fault_does_not_wait(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let _stall = Stall::new(&stream)?;
    gpu.context.check_fault()?;
    assert!(!stream.is_idle()?);
    Ok(())
}

on_unused_devices!(a_fault_is_found_without_synchronizing_faulting);
fn a_fault_is_found_without_synchronizing_faulting(
    device: &Device,
    sim: Option<&Simulator>,
) -> Result<()> {
    let stream = device.new_stream()?;
    let trap = Kernels::load(stream.context())?.module.function("trap")?;
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&trap, 1, ()) }?;
    if let Some(sim) = sim {
        // This runs the queued work, as time does on hardware.
        assert_eq!(sim.take_violations(), []);
    }
    let start = Instant::now();
    while stream.context().check_fault().is_ok() && start.elapsed() < Duration::from_secs(10) {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(stream.context().check_fault().unwrap_err().kind(), ErrorKind::DeviceFault);
    assert!(stream.context().fault().is_some());
    Ok(())
}
