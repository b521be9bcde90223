//! The allocator for streams that the pool may not touch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use custrata_driver::plumbing::Block;
use custrata_driver::{ErrorKind, EventFlags, Result, Stream};
use custrata_pool::{DevicePool, FencedAllocator};
use custrata_testkit::waits::assert_blocks;
use custrata_testkit::{Gpu, MIB, on_both_drivers};

use super::{WORDS, filled, holds, limited};

/// A framework's stream, whose fence can be switched off.
pub(super) struct Framework {
    allocator: FencedAllocator,
    stream: Stream,
    pub(super) can_fence: Arc<AtomicBool>,
}

impl Framework {
    pub(super) fn new(pool: &DevicePool) -> Result<Self> {
        let (stream, can_fence) = (pool.context().new_stream()?, Arc::new(AtomicBool::new(true)));
        let (fenced, allowed) = (stream.clone(), can_fence.clone());
        let fence = move |proxy| {
            let event = fenced.context().new_event(EventFlags::DISABLE_TIMING)?;
            fenced.record(&event)?;
            // SAFETY: both handles are alive.
            fenced.context().call(|d| unsafe { d.cuStreamWaitEvent(proxy, event.as_raw(), 0) })
        };
        // SAFETY: only `stream` uses the blocks, and the fence follows it.
        let allocator = unsafe {
            pool.fenced_allocator(move |to| allowed.load(Ordering::SeqCst) && fence(to).is_ok())
        }?;
        Ok(Self { allocator, stream, can_fence })
    }

    pub(super) fn written(&self, mib: usize) -> Result<Block> {
        let block =
            self.allocator.miss(mib * MIB, |others| self.stream.wait_for_pending(others))?;
        // SAFETY: the block is live.
        self.stream.submit(&[], |driver, raw| unsafe {
            driver.cuMemsetD8Async(block.address, 1, block.bytes, raw)
        })?;
        Ok(block)
    }

    pub(super) fn free(&self, block: &Block) {
        // SAFETY: only the fenced stream uses the block.
        unsafe { self.allocator.free(block) };
    }
}

on_both_drivers!(freed_memory_reaches_the_rest_of_the_pool_only_behind_a_fence);
fn freed_memory_reaches_the_rest_of_the_pool_only_behind_a_fence(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 4)?;
    let (framework, other) = (Framework::new(&pool)?, pool.new_stream()?);
    drop(filled(&other, 4 * WORDS, 3)?);
    framework.can_fence.store(false, Ordering::SeqCst);
    let first = framework.written(4)?;
    framework.free(&first);
    assert_eq!(other.alloc::<u8>(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(other.alloc::<u8>(4 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((pool.trim(), framework.allocator.flush()), (0, false));

    let again = framework.written(4)?;
    assert_eq!(again.address, first.address);
    framework.free(&again);
    framework.can_fence.store(true, Ordering::SeqCst);
    let taken = filled(&other, 4 * WORDS, 2)?;
    framework.stream.synchronize()?;
    assert!(holds(&other, &taken, 2)?);
    Ok(())
}

on_both_drivers!(a_block_from_a_busy_stream_is_used_only_after_its_work);
fn a_block_from_a_busy_stream_is_used_only_after_its_work(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 4)?;
    let (framework, other) = (Framework::new(&pool)?, pool.new_stream()?);
    let mut buffer = other.alloc::<u32>(4 * WORDS)?;
    let block = assert_blocks(&other, || {
        other.fill(&mut buffer, 3)?;
        drop(buffer);
        let block = framework.written(4)?;
        framework.stream.synchronize().map(|()| block)
    })?;
    framework.free(&block);
    Ok(())
}

on_both_drivers!(a_stitch_stays_mapped_until_its_work_is_fenced_and_done);
fn a_stitch_stays_mapped_until_its_work_is_fenced_and_done(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 6)?;
    let framework = Framework::new(&pool)?;
    let [low, middle, high] = [(); 3].map(|()| framework.written(2));
    framework.free(&low?);
    framework.free(&high?);
    framework.can_fence.store(false, Ordering::SeqCst);
    framework.free(&framework.written(4)?);
    framework.free(&middle?);
    assert_eq!(pool.trim(), 0);
    framework.can_fence.store(true, Ordering::SeqCst);
    assert_eq!(pool.trim(), 6 * MIB);
    Ok(())
}

on_both_drivers!(the_host_can_wait_for_the_work_behind_the_fences);
fn the_host_can_wait_for_the_work_behind_the_fences(gpu: &Gpu) -> Result<()> {
    let framework = Framework::new(&limited(gpu, 2)?)?;
    let block = framework.written(2)?;
    assert_blocks(&framework.stream, || {
        framework.free(&block);
        assert!(framework.allocator.flush());
        framework.allocator.wait_for_fences()
    })
}
