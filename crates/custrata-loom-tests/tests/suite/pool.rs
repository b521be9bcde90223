//! The device pool's heaps: their lock, frees from other threads and streams, and stealing.

use std::time::Duration;

use custrata_driver::plumbing::sync::{Instant, thread};
use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream};
use custrata_pool::DevicePool;

use crate::harness::{Gpu, block_on, model, race};

/// The elements of a block. A pool has room for a few.
const LEN: usize = 64;
const BLOCK: usize = LEN * size_of::<u32>();

fn pool_of(gpu: &Gpu, blocks: usize) -> Result<(DevicePool, [Stream; 2])> {
    let pool = DevicePool::builder(&gpu.context).limit(blocks * BLOCK).build()?;
    let streams = [pool.new_stream()?, pool.new_stream()?];
    Ok((pool, streams))
}

fn filled(stream: &Stream, value: u32) -> Result<DeviceBuffer<u32>> {
    let mut buffer = stream.alloc(LEN)?;
    stream.fill(&mut buffer, value).map(|()| buffer)
}

fn unless_full<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        other => other.map(Some),
    }
}

#[track_caller]
fn assert_holds(stream: &Stream, buffer: &DeviceBuffer<u32>, value: u32) {
    assert_eq!(stream.download(buffer).unwrap(), [value; LEN]);
}

#[test]
fn a_hit_and_another_threads_free_share_a_heap() {
    model(3, |gpu| {
        let (pool, [stream, _]) = pool_of(gpu, 2)?;
        let freed = filled(&stream, 1)?;
        let (new, ()) = race(|| filled(&stream, 2), move || Ok(drop(freed)))?;
        assert_eq!(pool.stats().requested_bytes, BLOCK);
        let last = filled(&stream, 3)?;
        assert_holds(&stream, &new, 2);
        assert_holds(&stream, &last, 3);
        Ok(())
    });
}

#[test]
fn the_last_block_goes_to_its_heap_or_to_a_thief_and_never_to_both() {
    model(2, |gpu| {
        let (pool, [owner, thief]) = pool_of(gpu, 1)?;
        drop(filled(&owner, 1)?);
        let (kept, stolen) =
            race(|| unless_full(filled(&owner, 2)), move || unless_full(filled(&thief, 3)))?;
        match (&kept, &stolen) {
            (Some(kept), None) => assert_holds(&owner, kept, 2),
            (None, Some(stolen)) => assert_holds(&owner, stolen, 3),
            both => panic!("{both:?}"),
        }
        let stats = pool.stats();
        assert_eq!([stats.requested_bytes, stats.peak_requested_bytes], [BLOCK; 2]);
        Ok(())
    });
}

#[test]
fn a_block_that_another_stream_still_reads_is_reused_behind_a_wait() {
    model(1, |gpu| {
        let (_pool, [owner, _]) = pool_of(gpu, 1)?;
        let (source, reader) = (filled(&owner, 1)?, gpu.context.new_stream()?);
        let mut copy = reader.alloc(LEN)?;
        reader.copy(&source, &mut copy)?;
        let (reused, ()) = race(|| unless_full(filled(&owner, 2)), move || Ok(drop(source)))?;
        let reused = reused.map_or_else(|| filled(&owner, 2), Ok)?;
        assert_holds(&owner, &reused, 2);
        assert_holds(&reader, &copy, 1);
        Ok(())
    });
}

#[test]
fn a_thief_waits_for_the_uncounted_work_on_a_raw_block() {
    model(1, |gpu| {
        let (pool, [owner, thief]) = pool_of(gpu, 1)?;
        let (allocator, raw) = (pool.raw_allocator(&owner)?, owner.with_raw((), |raw| raw)?);
        let block = allocator.allocate(BLOCK)?;
        owner.synchronize()?;
        // SAFETY: the block has that many bytes, and is freed in this stream's order.
        unsafe { gpu.context.driver().cuMemsetD8Async(block.address(), 1, BLOCK, raw) }?;
        let free = move || {
            // SAFETY: it is this allocator's, and has no later use.
            unsafe { allocator.free(block) };
            Ok(allocator)
        };
        let (stolen, _allocator) = race(|| unless_full(filled(&thief, 2)), free)?;
        assert_holds(&thief, &stolen.map_or_else(|| filled(&thief, 2), Ok)?, 2);
        Ok(())
    });
}

#[test]
fn two_heaps_that_miss_at_once_keep_the_limit_and_both_get_a_block() {
    model(1, |gpu| {
        let (pool, [one, other]) = pool_of(gpu, 2)?;
        let (first, second) = race(|| filled(&one, 1), move || filled(&other, 2))?;
        assert_holds(&one, &first, 1);
        assert_holds(&one, &second, 2);
        drop((first, second));
        let stats = pool.stats();
        assert_eq!([stats.peak_requested_bytes, stats.peak_reserved_bytes], [2 * BLOCK; 2]);
        Ok(())
    });
}

#[test]
fn a_trim_never_takes_the_memory_of_a_hit() {
    model(2, |gpu| {
        let (pool, [stream, _]) = pool_of(gpu, 1)?;
        drop(filled(&stream, 1)?);
        let trimmed = pool.clone();
        let (new, _) = race(|| filled(&stream, 2), move || Ok(trimmed.trim()))?;
        assert_holds(&stream, &new, 2);
        assert_eq!(pool.stats().peak_reserved_bytes, BLOCK);
        Ok(())
    });
}

#[test]
fn a_block_that_is_freed_as_the_limit_is_lowered_goes_back() {
    model(1, |gpu| {
        let (pool, [stream, _]) = pool_of(gpu, 1)?;
        let held = stream.alloc::<u32>(LEN)?;
        race(|| Ok(pool.set_limit(0)), move || Ok(drop(held)))?;
        thread::sleep(Duration::from_secs(1));
        assert_eq!(pool.stats().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_free_wakes_an_awaited_allocation_before_its_next_retry() {
    model(1, |gpu| {
        let (pool, [stream, _]) = pool_of(gpu, 1)?;
        let (held, start) = (stream.alloc::<u32>(LEN)?, Instant::now());
        race(|| block_on(pool.alloc_async::<u32>(&stream, LEN)), move || Ok(drop(held)))?;
        assert!(start.elapsed() < Duration::from_millis(20));
        Ok(())
    });
}
