//! Pitched memory, and copies and fills of rectangles and boxes.

use custrata_driver::{
    Array, DeviceBuffer, ErrorKind, LengthMismatch, PinnedBuffer, PitchedBuffer, Pod, Region,
    RegionMut, RegionViewMut, Result,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, MIB, on_both_drivers, simulate};

use super::kernels::ArrayKernels;
use super::{numbers, refusal};

/// A box of `u32`s in each kind of memory.
enum Memory {
    Host(Vec<u32>),
    Pinned(PinnedBuffer<u32>),
    Device(DeviceBuffer<u32>),
    Pitched(PitchedBuffer<u32>),
    Array(Array<u32>),
}

impl Memory {
    fn all(gpu: &Gpu, extent: [usize; 3]) -> Result<[Self; 5]> {
        let len = extent.iter().product();
        Ok([
            Self::Host(vec![0; len]),
            Self::Pinned(gpu.context.alloc_pinned(len)?),
            Self::Device(gpu.stream()?.alloc(len)?),
            Self::Pitched(gpu.context.alloc_pitched(extent)?),
            Self::Array(gpu.context.alloc_array(extent)?),
        ])
    }

    fn region(&mut self, extent: [usize; 3]) -> Result<RegionMut<'_, u32>> {
        match self {
            Self::Host(values) => RegionMut::in_host(values, extent),
            Self::Pinned(buffer) => RegionMut::in_buffer(buffer, extent),
            Self::Device(buffer) => RegionMut::in_buffer(buffer, extent),
            Self::Pitched(buffer) => Ok(buffer.as_region_mut()),
            Self::Array(array) => Ok(array.as_region_mut()),
        }
    }
}

/// The indices of a part's elements in a packed box, row after row.
fn indices([width, height, _]: [usize; 3], at: [usize; 3], size: [usize; 3]) -> Vec<usize> {
    let along = move |axis: usize| at[axis]..at[axis] + size[axis];
    let rows = along(2).flat_map(|z| along(1).map(move |y| (z * height + y) * width));
    rows.flat_map(|row| along(0).map(move |x| row + x)).collect()
}

on_both_drivers!(parts_are_copied_between_every_pair_of_memories);
fn parts_are_copied_between_every_pair_of_memories(gpu: &Gpu) -> Result<()> {
    const FROM: [usize; 3] = [7, 5, 4];
    const TO: [usize; 3] = [5, 6, 3];
    let (stream, values) = (gpu.stream()?, numbers(7 * 5 * 4));
    let mut targets = Memory::all(gpu, TO)?;
    for (from, mut source) in Memory::all(gpu, FROM)?.into_iter().enumerate() {
        let mut source = source.region(FROM)?;
        stream.copy_region(&Region::in_host(&values, FROM)?, &mut source)?;
        for (to, target) in targets.iter_mut().enumerate() {
            for size in [[3, 4, 2], [3, 2, 1], [3, 1, 2], [2, 1, 1]] {
                let (mut target, mut expected) = (target.region(TO)?, vec![999; 5 * 6 * 3]);
                stream.fill_region(&mut target, 999)?;
                let part = source.part([4, 1, 2], size)?;
                stream.copy_region(&part, &mut target.part_mut([1, 2, 1], size)?)?;
                let moved =
                    indices(FROM, [4, 1, 2], size).into_iter().zip(indices(TO, [1, 2, 1], size));
                moved.for_each(|(from, to)| expected[to] = values[from]);
                assert_eq!(stream.download_region(&target)?, expected, "{from} to {to}, {size:?}");
            }
        }
    }
    Ok(())
}

on_both_drivers!(fills_touch_only_their_part);
fn fills_touch_only_their_part(gpu: &Gpu) -> Result<()> {
    const EXTENT: [usize; 3] = [7, 3, 3];
    fn check<T: Pod + PartialEq + std::fmt::Debug>(gpu: &Gpu, value: T) -> Result<()> {
        let stream = gpu.stream()?;
        for (at, size) in [([1, 1, 1], [5, 2, 2]), ([3, 0, 0], [1, 3, 3]), ([2, 2, 2], [3, 1, 1])] {
            let (mut buffer, mut expected) = (stream.zeros(63)?, [T::zeroed(); 63]);
            let mut part = RegionMut::in_buffer(&mut buffer, EXTENT)?.into_part(at, size)?;
            stream.fill_region(&mut part, value)?;
            indices(EXTENT, at, size).into_iter().for_each(|index| expected[index] = value);
            assert_eq!(stream.download(&buffer)?, expected);
        }
        Ok(())
    }
    check(gpu, 9_u8)?;
    check(gpu, 0x0102_u16)?;
    check(gpu, 1.5_f32)?;
    check(gpu, [1_u8, 2, 3])?;
    check(gpu, [1_u8, 2, 3, 4])?;
    check(gpu, u64::MAX)?;
    check(gpu, 1.5_f64)
}

on_both_drivers!(an_array_larger_than_a_tile_is_filled);
fn an_array_larger_than_a_tile_is_filled(gpu: &Gpu) -> Result<()> {
    let (stream, value) = (gpu.stream()?, [1, 2, 3, 4]);
    let mut array = gpu.context.alloc_array::<[u32; 4]>([16000, 17, 2])?;
    stream.fill_region(&mut array, value)?;
    assert_eq!(stream.download_region(&array.part([15999, 0, 0], [1, 17, 2])?)?, [value; 34]);
    Ok(())
}

on_both_drivers!(a_column_can_span_several_mappings);
fn a_column_can_span_several_mappings(gpu: &Gpu) -> Result<()> {
    const ROW: usize = MIB / 4;
    let (stream, mut buffer) = (gpu.stream()?, gpu.context.reserve_growable::<u32>(6 * ROW)?);
    (1..=3).try_for_each(|pairs| buffer.grow_to(pairs * 2 * ROW))?;
    let mut column =
        RegionMut::in_buffer(&mut buffer, [ROW, 6])?.into_part([ROW - 1, 0], [1, 6])?;
    stream.fill_region(&mut column, 8)?;
    let mut array = gpu.context.alloc_array([1, 6])?;
    stream.copy_region(&column, &mut array)?;
    assert_eq!(stream.download_array(&array)?, [8; 6]);
    Ok(())
}

on_both_drivers!(a_kernel_walks_pitched_rows);
fn a_kernel_walks_pitched_rows(gpu: &Gpu) -> Result<()> {
    let (first, second, kernels) = (gpu.stream()?, gpu.stream()?, ArrayKernels::load(gpu)?);
    let mut rows = gpu.context.alloc_pitched([33, 4, 2])?;
    assert!(rows.pitch() > 33 * 4 && rows.pitch().is_multiple_of(32));
    let values = first.upload(&numbers(264))?;
    first.copy_region(&Region::in_buffer(&values, [33, 4, 2])?, &mut rows)?;
    kernels.increase_rows(&second, &mut rows)?;
    assert_eq!(first.download_region(&rows)?, numbers(265)[1..]);
    Ok(())
}

on_both_drivers!(bounds_are_checked_without_overflow);
fn bounds_are_checked_without_overflow(gpu: &Gpu) -> Result<()> {
    const MAX: usize = usize::MAX;
    let stream = gpu.stream()?;
    for mut memory in Memory::all(gpu, [4, 3, 2])? {
        let region = memory.region([4, 3, 2])?;
        for (at, size) in [
            ([0, 0, 0], [5, 1, 1]),
            ([0, 3, 0], [1, 1, 1]),
            ([0, 0, 3], [1, 1, 0]),
            ([MAX, 0, 0], [2, 1, 1]),
            ([0, 2, 0], [1, MAX, 1]),
        ] {
            assert_eq!(refusal(region.part(at, size)), Some(ErrorKind::OutOfBounds));
        }
        let inner = region.part([1, 1], [2, 2])?;
        assert_eq!(refusal(inner.part([1, 0], [2, 1])), Some(ErrorKind::OutOfBounds));
        let mut turned = [0; 24];
        let copied = stream.copy_region(&region, &mut RegionMut::in_host(&mut turned, [3, 4, 2])?);
        assert!(copied.unwrap_err().detail::<LengthMismatch>().is_some());
    }
    for extent in [[3, 3], [2, 2], [(1 << 63) + 4, 2], [MAX, MAX]] {
        assert_eq!(refusal(Region::in_host(&[0_u8; 8], extent)), Some(ErrorKind::LengthMismatch));
    }
    for extent in [[MAX, MAX], [1 << 20, 1 << 20]] {
        let outcome = gpu.context.alloc_pitched::<u32, 2>(extent);
        assert_eq!(refusal(outcome), Some(ErrorKind::OutOfMemory), "{extent:?}");
    }
    Ok(())
}

on_both_drivers!(empty_regions_do_nothing);
fn empty_regions_do_nothing(gpu: &Gpu) -> Result<()> {
    let (stream, extent) = (gpu.stream()?, [usize::MAX, 0, usize::MAX]);
    let mut empty = gpu.context.alloc_pitched::<u64, 3>(extent)?;
    stream.fill_region(&mut empty, 1)?;
    stream.copy_region(&Region::in_host(&[], extent)?, &mut empty)?;
    let corner = empty.part([usize::MAX - 1, 0, usize::MAX - 1], [1, 0, 1])?;
    assert_eq!(stream.download_region(&corner)?, [0_u64; 0]);
    Ok(())
}

#[test]
fn a_pitch_that_the_driver_refuses_is_copied_row_by_row() {
    const MAX_PITCH: u32 = 11;
    simulate(Simulator::builder().attribute(MAX_PITCH, 16), |gpu| {
        let stream = gpu.stream()?;
        let buffer = stream.upload(&numbers(30))?;
        let column = Region::in_buffer(&buffer, [10, 3])?.part([4, 0], [2, 3])?;
        let mut array = gpu.context.alloc_array([2, 3])?;
        stream.copy_region(&column, &mut array)?;
        assert_eq!(stream.download_array(&array)?, [4, 5, 14, 15, 24, 25]);
        assert_eq!(stream.download_region(&column)?, [4, 5, 14, 15, 24, 25]);
        Ok(())
    });
}
