//! Awaiting room in each kind of pool.

use std::fmt::Debug;

use custrata::pool::{DevicePool, HostPool, PinnedPool};
use custrata::{Completion, ErrorKind, Result};
use custrata_testkit::{Gpu, KIB, LATE, MIB, on_both_drivers};

use super::{assert_fails, assert_pending, finish};

const LIMIT: usize = 4 * MIB;

fn requests_wait_their_turn<B: Debug>(
    ask: impl Fn(usize) -> Completion<B>,
    set_limit: impl Fn(usize),
) -> Result<()> {
    let held = [finish(ask(2 * MIB))?, finish(ask(MIB))?];
    let [mut large, mut small] = [LIMIT, KIB].map(&ask);
    assert_pending(&mut large);
    assert_pending(&mut small);
    assert_fails(finish(ask(LIMIT + 1)), ErrorKind::OutOfMemory);
    assert_fails(finish(ask(usize::MAX)), ErrorKind::OutOfMemory);
    finish(ask(0))?;
    drop(held);
    let large = finish(large)?;
    assert_pending(&mut small);
    drop(large);
    let small = finish(small)?;

    // A dropped request gives up its place.
    let [first, mut second] = [LIMIT, KIB].map(&ask);
    assert_pending(&mut second);
    drop(first);
    drop((finish(second)?, small));

    // A new limit can grant a request, or make it hopeless.
    let _all = finish(ask(LIMIT))?;
    let [mut granted, hopeless] = [2 * MIB, LIMIT].map(&ask);
    assert_pending(&mut granted);
    set_limit(LIMIT + 2 * MIB);
    let _granted = finish(granted)?;
    set_limit(2 * MIB);
    assert_fails(finish(hopeless), ErrorKind::OutOfMemory);
    Ok(())
}

on_both_drivers!(device_requests_wait_their_turn);
fn device_requests_wait_their_turn(gpu: &Gpu) -> Result<()> {
    let (pool, stream) = (DevicePool::builder(&gpu.context).limit(LIMIT).build()?, gpu.stream()?);
    requests_wait_their_turn(|len| pool.alloc_async::<u8>(&stream, len), |to| pool.set_limit(to))
}

on_both_drivers!(pinned_requests_wait_their_turn);
fn pinned_requests_wait_their_turn(gpu: &Gpu) -> Result<()> {
    let pool = PinnedPool::builder(&gpu.context).limit(LIMIT).build()?;
    requests_wait_their_turn(|len| pool.alloc_async::<u8>(len), |to| pool.set_limit(to))
}

#[test]
fn pageable_requests_wait_their_turn() -> Result<()> {
    let pool = HostPool::builder().limit(LIMIT).build();
    requests_wait_their_turn(|len| pool.alloc_async::<u8>(len), |to| pool.set_limit(to))
}

on_both_drivers!(a_request_for_more_than_the_device_has_fails);
fn a_request_for_more_than_the_device_has_fails(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let (_live, total) = (stream.alloc::<u8>(1)?, gpu.context.memory_info()?.total_bytes);
    assert_fails(finish(pool.alloc_async::<u8>(&stream, 2 * total)), ErrorKind::OutOfMemory);
    Ok(())
}

on_both_drivers!(a_free_block_is_granted_at_once_and_ordered_after_its_last_use);
fn a_free_block_is_granted_at_once_and_ordered_after_its_last_use(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, DevicePool::new(&gpu.context)?);
    let (stream, other) = (pool.new_stream()?, gpu.stream()?);
    let mut old = stream.alloc::<u32>(64)?;
    kernels.delay(&stream, LATE)?;
    stream.fill(&mut old, 1)?;
    let address = old.address();
    drop(old);
    let request = pool.alloc_async::<u32>(&stream, 64);
    assert!(request.is_done());
    let mut new = request.wait()?;
    other.fill(&mut new, 2)?;
    stream.synchronize()?;
    assert_eq!((new.address(), other.download(&new)?), (address, vec![2; 64]));
    Ok(())
}

#[test]
fn ten_thousand_requests_share_room_for_one() -> Result<()> {
    let pool = HostPool::builder().limit(64 * KIB).build();
    let requests: Vec<_> = (0..10_000).map(|_| pool.alloc_async::<u8>(64 * KIB)).collect();
    requests.into_iter().try_for_each(|request| finish(request).map(drop))?;
    assert_eq!(pool.stats().peak_reserved_bytes, 64 * KIB);
    Ok(())
}
