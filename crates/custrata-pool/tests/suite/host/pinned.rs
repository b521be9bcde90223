//! The pinned pool.

use std::sync::{Arc, Mutex};
use std::thread;

use custrata_driver::plumbing::Resource;
use custrata_driver::sys::{CUdevice_attribute, CUresult};
use custrata_driver::{ErrorKind, PinnedBuffer, Result, Stream};
use custrata_pool::{OutOfMemory, PinnedPool, Reclaim};
use custrata_sim::Simulator;
use custrata_testkit::waits::assert_put_off;
use custrata_testkit::{Gpu, KIB, LATE, MIB, Stall, on_both_drivers, simulate};

fn limited(gpu: &Gpu, limit: usize) -> Result<PinnedPool> {
    PinnedPool::builder(&gpu.context).limit(limit).build()
}

fn filled(pool: &PinnedPool, bytes: usize, value: u8) -> Result<PinnedBuffer<u8>> {
    let mut buffer = pool.alloc(bytes)?;
    buffer.write()?.fill(value);
    Ok(buffer)
}

fn holds(stream: &Stream, buffer: &impl custrata_driver::View<Element = u8>, value: u8) -> bool {
    stream.download(buffer).is_ok_and(|bytes| bytes == vec![value; bytes.len()])
}

on_both_drivers!(isolated a_block_dropped_behind_a_stalled_upload_is_not_reused);
fn a_block_dropped_behind_a_stalled_upload_is_not_reused(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (PinnedPool::new(&gpu.context)?, gpu.stream()?);
    let (mut device, stall) = (stream.alloc(MIB)?, Stall::new(&stream)?);
    stream.copy(&filled(&pool, MIB, 1)?, &mut device)?;
    let _others = [filled(&pool, MIB, 2)?, filled(&pool, MIB, 2)?];
    assert!(pool.stats().pending_bytes == MIB && !stream.is_idle()?);
    drop(stall);
    assert!(holds(&stream, &device, 1));
    Ok(())
}

on_both_drivers!(at_the_limit_a_pending_block_is_reused_behind_its_work);
fn at_the_limit_a_pending_block_is_reused_behind_its_work(gpu: &Gpu) -> Result<()> {
    let (pool, stream, kernels) = (limited(gpu, MIB)?, gpu.stream()?, gpu.kernels()?);
    let mut devices = [stream.alloc(MIB)?, stream.alloc(MIB)?, stream.alloc(MIB)?];
    for (value, device) in (1..).zip(&mut devices) {
        kernels.delay(&stream, LATE)?;
        stream.copy(&filled(&pool, MIB, value)?, device)?;
    }
    assert!((1..).zip(&devices).all(|(value, device)| holds(&stream, device, value)));
    assert_eq!((pool.stats().peak_reserved_bytes, pool.stats().driver_calls), (MIB, 1));
    Ok(())
}

on_both_drivers!(isolated pending_neighbours_merge_and_the_rest_keeps_waiting);
fn pending_neighbours_merge_and_the_rest_keeps_waiting(gpu: &Gpu) -> Result<()> {
    let (pool, streams) = (limited(gpu, 4 * MIB)?, [gpu.stream()?, gpu.stream()?]);
    drop(pool.alloc::<u8>(4 * MIB)?);
    let mut devices = [streams[0].alloc(2 * MIB)?, streams[1].alloc(2 * MIB)?];
    let halves = [filled(&pool, 2 * MIB, 1)?, filled(&pool, 2 * MIB, 2)?];
    let stalls = [Stall::new(&streams[0])?, Stall::new(&streams[1])?];
    for ((stream, device), half) in streams.iter().zip(&mut devices).zip(halves) {
        stream.copy(&half, device)?;
    }
    let mut merged = pool.alloc::<u8>(3 * MIB)?;
    assert_eq!(pool.stats().pending_bytes, MIB);
    let mut rest = pool.alloc::<u8>(MIB)?;
    drop(stalls);
    rest.write()?.fill(9);
    merged.write()?.fill(9);
    assert!(holds(&streams[0], &devices[0], 1) && holds(&streams[1], &devices[1], 2));
    assert_eq!(pool.stats().driver_calls, 1);
    Ok(())
}

on_both_drivers!(isolated the_reuse_first_allocator_takes_a_pending_block_before_it_grows);
fn the_reuse_first_allocator_takes_a_pending_block_before_it_grows(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (PinnedPool::new(&gpu.context)?, gpu.stream()?);
    let (mut device, _stall) = (stream.alloc(2 * MIB)?, Stall::new(&stream)?);
    stream.copy(&pool.alloc::<u8>(2 * MIB)?, &mut device)?;
    let (reuse_first, usual) = (pool.reuse_first_allocator(), pool.allocator());
    let reused = Resource::allocate(&reuse_first, 2 * MIB)?;
    assert!(!reused.conflicts(custrata_driver::plumbing::Access::Read).is_empty());
    drop(reused);
    assert_eq!(pool.stats().reserved_bytes, 2 * MIB);
    let _fresh = Resource::allocate(&usual, 2 * MIB)?;
    assert_eq!(pool.stats().reserved_bytes, 4 * MIB);
    Ok(())
}

on_both_drivers!(finished_blocks_are_reused_before_the_pool_grows);
fn finished_blocks_are_reused_before_the_pool_grows(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (PinnedPool::new(&gpu.context)?, gpu.stream()?);
    let mut device = stream.alloc(2 * MIB)?;
    for _ in 0..4 {
        stream.copy(&pool.alloc::<u8>(2 * MIB)?, &mut device)?;
        // The pool is not told, and has to ask.
        gpu.context.synchronize()?;
    }
    assert_eq!(pool.stats().peak_reserved_bytes, 2 * MIB);
    Ok(())
}

fn seven_awkward_blocks_fit(gpu: &Gpu) -> Result<()> {
    let (pool, bytes) = (limited(gpu, 1024 * MIB)?, 259 * MIB / 2);
    let _held = (0..7).map(|_| pool.alloc::<u8>(bytes + 1)).collect::<Result<Vec<_>>>()?;
    let stats = pool.stats();
    assert_eq!(
        (stats.requested_bytes, stats.reserved_bytes),
        (7 * (bytes + 1), 7 * (bytes + 4096))
    );
    Ok(())
}

#[test]
fn seven_blocks_of_129_and_a_half_mib_fit_in_a_gib() {
    simulate(Simulator::builder(), seven_awkward_blocks_fit);
}

#[test]
#[ignore = "needs a GPU"]
fn seven_blocks_of_129_and_a_half_mib_fit_in_a_gib_real() {
    custrata_testkit::run_real(seven_awkward_blocks_fit);
}

on_both_drivers!(idle_and_pending_segments_are_exchanged_for_one_that_fits);
fn idle_and_pending_segments_are_exchanged_for_one_that_fits(gpu: &Gpu) -> Result<()> {
    let (pool, stream, kernels) = (limited(gpu, 6 * MIB)?, gpu.stream()?, gpu.kernels()?);
    let (mut small, mut large) = (stream.alloc(2 * MIB)?, stream.alloc(6 * MIB)?);
    let blocks = [filled(&pool, 2 * MIB, 1)?, pool.alloc(2 * MIB)?, pool.alloc(2 * MIB)?];
    kernels.delay(&stream, LATE)?;
    stream.copy(&blocks[0], &mut small)?;
    drop(blocks);
    // The driver would refuse a copy that spanned two registrations.
    stream.copy(&filled(&pool, 6 * MIB, 2)?, &mut large)?;
    assert!(holds(&stream, &small, 1) && holds(&stream, &large, 2));
    assert_eq!(pool.stats().peak_reserved_bytes, 6 * MIB);
    Ok(())
}

on_both_drivers!(a_refusal_gives_the_figures_and_leaves_the_pool_usable);
fn a_refusal_gives_the_figures_and_leaves_the_pool_usable(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 4 * MIB)?;
    let held = pool.labelled("batches").alloc::<u8>(3 * MIB)?;
    for asked in [2 * MIB, 1 << 50] {
        let error = pool.alloc::<u8>(asked).unwrap_err();
        let detail = error.detail::<OutOfMemory>().unwrap();
        assert_eq!((detail.asked_bytes, detail.limit), (asked, Some(4 * MIB)));
        assert_eq!(detail.stats.requested_bytes, 3 * MIB);
        assert_eq!(detail.largest_labels[0].label, "batches");
    }
    drop(held);
    assert_eq!(pool.alloc::<u8>(4 * MIB)?.len(), 4 * MIB);

    pool.set_limit(None);
    for asked in [1 << 50, isize::MAX as usize, usize::MAX] {
        assert_eq!(pool.alloc::<u8>(asked).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert!(pool.alloc::<u8>(0)?.is_empty() && pool.alloc::<u8>(5 * MIB).is_ok());
    Ok(())
}

on_both_drivers!(trimming_and_a_lower_limit_unpin_only_what_is_idle);
fn trimming_and_a_lower_limit_unpin_only_what_is_idle(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (PinnedPool::new(&gpu.context)?, gpu.stream()?);
    let [kept, trimmed, late] = [1, 2, 3].map(|value| filled(&pool, 2 * MIB, value).unwrap());
    drop(trimmed);
    assert_eq!((pool.trim(), pool.stats().reserved_bytes), (2 * MIB, 4 * MIB));
    assert!(gpu.sim.iter().all(|sim| sim.calls_to("cuMemHostUnregister") == 1));
    pool.set_limit(3 * MIB);
    assert_eq!((pool.limit(), pool.stats().reserved_bytes), (Some(3 * MIB), 4 * MIB));
    drop(late);
    assert_eq!(pool.stats().reserved_bytes, 2 * MIB);
    assert!(holds(&stream, &kept, 1));
    Ok(())
}

on_both_drivers!(kernels_reach_a_block_that_outlives_its_pool);
fn kernels_reach_a_block_that_outlives_its_pool(gpu: &Gpu) -> Result<()> {
    let (pool, stream, kernels) = (PinnedPool::new(&gpu.context)?, gpu.stream()?, gpu.kernels()?);
    let (_first, mut counters) = (pool.alloc::<u8>(1)?, pool.alloc::<u32>(100)?);
    drop(pool);
    counters.write()?.fill(1);
    kernels.increase(&stream, &mut counters, 2)?;
    assert_eq!(*counters.read()?, [3; 100]);
    kernels.delay(&stream, LATE)?;
    kernels.increase(&stream, &mut counters, 2)
}

#[test]
fn where_registering_fails_the_driver_allocates() {
    let unsupported = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED.0;
    let builder = Simulator::builder;
    for (builder, failing) in [
        (builder().attribute(unsupported, 0), None),
        (builder().without_function("cuMemHostRegister"), None),
        (builder(), Some("cuMemHostRegister")),
        (builder(), Some("cuMemHostGetDevicePointer")),
    ] {
        simulate(builder, |gpu| {
            let sim = gpu.sim.as_ref().unwrap();
            failing
                .inspect(|name| sim.fail_function(name, 0, CUresult::CUDA_ERROR_OPERATING_SYSTEM));
            let buffer = PinnedPool::new(&gpu.context)?.alloc::<u8>(64 * KIB)?;
            assert!(buffer.address().is_multiple_of(4096) && *buffer.read()? == [0; 64 * KIB]);
            assert_eq!(sim.calls_to("cuMemHostAlloc"), 1);
            Ok(())
        });
    }
}

#[test]
fn a_block_moves_between_devices_and_is_held_back_when_its_work_cannot_be_seen() {
    simulate(Simulator::builder().devices(2), |gpu| {
        let (sim, pool) = (gpu.sim.as_ref().unwrap(), PinnedPool::new(&gpu.context)?);
        let (near, far) = (gpu.stream()?, gpu.second_context()?.unwrap().new_stream()?);
        let (mut on_near, mut on_far) = (near.alloc(2 * MIB)?, far.alloc(2 * MIB)?);
        near.copy(&filled(&pool, 2 * MIB, 1)?, &mut on_near)?;
        near.synchronize()?;

        let block = filled(&pool, 2 * MIB, 2)?;
        assert_eq!(pool.stats().reserved_bytes, 2 * MIB);
        let stall = Stall::new(&far)?;
        far.copy(&block, &mut on_far)?;
        drop(block);
        sim.fail_function("cuEventRecord", 0, CUresult::CUDA_ERROR_UNKNOWN);
        let _other = filled(&pool, 2 * MIB, 3)?;
        assert_eq!((sim.cancel_failures(), pool.stats().pending_bytes), (0, 2 * MIB));
        drop(stall);
        assert!(holds(&near, &on_near, 1) && holds(&far, &on_far, 2));
        Ok(())
    });
}

#[test]
fn a_failed_unpinning_is_tried_again() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, pool) = (gpu.sim.as_ref().unwrap(), PinnedPool::new(&gpu.context)?);
        drop(pool.alloc::<u8>(1)?);
        sim.fail_function("cuMemHostUnregister", 0, CUresult::CUDA_ERROR_UNKNOWN);
        pool.trim();
        gpu.device().wait_for_cleanup();
        assert_eq!(sim.calls_to("cuMemHostUnregister"), 2);
        Ok(())
    });
}

on_both_drivers!(threads_share_a_tight_pool_without_a_false_refusal);
fn threads_share_a_tight_pool_without_a_false_refusal(gpu: &Gpu) -> Result<()> {
    const BLOCK: usize = 64 * KIB;
    let pool = limited(gpu, 4 * BLOCK)?;
    let work = |thread: u8| {
        let stream = gpu.stream()?;
        let mut device = stream.alloc(20 * BLOCK)?;
        for mut part in device.chunks_mut(BLOCK)? {
            stream.copy(&filled(&pool, BLOCK, thread)?, &mut part)?;
        }
        assert!(holds(&stream, &device, thread));
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Gives up one block each time that it is asked.
struct Spiller(Mutex<Vec<PinnedBuffer<u8>>>);

impl Reclaim for Spiller {
    fn reclaim(&self, _: usize) -> bool {
        self.0.lock().unwrap().pop().is_some()
    }
}

on_both_drivers!(a_reclaimer_frees_into_the_pool_that_asks_it);
fn a_reclaimer_frees_into_the_pool_that_asks_it(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 8 * MIB)?;
    let blocks = (0..4).map(|_| pool.alloc(2 * MIB)).collect::<Result<_>>()?;
    let spiller = Arc::new(Spiller(Mutex::new(blocks)));
    pool.add_reclaimer(Arc::<Spiller>::downgrade(&spiller));
    assert!(pool.alloc::<u8>(9 * MIB).is_err());
    assert!(Resource::allocate(&pool.reuse_first_allocator(), MIB).is_err());
    assert_eq!(spiller.0.lock().unwrap().len(), 4);

    let _held = pool.alloc::<u8>(3 * MIB)?;
    assert_eq!(spiller.0.lock().unwrap().len(), 2);
    assert_eq!(pool.alloc::<u8>(6 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

on_both_drivers!(poison_is_written_only_after_the_last_use);
fn poison_is_written_only_after_the_last_use(gpu: &Gpu) -> Result<()> {
    let pool = PinnedPool::builder(&gpu.context).limit(MIB).poison(true).build()?;
    let (stream, kernels) = (gpu.stream()?, gpu.kernels()?);
    let mut device = stream.alloc(MIB)?;
    kernels.delay(&stream, LATE)?;
    stream.copy(&filled(&pool, MIB, 1)?, &mut device)?;
    assert!(holds(&stream, &pool.alloc(MIB)?, 0xFF) && holds(&stream, &device, 1));
    Ok(())
}

#[test]
fn a_dropped_pools_pages_are_unpinned_only_after_their_work() {
    let make = |gpu: &Gpu| PinnedPool::new(&gpu.context)?.alloc(4);
    assert_put_off("cuMemHostUnregister", make, |mut block, stream| stream.fill(&mut block, 1_u8));
}
