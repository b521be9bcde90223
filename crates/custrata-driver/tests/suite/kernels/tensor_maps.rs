//! Tensor maps as arguments.

use std::cell::Cell;

use custrata_driver::TensorElement::{F32, U32};
use custrata_driver::sys::CUdevice_attribute;
use custrata_driver::{
    Device, DeviceBuffer, Error, ErrorKind, LaunchConfig, Result, Slice, TensorLayout, TensorMap,
    View,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, on_both_drivers, simulate};

use super::{load_hopper, refused};

const TILE: [u32; 2] = [4, 2];

on_both_drivers!(isolated a_tensor_map_keeps_and_orders_its_memory);
fn a_tensor_map_keeps_and_orders_its_memory(gpu: &Gpu) -> Result<()> {
    let (kernels, Some(module)) = (gpu.kernels()?, load_hopper(gpu)?) else { return Ok(()) };
    let (move_tile, writer, mover) = (module.function("move_tile")?, gpu.stream()?, gpu.stream()?);
    // Three rows of seven, padded to eight.
    let layout = TensorLayout::new(U32, [7, 3], TILE).stride_bytes(&[32]);
    let mut from = TensorMap::new(writer.upload(&Vec::from_iter(0..24_u32))?, &layout)?;
    let mut out = mover.zeros::<u32>(8)?;
    let mut to = TensorMap::new(out.slice_mut(..)?, &TensorLayout::new(U32, [4, 2], TILE))?;
    kernels.delay(&writer, LATE)?;
    kernels.increase(&writer, &mut from.memory_mut(), 100)?;
    // SAFETY: the kernel reads a tile of `from`, and writes one of `to`.
    unsafe { mover.launch(&move_tile, LaunchConfig::new(1, 1), (&from, &mut to, 4, 1)) }?;
    drop(from);
    assert_eq!(writer.download(&out)?, [112, 113, 114, 0, 120, 121, 122, 0]);
    Ok(())
}

on_both_drivers!(isolated a_graph_keeps_the_memory_of_its_tensor_maps);
fn a_graph_keeps_the_memory_of_its_tensor_maps(gpu: &Gpu) -> Result<()> {
    let Some(module) = load_hopper(gpu)? else { return Ok(()) };
    let (move_tile, stream) = (module.function("move_tile")?, gpu.stream()?);
    let every_other_row = TensorLayout::new(U32, [4, 4], [4, 4]).steps(&[2]);
    let from = TensorMap::new(stream.upload(&Vec::from_iter(0..16_u32))?, &every_other_row)?;
    let mut to = TensorMap::new(stream.zeros::<u32>(8)?, &TensorLayout::new(U32, [4, 2], TILE))?;
    let mut builder = stream.graph_builder()?;
    // SAFETY: the kernel reads a tile of `from`, and writes one of `to`.
    unsafe { builder.launch(&[], &move_tile, LaunchConfig::new(1, 1), (&from, &mut to, 0, 0)) }?;
    drop(from);
    stream.replay(&builder.build()?)?;
    assert_eq!(gpu.stream()?.download(&to.into_memory())?, [0, 1, 2, 3, 8, 9, 10, 11]);
    Ok(())
}

on_both_drivers!(a_layout_is_checked_against_the_rules_and_the_memory);
fn a_layout_is_checked_against_the_rules_and_the_memory(gpu: &Gpu) -> Result<()> {
    let Some(_) = load_hopper(gpu)? else { return Ok(()) };
    let memory = gpu.stream()?.alloc::<u32>(256)?;
    let map = |layout: TensorLayout| Ok::<_, Error>(TensorMap::new(memory.slice(..)?, &layout)?);
    let square = |tile| TensorLayout::new(U32, [16, 16], tile);
    let valid = [
        TensorLayout::new(F32, [256], [64]).fill_with_nan(),
        TensorLayout::new(U32, [4, 2, 2, 4, 4], [4, 1, 1, 1, 1]).l2_promotion_bytes(256),
        square([8, 8]).swizzle_bytes(32).l2_promotion_bytes(64),
        square([16, 8]).swizzle_bytes(128),
    ];
    for layout in valid {
        map(layout.clone()).unwrap_or_else(|error| panic!("{layout:?}: {error:?}"));
    }
    let invalid = [
        (TensorLayout::new(U32, [], []), "1 to 5 dimensions"),
        (TensorLayout::new(U32, [4; 6], [4; 6]), "1 to 5 dimensions"),
        (TensorLayout::new(U32, [4, 0], TILE), "extents of 1 to 2^32"),
        (TensorLayout::new(U32, [usize::MAX; 2], TILE), "extents of 1 to 2^32"),
        (TensorLayout::new(U32, [7, 3], TILE), "pad its rows"),
        (square(TILE).stride_bytes(&[]), "a stride and a step"),
        (square([4, 257]), "1 to 256"),
        (square([3, 2]), "rows are a multiple of 16"),
        (square(TILE).steps(&[9]), "steps of 1 to 8"),
        (square([16, 2]).swizzle_bytes(32), "swizzle"),
        (square(TILE).l2_promotion_bytes(32), "L2 promotion"),
        (square(TILE).fill_with_nan(), "float elements"),
    ];
    for (layout, words) in invalid {
        refused(map(layout), ErrorKind::InvalidInput, words);
    }
    refused(map(square(TILE).stride_bytes(&[80])), ErrorKind::OutOfBounds, "1264 bytes");
    let unaligned = TensorMap::new(memory.slice(1..)?, &TensorLayout::new(U32, [4], [4]));
    refused(unaligned.map_err(Error::from), ErrorKind::InvalidInput, "multiple of 16");
    Ok(())
}

#[test]
fn a_device_without_tensor_maps_says_so() {
    let support = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED;
    simulate(Simulator::builder().attribute(support.0, 0), |gpu| {
        let map = TensorMap::new(gpu.stream()?.alloc::<u32>(4)?, &TensorLayout::new(U32, [4], [4]));
        let refusal = map.unwrap_err();
        refused(Err::<(), _>(refusal.error().clone()), ErrorKind::Unsupported, "no tensor maps");
        assert_eq!(refusal.into_inner().len(), 4);
        Ok(())
    });
}

#[test]
fn a_map_whose_view_has_moved_on_reaches_no_memory() -> Result<()> {
    struct Fickle([DeviceBuffer<u32>; 2], Cell<usize>);
    impl View for Fickle {
        type Element = u32;

        fn as_slice(&self) -> Slice<'_, u32> {
            self.0[self.1.replace(1)].as_slice()
        }
    }
    let sim = Simulator::new();
    let gpu = Gpu { context: Device::new(&sim.driver(), 0)?.primary_context()?, sim: Some(sim) };
    let (stream, layout) = (gpu.stream()?, TensorLayout::new(U32, [4, 2], TILE));
    let move_tile = load_hopper(&gpu)?.expect("a simulated H100").function("move_tile")?;
    let fickle = Fickle([stream.zeros(8)?, stream.zeros(8)?], Cell::new(0));
    let from = TensorMap::new(fickle, &layout)?;
    let mut to = TensorMap::new(stream.zeros::<u32>(8)?, &layout)?;
    // SAFETY: the kernel reads a tile of `from`, and writes one of `to`.
    unsafe { stream.launch(&move_tile, LaunchConfig::new(1, 1), (&from, &mut to, 0, 0)) }?;
    assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::DeviceFault);
    Ok(())
}
