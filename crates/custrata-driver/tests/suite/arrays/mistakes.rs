//! Mistakes with arrays and textures, which only the simulator reports.

use std::ptr;

use custrata_driver::sys::{
    CUDA_ARRAY3D_DESCRIPTOR, CUDA_RESOURCE_DESC, CUDA_TEXTURE_DESC, CUarray, CUarray_format,
};
use custrata_driver::{Result, Stream, TextureDescriptor};
use custrata_sim::{Simulator, ViolationKind};
use custrata_testkit::Gpu;

use super::kernels::{ArrayKernels, Form};

const WORDS: CUarray_format = CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32;

/// An array of one word.
fn raw_array(gpu: &Gpu) -> Result<CUarray> {
    let descriptor = CUDA_ARRAY3D_DESCRIPTOR {
        Width: 1,
        Height: 1,
        Depth: 0,
        Format: WORDS,
        NumChannels: 1,
        Flags: 0,
    };
    let mut array = ptr::null_mut();
    // SAFETY: the pointers are to live locals.
    gpu.context.call(|driver| unsafe { driver.cuArray3DCreate(&raw mut array, &descriptor) })?;
    Ok(array)
}

fn over_array(array: CUarray) -> CUDA_RESOURCE_DESC {
    let mut memory = CUDA_RESOURCE_DESC::default();
    memory.res.array.hArray = array;
    memory
}

fn raw_texture(gpu: &Gpu, memory: &CUDA_RESOURCE_DESC) -> Result<u64> {
    let (mut texture, sampling) = (0, CUDA_TEXTURE_DESC { flags: 1, ..Default::default() });
    // SAFETY: the pointers are to live values.
    gpu.context.call(|driver| unsafe {
        driver.cuTexObjectCreate(&raw mut texture, memory, &sampling, ptr::null())
    })?;
    Ok(texture)
}

/// Samples a 2D texture by its handle alone, so that nothing is tracked.
fn sample_untracked(gpu: &Gpu, stream: &Stream, texture: u64) -> Result<()> {
    let kernel = ArrayKernels::load(gpu)?.0.function("sample_integers")?;
    let (at, mut out) = (stream.zeros::<[f32; 4]>(1)?, stream.alloc::<[u32; 4]>(1)?);
    // SAFETY: it only runs on the simulator, which checks every access.
    unsafe { stream.launch(&kernel, 1, (texture, Form::Plane as u32, &at, &mut out, 1_usize)) }?;
    // Dropping them would let the cleanup thread observe the kernel's end.
    std::mem::forget((kernel, at, out));
    Ok(())
}

/// The kinds of mistake, other than leaks, that the simulator finds in a program.
fn mistakes(program: impl FnOnce(&Gpu, &Stream) -> Result<()>) -> Vec<ViolationKind> {
    let sim = Simulator::new();
    let context =
        custrata_driver::Device::new(&sim.driver(), 0).unwrap().primary_context().unwrap();
    let (stream, gpu) = (context.new_stream().unwrap(), Gpu { context, sim: Some(sim.clone()) });
    program(&gpu, &stream).unwrap();
    _ = gpu.context.synchronize();
    sim.take_violations().iter().map(|violation| violation.kind()).collect()
}

#[test]
fn a_sample_that_nothing_orders_against_a_store_is_a_race() {
    let found = mistakes(|gpu, stream| {
        let (kernels, other) = (ArrayKernels::load(gpu)?, gpu.stream()?);
        let mut array = stream.upload_array(&[0_u32], [1, 1])?;
        sample_untracked(gpu, stream, array.texture(&TextureDescriptor::new())?.as_raw())?;
        kernels.number(&other, (&mut array.surface()?, Form::Plane), [1; 3], 0)?;
        gpu.context.synchronize()
    });
    assert_eq!(found, [ViolationKind::Race]);
}

#[test]
fn a_raw_texture_does_not_keep_its_array_alive() {
    let found = mistakes(|gpu, stream| {
        let array = raw_array(gpu)?;
        let texture = raw_texture(gpu, &over_array(array))?;
        // SAFETY: no work uses it yet.
        gpu.context.call(|driver| unsafe { driver.cuArrayDestroy(array) })?;
        assert_eq!(raw_array(gpu)?, array, "the handle is recycled");
        sample_untracked(gpu, stream, texture)
    });
    assert_eq!(found, [ViolationKind::UseAfterFree]);
}

#[test]
fn destroying_a_texture_under_queued_work_is_reported() {
    let found = mistakes(|gpu, stream| {
        let memory = over_array(raw_array(gpu)?);
        let texture = raw_texture(gpu, &memory)?;
        sample_untracked(gpu, stream, texture)?;
        // SAFETY: the simulator checks the later use.
        gpu.context.call(|driver| unsafe { driver.cuTexObjectDestroy(texture) })?;
        raw_texture(gpu, &memory).map(drop)
    });
    assert_eq!(found, [ViolationKind::StaleHandle]);
}

#[test]
fn an_unwritten_sample_and_a_store_outside_the_array_are_reported() {
    let found = mistakes(|gpu, stream| {
        let (kernels, mut array) =
            (ArrayKernels::load(gpu)?, gpu.context.alloc_array::<u32>([2, 2])?);
        sample_untracked(gpu, stream, array.texture(&TextureDescriptor::new())?.as_raw())?;
        kernels.number(stream, (&mut array.surface()?, Form::Plane), [3, 2, 1], 0)
    });
    assert_eq!(found, [ViolationKind::UnwrittenRead, ViolationKind::IllegalAddress]);
}
