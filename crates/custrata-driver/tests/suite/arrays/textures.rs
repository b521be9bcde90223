//! What textures give. The expected values follow from the documented rules of sampling.

use custrata_driver::{
    AddressMode, ArrayShape, ErrorKind, Filter, HalfBits, Region, Result, Texel, TextureDescriptor,
    TextureFlags,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, on_both_drivers, simulate};

use super::kernels::{ArrayKernels, Form};
use super::refusal;

fn nearest() -> TextureDescriptor {
    TextureDescriptor::new()
}

fn linear() -> TextureDescriptor {
    nearest().filter(Filter::Linear)
}

fn normalized() -> TextureDescriptor {
    nearest().flags(TextureFlags::NORMALIZED_COORDINATES)
}

fn ramp(len: usize) -> Vec<f32> {
    (0..len).map(|index| index as f32).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    let close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(close && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

/// Samples an array in which each element holds its index.
fn sample_ramp<const N: usize>(
    gpu: &Gpu,
    (shape, form): (impl Into<ArrayShape>, Form),
    descriptor: TextureDescriptor,
    at: &[[f32; N]],
) -> Result<Vec<f32>> {
    let (stream, shape) = (gpu.stream()?, shape.into());
    let texture = stream.upload_array(&ramp(shape.elements()), shape)?.texture(&descriptor)?;
    let values = ArrayKernels::load(gpu)?.floats(&stream, &texture, form, at)?;
    Ok(values.iter().map(|value| value[0]).collect())
}

on_both_drivers!(nearest_and_linear_filters_work_in_every_dimension);
fn nearest_and_linear_filters_work_in_every_dimension(gpu: &Gpu) -> Result<()> {
    let (line, at) = (([4], Form::Line), [[0.5], [1.0], [1.75], [9.0]]);
    assert_eq!(sample_ramp(gpu, line, nearest(), &at)?, [0.0, 1.0, 1.0, 3.0]);
    assert_eq!(sample_ramp(gpu, line, linear(), &at)?, [0.0, 0.5, 1.25, 3.0]);
    let (plane, at) = (([4, 3], Form::Plane), [[1.0, 1.0], [2.5, 1.75]]);
    assert_eq!(sample_ramp(gpu, plane, nearest(), &at)?, [5.0, 6.0]);
    assert_eq!(sample_ramp(gpu, plane, linear(), &at)?, [2.5, 7.0]);
    let (volume, at) = (([2, 2, 2], Form::Volume), [[1.0, 1.0, 1.0], [0.5, 1.5, 0.75]]);
    assert_eq!(sample_ramp(gpu, volume, nearest(), &at)?, [7.0, 2.0]);
    assert_eq!(sample_ramp(gpu, volume, linear(), &at)?, [3.5, 3.0]);
    Ok(())
}

on_both_drivers!(filtering_never_mixes_layers);
fn filtering_never_mixes_layers(gpu: &Gpu) -> Result<()> {
    let lines = (ArrayShape::layered([2], 3), Form::Lines);
    assert_eq!(sample_ramp(gpu, lines, linear(), &[[1.0, 0.0], [1.0, 2.0]])?, [0.5, 4.5]);
    let planes = (ArrayShape::layered([2, 2], 3), Form::Planes);
    assert_eq!(sample_ramp(gpu, planes, linear(), &[[1.0, 1.0, 1.0]])?, [5.5]);
    Ok(())
}

on_both_drivers!(address_modes_decide_what_lies_outside);
fn address_modes_decide_what_lies_outside(gpu: &Gpu) -> Result<()> {
    let (line, at) = (([4], Form::Line), [[-0.375], [0.375], [1.125], [2.375]]);
    for (mode, expected) in [
        (AddressMode::Clamp, [0.0, 1.0, 3.0, 3.0]),
        (AddressMode::Border, [9.0, 1.0, 9.0, 9.0]),
        (AddressMode::Wrap, [2.0, 1.0, 0.0, 1.0]),
        (AddressMode::Mirror, [1.0, 1.0, 3.0, 1.0]),
    ] {
        let descriptor = normalized().address_mode(mode).border([9.0; 4]);
        assert_eq!(sample_ramp(gpu, line, descriptor, &at)?, expected, "{mode:?}");
    }
    let wrapped = normalized().filter(Filter::Linear).address_mode(AddressMode::Wrap);
    assert_eq!(sample_ramp(gpu, line, wrapped, &[[0.0]])?, [1.5]);
    let mixed =
        normalized().address_modes([AddressMode::Wrap, AddressMode::Clamp, AddressMode::Clamp]);
    assert_eq!(sample_ramp(gpu, ([2, 2], Form::Plane), mixed, &[[1.25, 1.25]])?, [2.0]);
    Ok(())
}

on_both_drivers!(a_border_needs_no_normalized_coordinates);
fn a_border_needs_no_normalized_coordinates(gpu: &Gpu) -> Result<()> {
    let bordered = linear().address_mode(AddressMode::Border).border([9.0; 4]);
    let at = [[-3.0, 0.5], [4.0, 0.5]];
    assert_eq!(sample_ramp(gpu, ([4, 2], Form::Plane), bordered, &at)?, [9.0, 6.0]);
    Ok(())
}

on_both_drivers!(a_line_blends_the_border_only_at_its_ends);
fn a_line_blends_the_border_only_at_its_ends(gpu: &Gpu) -> Result<()> {
    let (line, bordered) =
        (([4], Form::Line), linear().address_mode(AddressMode::Border).border([9.0; 4]));
    let scaled = bordered.flags(TextureFlags::NORMALIZED_COORDINATES);
    assert_eq!(sample_ramp(gpu, line, scaled, &[[-0.75], [0.5], [1.0]])?, [9.0, 1.5, 6.0]);
    assert_eq!(sample_ramp(gpu, line, bordered, &[[-3.0], [2.0], [4.0]])?, [9.0, 1.5, 6.0]);
    Ok(())
}

on_both_drivers!(mipmap_levels_are_picked_blended_biased_and_limited);
fn mipmap_levels_are_picked_blended_biased_and_limited(gpu: &Gpu) -> Result<()> {
    // The first elements of the three levels are 0, 16 and 20.
    let source = (ArrayShape::new([4, 4]).with_all_levels(), Form::Levels);
    let sample = |descriptor, levels: [f32; 3]| {
        sample_ramp(gpu, source, descriptor, &levels.map(|level| [0.1, 0.1, level]))
    };
    assert_eq!(sample(normalized(), [0.25, 1.0, 7.0])?, [0.0, 16.0, 20.0]);
    assert_eq!(sample(normalized().level_range(1.0, 1.0), [0.0, 1.0, 2.0])?, [16.0; 3]);
    assert_eq!(sample(normalized().level_bias(1.0), [0.0, 1.0, 2.0])?, [16.0, 20.0, 20.0]);
    let flags = TextureFlags::NORMALIZED_COORDINATES | TextureFlags::EXACT_TRILINEAR;
    let blended = nearest().flags(flags).level_filter(Filter::Linear);
    assert_close(&sample(blended, [0.25, 0.5, 1.5])?, &[4.0, 8.0, 18.0], 0.1);
    Ok(())
}

on_both_drivers!(small_numbers_read_as_floats_unless_asked);
fn small_numbers_read_as_floats_unless_asked(gpu: &Gpu) -> Result<()> {
    fn texture<T: Texel>(
        gpu: &Gpu,
        value: T,
        flags: TextureFlags,
    ) -> Result<custrata_driver::Texture<'static>> {
        gpu.stream()?.upload_array(&[value], [1])?.texture(&nearest().flags(flags))
    }
    let (stream, kernels, none) = (gpu.stream()?, ArrayKernels::load(gpu)?, TextureFlags::empty());
    let floats = |texture| kernels.floats(&stream, &texture, Form::Line, &[[0.5]]).map(|v| v[0]);
    assert_close(&floats(texture(gpu, [0_u8, 51, 102, 255], none)?)?, &[0.0, 0.2, 0.4, 1.0], 1e-4);
    let signed = [i16::MIN, -32767, 0, i16::MAX];
    assert_eq!(floats(texture(gpu, signed, none)?)?, [-1.0, -1.0, 0.0, 1.0]);
    let halves = [0x3c00, 0xc100, 0x7bff, 0x7c00].map(HalfBits);
    assert_eq!(floats(texture(gpu, halves, none)?)?, [1.0, -2.5, 65504.0, f32::INFINITY]);
    let colour = floats(texture(gpu, [10_u8, 128, 255, 128], TextureFlags::SRGB)?)?;
    assert_close(&colour, &[0.003, 0.2159, 1.0, 0.502], 3e-3);

    let integers = |texture| kernels.integers(&stream, &texture, 0.5);
    let exact = TextureFlags::READ_AS_INTEGER;
    assert_eq!(integers(texture(gpu, [-128_i8, -1, 0, 127], exact)?)?, [-128, -1, 0, 127]);
    assert_eq!(integers(texture(gpu, [65535_u16, 7], exact)?)?[..2], [65535, 7]);
    assert_eq!(integers(texture(gpu, -70000_i32, none)?)?[0], -70000);
    Ok(())
}

on_both_drivers!(pitched_memory_and_aligned_buffers_can_be_sampled);
fn pitched_memory_and_aligned_buffers_can_be_sampled(gpu: &Gpu) -> Result<()> {
    let (stream, kernels) = (gpu.stream()?, ArrayKernels::load(gpu)?);
    let mut pitched = gpu.context.alloc_pitched([3, 2])?;
    stream.copy_region(&Region::in_host(&ramp(6), [3, 2])?, &mut pitched)?;
    let texture = pitched.texture(&linear())?;
    drop(pitched);
    assert_eq!(kernels.floats(&stream, &texture, Form::Plane, &[[2.0, 1.0]])?[0][0], 3.0);

    let buffer = stream.upload(&ramp(512))?;
    let whole = Region::in_buffer(&buffer, [128, 4])?;
    let texture = whole.part([0, 1], [5, 2])?.texture(&nearest())?;
    assert_eq!(kernels.floats(&stream, &texture, Form::Plane, &[[99.0, 99.0]])?[0][0], 260.0);

    let (host, array) = (ramp(8), stream.upload_array(&ramp(8), [8, 1])?);
    for unfit in [
        whole.part([64, 0], [8, 2])?,
        whole.part([0, 0], [0, 2])?,
        Region::in_buffer(&buffer, [4, 128])?,
        Region::in_buffer(&buffer, [128, 2, 2])?,
        Region::in_host(&host, [8, 1])?,
        array.level(0)?,
    ] {
        assert_eq!(refusal(unfit.texture(&nearest())), Some(ErrorKind::InvalidInput), "{unfit:?}");
    }
    let tall = gpu.context.alloc_pitched::<u8, 2>([1, 70000])?;
    assert_eq!(refusal(tall.texture(&nearest())), Some(ErrorKind::Unsupported));
    Ok(())
}

on_both_drivers!(sampling_that_cannot_work_is_refused_with_the_remedy);
fn sampling_that_cannot_work_is_refused_with_the_remedy(gpu: &Gpu) -> Result<()> {
    let (words, floats) =
        (gpu.context.alloc_array::<u32>([4])?, gpu.context.alloc_array::<f32>([4])?);
    let mipmapped = gpu.context.alloc_array::<u8>(ArrayShape::new([4]).with_all_levels())?;
    for (outcome, remedy) in [
        (words.texture(&linear()), "Filter::Nearest"),
        (floats.texture(&nearest().address_mode(AddressMode::Wrap)), "NORMALIZED_COORDINATES"),
        (floats.texture(&nearest().flags(TextureFlags::SRGB)), "`u8` channels"),
        (mipmapped.texture(&nearest()), "NORMALIZED_COORDINATES"),
        (mipmapped.texture(&normalized().level_range(2.0, 1.0)), "level range"),
        (mipmapped.texture(&normalized().level_bias(f32::NAN)), "finite level bias"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(remedy));
    }
    Ok(())
}

#[test]
fn a_closure_samples_and_uses_surfaces_as_the_ptx_does() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, kernels) = (gpu.stream()?, ArrayKernels::load(gpu)?);
        let run = || {
            let mut surface = stream.upload_array(&[0_u32; 6], [3, 2])?.surface()?;
            kernels.number(&stream, (&mut surface, Form::Plane), [3, 2, 1], 10)?;
            let sampled = sample_ramp(gpu, ([3, 2], Form::Plane), linear(), &[[1.0, 1.25]])?;
            Ok::<_, custrata_driver::Error>((kernels.element(&stream, &surface, [2, 1])?, sampled))
        };
        assert_eq!(run()?, (15, vec![2.75]));
        let sim = gpu.sim.as_ref().unwrap();
        sim.register_kernel("sample_floats", |k| {
            let (texture, at, out) = (k.arg(0)?, k.arg(2)?, k.arg(3)?);
            let at = k.read::<f32>(at, 2)?;
            k.sample::<f32>(texture, &at).and_then(|channels| k.write(out, &channels))
        });
        sim.register_kernel("number", |k| k.arg(0).and_then(|it| k.surface_write(it, &[2, 1], 99)));
        sim.register_kernel("load", |k| {
            let (surface, out) = (k.arg(0)?, k.arg(3)?);
            k.surface_read::<u32>(surface, &[2, 1]).and_then(|value| k.write(out, &[value]))
        });
        assert_eq!(run()?, (99, vec![2.75]));
        Ok(())
    });
}
