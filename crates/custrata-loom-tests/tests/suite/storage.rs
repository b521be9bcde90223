//! The storage's state machine: acquires against evictions, drops, prefetches and failed moves.

use std::time::Duration;

use custrata_driver::plumbing::sync::{Instant, thread};
use custrata_driver::sys::CUresult;
use custrata_driver::{ErrorKind, Graph, Result, Stream};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_storage::{Storage, Stored, Tier};

use crate::harness::{Gpu, block_on, explore, model, poll_once, race};

const LEN: usize = 64;
const PART: usize = LEN * size_of::<u32>();
/// Small pools are quick to set up.
const POOL: usize = 16 * PART;

/// A storage with room for one part on the device. Part `i` holds `i`, and starts on the host.
#[derive(Clone)]
struct Rig {
    storage: Storage,
    stream: Stream,
    pinned: PinnedPool,
}

impl Rig {
    fn new<const N: usize>(gpu: &Gpu) -> Result<(Self, [Stored<u32>; N])> {
        Self::with(gpu, POOL, usize::MAX)
    }

    fn with<const N: usize>(
        gpu: &Gpu,
        pool_limit: usize,
        pinned_budget: usize,
    ) -> Result<(Self, [Stored<u32>; N])> {
        let pool = DevicePool::builder(&gpu.context).limit(pool_limit).build()?;
        let pinned = PinnedPool::builder(&gpu.context).limit(POOL).build()?;
        let storage = Storage::builder(&pool, &pinned)
            .device_budget(PART)
            .pinned_budget(pinned_budget)
            .build()?;
        let parts = std::array::from_fn(|i| storage.insert(&[i as u32; LEN]).unwrap());
        Ok((Self { storage, stream: pool.new_stream()?, pinned }, parts))
    }

    fn fill(&self, part: &Stored<u32>, value: u32) -> Result<()> {
        self.stream.fill(&mut part.write(&self.stream)?, value)
    }

    fn increase(&self, part: &Stored<u32>) -> Result<()> {
        let mut guard = part.write(&self.stream)?;
        let seen = self.stream.download(&guard)?[0];
        self.stream.fill(&mut guard, seen + 1)
    }

    fn capture_fill(&self, part: &Stored<u32>, value: u32) -> Result<Graph> {
        let mut guard = part.write(&self.stream)?;
        self.stream.capture(|stream| stream.fill(&mut guard, value))
    }

    /// Waits for holders and for room, however long it takes.
    fn hold(&self, part: &Stored<u32>) -> Result<()> {
        self.storage.acquire(part.shared(), &self.stream).wait_timeout(Duration::MAX).map(drop)
    }

    /// These are all the objects, with these values. Nothing is left held, and no budget was broken.
    #[track_caller]
    fn assert_has(&self, expected: &[(&Stored<u32>, u32)]) -> Result<()> {
        for (part, value) in expected {
            let guard = self.storage.acquire(part.unique(), &self.stream).wait()?;
            assert_eq!(self.stream.download(&guard)?, [*value; LEN]);
        }
        let stats = self.storage.stats();
        assert_eq!(stats.objects, expected.len());
        assert_eq!([stats.device.bytes, stats.device.peak_bytes], [PART; 2]);
        assert!(stats.pinned.peak_bytes <= stats.pinned.budget);
        assert_eq!(stats.pinned.bytes + stats.host.bytes, (expected.len() - 1) * PART);
        Ok(())
    }
}

#[test]
fn a_write_is_not_lost_to_an_eviction() {
    model(3, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        rig.fill(&part, 1)?;
        let evicted = part.clone();
        let ((), eviction) = race(|| rig.increase(&part), move || Ok(evicted.evict()))?;
        assert!(eviction.err().is_none_or(|error| error.kind() == ErrorKind::Busy));
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn two_acquires_take_turns_when_only_one_object_fits() {
    model(3, |gpu| {
        let (rig, [first, second]) = Rig::new(gpu)?;
        let (other, wanted) = (rig.clone(), second.clone());
        race(|| rig.hold(&first), move || other.hold(&wanted))?;
        rig.assert_has(&[(&first, 0), (&second, 1)])
    });
}

#[test]
fn a_writer_on_the_host_and_one_on_the_device_exclude_each_other() {
    model(3, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let shared = part.clone();
        race(
            || rig.increase(&part),
            move || Ok(shared.write_host()?.iter_mut().for_each(|x| *x += 1)),
        )?;
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn an_object_that_is_dropped_while_it_is_evicted_leaves_nothing_behind() {
    model(3, |gpu| {
        let (rig, [victim, wanted]) = Rig::new(gpu)?;
        rig.fill(&victim, 2)?;
        race(|| wanted.read(&rig.stream).map(drop), move || Ok(drop(victim)))?;
        rig.assert_has(&[(&wanted, 1)])
    });
}

#[test]
fn a_prefetch_never_brings_values_that_a_write_has_replaced() {
    model(3, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let (stream, fetched) = (rig.stream.clone(), part.clone());
        race(|| Ok(part.write_host()?.fill(2)), move || fetched.prefetch(&stream))?;
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn a_failed_move_fails_one_acquire_and_lets_the_other_through() {
    model(3, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let (other, shared) = (rig.clone(), part.clone());
        gpu.sim.fail_function("cuMemcpyAsync", 0, CUresult::CUDA_ERROR_INVALID_VALUE);
        let (first, second) = race(|| Ok(rig.hold(&part)), move || Ok(other.hold(&shared)))?;
        assert!(first.is_ok() != second.is_ok(), "{first:?} and {second:?}");
        rig.assert_has(&[(&part, 0)])
    });
}

#[test]
fn a_release_wakes_a_future_that_waits_for_room() {
    model(2, |gpu| {
        let (rig, [held, wanted]) = Rig::new(gpu)?;
        let guard = held.read(&rig.stream)?;
        let acquire = rig.storage.acquire(wanted.shared(), &rig.stream);
        race(|| block_on(acquire).map(drop), move || Ok(drop(guard)))?;
        rig.assert_has(&[(&held, 0), (&wanted, 1)])
    });
}

#[test]
fn a_future_that_is_dropped_during_its_move_holds_nothing() {
    model(4, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let mut future = rig.storage.acquire(part.unique(), &rig.stream).into_future();
        explore(|| {
            assert!(poll_once(&mut future).is_pending());
            // loom does not see reference counts, so the worker needs a head start.
            thread::yield_now();
            drop(future);
            part.write_host().map(|mut values| values.fill(2))
        })?;
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn a_release_during_a_background_trim_is_not_missed() {
    model(4, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let guard = part.read(&rig.stream)?;
        race(|| rig.storage.set_soft_limit(Tier::Device, 0), move || Ok(drop(guard)))?;
        thread::sleep(Duration::from_secs(1));
        assert_eq!(part.tier(), Some(Tier::Pinned));
        Ok(())
    });
}

#[test]
fn evictions_that_cascade_from_two_threads_lose_nothing() {
    model(2, |gpu| {
        let (rig, [pinned, pageable, resident]) = Rig::with(gpu, POOL, PART)?;
        rig.fill(&resident, 3)?;
        let shared = pinned.clone();
        race(|| rig.fill(&pageable, 4), move || Ok(shared.write_host()?.fill(5)))?;
        rig.assert_has(&[(&pinned, 5), (&pageable, 4), (&resident, 3)])
    });
}

#[test]
fn an_allocation_gets_the_room_that_another_thread_is_evicting() {
    model(1, |gpu| {
        let (rig, [part]) = Rig::with(gpu, PART, usize::MAX)?;
        rig.fill(&part, 2)?;
        rig.stream.synchronize()?;
        let evicted = part.clone();
        race(|| rig.stream.zeros::<u32>(LEN), move || evicted.evict())?;
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn a_pinned_allocation_gets_the_room_that_another_thread_is_evicting() {
    model(2, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let evicted = part.clone();
        race(|| rig.pinned.alloc::<u8>(POOL), move || evicted.evict_to(Tier::Host))?;
        rig.assert_has(&[(&part, 0)])
    });
}

#[test]
fn dropping_a_graph_wakes_an_acquire_that_waits_for_its_room() {
    model(1, |gpu| {
        let (rig, [captured, wanted]) = Rig::new(gpu)?;
        let graph = rig.capture_fill(&captured, 2)?;
        rig.stream.replay(&graph)?;
        race(|| rig.hold(&wanted), move || Ok(drop(graph)))?;
        rig.assert_has(&[(&captured, 2), (&wanted, 1)])
    });
}

#[test]
fn a_replay_during_a_download_is_not_lost() {
    model(1, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let (graph, stream) = (rig.capture_fill(&part, 2)?, rig.stream.clone());
        let (seen, graph) =
            race(|| Ok(part.read_host()?[0]), move || stream.replay(&graph).map(|()| graph))?;
        assert!(seen == 0 || seen == 2);
        assert_eq!(*part.read_host()?, [2; LEN]);
        drop(graph);
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn a_holder_that_reads_again_passes_the_writer_that_waits_for_it() {
    model(2, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let (held, written) = (part.read_host()?, part.clone());
        let read_again = || part.read_host().map(|again| assert_eq!(*again, *{ held }));
        race(read_again, move || Ok(written.write_host()?.fill(2)))?;
        rig.assert_has(&[(&part, 2)])
    });
}

#[test]
fn a_future_that_is_dropped_in_its_turn_wakes_the_next() {
    model(3, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        let held = part.write(&rig.stream)?;
        let ask = || rig.storage.acquire(part.unique(), &rig.stream).into_future();
        let (mut first, second) = (ask(), ask());
        assert!(poll_once(&mut first).is_pending());
        let began = Instant::now();
        race(|| block_on(second).map(drop), move || Ok(drop((held, first))))?;
        assert!(began.elapsed() < Duration::from_millis(5), "only a timer woke it");
        rig.assert_has(&[(&part, 0)])
    });
}

#[test]
fn a_host_future_gets_what_a_racing_write_left() {
    model(1, |gpu| {
        let (rig, [part]) = Rig::new(gpu)?;
        rig.fill(&part, 1)?;
        // loom allows few threads, so start the poller before the race uses them up.
        block_on(rig.storage.acquire_on_host(part.unique()))?;
        rig.fill(&part, 1)?;
        let (other, written) = (rig.clone(), part.clone());
        let read = || Ok(block_on(rig.storage.acquire_on_host(part.shared()))?.to_vec());
        let (seen, ()) = race(read, move || other.fill(&written, 2))?;
        assert!(seen == [1; LEN] || seen == [2; LEN]);
        rig.assert_has(&[(&part, 2)])
    });
}
