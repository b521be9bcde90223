//! The pinned pool: how fast it grows, what it wastes, and what a hit costs.

use std::time::Instant;

use custrata::Result;
use custrata::plumbing::Pages;
use custrata::pool::PinnedPool;
use custrata::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};

use crate::bench::{Bench, Goal, gb_s, nanoseconds, timed};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub fn run(bench: &mut Bench) -> Result<()> {
    growth(bench)?;
    waste(bench)?;
    let pool = PinnedPool::new(&bench.context)?;
    let hit = bench.time("hit", |rounds| timed(rounds, || pool.alloc::<u8>(MIB).map(drop)))?;
    let raw = median_of_three(|| by_driver(bench, MIB))?;
    let work = "Allocate and free 1 MiB, against cuMemHostAlloc alone";
    bench.report(work, &nanoseconds(hit), &nanoseconds(raw), raw / hit, Goal::None);
    Ok(())
}

/// Criterion's eleven runs would take too long.
fn median_of_three(mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut seconds = [run()?, run()?, run()?];
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[1])
}

/// Seconds in `cuMemHostAlloc`.
fn by_driver(bench: &Bench, bytes: usize) -> Result<f64> {
    let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    let mut memory = std::ptr::null_mut();
    // SAFETY: the output is a live local, and the memory is freed unused.
    bench.context.call(|driver| unsafe {
        let start = Instant::now();
        driver.cuMemHostAlloc(&raw mut memory, bytes, flags)?;
        let seconds = start.elapsed().as_secs_f64();
        driver.cuMemFreeHost(memory).map(|()| seconds)
    })
}

/// Seconds for an empty pool to hand out these blocks.
fn by_pool(bench: &Bench, blocks: usize, bytes: usize) -> Result<f64> {
    let (pool, mut held) = (PinnedPool::new(&bench.context)?, Vec::new());
    let time = timed(blocks as u64, || pool.alloc::<u8>(bytes).map(|block| held.push(block)))?;
    drop(held);
    pool.trim();
    Ok(time.as_secs_f64())
}

fn growth(bench: &mut Bench) -> Result<()> {
    let (gib, block) = (bench.scaled(GIB), bench.scaled(128 * MIB));
    let raw = median_of_three(|| by_driver(bench, gib))?;
    for (work, blocks, bytes) in
        [("Grow by 1 GiB", 1, gib), ("Grow by 4 GiB in 128 MiB blocks", 32, block)]
    {
        let ours = median_of_three(|| by_pool(bench, blocks, bytes))? * gib as f64
            / (blocks * bytes) as f64;
        bench.report(work, &gb_s(gib, ours), &gb_s(gib, raw), raw / ours, Goal::AtLeast(4.0));
    }
    for bytes in [gib, block] {
        let start = Instant::now();
        let _pages = Pages::new(bytes)?;
        println!("mapping and touching {} MiB alone takes {:.1?}", bytes / MIB, start.elapsed());
    }
    Ok(())
}

/// The most reserved for each byte requested, as a pool grows by blocks of awkward sizes.
fn waste(bench: &mut Bench) -> Result<()> {
    let (pool, mut held, mut worst) = (PinnedPool::new(&bench.context)?, Vec::new(), 0.0_f64);
    let sizes = [MIB + 1, 3 * MIB / 2, 2 * MIB + 1, 17 * MIB + 12_345, 259 * MIB / 2];
    for bytes in sizes.into_iter().cycle().take(bench.scaled(40)) {
        held.push(pool.alloc::<u8>(bytes)?);
        let stats = pool.stats();
        worst = worst.max(stats.reserved_bytes as f64 / stats.requested_bytes as f64);
    }
    bench.report("Reserved over requested, blocks above 1 MiB", "", "", worst, Goal::AtMost(1.02));
    Ok(())
}
