//! Sets that are uploaded from pinned memory in one batch, which orders its blocks by address.

use custrata_driver::{DeviceBuffer, Result, Stream};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_storage::{Storage, Stored, Tier};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

use super::{LEN, PART, Rig, pattern, pattern_of};

/// Enough for the gather kernel.
const SET: usize = 24;

/// Queues a copy of each part on the device, and does not wait for it.
fn copies(rig: &Rig, parts: &[Stored<u32>], stream: &Stream) -> Result<Vec<DeviceBuffer<u32>>> {
    let set = Vec::from_iter(parts.iter().map(Stored::shared));
    let guards = rig.storage.acquire(set, stream).wait()?;
    let copy = |guard| {
        let mut copy = stream.alloc(LEN)?;
        stream.copy(&guard, &mut copy).map(|()| copy)
    };
    guards.into_iter().map(copy).collect()
}

#[track_caller]
fn assert_copies(stream: &Stream, copies: &[DeviceBuffer<u32>], first: usize) -> Result<()> {
    for (i, copy) in (first as u32..).zip(copies) {
        assert!(stream.download(copy)? == pattern(i), "part {i}");
    }
    Ok(())
}

/// Two sets, the first of them on the device, and copies of both that `delay` holds back.
fn late_copies<T>(
    gpu: &Gpu,
    delay: impl FnOnce(&Rig) -> Result<T>,
) -> Result<(Rig, Vec<Stored<u32>>, Vec<DeviceBuffer<u32>>, T)> {
    let rig = Rig::new(gpu, SET)?;
    let parts = rig.parts(2 * SET as u32)?;
    // The pool grows now, as that can wait for a delayed stream.
    drop(rig.stream.alloc::<u8>(8 * SET * PART)?);
    copies(&rig, &parts[..SET], &rig.stream)?;
    let delay = delay(&rig)?;
    let mut all = copies(&rig, &parts[..SET], &rig.stream)?;
    all.extend(copies(&rig, &parts[SET..], &rig.stream)?);
    Ok((rig, parts, all, delay))
}

fn delay(rig: &Rig) -> Result<()> {
    rig.kernels.delay(&rig.stream, LATE)
}

on_both_drivers!(an_upload_runs_after_its_victims_readers_and_before_its_own);
fn an_upload_runs_after_its_victims_readers_and_before_its_own(gpu: &Gpu) -> Result<()> {
    let (rig, parts, all, ()) = late_copies(gpu, delay)?;
    let other = rig.pool.new_stream()?;
    assert_copies(&other, &copies(&rig, &parts[SET..], &other)?, SET)?;
    assert_copies(&rig.stream, &all, 0)
}

on_both_drivers!(the_host_writes_or_reuses_a_source_only_after_its_upload);
fn the_host_writes_or_reuses_a_source_only_after_its_upload(gpu: &Gpu) -> Result<()> {
    let (rig, parts, all, ()) = late_copies(gpu, delay)?;
    parts.iter().rev().try_for_each(|part| part.write_host().map(|mut it| it.fill(0)))?;
    assert_copies(&rig.stream, &all, 0)?;

    let (rig, mut parts, all, ()) = late_copies(gpu, delay)?;
    parts.drain(SET..);
    let _others =
        (0..SET).map(|_| rig.storage.insert(&[0_u32; LEN])).collect::<Result<Vec<_>>>()?;
    assert_copies(&rig.stream, &all, 0)
}

on_both_drivers!(the_host_reads_a_source_during_its_upload);
fn the_host_reads_a_source_during_its_upload(gpu: &Gpu) -> Result<()> {
    let (rig, parts, all, stall) = late_copies(gpu, |rig| Stall::new(&rig.stream))?;
    for (i, part) in (0..).zip(&parts) {
        assert!(*rig.storage.acquire_on_host(part.shared()).try_now()? == pattern(i));
    }
    assert!(rig.storage.acquire_on_host(parts[SET].unique()).try_now().is_err());
    drop(stall);
    assert_copies(&rig.stream, &all, 0)
}

on_both_drivers!(an_upload_runs_after_the_download_that_fills_its_source);
fn an_upload_runs_after_the_download_that_fills_its_source(gpu: &Gpu) -> Result<()> {
    // With no budget, and a first block from outside the pool, nothing else orders the two.
    let rig = Rig::with(gpu, |builder| builder)?;
    rig.download(&rig.storage.insert(&pattern(7))?)?;
    let (part, stream) = (gpu.stream()?.upload(&pattern(0))?, rig.pool.new_stream()?);
    let part = rig.storage.adopt(part)?;
    delay(&rig)?;
    rig.increase(&part, 1)?;
    part.evict()?;
    assert_eq!(part.tier(), Some(Tier::Pinned));
    let copy = copies(&rig, std::slice::from_ref(&part), &stream)?;
    assert!(*part.read_host()? == pattern(1));
    assert_copies(&stream, &copy, 1)
}

on_both_drivers!(uneven_victims_free_their_memory_before_the_upload_takes_it);
fn uneven_victims_free_their_memory_before_the_upload_takes_it(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 3)?;
    let large = rig.storage.insert(&pattern_of(9, 3 * LEN))?;
    let parts = rig.parts(2)?;
    rig.download(&large)?;
    let stall = Stall::new(&rig.stream)?;
    let mut copy = rig.stream.alloc(3 * LEN)?;
    rig.stream.copy(&large.read(&rig.stream)?, &mut copy)?;
    let other = rig.pool.new_stream()?;
    let small = copies(&rig, &parts, &other)?;
    std::thread::sleep(LATE);
    assert!(!other.is_idle()?, "the budget was exceeded on the GPU");
    drop(stall);
    assert_copies(&other, &small, 0)?;
    assert!(rig.stream.download(&copy)? == pattern_of(9, 3 * LEN));
    assert_eq!(rig.storage.stats().device.bytes, 2 * PART);
    Ok(())
}

on_both_drivers!(a_set_that_the_pool_cannot_hold_is_refused_and_keeps_its_values);
fn a_set_that_the_pool_cannot_hold_is_refused_and_keeps_its_values(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).limit(2 << 20).build()?;
    let rig = Rig::on(gpu, pool, |builder| builder.compression(false))?;
    let _ordinary = rig.stream.alloc::<u8>((2 << 20) - SET / 2 * PART)?;
    let parts = rig.parts(SET as u32)?;
    let set = Vec::from_iter(parts.iter().map(Stored::shared));
    assert!(rig.storage.acquire(set, &rig.stream).wait().is_err());
    for (i, part) in (0..).zip(&parts) {
        assert!(rig.download(part)? == pattern(i));
    }
    Ok(())
}

on_both_drivers!(every_pinned_block_goes_back_to_its_pool);
fn every_pinned_block_goes_back_to_its_pool(gpu: &Gpu) -> Result<()> {
    let (pool, pinned) = (DevicePool::new(&gpu.context)?, PinnedPool::new(&gpu.context)?);
    let storage = Storage::builder(&pool, &pinned).pinned_budget(4 * PART).build()?;
    let stream = pool.new_stream()?;
    let parts = (0..8).map(|i| storage.insert(&pattern(i))).collect::<Result<Vec<_>>>()?;
    for (i, part) in parts.iter().enumerate() {
        match i % 3 {
            0 => drop(part.write(&stream)?),
            1 => part.prefetch(&stream)?,
            _ => part.evict_to(Tier::Host)?,
        }
    }
    drop((parts, storage));
    super::eventually(|| pinned.stats().requested_bytes == 0);
    Ok(())
}
