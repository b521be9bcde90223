//! Buffers that grow in place, and the physical memory behind them.

use custrata_driver::sys::{CUdevice_attribute as Attribute, CUresult};
use custrata_driver::{ErrorKind, PhysicalFlags, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers, simulate};

use super::{kind_of, lacking, sim};

on_both_drivers!(growth_keeps_the_address_and_the_values_and_waits_for_nothing);
fn growth_keeps_the_address_and_the_values_and_waits_for_nothing(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let granule = gpu.context.physical_granularity()? / 4;
    let mut buffer = gpu.context.reserve_growable::<u32>(1 << 38)?;
    let address = buffer.address();
    assert!(buffer.is_empty() && buffer.capacity() == 1 << 38);
    buffer.grow_to(granule - 1)?;
    let stall = Stall::new(&stream)?;
    stream.fill(&mut buffer, 1)?;
    buffer.grow_to(granule + 2)?;
    buffer.grow_to(3)?;
    assert_eq!((buffer.address(), buffer.len(), stream.is_idle()?), (address, granule + 2, false));
    drop(stall);
    stream.fill(&mut buffer.slice_mut(granule - 1..)?, 2)?;
    kernels.increase(&stream, &mut buffer.slice_mut(granule - 2..)?, 10)?;
    let (_, end) = buffer.into_buffer().into_split(granule - 3)?;
    assert_eq!(stream.download(&end)?, [1, 11, 12, 12, 12]);
    assert_eq!(kind_of(end.export()), ErrorKind::Unsupported);
    Ok(())
}

on_both_drivers!(physical_memory_moves_between_buffers_with_its_values);
fn physical_memory_moves_between_buffers_with_its_values(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, granule) =
        (gpu.kernels()?, gpu.stream()?, gpu.context.physical_granularity()?);
    let (mut first, mut second) =
        (gpu.context.reserve_growable::<u32>(granule)?, gpu.context.reserve_growable::<u32>(1)?);
    first.grow_to(5)?;
    first.map(gpu.context.alloc_physical(1, PhysicalFlags::empty())?)?;
    assert_eq!(first.len(), granule / 2);
    kernels.delay(&stream, LATE)?;
    stream.fill(&mut first.slice_mut(granule / 4..)?, 8)?;

    let memory = first.unmap()?.expect("a mapping");
    assert_eq!((memory.bytes(), first.len()), (granule, granule / 4));
    second.map(memory)?;
    assert_eq!(gpu.stream()?.download(&second.slice(..4)?)?, [8; 4]);

    let refused = second.map(first.unmap()?.expect("a mapping")).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::OutOfBounds);
    assert!(first.is_empty() && first.unmap()?.is_none());
    Ok(first.map(refused.into_inner())?)
}

on_both_drivers!(a_refused_growth_changes_nothing);
fn a_refused_growth_changes_nothing(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let mut buffer = gpu.context.reserve_growable::<[u8; 3]>(1 << 40)?;
    buffer.grow_to(2)?;
    stream.fill(&mut buffer, [1, 2, 3])?;
    assert_eq!(kind_of(buffer.grow_to(buffer.capacity())), ErrorKind::OutOfMemory);
    assert_eq!(kind_of(buffer.grow_to(buffer.capacity() + 1)), ErrorKind::OutOfBounds);
    assert_eq!(kind_of(buffer.grow_to(usize::MAX)), ErrorKind::OutOfBounds);
    assert_eq!(stream.download(&buffer)?, [[1, 2, 3]; 2]);
    Ok(())
}

on_both_drivers!(memory_of_another_device_is_not_mapped);
fn memory_of_another_device_is_not_mapped(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let memory = second.alloc_physical(1, PhysicalFlags::empty())?;
    assert_eq!(
        kind_of(gpu.context.reserve_growable::<u8>(1)?.map(memory)),
        ErrorKind::ContextMismatch
    );
    Ok(())
}

#[test]
fn a_dropped_buffer_is_unmapped_after_its_work() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, mut buffer) = (gpu.stream()?, gpu.context.reserve_growable::<u8>(64 * MIB)?);
        (1..=5).try_for_each(|mebibytes| buffer.grow_to(mebibytes * MIB))?;
        assert_eq!((sim(gpu).used_memory(0), sim(gpu).calls_to("cuMemCreate")), (6 * MIB, 3));
        stream.fill(&mut buffer, 1)?;
        drop(buffer);
        gpu.device().wait_for_cleanup();
        assert_eq!(sim(gpu).used_memory(0), 0);
        Ok(())
    });
}

#[test]
fn growth_that_fails_at_any_step_can_be_tried_again() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, mut buffer) = (gpu.stream()?, gpu.context.reserve_growable::<u8>(64 * MIB)?);
        for step in ["cuMemCreate", "cuMemMap", "cuMemSetAccess"] {
            let len = buffer.len();
            sim(gpu).fail_function(step, 0, CUresult::CUDA_ERROR_UNKNOWN);
            assert_eq!(kind_of(buffer.grow_to(len + 2 * MIB)), ErrorKind::Driver);
            assert_eq!(buffer.len(), len);
            buffer.grow_to(len + 2 * MIB)?;
            stream.fill(&mut buffer, 1)?;
        }
        Ok(())
    });
}

#[test]
fn a_device_without_virtual_memory_says_so() {
    simulate(lacking(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED), |gpu| {
        assert_eq!(kind_of(gpu.context.reserve_growable::<u8>(1)), ErrorKind::Unsupported);
        assert_eq!(
            kind_of(gpu.context.alloc_physical(1, PhysicalFlags::empty())),
            ErrorKind::Unsupported
        );
        Ok(())
    });
}
