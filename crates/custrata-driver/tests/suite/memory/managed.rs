//! Managed memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use custrata_driver::sys::{CUdevice_attribute as Attribute, CUmem_range_attribute as Hint};
use custrata_driver::{Advice, Attachment, ErrorKind, Location, Result, Slice};
use custrata_testkit::{Gpu, Kernels, LATE, MIB, on_both_drivers, simulate};

use super::{kind_of, lacking, sim};

const CONCURRENT: Attribute = Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
const HOST: i32 = -1;
const NOWHERE: i32 = -2;

fn hint(gpu: &Gpu, range: Slice<'_, u8>, hint: Hint) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the range is managed, and the pointer is to a live integer.
    gpu.context.call(|driver| unsafe {
        driver.cuMemRangeGetAttribute(
            (&raw mut value).cast(),
            4,
            hint,
            range.address(),
            range.len(),
        )
    })?;
    Ok(value)
}

on_both_drivers!(the_host_and_kernels_take_turns_on_managed_memory);
fn the_host_and_kernels_take_turns_on_managed_memory(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut buffer = gpu.context.alloc_managed::<u32>(2000)?;
    buffer.write()?.fill(1);
    kernels.delay(&stream, LATE)?;
    kernels.increase(&stream, &mut buffer, 2)?;
    assert_eq!(*buffer.read()?, [3; 2000]);

    // The parts share a page, and the host writes one while a kernel is due on the other.
    let (mut front, mut back) = buffer.into_split(100)?;
    kernels.delay(&stream, LATE)?;
    kernels.increase(&stream, &mut back, 1)?;
    front.write()?.fill(9);
    assert_eq!((stream.download(&front)?[99], back.with_host(|values| values[0])?), (9, 4));
    Ok(())
}

on_both_drivers!(managed_memory_serves_every_device);
fn managed_memory_serves_every_device(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let (stream, mut buffer) = (second.new_stream()?, gpu.context.alloc_managed::<u32>(8)?);
    gpu.stream()?.fill(&mut buffer, 1)?;
    stream.prefetch_managed(&buffer, Location::Device(second.device()))?;
    Kernels::load(&second)?.increase(&stream, &mut buffer, 1)?;
    assert_eq!(*buffer.read()?, [2; 8]);
    Ok(())
}

on_both_drivers!(advice_reaches_the_pages_of_its_range);
fn advice_reaches_the_pages_of_its_range(gpu: &Gpu) -> Result<()> {
    let buffer = gpu.context.alloc_managed::<u8>(4 * MIB)?;
    let (half, all, device) =
        (buffer.slice(2 * MIB..)?, buffer.slice(..)?, Location::Device(gpu.device()));
    let (mostly, preferred, accessed) = (
        Hint::CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
        Hint::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
        Hint::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY,
    );
    for (advice, asked, of_half, of_all) in [
        (Advice::ReadMostly(true), mostly, 1, 0),
        (Advice::ReadMostly(false), mostly, 0, 0),
        (Advice::PreferredLocation(Some(device)), preferred, 0, NOWHERE),
        (Advice::PreferredLocation(Some(Location::Host)), preferred, HOST, NOWHERE),
        (Advice::PreferredLocation(None), preferred, NOWHERE, NOWHERE),
        (Advice::AccessedBy(device), accessed, 0, NOWHERE),
        (Advice::NotAccessedBy(device), accessed, NOWHERE, NOWHERE),
    ] {
        gpu.context.advise_managed(&half.slice(1..)?, advice)?;
        assert_eq!(
            (hint(gpu, half, asked)?, hint(gpu, all, asked)?),
            (of_half, of_all),
            "{advice:?}"
        );
    }
    Ok(())
}

on_both_drivers!(a_prefetch_moves_pages_and_keeps_their_values);
fn a_prefetch_moves_pages_and_keeps_their_values(gpu: &Gpu) -> Result<()> {
    let (stream, mut buffer) = (gpu.stream()?, gpu.context.alloc_managed::<u8>(2 * MIB)?);
    buffer.write()?.fill(7);
    for (location, id) in [(Location::Device(gpu.device()), 0), (Location::Host, HOST)] {
        stream.prefetch_managed(&buffer, location)?;
        stream.synchronize()?;
        let last = Hint::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION;
        assert_eq!((hint(gpu, buffer.slice(..)?, last)?, buffer.read()?[MIB]), (id, 7));
    }
    // A prefetch keeps its buffer alive.
    stream.prefetch_managed(&buffer, Location::Device(gpu.device()))
}

on_both_drivers!(hints_for_other_memory_are_refused);
fn hints_for_other_memory_are_refused(gpu: &Gpu) -> Result<()> {
    let (stream, plain) = (gpu.stream()?, gpu.context.alloc::<u8>(MIB)?);
    assert_eq!(kind_of(stream.prefetch_managed(&plain, Location::Host)), ErrorKind::InvalidInput);
    assert_eq!(
        kind_of(gpu.context.advise_managed(&plain, Advice::ReadMostly(true))),
        ErrorKind::InvalidInput
    );
    Ok(())
}

on_both_drivers!(only_whole_buffers_are_attached);
fn only_whole_buffers_are_attached(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, other) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let mut buffer = gpu.context.alloc_managed::<u32>(8)?;
    stream.fill(&mut buffer, 1)?;
    // SAFETY: each kernel runs on a stream that the attachment before it allows.
    unsafe {
        stream.attach_managed(&mut buffer, Attachment::Host)?;
        stream.attach_managed(&mut buffer, Attachment::Stream)?;
        kernels.increase(&stream, &mut buffer, 1)?;
        stream.attach_managed(&mut buffer, Attachment::Global)?;
        kernels.increase(&other, &mut buffer, 1)?;
    }
    let (mut front, back) = buffer.into_split(4)?;
    // SAFETY: it restricts nothing.
    let refused = unsafe { stream.attach_managed(&mut front, Attachment::Global) };
    assert_eq!((kind_of(refused), other.download(&back)?), (ErrorKind::Unsupported, vec![3; 4]));
    Ok(())
}

#[test]
fn without_concurrent_access_attachments_are_kept() {
    (0..3)
        .for_each(|seed| simulate(lacking(CONCURRENT).seed(seed), only_whole_buffers_are_attached));
}

#[test]
fn without_concurrent_access_the_host_touches_only_what_is_attached_to_it() {
    simulate(lacking(CONCURRENT).devices(2), |gpu| {
        let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
        let mut buffer = gpu.context.alloc_managed::<u32>(8)?;
        assert_eq!(kind_of(buffer.read()), ErrorKind::Unsupported);
        assert_eq!(kind_of(buffer.write()), ErrorKind::Unsupported);

        stream.fill(&mut buffer, 1)?;
        let attaches = buffer.with_host(|values| {
            values.iter_mut().for_each(|value| *value += 1);
            sim(gpu).calls_to("cuStreamAttachMemAsync")
        })?;
        assert_eq!(attaches, 1);
        assert_eq!(stream.download(&buffer.with_host(|values| stream.upload(values))??)?, [2; 8]);
        kernels.increase(&stream, &mut buffer, 1)?;
        let panics = AssertUnwindSafe(|| buffer.with_host(|values| assert!(values.is_empty())));
        assert!(catch_unwind(panics).is_err());
        kernels.increase(&stream, &mut buffer, 1)?;
        assert_eq!(stream.download(&buffer)?, [4; 8]);

        assert_eq!(
            kind_of(stream.prefetch_managed(&buffer, Location::Host)),
            ErrorKind::Unsupported
        );
        let advice = Advice::AccessedBy(Location::Device(gpu.device()));
        assert_eq!(kind_of(gpu.context.advise_managed(&buffer, advice)), ErrorKind::Unsupported);
        let elsewhere = gpu.second_context()?.expect("two devices").new_stream()?;
        assert_eq!(kind_of(elsewhere.fill(&mut buffer, 0)), ErrorKind::ContextMismatch);

        let (mut part, _) = buffer.into_split(4)?;
        assert_eq!(kind_of(part.read()), ErrorKind::Unsupported);
        assert_eq!(kind_of(part.with_host(|_| ())), ErrorKind::Unsupported);
        Ok(())
    });
}

#[test]
fn a_device_without_managed_memory_says_so() {
    simulate(lacking(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY), |gpu| {
        assert_eq!(kind_of(gpu.context.alloc_managed::<u8>(1)), ErrorKind::Unsupported);
        Ok(())
    });
}

/// The simulator cannot see the host's own accesses, so this counts calls.
#[test]
fn the_host_gets_a_buffer_only_once_its_attachment_is_done() {
    simulate(lacking(CONCURRENT), |gpu| {
        let calls =
            || ["cuStreamAttachMemAsync", "cuStreamSynchronize"].map(|it| sim(gpu).calls_to(it));
        let mut buffer = gpu.context.alloc_managed::<u32>(4)?;
        let [attachments, waits] = calls();
        assert_eq!(buffer.with_host(|_| calls())?, [attachments + 1, waits + 1]);
        Ok(())
    });
}
