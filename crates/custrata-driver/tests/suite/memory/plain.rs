//! Plain allocations, blocking copies and pointer attributes.

use custrata_driver::{ErrorKind, MemoryKind, Result, View};
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers};

use super::{counting, kind_of};

on_both_drivers!(blocking_copies_go_in_every_direction);
fn blocking_copies_go_in_every_direction(gpu: &Gpu) -> Result<()> {
    let (context, values) = (&gpu.context, counting(1000));
    let (mut first, mut second) = (context.alloc(1000)?, context.alloc(1000)?);
    let (mut pinned, mut other) = (context.alloc_pinned(1000)?, context.alloc_pinned(1000)?);
    let mut managed = context.alloc_managed(1000)?;
    context.copy_from_host(&values, &mut first)?;
    context.copy(&first, &mut second)?;
    context.copy(&second, &mut pinned)?;
    context.copy(&pinned, &mut other)?;
    context.copy(&other, &mut managed)?;
    context.copy(&managed.slice(990..)?, &mut first.slice_mut(5..15)?)?;
    context.copy(&other.slice(..2)?, &mut first.slice_mut(15..17)?)?;
    let mut back = [0; 14];
    context.copy_to_host(&first.slice(4..18)?, &mut back)?;
    assert_eq!(back, [4, 990, 991, 992, 993, 994, 995, 996, 997, 998, 999, 0, 1, 17]);
    assert_eq!(kind_of(context.copy(&first.slice(1..)?, &mut second)), ErrorKind::LengthMismatch);
    Ok(())
}

on_both_drivers!(a_blocking_copy_waits_for_its_buffers_and_is_then_done);
fn a_blocking_copy_waits_for_its_buffers_and_is_then_done(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, unrelated) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let (mut source, mut target) = (stream.zeros::<u32>(64)?, gpu.context.alloc(64)?);
    kernels.delay(&stream, LATE)?;
    kernels.increase(&stream, &mut source, 7)?;
    let stall = Stall::new(&unrelated)?;
    gpu.context.copy(&source, &mut target)?;
    assert!(target.resource().conflicts(custrata_driver::plumbing::Access::Write).is_empty());
    assert!(!unrelated.is_idle()?);
    drop(stall);
    assert_eq!(stream.download(&target)?, [7; 64]);
    Ok(())
}

on_both_drivers!(a_host_to_host_copy_is_ordered_like_any_other);
fn a_host_to_host_copy_is_ordered_like_any_other(gpu: &Gpu) -> Result<()> {
    let (kernels, first, second) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let (mut from, mut to) = (gpu.context.alloc_pinned(64)?, gpu.context.alloc_pinned(64)?);
    kernels.delay(&first, LATE)?;
    kernels.increase(&first, &mut from, 3)?;
    second.copy(&from, &mut to)?;
    kernels.increase(&first, &mut from, 1)?;
    assert_eq!((&*from.read()?, &*to.read()?), (&[4; 64][..], &[3; 64][..]));
    Ok(())
}

on_both_drivers!(chunks_cover_a_buffer_without_overlap);
fn chunks_cover_a_buffer_without_overlap(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let mut buffer = gpu.context.alloc::<u16>(8)?;
    for (index, mut chunk) in buffer.slice_mut(1..)?.chunks_mut(3)?.enumerate() {
        stream.fill(&mut chunk, index as u16)?;
    }
    assert_eq!(stream.download(&buffer.slice(1..)?)?, [0, 0, 0, 1, 1, 1, 2]);
    assert_eq!(buffer.chunks(usize::MAX)?.map(|chunk| chunk.len()).collect::<Vec<_>>(), [8]);
    assert_eq!(buffer.slice(..0)?.chunks(1)?.len(), 0);
    assert_eq!(kind_of(buffer.as_slice().chunks(0).map(drop)), ErrorKind::InvalidInput);
    Ok(())
}

on_both_drivers!(a_pointer_tells_its_kind_and_its_allocation);
fn a_pointer_tells_its_kind_and_its_allocation(gpu: &Gpu) -> Result<()> {
    let context = &gpu.context;
    let info = |address| Ok::<_, custrata_driver::Error>(context.pointer_info(address)?.unwrap());
    let device = context.alloc::<u8>(4 * MIB)?;
    let (start, inside) = (device.address(), device.address() + 100);
    let found = info(inside)?;
    assert_eq!((found.kind, found.device, found.exportable), (MemoryKind::Device, 0, true));
    assert_eq!(found.allocation, start..start + 4 * MIB as u64);
    assert_eq!((found.device_address, found.host_address), (Some(inside), None));

    let (pinned, managed) = (context.alloc_pinned::<u8>(MIB)?, context.alloc_managed::<u8>(MIB)?);
    for (start, kind) in
        [(pinned.address(), MemoryKind::Pinned), (managed.address(), MemoryKind::Managed)]
    {
        let (other, inside) = (info(start + 8)?, Some(start + 8));
        assert_eq!((other.kind, other.device_address, other.host_address), (kind, inside, inside));
        assert!(!other.exportable && other.allocation_id != found.allocation_id);
    }

    let pageable = [0_u8; 8];
    assert_eq!(context.pointer_info(pageable.as_ptr().addr() as u64)?, None);
    assert_eq!(context.pointer_info(0)?, None);
    Ok(())
}

on_both_drivers!(a_pointer_names_its_own_device);
fn a_pointer_names_its_own_device(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let buffer = second.alloc::<u8>(1)?;
    assert_eq!(gpu.context.pointer_info(buffer.address())?.map(|info| info.device), Some(1));
    Ok(())
}

on_both_drivers!(every_kind_can_be_empty_and_none_can_be_endless);
fn every_kind_can_be_empty_and_none_can_be_endless(gpu: &Gpu) -> Result<()> {
    let (context, flags) = (&gpu.context, custrata_driver::PinnedFlags::all());
    let (mut device, mut managed) = (context.alloc::<u32>(0)?, context.alloc_managed::<u32>(0)?);
    context.copy(&context.alloc_pinned_with(0, flags)?, &mut device)?;
    context.copy(&context.register_host(Vec::new())?, &mut managed)?;
    assert_eq!(managed.with_host(|values| values.len())?, 0);

    assert_eq!(kind_of(context.alloc::<u8>(1 << 44)), ErrorKind::OutOfMemory);
    assert_eq!(kind_of(context.alloc::<u32>(usize::MAX)), ErrorKind::OutOfMemory);
    assert_eq!(kind_of(context.alloc_managed::<u32>(usize::MAX)), ErrorKind::OutOfMemory);
    assert_eq!(
        kind_of(context.alloc_pinned_with::<u32>(usize::MAX, flags)),
        ErrorKind::OutOfMemory
    );
    assert_eq!(kind_of(context.reserve_growable::<u32>(usize::MAX)), ErrorKind::OutOfMemory);
    assert_eq!(
        kind_of(context.alloc_physical(usize::MAX, Default::default())),
        ErrorKind::OutOfMemory
    );
    Ok(())
}

on_both_drivers!(no_kind_is_allocated_in_a_host_function);
fn no_kind_is_allocated_in_a_host_function(gpu: &Gpu) -> Result<()> {
    let (stream, context, (sender, kinds)) =
        (gpu.stream()?, gpu.context.clone(), std::sync::mpsc::channel());
    stream.host_function(move || {
        _ = sender.send([
            kind_of(context.alloc::<u8>(1)),
            kind_of(context.alloc_pinned::<u8>(1)),
            kind_of(context.alloc_managed::<u8>(1)),
            kind_of(context.reserve_growable::<u8>(1)),
            kind_of(context.driver_pool()),
            kind_of(context.new_event(custrata_driver::EventFlags::INTERPROCESS)),
        ]);
    })?;
    assert_eq!(kinds.recv(), Ok([ErrorKind::NotAllowed; 6]));
    Ok(())
}
