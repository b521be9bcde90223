//! The allocator that waits rather than grows.

use std::collections::VecDeque;

use custrata_driver::Result;
use custrata_driver::plumbing::Access;
use custrata_pool::DevicePool;
use custrata_testkit::traces::Random;
use custrata_testkit::{Gpu, MIB, Stall, on_both_drivers};

use super::{WORDS, address, filled};

on_both_drivers!(the_oldest_pending_block_comes_with_its_own_point);
fn the_oldest_pending_block_comes_with_its_own_point(gpu: &Gpu) -> Result<()> {
    let (pool, plain) = (DevicePool::new(&gpu.context)?, gpu.stream()?);
    let stream = plain.with_allocator(pool.reuse_first_allocator(&plain)?);
    let _stall = Stall::new(&stream)?;
    let mut blocks = VecDeque::new();
    for _ in 0..3 {
        let block = filled(&stream, 2 * WORDS, 1)?;
        blocks.push_back(((address(&block), stream.timeline().submitted()), block));
    }
    blocks.rotate_left(1);
    let freed: Vec<_> = blocks.into_iter().map(|(facts, _)| facts).collect();
    let mut again = Vec::new();
    for (place, count) in freed {
        let block = stream.alloc::<u32>(2 * WORDS)?;
        let pending = block.resource().conflicts(Access::Write);
        assert_eq!((address(&block), pending.points()[0].count()), (place, count));
        again.push(block);
    }
    assert_eq!(pool.stats().peak_reserved_bytes, 6 * MIB);
    Ok(())
}

on_both_drivers!(pending_blocks_of_ordinary_streams_come_before_growth);
fn pending_blocks_of_ordinary_streams_come_before_growth(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let _stall = Stall::new(&stream)?;
    drop(filled(&stream, 2 * WORDS, 1)?);
    let block =
        stream.with_allocator(pool.reuse_first_allocator(&stream)?).alloc::<u32>(2 * WORDS)?;
    assert!(!block.resource().conflicts(Access::Write).is_empty());
    assert_eq!(pool.stats().reserved_bytes, 2 * MIB);
    Ok(())
}

#[test]
fn a_scan_of_mixed_sizes_stays_near_its_budget() {
    const BUDGET: usize = 8 << 30;
    for (seed, least, most) in [(0, 128, 128), (1, 100, 156), (2, 32, 512), (3, 1, 64)] {
        custrata_testkit::simulate(custrata_sim::Simulator::builder(), |gpu| {
            let (pool, plain) = (DevicePool::new(&gpu.context)?, gpu.stream()?);
            let stream = plain.with_allocator(pool.reuse_first_allocator(&plain)?);
            let (mut random, mut resident, mut held) = (Random(seed), VecDeque::new(), 0);
            for _ in 0..1000 {
                let bytes = least * MIB + random.below((most - least) * MIB);
                held += bytes;
                while held > BUDGET {
                    let evicted: custrata_driver::DeviceBuffer<u8> = resident.pop_front().unwrap();
                    held -= evicted.len();
                }
                let object = stream.alloc(bytes)?;
                stream.with_raw(&object, drop)?;
                resident.push_back(object);
            }
            let ratio = pool.stats().peak_reserved_bytes as f64 / BUDGET as f64;
            assert!(ratio < 1.03, "{ratio} for sizes from {least} to {most} MiB");
            Ok(())
        });
    }
}
