//! The driver's stream-ordered pool.

use custrata_driver::sys::CUdevice_attribute as Attribute;
use custrata_driver::{ErrorKind, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers, simulate};

use super::{kind_of, lacking, sim};

on_both_drivers!(pooled_memory_is_reused_only_behind_its_readers);
fn pooled_memory_is_reused_only_behind_its_readers(gpu: &Gpu) -> Result<()> {
    let (kernels, reader) = (gpu.kernels()?, gpu.stream()?);
    let stream = gpu.context.driver_pool()?.attach(&gpu.stream()?)?;
    let (mut first, mut copy) = (stream.alloc::<u32>(4096)?, reader.alloc::<u32>(4096)?);
    reader.fill(&mut first, 1)?;
    kernels.delay(&reader, LATE)?;
    reader.copy(&first, &mut copy)?;
    assert_eq!(kind_of(first.export()), ErrorKind::Unsupported);
    drop(first);
    let mut second = stream.alloc::<u32>(4096)?;
    stream.fill(&mut second, 2)?;
    assert_eq!(
        (reader.download(&copy)?, reader.download(&second)?),
        (vec![1; 4096], vec![2; 4096])
    );
    Ok(())
}

on_both_drivers!(isolated a_loop_on_one_stream_reuses_memory_without_waiting);
fn a_loop_on_one_stream_reuses_memory_without_waiting(gpu: &Gpu) -> Result<()> {
    let pool = gpu.context.driver_pool()?;
    pool.set_release_threshold(usize::MAX)?;
    let stream = pool.attach(&gpu.stream()?)?;
    // The first allocation makes the pool grow, which may wait.
    drop(stream.alloc::<u8>(32 * MIB)?);
    let stall = Stall::new(&stream)?;
    for _ in 0..20 {
        stream.fill(&mut stream.alloc::<u8>(32 * MIB)?.slice_mut(..8)?, 1)?;
    }
    let (waited, running) = (stream.is_idle()?, pool.stats()?);
    drop(stall);
    gpu.device().wait_for_cleanup();
    stream.synchronize()?;
    let after = pool.stats()?;
    pool.trim_to(0)?;
    let trimmed = pool.stats()?;
    let seen = format!("running {running:?}, after {after:?}, trimmed {trimmed:?}");
    assert_eq!((waited, after.used_bytes, after.peak_used_bytes), (false, 0, 32 * MIB), "{seen}");
    assert!((32 * MIB..=64 * MIB).contains(&after.reserved_bytes), "{seen}");
    assert_eq!(
        (trimmed.reserved_bytes, trimmed.peak_reserved_bytes),
        (0, after.reserved_bytes),
        "{seen}"
    );
    Ok(())
}

on_both_drivers!(a_pool_serves_only_its_own_device);
fn a_pool_serves_only_its_own_device(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    assert_eq!(kind_of(second.driver_pool()?.attach(&gpu.stream()?)), ErrorKind::ContextMismatch);
    Ok(())
}

#[test]
fn a_full_pool_waits_for_dropped_buffers_before_it_refuses() {
    simulate(Simulator::builder().device_memory(8 * MIB), |gpu| {
        let (stream, other) = (gpu.context.driver_pool()?.attach(&gpu.stream()?)?, gpu.stream()?);
        other.fill(&mut stream.alloc::<u8>(6 * MIB)?, 1)?;
        let _held = stream.alloc::<u8>(6 * MIB)?;
        assert_eq!(kind_of(stream.alloc::<u8>(6 * MIB)), ErrorKind::OutOfMemory);
        assert_eq!(sim(gpu).calls_to("cuMemAlloc"), 0);
        Ok(())
    });
}

#[test]
fn a_device_without_pools_says_so() {
    simulate(lacking(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED), |gpu| {
        assert_eq!(kind_of(gpu.context.driver_pool()), ErrorKind::Unsupported);
        Ok(())
    });
}
