//! Random programs. Each block is marked in every page that it touches, so two blocks that share
//! memory show as a wrong mark or, on the simulator, as a race.

use std::thread;

use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream};
use custrata_pool::{DevicePool, SegmentState};
use custrata_testkit::traces::Random;
use custrata_testkit::{Gpu, MIB, seeded_on_both_drivers};

use super::{WORDS, limited};

pub(super) struct Marked(pub(super) DeviceBuffer<u32>, pub(super) u32);

impl Marked {
    fn spots(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.0.len()).step_by(WORDS).chain([self.0.len() - 1])
    }

    pub(super) fn mark(&mut self, stream: &Stream, mark: u32) -> Result<()> {
        self.1 = mark;
        self.spots().try_for_each(|at| stream.fill(&mut self.0.slice_mut(at..=at)?, mark))
    }

    pub(super) fn check(&self, stream: &Stream) -> Result<()> {
        for at in self.spots() {
            assert_eq!(stream.download(&self.0.slice(at..=at)?)?, [self.1]);
        }
        Ok(())
    }
}

/// Returns how many allocations were refused. At most `most_live` bytes are held at once.
fn run(pool: &DevicePool, seed: u64, steps: u32, most_live: usize) -> Result<usize> {
    let (random, first) = (&mut Random(seed), pool.new_stream()?);
    let reuse_first = first.with_allocator(pool.reuse_first_allocator(&first)?);
    let streams = [first, reuse_first, pool.new_stream()?, pool.aligned(4096)?.new_stream()?];
    let (mut live, mut refused) = (Vec::<Marked>::new(), 0);
    for step in 0..steps {
        let (stream, chosen) = (&streams[random.below(4)], random.below(live.len()));
        let len = [1 + random.below(1000), 1 + random.below(7 * WORDS)][random.below(3).min(1)];
        let is_full = live.iter().map(|block| block.0.len()).sum::<usize>() + len > most_live / 4;
        match random.below(20) {
            0..10 if !is_full => match stream.alloc(len) {
                Ok(buffer) => live.push_mut(Marked(buffer, 0)).mark(stream, step)?,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => refused += 1,
                Err(error) => return Err(error),
            },
            0..16 if !live.is_empty() => drop(live.swap_remove(chosen)),
            16 | 17 if !live.is_empty() => live[chosen].mark(stream, step)?,
            18 if !live.is_empty() => live[chosen].check(stream)?,
            _ if random.below(4) == 0 => _ = pool.trim(),
            _ => {}
        }
    }
    live.iter().try_for_each(|block| block.check(&streams[0]))?;
    Ok(refused)
}

pub(super) fn check_empty(pool: &DevicePool) -> Result<()> {
    let stats = pool.stats();
    assert_eq!((stats.requested_bytes, stats.live_blocks), (0, 0));
    assert!(stats.peak_reserved_bytes <= pool.limit().unwrap());
    assert!(pool.layout().iter().all(|segment| segment.state != SegmentState::Live));
    let everything = pool.new_stream()?.alloc::<u8>(pool.limit().unwrap())?;
    drop(everything);
    pool.trim();
    pool.context().device().wait_for_cleanup();
    assert_eq!((pool.stats().reserved_bytes, pool.layout()), (0, Vec::new()));
    Ok(())
}

seeded_on_both_drivers!(blocks_never_share_memory_in_a_pool_that_keeps_running_out, 9);
fn blocks_never_share_memory_in_a_pool_that_keeps_running_out(gpu: &Gpu, seed: u64) -> Result<()> {
    let builder = DevicePool::builder(&gpu.context).virtual_memory(seed % 3 < 2);
    let pool = builder.limit(32 * MIB).build()?;
    // Not every program runs out.
    assert!((0..4).any(|more| run(&pool, seed * 4 + more, 400, 32 * MIB).unwrap() > 0));
    check_empty(&pool)
}

seeded_on_both_drivers!(threads_take_each_others_memory_and_are_never_refused_with_memory_left, 3);
fn threads_take_each_others_memory_and_are_never_refused_with_memory_left(
    gpu: &Gpu,
    seed: u64,
) -> Result<()> {
    let pool = limited(gpu, 96)?;
    thread::scope(|scope| {
        let (pool, seeds) = (&pool, [1, 2, 3, 4].map(|thread| seed * 4 + thread));
        let threads = seeds.map(|seed| scope.spawn(move || run(pool, seed, 200, 10 * MIB)));
        threads.map(|thread| assert_eq!(thread.join().unwrap().unwrap(), 0))
    });
    check_empty(&pool)
}
