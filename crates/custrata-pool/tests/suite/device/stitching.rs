//! One block from free memory that lies apart.

use custrata_driver::{ErrorKind, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, MIB, Stall, on_both_drivers, simulate};

use super::{WORDS, address, checkerboard, filled, holds, limited};

on_both_drivers!(scattered_chunks_serve_one_block);
fn scattered_chunks_serve_one_block(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, limited(gpu, 12)?);
    let stream = pool.new_stream()?;
    let kept = checkerboard(&stream)?;
    let mut large = filled(&stream, 6 * WORDS, 2)?;
    let seam = 2 * WORDS - 64..2 * WORDS + 64;
    kernels.increase(&stream, &mut large.slice_mut(seam.clone())?, 1)?;
    let mut expected = vec![2; large.len()];
    expected[seam].fill(3);
    assert!(stream.download(&large)? == expected);
    kept.iter().try_for_each(|block| holds(&stream, block, 1).map(|holds| assert!(holds)))?;

    let stats = pool.stats();
    assert_eq!((stats.requested_bytes, stats.peak_reserved_bytes), (12 * MIB, 12 * MIB));
    assert_eq!((stats.live_blocks, pool.labels()[0].blocks), (4, 4));
    assert_eq!(stream.alloc::<u8>(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

on_both_drivers!(stitching_neither_waits_on_the_host_nor_overtakes_earlier_work);
fn stitching_neither_waits_on_the_host_nor_overtakes_earlier_work(gpu: &Gpu) -> Result<()> {
    let (pool, plain) = (limited(gpu, 6)?, gpu.stream()?);
    let (a, b, mut seen) = (pool.attach(&plain)?, pool.new_stream()?, plain.alloc(2 * WORDS)?);
    let [low, _middle, high] = [(); 3].map(|()| filled(&a, 2 * WORDS, 1));
    let stall = Stall::new(&a)?;
    a.copy(&high?, &mut seen)?;
    drop(low);
    let large = filled(&b, 4 * WORDS, 2)?;
    assert!(!a.is_idle()?);
    drop(stall);
    assert!(holds(&b, &large, 2)? && holds(&a, &seen, 1)?);
    Ok(())
}

on_both_drivers!(a_stitch_is_found_again_and_its_chunks_serve_at_home_in_between);
fn a_stitch_is_found_again_and_its_chunks_serve_at_home_in_between(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 12)?;
    let stream = pool.new_stream()?;
    let _kept = checkerboard(&stream)?;
    let place = address(&filled(&stream, 6 * WORDS, 2)?);
    let calls = pool.stats().driver_calls;
    assert!(holds(&stream, &filled(&stream, 2 * WORDS, 3)?, 3)?);
    let again = filled(&stream, 5 * WORDS, 4)?;
    assert!(holds(&stream, &again, 4)?);
    assert_eq!((address(&again), pool.stats().driver_calls), (place, calls));
    Ok(())
}

on_both_drivers!(a_stitched_block_can_start_and_end_inside_chunks);
fn a_stitched_block_can_start_and_end_inside_chunks(gpu: &Gpu) -> Result<()> {
    let stream = limited(gpu, 8)?.new_stream()?;
    // Live and free in turn: the free runs have one whole chunk, one top and one bottom.
    let sizes = [512, 3584, 2048, 1024, 1024].map(|kib| kib * KIB / 4);
    let [first, top, middle, bottom, last] = sizes.map(|len| filled(&stream, len, 1));
    drop((top, bottom));
    let large = filled(&stream, 4608 * KIB / 4, 2)?;
    assert!(holds(&stream, &large, 2)?);
    for neighbour in [first, middle, last] {
        assert!(holds(&stream, &neighbour?, 1)?);
    }
    Ok(())
}

on_both_drivers!(trimming_gives_back_chunks_that_were_stitched);
fn trimming_gives_back_chunks_that_were_stitched(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 12)?;
    let stream = pool.new_stream()?;
    let _kept = checkerboard(&stream)?;
    drop(filled(&stream, 6 * WORDS, 2)?);
    let part = filled(&stream, 3 * WORDS, 3)?;
    assert_eq!(pool.trim(), 2 * MIB, "the live stitch gives up the chunk that it does not use");
    assert!(holds(&stream, &part, 3)?);
    drop(part);
    gpu.device().wait_for_cleanup();
    assert_eq!((pool.trim(), pool.stats().reserved_bytes), (4 * MIB, 6 * MIB));
    assert!(gpu.sim.as_ref().is_none_or(|sim| sim.used_memory(0) == 6 * MIB));
    Ok(())
}

on_both_drivers!(a_small_block_in_a_long_stitch_keeps_only_its_own_chunks_from_a_trim);
fn a_small_block_in_a_long_stitch_keeps_only_its_own_chunks_from_a_trim(gpu: &Gpu) -> Result<()> {
    let pool = limited(gpu, 64)?;
    let stream = pool.new_stream()?;
    let chunks = (0..32).map(|_| stream.alloc::<u8>(2 * MIB)).collect::<Result<Vec<_>>>()?;
    let _kept: Vec<_> = chunks.into_iter().step_by(2).collect();
    let (long, mut seen) = (filled(&stream, 32 * WORDS, 1)?, gpu.stream()?.alloc(1024)?);
    let (place, stall) = (address(&long), Stall::new(&stream)?);
    // This work reaches the last chunk through the stitch, and is still pending at the trim.
    stream.copy(&long.slice(32 * WORDS - 1024..)?, &mut seen)?;
    drop(long);
    let small = filled(&stream, 3 * WORDS, 2)?;
    assert_eq!((address(&small), pool.trim()), (place, 28 * MIB));
    drop(stall);
    gpu.device().wait_for_cleanup();
    assert_eq!(pool.stats().reserved_bytes, 36 * MIB);
    assert!(holds(&stream, &small, 2)? && holds(&stream, &seen, 1)?);
    drop(small);
    assert!(holds(&stream, &filled(&stream, 32 * WORDS, 3)?, 3)?);
    Ok(())
}

#[test]
fn the_stitches_of_freed_blocks_are_unmapped_but_for_32() {
    const STITCHES: usize = 50;
    simulate(Simulator::builder(), |gpu| {
        let stream = limited(gpu, 8 * STITCHES)?.new_stream()?;
        let chunks = (0..4 * STITCHES).map(|_| stream.alloc::<u8>(2 * MIB));
        let _kept: Vec<_> = chunks.collect::<Result<Vec<_>>>()?.into_iter().step_by(2).collect();
        let unmapped = || gpu.sim.as_ref().unwrap().calls_to("cuMemAddressFree") as usize;
        let before = unmapped();
        drop((0..STITCHES).map(|_| stream.alloc::<u8>(4 * MIB)).collect::<Result<Vec<_>>>()?);
        gpu.device().wait_for_cleanup();
        assert_eq!(unmapped() - before, STITCHES - 32);
        Ok(())
    });
}

on_both_drivers!(a_stitch_that_newer_ones_push_out_is_unmapped_only_after_its_work);
fn a_stitch_that_newer_ones_push_out_is_unmapped_only_after_its_work(gpu: &Gpu) -> Result<()> {
    const STITCHES: usize = 34;
    let stream = limited(gpu, 8 * STITCHES)?.new_stream()?;
    let chunk = || stream.alloc::<u32>(2 * WORDS).map(Some);
    let mut chunks = (0..4 * STITCHES).map(|_| chunk()).collect::<Result<Vec<_>>>()?;
    for four in chunks.chunks_mut(4) {
        (four[0], four[2]) = (None, None);
        stream.fill(&mut stream.alloc::<u32>(4 * WORDS)?.slice_mut(..1)?, 1)?;
        (four[0], four[2]) = (chunk()?, chunk()?);
    }
    gpu.device().wait_for_cleanup();
    assert!(gpu.sim.as_ref().is_none_or(|sim| sim.calls_to("cuMemUnmap") > 0));
    stream.synchronize()
}
