//! The order of arrays' uses, what keeps them alive, and the cache of textures.

use std::thread;

use custrata_driver::{
    ArrayShape, ArrayView, ErrorKind, Filter, RegionMut, Result, TextureDescriptor,
};
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::{Gpu, LATE, on_both_drivers, simulate};

use super::kernels::{ArrayKernels, Form, points};
use super::{numbers, refusal};

on_both_drivers!(samples_follow_stores_and_stores_follow_samples_across_streams);
fn samples_follow_stores_and_stores_follow_samples_across_streams(gpu: &Gpu) -> Result<()> {
    let (writer, reader) = (gpu.stream()?, gpu.stream()?);
    let (delays, kernels) = (gpu.kernels()?, ArrayKernels::load(gpu)?);
    let mut array = gpu.context.alloc_array::<u32>([4, 4])?;
    let (texture, mut surface) = (array.texture(&TextureDescriptor::new())?, array.surface()?);
    let at = points(&reader, &[[1.5, 2.5]])?;

    delays.delay(&writer, LATE)?;
    kernels.number(&writer, (&mut surface, Form::Plane), [4, 4, 1], 100)?;
    let source = (&texture, Form::Plane);
    let early = kernels.queue_samples::<u32>(&reader, "sample_integers", source, &at)?;
    delays.delay(&reader, LATE)?;
    let late = kernels.queue_samples::<u32>(&reader, "sample_integers", source, &at)?;
    kernels.number(&writer, (&mut surface, Form::Plane), [4, 4, 1], 200)?;

    assert_eq!(kernels.element(&gpu.stream()?, &surface, [1, 2])?, 209);
    assert_eq!([reader.download(&early)?[0][0], reader.download(&late)?[0][0]], [109, 109]);
    Ok(())
}

on_both_drivers!(textures_surfaces_and_their_work_keep_the_memory_alive);
fn textures_surfaces_and_their_work_keep_the_memory_alive(gpu: &Gpu) -> Result<()> {
    let (stream, delays, kernels) = (gpu.stream()?, gpu.kernels()?, ArrayKernels::load(gpu)?);
    let (descriptor, at) = (TextureDescriptor::new(), points(&stream, &[[1.5, 1.5]])?);
    let surface = stream.upload_array(&numbers(4), [2, 2])?.surface()?;
    let over_array = stream.upload_array(&numbers(4), [2, 2])?.texture(&descriptor)?;
    let mut pitched = gpu.context.alloc_pitched([2, 2])?;
    stream.fill_region(&mut pitched, 3_u32)?;
    let over_rows = pitched.texture(&descriptor)?;
    drop(pitched);
    gpu.device().wait_for_cleanup();

    assert_eq!(kernels.element(&stream, &surface, [1, 1])?, 3);
    for texture in [over_array, over_rows] {
        delays.delay(&stream, LATE)?;
        let source = (&texture, Form::Plane);
        let sampled = kernels.queue_samples::<u32>(&stream, "sample_integers", source, &at)?;
        drop(texture);
        gpu.device().wait_for_cleanup();
        assert_eq!(stream.download(&sampled)?[0][0], 3);
    }
    Ok(())
}

on_both_drivers!(a_graph_keeps_its_arrays_and_textures_and_refuses_slices);
fn a_graph_keeps_its_arrays_and_textures_and_refuses_slices(gpu: &Gpu) -> Result<()> {
    let (stream, kernels) = (gpu.stream()?, ArrayKernels::load(gpu)?);
    let mut input = gpu.context.alloc_pitched::<u32, 2>([2, 2])?;
    let (at, mut output) = (points(&stream, &[[1.5, 1.5]])?, stream.alloc::<[u32; 4]>(1)?);
    let graph = stream.capture(|stream| {
        let mut array = gpu.context.alloc_array([2, 2])?;
        stream.copy_region(&input, &mut array)?;
        assert_eq!(refusal(stream.download_array(&array)), Some(ErrorKind::NotAllowed));
        let source = (&array.texture(&TextureDescriptor::new())?, Form::Plane);
        stream.copy(&kernels.queue_samples(stream, "sample_integers", source, &at)?, &mut output)
    })?;
    gpu.device().wait_for_cleanup();
    for value in [5, 6] {
        gpu.stream()?.fill_region(&mut input, value)?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&output)?[0][0], value);
    }
    Ok(())
}

on_both_drivers!(the_cache_has_one_object_a_descriptor_and_keeps_nothing_alive);
fn the_cache_has_one_object_a_descriptor_and_keeps_nothing_alive(gpu: &Gpu) -> Result<()> {
    let mut array = gpu.context.alloc_array::<f32>([8, 8])?;
    let (nearest, linear) =
        (TextureDescriptor::new(), TextureDescriptor::new().filter(Filter::Linear));
    let handle = array.texture(&nearest)?.as_raw();
    assert_ne!(array.texture(&linear)?.as_raw(), handle);
    assert_eq!(array.as_array().texture(&nearest)?.as_raw(), handle);
    assert_eq!(array.surface()?.as_raw(), array.surface()?.as_raw());
    drop(array);
    gpu.device().wait_for_cleanup();
    if let Some(sim) = &gpu.sim {
        let calls = ["cuTexObjectCreate", "cuTexObjectDestroy", "cuSurfObjectDestroy"];
        assert_eq!((calls.map(|name| sim.calls_to(name)), sim.used_memory(0)), ([2, 2, 1], 0));
    }
    Ok(())
}

on_both_drivers!(threads_that_ask_at_once_share_one_texture);
fn threads_that_ask_at_once_share_one_texture(gpu: &Gpu) -> Result<()> {
    let array = gpu.context.alloc_array::<f32>([8, 8])?;
    let ask = || array.texture(&TextureDescriptor::new()).unwrap().as_raw();
    let handles = thread::scope(|s| [(); 4].map(|()| s.spawn(ask)).map(|t| t.join().unwrap()));
    assert_eq!(handles, [ask(); 4]);
    Ok(())
}

on_both_drivers!(an_array_can_be_dropped_in_a_host_function);
fn an_array_can_be_dropped_in_a_host_function(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let mut array = stream.upload_array(&numbers(4), [4])?;
    let objects = (array.texture(&TextureDescriptor::new())?, array.surface()?);
    stream.host_function(move || drop((array, objects)))?;
    stream.synchronize()?;
    gpu.device().wait_for_cleanup();
    gpu.sim.iter().for_each(|sim| assert_eq!(sim.used_memory(0), 0));
    Ok(())
}

on_both_drivers!(another_devices_stream_cannot_use_an_array);
fn another_devices_stream_cannot_use_an_array(gpu: &Gpu) -> Result<()> {
    let Some(other) = gpu.second_context()? else { return Ok(()) };
    let array = gpu.stream()?.upload_array(&numbers(4), [4])?;
    let outcome = other.new_stream()?.download_array(&array);
    assert_eq!(refusal(outcome), Some(ErrorKind::ContextMismatch));
    Ok(())
}

#[test]
fn whichever_call_fails_nothing_leaks() {
    for skip in 0.. {
        let mut unmet = 0;
        simulate(Simulator::builder(), |gpu| {
            let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
            let (shape, mut row) = (ArrayShape::new([2, 2]).with_all_levels(), [0; 2]);
            let mut program = || {
                gpu.context.array_bytes::<u32>(shape)?;
                let mut array = stream.upload_array(&numbers(5), shape)?;
                array.level_surface(1)?;
                gpu.context.alloc_pitched::<u32, 2>([2, 2])?.texture(&TextureDescriptor::new())?;
                let mut to = RegionMut::in_host(&mut row, [1, 2])?;
                stream.copy_region(&array.part([1, 0], [1, 2])?, &mut to)
            };
            sim.fail_call(skip, CUresult::CUDA_ERROR_UNKNOWN);
            let outcome = program();
            unmet = sim.cancel_failures();
            assert!(outcome.map_or(unmet == 0, |()| row == [1, 3]));
            Ok(())
        });
        if unmet > 0 {
            return assert!(skip > 20);
        }
    }
}
