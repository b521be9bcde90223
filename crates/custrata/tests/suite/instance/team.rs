//! Team scratch.

use std::collections::HashSet;

use custrata::{DeviceBuffer, ErrorKind, Function, LaunchConfig, Result, Stream, TeamScratch};
use custrata_testkit::{Gpu, Stall, on_both_drivers};

use super::{module, runtime};

const THREADS: u32 = 64;

fn stamp_regions(gpu: &Gpu) -> Result<Function> {
    module(gpu)?.function("stamp_regions")
}

/// For each block, the words of its region that no other block touched while it had it.
fn stamp(
    kernel: &Function,
    stream: &Stream,
    team: &mut TeamScratch<'_>,
    blocks: u32,
) -> Result<DeviceBuffer<u32>> {
    let (words, mut kept) = (team.region_bytes() as u32 / 4, stream.zeros(blocks as usize)?);
    let shape = LaunchConfig::new(blocks, THREADS);
    // SAFETY: a block writes its region, which has that many words, and its element of `kept`.
    unsafe { stream.launch(kernel, shape, (&team.argument(), words, &mut kept)) }?;
    Ok(kept)
}

on_both_drivers!(each_block_has_a_region_to_itself_and_unlocks_it);
fn each_block_has_a_region_to_itself_and_unlocks_it(gpu: &Gpu) -> Result<()> {
    let (instance, kernel) = (runtime(gpu)?.instance()?, stamp_regions(gpu)?);
    let (stream, limits) = (instance.stream(), instance.limits());
    let resident = limits.resident_blocks(THREADS);
    // More blocks than can be resident, and then more than there are regions for.
    for (planned, blocks, regions) in [(20_000, 20_000, resident), (3, 100, 3), (0, 2, 1)] {
        let mut team = instance.team_scratch(planned, THREADS, 300)?;
        assert_eq!((team.regions(), team.region_bytes()), (regions, 384));
        let kept = stream.download(&stamp(&kernel, stream, &mut team, blocks)?)?;
        assert_eq!(kept.iter().enumerate().find(|(_, kept)| **kept != 96), None, "{team:?}");
        let locks = stream.download(&team.locks())?;
        assert!(locks == vec![0; limits.concurrency], "{team:?} has {} locks", locks.len());
    }
    Ok(())
}

on_both_drivers!(isolated launches_in_flight_have_different_slots);
fn launches_in_flight_have_different_slots(gpu: &Gpu) -> Result<()> {
    let (instance, kernel) = (runtime(gpu)?.instance()?, stamp_regions(gpu)?);
    let (stream, other) = (instance.stream(), instance.runtime().stream());
    let acquire = || instance.team_scratch(4, THREADS, 128);
    let held = (0..8).map(|_| acquire()).collect::<Result<Vec<_>>>()?;
    assert_eq!(held.iter().map(TeamScratch::slot).collect::<HashSet<_>>().len(), 8);
    assert_eq!(acquire().unwrap_err().kind(), ErrorKind::Busy);
    drop(held);
    stamp(&kernel, stream, &mut acquire()?, 4)?;
    instance.fence("warm")?;

    let (stall, mut slots, mut results) = (Stall::new(stream)?, Vec::new(), Vec::new());
    for stream in [stream; 8].into_iter().chain([&other; 2]) {
        let mut team = acquire()?;
        results.push(stamp(&kernel, stream, &mut team, 4)?);
        slots.push(team.slot());
    }
    drop(stall);
    // With all in flight, a launch queues behind the oldest.
    assert_eq!(slots, [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]);
    for kept in &results {
        assert_eq!(stream.download(kept)?, [32; 4]);
    }
    assert_eq!(acquire()?.slot(), 0);
    Ok(())
}

on_both_drivers!(a_slot_grows_when_acquired_and_shrinks_when_asked);
fn a_slot_grows_when_acquired_and_shrinks_when_asked(gpu: &Gpu) -> Result<()> {
    let (instance, kernel) = (runtime(gpu)?.instance()?, stamp_regions(gpu)?);
    let (stream, size) = (instance.stream(), || instance.scratch_sizes().team);
    for (block_bytes, bytes) in [(100, 1280), (1000, 10_240), (100, 10_240)] {
        drop(instance.team_scratch(10, THREADS, block_bytes)?);
        instance.fence("released")?;
        assert_eq!(size(), bytes);
    }
    let (mut team, mut results) = (instance.team_scratch(10, THREADS, 0)?, Vec::new());
    for block_bytes in [4096, 256] {
        team.resize(block_bytes)?;
        assert_eq!(size(), 10 * block_bytes);
        results.push((stamp(&kernel, stream, &mut team, 10)?, block_bytes as u32 / 4));
    }
    assert_eq!(team.resize(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
    results.push((stamp(&kernel, stream, &mut team, 10)?, 64));
    for (kept, words) in results {
        assert_eq!(stream.download(&kept)?, [words; 10]);
    }
    for threads in [0, 1025] {
        let refusal = instance.team_scratch(1, threads, 1).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    }
    Ok(())
}
