//! Random programs against a simple model: a list of the blocks that should be live.

use custrata_driver::{ErrorKind, Result};
use custrata_pool::{HostPool, PinnedPool, Stats};
use custrata_testkit::seeds::for_each_seed;
use custrata_testkit::{Gpu, KIB, MIB, seeded_on_both_drivers};
use fastrand::Rng;

const LIMIT: usize = 2 * MIB;

enum Step {
    Allocate { bytes: usize, alignment: usize },
    Free(usize),
    Trim,
}

fn steps(seed: u64) -> impl Iterator<Item = Step> {
    let mut random = Rng::with_seed(seed);
    (0..random.usize(..60)).map(move |_| match random.u8(..23) {
        0..12 => {
            let sizes = random.choice([1..4 * KIB, 60 * KIB..70 * KIB, 1..MIB]).unwrap();
            Step::Allocate { bytes: random.usize(sizes), alignment: 1 << random.u8(..15) }
        }
        12..22 => Step::Free(random.usize(..)),
        _ => Step::Trim,
    })
}

/// `blocks` are the addresses and sizes of the live ones.
fn check(stats: Stats, mut blocks: Vec<(u64, usize)>) {
    blocks.sort_unstable();
    assert!(blocks.is_sorted_by(|(start, bytes), (next, _)| start + *bytes as u64 <= *next));
    let placed = |bytes: usize| bytes.next_multiple_of(if bytes < 64 * KIB { 256 } else { 4096 });
    let live: usize = blocks.iter().map(|&(_, bytes)| placed(bytes)).sum();
    assert_eq!(stats.live_blocks, blocks.len());
    assert_eq!(stats.requested_bytes, blocks.iter().map(|(_, bytes)| bytes).sum());
    assert_eq!(stats.reserved_bytes, live + stats.cached_bytes + stats.pending_bytes);
    assert!(stats.peak_reserved_bytes <= LIMIT && stats.largest_free_bytes <= stats.cached_bytes);
}

fn unless_full<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::OutOfMemory)).ok()
}

seeded_on_both_drivers!(the_pinned_pool_counts_its_blocks_and_orders_all_reuse, 40);
/// Each block is filled on one of three streams, so the simulator reports any reuse that is
/// not ordered after the earlier owner's work.
fn the_pinned_pool_counts_its_blocks_and_orders_all_reuse(gpu: &Gpu, seed: u64) -> Result<()> {
    let pool = PinnedPool::builder(&gpu.context).limit(LIMIT).build()?;
    let (streams, mut live) = ([gpu.stream()?, gpu.stream()?, gpu.stream()?], Vec::new());
    drop(pool.alloc::<u8>(LIMIT / 2)?);
    for (step, stream) in steps(seed).zip(streams.iter().cycle()) {
        match step {
            Step::Allocate { bytes, alignment } => {
                if let Some(mut block) = unless_full(pool.aligned(alignment)?.alloc(bytes)) {
                    assert!(block.address().is_multiple_of(alignment as u64));
                    stream.fill(&mut block, 1_u8)?;
                    live.push(block);
                }
            }
            Step::Free(_) if live.is_empty() => {}
            Step::Free(index) => drop(live.swap_remove(index % live.len())),
            Step::Trim => _ = pool.trim(),
        }
        check(pool.stats(), live.iter().map(|b| (b.address(), b.len())).collect());
    }
    drop(live);
    assert_eq!(pool.alloc::<u8>(LIMIT)?.len(), LIMIT);
    Ok(())
}

#[test]
fn the_host_pool_counts_its_blocks_and_keeps_its_live_pages() {
    for_each_seed(40, |seed| {
        let (pool, mut live) = (HostPool::builder().limit(LIMIT).build(), Vec::new());
        drop(pool.alloc::<u8>(LIMIT).unwrap());
        for (mark, step) in (1_u8..).zip(steps(seed)) {
            match step {
                Step::Allocate { bytes, alignment } => {
                    if let Some(mut block) =
                        unless_full(pool.aligned(alignment).unwrap().alloc(bytes))
                    {
                        block.fill(mark);
                        live.push((block, mark));
                    }
                }
                Step::Free(_) if live.is_empty() => {}
                Step::Free(index) => drop(live.swap_remove(index % live.len())),
                Step::Trim => _ = pool.trim(),
            }
            assert!(
                live.iter().all(|(block, mark)| [block[0], block[block.len() - 1]] == [*mark; 2])
            );
            let blocks = live.iter().map(|(block, _)| (block.as_ptr().addr() as u64, block.len()));
            check(pool.stats(), blocks.collect());
        }
        drop(live);
        pool.trim();
        assert_eq!(pool.stats().reserved_bytes, 0);
    });
}
