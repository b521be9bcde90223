//! The device and pinned pools, under limits that make them take every slow path.

use custrata::pool::{DevicePool, PinnedPool};
use custrata::{DeviceBuffer, KIB, MIB, Result, Stream};

use super::Fixture;

fn marked(stream: &Stream, bytes: usize, mark: u8) -> Result<DeviceBuffer<u8>> {
    let mut block = ok!(stream.alloc(bytes));
    ok!(stream.fill(&mut block.slice_mut(..4)?, mark));
    Ok(block)
}

fn check_mark(stream: &Stream, block: &DeviceBuffer<u8>, mark: u8) -> Result<()> {
    assert_eq!(ok!(stream.download(&block.slice(..4)?)), [mark; 4]);
    Ok(())
}

/// However `work` ends, the pool can give all its memory back, and counts none as live.
fn emptied_after(
    fixture: &Fixture,
    pool: &DevicePool,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let outcome = work();
    // The second round is for what a failed call left in the first.
    for _ in 0..2 {
        fixture.device().wait_for_cleanup();
        pool.trim();
    }
    fixture.device().wait_for_cleanup();
    let stats = pool.stats();
    assert_eq!((stats.live_blocks, stats.requested_bytes), (0, 0));
    assert!(stats.reserved_bytes == 0 || fixture.injector.has_faulted(), "{stats:?}");
    outcome
}

pub fn device_pool(fixture: &Fixture) -> Result<()> {
    let pool = ok!(DevicePool::builder(&fixture.context).limit(8 * MIB).build());
    emptied_after(fixture, &pool, || {
        let (first, second) = (ok!(pool.new_stream()), ok!(pool.new_stream()));
        let low = marked(&first, 2 * MIB, 1)?;
        let middle = marked(&first, 2 * MIB, 2)?;
        drop((low, marked(&first, 4 * MIB, 3)?));
        let stitched = marked(&second, 6 * MIB, 4)?;
        check_mark(&first, &stitched, 4)?;
        drop(stitched);

        let untyped = ok!(pool.raw_allocator(&first));
        let mut block = ok!(untyped.allocate(4 * MIB));
        block.record_use(&second);
        // SAFETY: the block is this pool's, and nothing has used it.
        unsafe { untyped.free(block) };
        check_mark(&second, &middle, 2)
    })
}

pub fn plain_pool(fixture: &Fixture) -> Result<()> {
    let builder = DevicePool::builder(&fixture.context).virtual_memory(false).poison(true);
    let pool = ok!(builder.clone().limit(64 * KIB).build());
    emptied_after(fixture, &pool, || {
        let (first, second) = (ok!(pool.new_stream()), ok!(pool.new_stream()));
        drop(marked(&first, 16 * KIB, 1)?);
        check_mark(&first, &marked(&second, 64 * KIB, 2)?, 2)
    })
}

pub fn pinned_pool(fixture: &Fixture) -> Result<()> {
    let pool = ok!(PinnedPool::builder(&fixture.context).limit(64 * KIB).build());
    let stream = ok!(fixture.stream());
    let mut marks = ok!(stream.alloc::<u8>(3));
    for mark in 0..3 {
        let mut block = ok!(pool.alloc::<u8>(48 * KIB));
        ok!(block.write())[0] = mark as u8;
        ok!(stream.copy(&block.slice(..1)?, &mut marks.slice_mut(mark..=mark)?));
    }
    assert_eq!(ok!(stream.download(&marks)), [0, 1, 2]);
    pool.trim();
    assert_eq!(pool.stats().live_blocks, 0);
    Ok(())
}
