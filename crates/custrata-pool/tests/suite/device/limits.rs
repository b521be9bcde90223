//! Limits, trimming, and running out.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use custrata_driver::{DeviceBuffer, ErrorKind, Result};
use custrata_pool::{DevicePool, OutOfMemory, Reclaim};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, MIB, on_both_drivers, simulate};

use super::{WORDS, address, checkerboard, filled, holds, limited};

on_both_drivers!(a_refusal_explains_itself_and_leaves_the_pool_usable);
fn a_refusal_explains_itself_and_leaves_the_pool_usable(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 8)?;
    let stream = pool.new_stream()?;
    let weights = pool.labelled("weights").attach(&stream)?;
    let held =
        (weights.alloc::<u8>(2 * MIB)?, weights.alloc::<u8>(MIB)?, stream.alloc::<u8>(2 * MIB)?);
    let error = stream.alloc::<u8>(4 * MIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(
        error.to_string(),
        "the device pool is out of memory: no room for 4 MiB under its limit of 8 MiB; of 6 MiB \
         reserved, 5 MiB is live, 1 MiB cached and 0 B pending, and the largest free run is \
         1 MiB; the largest labels are \"weights\" 3 MiB in 2 blocks, unlabelled 2 MiB in 1 block; \
         free buffers or raise the limit"
    );
    let detail = error.detail::<OutOfMemory>().unwrap();
    assert_eq!((detail.asked_bytes, detail.limit), (4 * MIB, Some(8 * MIB)));
    drop(held);
    assert_eq!(stream.alloc::<u8>(8 * MIB)?.len(), 8 * MIB);
    Ok(())
}

on_both_drivers!(an_impossible_size_is_refused_without_growing);
fn an_impossible_size_is_refused_without_growing(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let allocator = pool.aligned(2 * MIB)?.raw_allocator(&gpu.stream()?)?;
    for bytes in [1 << 50, isize::MAX as usize, usize::MAX - 100, usize::MAX] {
        let error = allocator.allocate(bytes).unwrap_err();
        assert_eq!(error.detail::<OutOfMemory>().unwrap().asked_bytes, bytes);
    }
    assert_eq!(pool.stats().driver_calls, 0);
    Ok(())
}

on_both_drivers!(a_small_limit_that_is_not_whole_pages_is_usable_in_full);
fn a_small_limit_that_is_not_whole_pages_is_usable_in_full(gpu: &Gpu) -> Result<()> {
    for limit in [128 * KIB, 3 * MIB] {
        let pool = DevicePool::builder(&gpu.context).limit(limit).build()?;
        let stream = pool.new_stream()?;
        let _halves = (stream.alloc::<u8>(limit / 2)?, stream.alloc::<u8>(limit / 2)?);
        assert_eq!(stream.alloc::<u8>(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(pool.stats().peak_reserved_bytes, limit);
    }
    Ok(())
}

on_both_drivers!(a_lowered_limit_takes_hold_as_blocks_are_freed);
fn a_lowered_limit_takes_hold_as_blocks_are_freed(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let mut kept = checkerboard(&stream)?;
    stream.synchronize()?;
    pool.set_limit(4 * MIB);
    assert_eq!((pool.limit(), pool.stats().reserved_bytes), (Some(4 * MIB), 6 * MIB));
    assert_eq!(stream.alloc::<u8>(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    kept.pop();
    gpu.device().wait_for_cleanup();
    assert_eq!(pool.stats().reserved_bytes, 4 * MIB);
    assert!(holds(&stream, &kept[1], 1)?);
    pool.set_limit(None);
    stream.alloc::<u8>(20 * MIB).map(drop)
}

on_both_drivers!(trimmed_addresses_are_used_again);
fn trimmed_addresses_are_used_again(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let (low, high) = (stream.alloc::<u32>(4 * WORDS)?, filled(&stream, 2 * WORDS, 3)?);
    let place = address(&low);
    drop(low);
    assert_eq!(pool.trim(), 4 * MIB);
    let again = filled(&stream, 4 * WORDS, 4)?;
    assert_eq!(address(&again), place);
    assert!(holds(&stream, &again, 4)? && holds(&stream, &high, 3)?);
    Ok(())
}

on_both_drivers!(idle_plain_allocations_make_way_for_a_larger_one);
fn idle_plain_allocations_make_way_for_a_larger_one(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).virtual_memory(false).limit(12 * MIB).build()?;
    let stream = pool.new_stream()?;
    let kept = checkerboard(&stream)?;
    let large = filled(&stream, 6 * WORDS, 2)?;
    assert!(holds(&stream, &large, 2)? && holds(&stream, &kept[2], 1)?);
    assert_eq!(pool.stats().peak_reserved_bytes, 12 * MIB);
    Ok(())
}

#[test]
fn memory_that_another_process_takes_is_worked_around() {
    simulate(Simulator::builder().device_memory(64 * MIB), |gpu| {
        let (sim, pool) = (gpu.sim.as_ref().unwrap(), DevicePool::new(&gpu.context)?);
        let stream = pool.new_stream()?;
        let _kept = checkerboard(&stream)?;
        sim.set_foreign_memory(50 * MIB);
        let error = stream.alloc::<u8>(10 * MIB).unwrap_err();
        assert_eq!(error.detail::<OutOfMemory>().unwrap().limit, None);
        assert_eq!(sim.used_memory(0), pool.stats().reserved_bytes);
        assert_eq!(pool.stats().reserved_bytes, 12 * MIB, "a failed growth is undone");
        let large = filled(&stream, 8 * WORDS, 2)?;
        assert!(holds(&stream, &large, 2)?);
        sim.set_foreign_memory(0);
        stream.alloc::<u8>(40 * MIB).map(drop)
    });
}

#[test]
fn dropped_plain_buffers_are_freed_before_the_pool_gives_up() {
    simulate(Simulator::builder().device_memory(16 * MIB), |gpu| {
        let stream = gpu.stream()?;
        drop(filled(&stream, 12 * WORDS, 1)?);
        DevicePool::new(&gpu.context)?.attach(&stream)?.alloc::<u8>(12 * MIB).map(drop)
    });
}

/// Frees one buffer each time that it is asked.
struct Spiller(DevicePool, Mutex<Vec<DeviceBuffer<u8>>>);

impl Reclaim for Spiller {
    fn reclaim(&self, _: usize) -> bool {
        // These take every lock of the pool.
        let _ = (self.0.stats(), self.0.limit());
        self.1.lock().unwrap().pop().is_some()
    }
}

on_both_drivers!(a_reclaimer_frees_into_the_pool_that_is_asking);
fn a_reclaimer_frees_into_the_pool_that_is_asking(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 16)?;
    let stream = pool.new_stream()?;
    let objects: Result<_> = (0..4).map(|_| stream.alloc(4 * MIB)).collect();
    let spiller = Arc::new(Spiller(pool.clone(), Mutex::new(objects?)));
    pool.add_reclaimer(Arc::downgrade(&spiller) as _);
    let left = || spiller.1.lock().unwrap().len();

    assert!(pool.reuse_first_allocator(&stream)?.allocate(MIB).is_err());
    assert!(stream.alloc::<u8>(17 * MIB).is_err());
    assert_eq!(left(), 4, "neither the reuse-first allocator nor a hopeless request may spill");
    let _fifth = stream.alloc::<u8>(4 * MIB)?;
    let _double = stream.alloc::<u8>(8 * MIB)?;
    assert_eq!(left(), 1);
    assert_eq!(stream.alloc::<u8>(8 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

on_both_drivers!(a_request_for_more_than_the_whole_pages_of_the_limit_is_refused_at_once);
fn a_request_for_more_than_the_whole_pages_of_the_limit_is_refused_at_once(
    gpu: &Gpu,
) -> Result<()> {
    let (pool, bytes) = (limited(gpu, 65)?, 64 * MIB + MIB / 2);
    let stream = pool.new_stream()?;
    let spiller = Arc::new(Spiller(pool.clone(), Mutex::new(vec![stream.alloc(4 * MIB)?])));
    pool.add_reclaimer(Arc::downgrade(&spiller) as _);
    let awaited = pool.alloc_async::<u8>(&stream, bytes).wait();
    for refusal in [stream.alloc::<u8>(bytes), awaited] {
        let message = refusal.unwrap_err().to_string();
        assert!(message.contains("its limit of 65 MiB (64 MiB in whole pages);"), "{message}");
    }
    assert_eq!(spiller.1.lock().unwrap().len(), 1, "nothing is spilled in vain");
    stream.alloc::<u8>(64 * MIB).map(drop)
}

on_both_drivers!(a_waiter_is_woken_once_by_a_free_or_a_new_limit);
fn a_waiter_is_woken_once_by_a_free_or_a_new_limit(gpu: &Gpu) -> Result<()> {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }
    let (pool, count) = (limited(gpu, 2)?, Arc::new(Count(AtomicUsize::new(0))));
    let (stream, waker) = (pool.new_stream()?, Waker::from(count.clone()));
    pool.wake_on_free(&waker);
    let buffers = (stream.alloc::<u8>(1)?, stream.alloc::<u8>(1)?);
    assert_eq!(count.0.load(Ordering::SeqCst), 0);
    drop(buffers);
    assert_eq!(count.0.load(Ordering::SeqCst), 1);
    pool.wake_on_free(&waker);
    pool.set_limit(4 * MIB);
    assert_eq!(count.0.load(Ordering::SeqCst), 2);
    Ok(())
}
