//! Arrays of every shape and format.

use std::fmt::Debug;

use custrata_driver::{ArrayShape, ErrorKind, HalfBits, Result, Texel};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, MIB, on_both_drivers, simulate};

use super::kernels::{ArrayKernels, Form};
use super::{numbers, refusal};

fn every_shape() -> [(ArrayShape, Form); 5] {
    [
        (ArrayShape::new([37]), Form::Line),
        (ArrayShape::new([13, 5]), Form::Plane),
        (ArrayShape::new([7, 5, 3]), Form::Volume),
        (ArrayShape::layered([9], 3), Form::Lines),
        (ArrayShape::layered([5, 4], 3), Form::Planes),
    ]
}

on_both_drivers!(every_shape_round_trips_through_slices_and_buffers);
fn every_shape_round_trips_through_slices_and_buffers(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    for shape in every_shape().into_iter().flat_map(|(s, _)| [s, s.with_all_levels()]) {
        println!("{shape}");
        let values = numbers(shape.elements());
        let first = stream.upload_array(&values, shape)?;
        let mut pinned = gpu.context.alloc_pinned(values.len())?;
        stream.copy_from_array(&first, &mut pinned)?;
        assert_eq!(*pinned.read()?, values);
        let mut second = gpu.context.alloc_array(shape)?;
        stream.copy_to_array(&stream.upload(&values)?, &mut second)?;
        assert_eq!((second.shape(), stream.download_array(&second)?), (shape, values));
    }
    Ok(())
}

on_both_drivers!(every_format_round_trips);
fn every_format_round_trips(gpu: &Gpu) -> Result<()> {
    fn check<T: Texel + PartialEq + Debug>(gpu: &Gpu, make: impl Fn(u8) -> T) -> Result<()> {
        let (stream, values) = (gpu.stream()?, (0..15).map(make).collect::<Vec<_>>());
        let array = stream.upload_array(&values, [5, 3])?;
        let corner = stream.download_region(&array.part([3, 2], [2, 1])?)?;
        assert_eq!((&corner[..], &stream.download_array(&array)?), (&values[13..], &values));
        Ok(())
    }
    macro_rules! channels {
        ($($make:expr),*) => {$(
            check(gpu, $make)?;
            check(gpu, |n| [n, n + 20].map($make))?;
            check(gpu, |n| [n, n + 20, n + 40, n + 60].map($make))?;
        )*};
    }
    channels!(u8::from, u16::from, u32::from, u8::cast_signed, i16::from, i32::from, f32::from);
    channels!(|n: u8| HalfBits(n.into()));
    Ok(())
}

on_both_drivers!(kernels_store_through_surfaces_of_every_shape_and_level);
fn kernels_store_through_surfaces_of_every_shape_and_level(gpu: &Gpu) -> Result<()> {
    let (stream, kernels) = (gpu.stream()?, ArrayKernels::load(gpu)?);
    for (plain, form) in every_shape() {
        for shape in [plain, plain.with_levels(2)] {
            let (mut array, mut first) = (gpu.context.alloc_array::<u32>(shape)?, 0);
            for level in 0..shape.levels() {
                let extent = array.level(level)?.extent();
                kernels.number(&stream, (&mut array.level_surface(level)?, form), extent, first)?;
                first += extent.iter().product::<usize>() as u32;
            }
            assert_eq!(stream.download_array(&array)?, numbers(shape.elements()), "{shape}");
        }
    }
    Ok(())
}

on_both_drivers!(levels_halve_every_dimension_but_the_layers);
fn levels_halve_every_dimension_but_the_layers(gpu: &Gpu) -> Result<()> {
    let extents = |shape: ArrayShape| {
        let array = gpu.context.alloc_array::<f32>(shape.with_all_levels())?;
        assert_eq!(refusal(array.level(array.shape().levels())), Some(ErrorKind::OutOfBounds));
        (0..array.shape().levels())
            .map(|l| Ok(array.level(l)?.extent()))
            .collect::<Result<Vec<_>>>()
    };
    assert_eq!(extents([7, 2, 5].into())?, [[7, 2, 5], [3, 1, 2], [1, 1, 1]]);
    assert_eq!(extents(ArrayShape::layered([4, 2], 9))?, [[4, 2, 9], [2, 1, 9], [1, 1, 9]]);
    Ok(())
}

on_both_drivers!(impossible_shapes_are_refused_by_name);
fn impossible_shapes_are_refused_by_name(gpu: &Gpu) -> Result<()> {
    let (invalid, unsupported) = (ErrorKind::InvalidInput, ErrorKind::Unsupported);
    for (shape, kind, words) in [
        (ArrayShape::new([4, 0]), invalid, "no size may be 0"),
        (ArrayShape::layered([4], 0), invalid, "no size may be 0"),
        (ArrayShape::new([8, 8]).with_levels(0), invalid, "1 to 4 levels"),
        (ArrayShape::new([8, 8]).with_levels(usize::MAX), invalid, "1 to 4 levels"),
        (ArrayShape::new([usize::MAX; 3]).with_all_levels(), unsupported, "exceeds"),
        (ArrayShape::layered([4, 4], 1 << 20), unsupported, "1048576 layers"),
    ] {
        let error = gpu.context.alloc_array::<[f32; 4]>(shape).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        assert_eq!(refusal(gpu.context.array_bytes::<u8>(shape)), Some(kind));
    }
    let stream = gpu.stream()?;
    assert_eq!(refusal(stream.upload_array(&[0_u8; 5], [2, 2])), Some(ErrorKind::LengthMismatch));
    assert_eq!(refusal(gpu.context.alloc_array::<f32>([16384; 3])), Some(ErrorKind::OutOfMemory));
    Ok(())
}

on_both_drivers!(an_array_too_long_for_a_surface_is_still_an_array);
fn an_array_too_long_for_a_surface_is_still_an_array(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    for shape in [ArrayShape::new([65536]), ArrayShape::new([1, 1, 20000])] {
        let mut array = gpu.context.alloc_array::<u32>(shape)?;
        assert_eq!(refusal(array.surface()), Some(ErrorKind::Unsupported), "{shape}");
        stream.fill_region(&mut array.part_mut([0], [1])?, 7)?;
        assert_eq!(stream.download_region(&array.part([0], [1])?)?, [7]);
    }
    Ok(())
}

on_both_drivers!(the_padded_size_is_known_before_allocating);
fn the_padded_size_is_known_before_allocating(gpu: &Gpu) -> Result<()> {
    for (shape, _) in every_shape() {
        let bytes = gpu.context.array_bytes::<u32>(shape.with_all_levels())?;
        println!("{shape} and its levels take {bytes}");
        assert!((4 * shape.elements()..=2 * MIB).contains(&bytes));
    }
    let shape = ArrayShape::new([4001, 3001]);
    let bytes = gpu.context.array_bytes::<u32>(shape)?;
    assert!(bytes > 4 * shape.elements() && bytes < 5 * shape.elements(), "{bytes}");
    // Other processes share a real device's free memory.
    if let Some(sim) = &gpu.sim {
        assert_eq!(sim.used_memory(0), 0);
        let _array = gpu.context.alloc_array::<u32>(shape)?;
        assert_eq!(sim.used_memory(0), bytes);
    }
    Ok(())
}

#[test]
fn the_size_is_estimated_where_the_driver_cannot_say() {
    const DEFERRED_MAPPING: u32 = 121;
    simulate(Simulator::builder().attribute(DEFERRED_MAPPING, 0), |gpu| {
        let bytes = gpu.context.array_bytes::<u32>([1000, 1000])?;
        assert!((4_000_000..4_200_000).contains(&bytes));
        Ok(())
    });
}
