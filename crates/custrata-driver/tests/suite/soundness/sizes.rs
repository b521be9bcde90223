//! Elements of no size or of great alignment, and lengths at the edge of `usize`.

use custrata_driver::ErrorKind::{LengthMismatch, OutOfBounds, OutOfMemory};
use custrata_driver::{Pod, Region, RegionMut, Result, Zeroable};
use custrata_testkit::{Gpu, on_both_drivers};

use super::kind_of;

const MOST: usize = usize::MAX;

on_both_drivers!(any_number_of_empty_elements_takes_no_time);
fn any_number_of_empty_elements_takes_no_time(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut device, mut pinned) = (stream.zeros::<()>(MOST)?, gpu.context.alloc_pinned(MOST)?);
    stream.copy(&device, &mut pinned)?;
    stream.copy_from_host(&pinned.read()?, &mut device)?;
    assert_eq!(stream.download(&device.slice(1..)?)?.len(), MOST - 1);
    assert_eq!(gpu.context.alloc_managed::<()>(MOST)?.write()?.len(), MOST);

    let mut pitched = gpu.context.alloc_pitched::<(), 2>([1 << 40, 1 << 20])?;
    stream.fill_region(&mut pitched, ())?;
    assert_eq!(stream.download_region(&pitched)?.len(), 1 << 60);
    assert_eq!(kind_of(device.into_chunks(1).map_err(Into::into)), OutOfMemory);
    Ok(())
}

on_both_drivers!(sizes_that_would_wrap_around_are_refused);
fn sizes_that_would_wrap_around_are_refused(gpu: &Gpu) -> Result<()> {
    // Times 4, this wraps to 4; squared, the other wraps to 0.
    let (wraps, root) = (MOST / 4 + 2, 1 << 32);
    let (context, stream) = (&gpu.context, gpu.stream()?);
    let too_large = [
        stream.alloc::<u32>(wraps).map(drop),
        context.alloc_pinned::<u32>(wraps).map(drop),
        context.alloc_managed::<u32>(wraps).map(drop),
        context.reserve_growable::<u32>(wraps).map(drop),
        context.alloc_pitched::<u32, 2>([root, root]).map(drop),
    ];
    assert_eq!(too_large.map(kind_of), [OutOfMemory; 5]);

    let (values, mut nothing) = (stream.zeros::<u32>(4)?, [0_u32; 0]);
    let outside = [
        values.slice(1..=MOST).map(drop),
        Region::in_buffer(&values, [2, 2])?.part([1, 0], [MOST, 1]).map(drop),
        context.reserve_growable::<u32>(1)?.grow_to(wraps),
    ];
    assert_eq!(outside.map(kind_of), [OutOfBounds; 3]);
    assert_eq!(kind_of(RegionMut::in_host(&mut nothing, [root, root])), LengthMismatch);

    let mut flat = RegionMut::in_host(&mut nothing, [MOST, MOST, 0])?;
    stream.fill_region(&mut flat.part_mut([MOST, MOST, 0], [0; 3])?, 1)?;
    assert!(stream.download_region(&flat)?.is_empty());
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(256))]
struct Wide([u8; 256]);

// SAFETY: it is bytes, with no padding.
unsafe impl Zeroable for Wide {}
// SAFETY: as above.
unsafe impl Pod for Wide {}

on_both_drivers!(the_most_aligned_elements_are_aligned_on_the_host);
fn the_most_aligned_elements_are_aligned_on_the_host(gpu: &Gpu) -> Result<()> {
    let (stream, value) = (gpu.stream()?, Wide([7; 256]));
    // Small ones first, which a driver could pack the others behind.
    let _odd = (gpu.context.alloc_pinned::<u8>(1)?, gpu.context.alloc_managed::<u8>(1)?);
    let (_, mut pinned) = gpu.context.alloc_pinned::<Wide>(3)?.into_split(1)?;
    let mut managed = gpu.context.alloc_managed::<Wide>(2)?;
    stream.fill(&mut pinned, value)?;
    stream.copy(&pinned, &mut managed)?;
    assert!(pinned.read()?.as_ptr().is_aligned());
    managed.with_host(|values| assert!(values.as_ptr().is_aligned() && *values == [value; 2]))
}
