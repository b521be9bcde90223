//! The untyped allocator, with work that nothing counts.

use custrata_driver::sys::CUstream;
use custrata_driver::{Result, Stream};
use custrata_pool::{DevicePool, RawBlock};
use custrata_testkit::{Gpu, MIB, Stall, on_both_drivers};

use super::{WORDS, filled, holds, limited};

/// Writes 1s to a block as foreign code would, unseen by the stream's count.
fn write_uncounted(stream: &Stream, handle: CUstream, block: &RawBlock) -> Result<()> {
    // SAFETY: the block is live, and the stream outlives the call.
    stream.context().call(|d| unsafe { d.cuMemsetD8Async(block.address(), 1, block.len(), handle) })
}

/// A stream whose work so far is known to be done, and its handle.
fn idle_stream(gpu: &Gpu) -> Result<(Stream, CUstream)> {
    let stream = gpu.stream()?;
    let handle = stream.with_raw((), |handle| handle)?;
    stream.synchronize()?;
    Ok((stream, handle))
}

on_both_drivers!(a_freed_block_waits_for_work_that_was_never_counted);
fn a_freed_block_waits_for_work_that_was_never_counted(gpu: &Gpu) -> Result<()> {
    for (drops_allocator, same_heap) in [(false, false), (true, false), (false, true)] {
        let (pool, (stream, handle), other) = (limited(gpu, 2)?, idle_stream(gpu)?, gpu.stream()?);
        let allocator = pool.raw_allocator(&stream)?;
        let block = allocator.allocate(2 * MIB)?;
        (0..20).try_for_each(|_| write_uncounted(&stream, handle, &block))?;
        // SAFETY: only the allocator's stream uses the block.
        unsafe { allocator.free(block) };
        let _allocator = (!drops_allocator).then_some(allocator);
        let mut again = pool.attach(if same_heap { &stream } else { &other })?.alloc(2 * WORDS)?;
        other.fill(&mut again, 2)?;
        stream.synchronize()?;
        assert!(holds(&other, &again, 2)?);
    }
    Ok(())
}

on_both_drivers!(a_freed_block_waits_for_the_streams_that_it_was_used_on);
fn a_freed_block_waits_for_the_streams_that_it_was_used_on(gpu: &Gpu) -> Result<()> {
    let (pool, (other, handle)) = (limited(gpu, 2)?, idle_stream(gpu)?);
    let stream = pool.new_stream()?;
    let allocator = pool.raw_allocator(&stream)?;
    let mut block = allocator.allocate(2 * MIB)?;
    block.record_use(&other);
    let stall = Stall::new(&other)?;
    write_uncounted(&other, handle, &block)?;
    // SAFETY: the other stream is on record.
    unsafe { allocator.free(block) };
    let block = allocator.allocate(MIB)?;
    assert!(!stream.is_idle()?, "the stream was not made to wait");
    // SAFETY: nothing uses the block.
    unsafe { allocator.free(block) };
    let again = filled(&stream, 2 * WORDS, 2)?;
    drop(stall);
    other.synchronize()?;
    assert!(holds(&stream, &again, 2)?);
    Ok(())
}

on_both_drivers!(a_block_can_be_freed_through_another_streams_allocator);
fn a_block_can_be_freed_through_another_streams_allocator(gpu: &Gpu) -> Result<()> {
    let (pool, (other, handle)) = (limited(gpu, 2)?, idle_stream(gpu)?);
    let stream = pool.new_stream()?;
    let block = pool.raw_allocator(&stream)?.allocate(2 * MIB)?;
    write_uncounted(&other, handle, &block)?;
    // SAFETY: the block is this pool's, and only that allocator's stream uses it.
    unsafe { pool.raw_allocator(&other)?.free(block) };
    let again = filled(&stream, 2 * WORDS, 2)?;
    other.synchronize()?;
    assert!(holds(&stream, &again, 2)?);
    Ok(())
}

on_both_drivers!(an_empty_block_takes_nothing);
fn an_empty_block_takes_nothing(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let allocator = pool.raw_allocator(&gpu.stream()?)?;
    let block = allocator.allocate(0)?;
    assert!(block.is_empty() && block.address() == 0);
    // SAFETY: nothing uses the block.
    unsafe { allocator.free(block) };
    assert_eq!(pool.stats(), Default::default());
    Ok(())
}

on_both_drivers!(a_block_that_is_never_freed_goes_with_the_pool_after_its_work);
fn a_block_that_is_never_freed_goes_with_the_pool_after_its_work(gpu: &Gpu) -> Result<()> {
    let (stream, handle) = idle_stream(gpu)?;
    let allocator = DevicePool::new(&gpu.context)?.raw_allocator(&stream)?;
    write_uncounted(&stream, handle, &allocator.allocate(MIB)?)?;
    drop(allocator);
    gpu.device().wait_for_cleanup();
    assert!(stream.is_idle()? && gpu.sim.as_ref().is_none_or(|sim| sim.used_memory(0) == 0));
    Ok(())
}

on_both_drivers!(a_block_freed_through_another_allocator_waits_for_its_own_stream_too);
fn a_block_freed_through_another_allocator_waits_for_its_own_stream_too(gpu: &Gpu) -> Result<()> {
    let (pool, (home, handle), other) = (limited(gpu, 2)?, idle_stream(gpu)?, gpu.stream()?);
    let allocator = pool.raw_allocator(&home)?;
    let block = allocator.allocate(2 * MIB)?;
    let stall = Stall::new(&home)?;
    write_uncounted(&home, handle, &block)?;
    // SAFETY: the block is this pool's, and only the stream that it was allocated for uses it.
    unsafe { pool.raw_allocator(&other)?.free(block) };
    let again = filled(&pool.attach(&other)?, 2 * WORDS, 2)?;
    drop(stall);
    home.synchronize()?;
    assert!(holds(&other, &again, 2)?);
    Ok(())
}

on_both_drivers!(a_stitch_of_freed_blocks_waits_for_work_that_was_never_counted);
fn a_stitch_of_freed_blocks_waits_for_work_that_was_never_counted(gpu: &Gpu) -> Result<()> {
    let (pool, (stream, handle), other) = (limited(gpu, 6)?, idle_stream(gpu)?, gpu.stream()?);
    let allocator = pool.raw_allocator(&stream)?;
    let [low, _middle, high] = [(); 3].map(|()| allocator.allocate(2 * MIB));
    for block in [low?, high?] {
        write_uncounted(&stream, handle, &block)?;
        // SAFETY: only the allocator's stream uses the block.
        unsafe { allocator.free(block) };
    }
    let mut large = pool.attach(&stream)?.alloc(4 * WORDS)?;
    other.fill(&mut large, 2)?;
    stream.synchronize()?;
    assert!(holds(&other, &large, 2)?);
    Ok(())
}
