//! The cache of CUDA arrays.

use std::thread;

use custrata_driver::{Array, ErrorKind, Result, TextureDescriptor};
use custrata_pool::{ArrayPool, OutOfMemory};
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::waits::{assert_blocks, assert_put_off};
use custrata_testkit::{Gpu, LATE, MIB, on_both_drivers, simulate};

const SHAPE: [usize; 2] = [500, 500];

fn padded(gpu: &Gpu) -> Result<usize> {
    gpu.context.array_bytes::<u32>(SHAPE)
}

fn several(pool: &ArrayPool, count: usize) -> Result<Vec<Array<u32>>> {
    (0..count).map(|_| pool.alloc(SHAPE)).collect()
}

on_both_drivers!(only_the_same_shape_and_type_is_reused);
fn only_the_same_shape_and_type_is_reused(gpu: &Gpu) -> Result<()> {
    let (pool, bytes) = (ArrayPool::new(&gpu.context), padded(gpu)?);
    drop(several(&pool, 2)?);
    let _again = pool.alloc::<u32>(SHAPE)?;
    let stats = pool.stats();
    assert_eq!((stats.driver_calls, stats.live_blocks), (2, 1));
    assert_eq!((stats.requested_bytes, stats.peak_requested_bytes), (1_000_000, 2_000_000));
    assert_eq!((stats.reserved_bytes, stats.cached_bytes), (2 * bytes, bytes));
    assert_eq!(stats.largest_free_bytes, bytes);
    let _others = (pool.alloc::<f32>(SHAPE)?, pool.alloc::<u32>([500, 499])?);
    assert_eq!((pool.stats().driver_calls, pool.stats().cached_bytes), (4, bytes));
    Ok(())
}

on_both_drivers!(reuse_is_ordered_behind_pending_work);
fn reuse_is_ordered_behind_pending_work(gpu: &Gpu) -> Result<()> {
    let (reader, writer, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let (pool, mut seen) = (ArrayPool::new(&gpu.context), gpu.context.alloc_pinned(16)?);
    let (ones, twos) = (writer.upload(&[1_u32; 16])?, writer.upload(&[2_u32; 16])?);
    let mut first = pool.alloc([4, 4])?;
    writer.copy_to_array(&ones, &mut first)?;
    kernels.delay(&reader, LATE)?;
    reader.copy_from_array(&first, &mut seen)?;
    drop(first);
    assert_eq!(pool.stats().pending_bytes, pool.stats().reserved_bytes);

    let mut second = pool.alloc([4, 4])?;
    writer.copy_to_array(&twos, &mut second)?;
    assert_eq!((writer.download_array(&second)?, pool.stats().driver_calls), (vec![2; 16], 1));
    assert_eq!(*seen.read()?, [1; 16]);
    Ok(())
}

on_both_drivers!(a_texture_holds_its_array_and_the_cache_does_not);
fn a_texture_holds_its_array_and_the_cache_does_not(gpu: &Gpu) -> Result<()> {
    let (pool, descriptor) = (ArrayPool::new(&gpu.context), TextureDescriptor::new());
    let texture = pool.alloc::<u32>(SHAPE)?.texture(&descriptor)?;
    assert_eq!(pool.stats().live_blocks, 1);
    drop(texture);
    assert_eq!(pool.stats().live_blocks, 0);
    gpu.device().wait_for_cleanup();
    pool.alloc::<u32>(SHAPE)?.texture(&descriptor)?;
    gpu.device().wait_for_cleanup();
    if let Some(sim) = &gpu.sim {
        assert_eq!(["cuTexObjectCreate", "cuTexObjectDestroy"].map(|f| sim.calls_to(f)), [2, 2]);
    }
    Ok(())
}

on_both_drivers!(at_the_limit_idle_arrays_make_room_and_live_ones_are_named);
fn at_the_limit_idle_arrays_make_room_and_live_ones_are_named(gpu: &Gpu) -> Result<()> {
    let limit = 3 * padded(gpu)?;
    let pool = ArrayPool::builder(&gpu.context).limit(limit).build();
    let (frames, mask) =
        (several(&pool.labelled("frames"), 2)?, pool.labelled("mask").alloc::<u32>(SHAPE)?);
    let error = pool.alloc::<f32>(SHAPE).unwrap_err();
    let detail = error.detail::<OutOfMemory>().unwrap();
    let labels: Vec<_> = detail.largest_labels.iter().map(|l| (&*l.label, l.blocks)).collect();
    assert_eq!((detail.limit, labels), (Some(limit), vec![("frames", 2), ("mask", 1)]));

    drop(mask);
    assert!(pool.alloc::<[u32; 2]>(SHAPE).is_err());
    assert_eq!(pool.stats().reserved_bytes, limit, "a refusal evicts nothing");
    let _other = pool.alloc::<f32>(SHAPE)?;
    assert_eq!((pool.stats().peak_reserved_bytes, pool.stats().cached_bytes), (limit, 0));
    drop(frames);
    Ok(())
}

on_both_drivers!(a_lowered_limit_and_trimming_give_memory_back);
fn a_lowered_limit_and_trimming_give_memory_back(gpu: &Gpu) -> Result<()> {
    let (pool, bytes) = (ArrayPool::new(&gpu.context), padded(gpu)?);
    let mut arrays = several(&pool, 4)?;
    arrays.pop();
    pool.set_limit(2 * bytes);
    assert_eq!((pool.limit(), pool.stats().reserved_bytes), (Some(2 * bytes), 3 * bytes));
    arrays.truncate(1);
    assert_eq!((pool.stats().reserved_bytes, pool.trim(), pool.trim()), (2 * bytes, bytes, 0));
    gpu.device().wait_for_cleanup();
    gpu.sim.iter().for_each(|sim| assert_eq!(sim.used_memory(0), bytes));
    pool.set_limit(None);
    several(&pool, 3).map(drop)
}

on_both_drivers!(arrays_and_their_work_outlive_the_pool);
fn arrays_and_their_work_outlive_the_pool(gpu: &Gpu) -> Result<()> {
    let (stream, pool) = (gpu.stream()?, ArrayPool::new(&gpu.context));
    let (mut kept, mut dropped) = (pool.alloc::<u32>([8])?, pool.alloc::<u32>([8])?);
    stream.fill_region(&mut dropped, 5)?;
    stream.copy_region(&dropped, &mut kept)?;
    drop((dropped, pool));
    assert_eq!(stream.download_array(&kept)?, [5; 8]);
    Ok(())
}

on_both_drivers!(threads_share_a_tight_pool);
fn threads_share_a_tight_pool(gpu: &Gpu) -> Result<()> {
    let limit = 4 * gpu.context.array_bytes::<u32>([8, 8])?;
    let pool = ArrayPool::builder(&gpu.context).limit(limit).build();
    let work = |thread: u32| -> Result<()> {
        let (stream, mut seen) = (gpu.stream()?, gpu.context.alloc_pinned(20)?);
        for round in 0..20 {
            let mut array = pool.alloc::<u32>([8, 6 + round % 3])?;
            stream.fill_region(&mut array, thread)?;
            let mut slot = seen.slice_mut(round..=round)?;
            let mut slot = custrata_driver::RegionMut::in_buffer(&mut slot, [1])?;
            stream.copy_region(&array.part([7, 5], [1, 1])?, &mut slot)?;
        }
        assert_eq!(*seen.read()?, [thread; 20]);
        Ok(())
    };
    thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|thread| scope.spawn(move || work(thread)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert!(pool.stats().peak_reserved_bytes <= limit && pool.stats().live_blocks == 0);
    Ok(())
}

#[test]
fn a_full_device_empties_the_cache_before_it_is_an_error() {
    simulate(Simulator::builder().device_memory(3 * MIB), |gpu| {
        let pool = ArrayPool::new(&gpu.context);
        drop(several(&pool, 3)?);
        let _held = pool.alloc::<[f32; 2]>(SHAPE)?;
        let before = pool.stats();
        let error = pool.alloc::<[f32; 2]>(SHAPE).unwrap_err();
        assert_eq!(error.detail::<OutOfMemory>().map(|detail| detail.limit), Some(None));
        assert_eq!(pool.stats().reserved_bytes, before.reserved_bytes);
        assert_eq!(pool.stats().peak_reserved_bytes, before.peak_reserved_bytes);
        pool.alloc::<u32>(SHAPE).map(drop)
    });
}

#[test]
fn a_failed_allocation_leaves_the_pool_empty() {
    simulate(Simulator::builder(), |gpu| {
        let (pool, sim) = (ArrayPool::new(&gpu.context), gpu.sim.as_ref().unwrap());
        assert_eq!(pool.alloc::<u8>([0]).unwrap_err().kind(), ErrorKind::InvalidInput);
        for skip in 0..2 {
            sim.fail_function("cuArray3DCreate", skip, CUresult::CUDA_ERROR_UNKNOWN);
            assert_eq!(pool.alloc::<u8>([4]).unwrap_err().kind(), ErrorKind::Driver);
            let stats = pool.stats();
            assert_eq!((stats.reserved_bytes, stats.requested_bytes, stats.live_blocks), (0, 0, 0));
        }
        Ok(())
    });
}

on_both_drivers!(an_array_that_must_make_room_is_waited_for);
fn an_array_that_must_make_room_is_waited_for(gpu: &Gpu) -> Result<()> {
    let (pool, stream) =
        (ArrayPool::builder(&gpu.context).limit(padded(gpu)?).build(), gpu.stream()?);
    let mut array = pool.alloc::<u32>(SHAPE)?;
    assert_blocks(&stream, || {
        stream.with_raw(&mut array.surface()?, |_| ())?;
        drop(array);
        pool.alloc::<f32>(SHAPE).map(drop)
    })
}

#[test]
fn a_dropped_pools_arrays_are_destroyed_only_after_their_work() {
    let make = |gpu: &Gpu| ArrayPool::new(&gpu.context).alloc::<u32>([4, 4]);
    assert_put_off("cuArrayDestroy", make, |mut array, stream| stream.fill_region(&mut array, 1));
}
