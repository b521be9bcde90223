//! Sets that are uploaded from pinned memory in one batch, which orders its blocks by address.

use custrata_driver::sys::CUresult;
use custrata_driver::{DeviceBuffer, Result, Stream};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_sim::Simulator;
use custrata_storage::{Storage, Stored, Tier};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers, simulate};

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

type Outcome<T> = (Rig, Vec<Stored<u32>>, Vec<DeviceBuffer<u32>>, T);

/// Two sets, the first of them on the device, and copies of both that `delay` holds back.
fn late_copies<T>(gpu: &Gpu, delay: impl FnOnce(&Rig) -> Result<T>) -> Result<Outcome<T>> {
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
    // The victim is of another pool, or the uploads would get its block, and its readers with that.
    let large = DevicePool::new(&gpu.context)?.new_stream()?.upload(&pattern_of(9, 3 * LEN))?;
    let (large, parts) = (rig.storage.adopt(large)?, rig.parts(2)?);
    drop(large.read_host()?);
    drop(rig.stream.alloc::<u8>(8 * PART)?);
    rig.stream.synchronize()?;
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

#[test]
fn an_upload_that_is_refused_leaves_its_sources_earlier_upload_on_record() {
    simulate(Simulator::builder(), |gpu| {
        let (rig, sim) = (Rig::new(gpu, 2)?, gpu.sim.as_ref().unwrap());
        let parts = rig.parts(5)?;
        let [first, second, victim, source, filler] = &parts[..] else { unreachable!() };
        let [early, late, reader] = [(); 3].map(|()| rig.pool.new_stream().unwrap());
        drop(rig.stream.alloc::<u8>(16 * PART)?);
        let (mut scrap, mut other_scrap) = (early.alloc(LEN)?, late.alloc(LEN)?);
        let (mut victim_copy, mut copy) = (rig.stream.alloc(LEN)?, reader.alloc(LEN)?);
        rig.download(first).and_then(|_| rig.download(second))?;

        // One stall holds back the upload of `victim`, and another the later one of `source`.
        let (early_stall, late_stall) = (Stall::new(&early)?, Stall::new(&late)?);
        early.copy(&first.read(&early)?, &mut scrap)?;
        let held = second.read(&late)?;
        late.copy(&held, &mut other_scrap)?;
        let victim_guard = victim.read(&rig.stream)?;
        rig.stream.copy(&victim_guard, &mut victim_copy)?;
        drop(held);
        reader.copy(&source.read(&reader)?, &mut copy)?;
        let _filler = filler.read(&reader)?;
        drop(victim_guard);

        // This upload of `source`, into the block of `victim`, fails before it is queued.
        sim.fail_function("cuStreamWaitEvent", 0, CUresult::CUDA_ERROR_UNKNOWN);
        assert!(source.read(&reader).is_err());
        drop(early_stall);
        assert!(rig.stream.download(&victim_copy)? == pattern(2));

        let patience = std::time::Duration::from_millis(200);
        let writer = rig.storage.acquire_on_host(source.unique()).wait_timeout(patience);
        let was_written = writer.map(|mut it| it.fill(0)).is_ok();
        drop(late_stall);
        assert!(reader.download(&copy)? == pattern(3), "the reader saw a later write");
        assert!(!was_written);
        Ok(())
    });
}

on_both_drivers!(the_host_writes_a_source_only_after_its_uploads_to_two_devices);
fn the_host_writes_a_source_only_after_its_uploads_to_two_devices(gpu: &Gpu) -> Result<()> {
    let Some(context) = gpu.second_context()? else { return Ok(()) };
    let pool = DevicePool::new(&context)?;
    let there = pool.new_stream()?;
    drop(there.alloc::<u8>(8 * SET * PART)?);
    let (rig, parts, all, stall) = late_copies(gpu, |rig| {
        rig.storage.add_device(&pool, SET * PART)?;
        Stall::new(&rig.stream)
    })?;
    parts[SET..].iter().try_for_each(|part| part.evict())?;
    assert_copies(&there, &copies(&rig, &parts[SET..], &there)?, SET)?;
    assert!(rig.storage.acquire_on_host(parts[SET].unique()).try_now().is_err());
    drop(stall);
    parts.iter().try_for_each(|part| part.write_host().map(|mut it| it.fill(0)))?;
    assert_copies(&rig.stream, &all, 0)
}

#[test]
fn a_call_that_fails_in_a_sets_upload_loses_nothing() {
    for status in [CUresult::CUDA_ERROR_UNKNOWN, CUresult::CUDA_ERROR_OUT_OF_MEMORY] {
        let (mut has_failed, mut skip) = (true, 0);
        while has_failed {
            simulate(Simulator::builder().seed(skip), |gpu| {
                let (rig, sim) = (Rig::new(gpu, SET)?, gpu.sim.as_ref().unwrap());
                let parts = rig.parts(2 * SET as u32)?;
                let large = rig.storage.insert(&pattern_of(9, 5 * LEN))?;
                let first = copies(&rig, &parts[..SET], &rig.stream)?;
                println!("call {skip}");
                sim.fail_call(skip, status);
                for set in [&parts[SET..], std::slice::from_ref(&large), &parts[3..SET + 3]] {
                    let set = Vec::from_iter(set.iter().map(Stored::shared));
                    _ = rig.storage.acquire(set, &rig.stream).wait();
                }
                has_failed = sim.cancel_failures() == 0;
                rig.assert_within_budgets();
                let second = copies(&rig, &parts[SET..], &rig.stream)?;
                parts.iter().try_for_each(|part| part.write_host().map(|mut it| it.fill(0)))?;
                assert_copies(&rig.stream, &first, 0)?;
                assert_copies(&rig.stream, &second, SET)?;
                drop((parts, large));
                let stats = rig.storage.stats();
                assert_eq!((stats.device.bytes, stats.device.logical_bytes), (0, 0));
                assert_eq!(stats.pinned.bytes, 0);
                Ok(())
            });
            skip += 1;
        }
    }
}
