//! Seeded random programs, checked against plain vectors.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use custrata_driver::{ErrorKind, Result, Stream};
use custrata_storage::{Priority, Stored, Tier};
use custrata_testkit::{Gpu, seeded_on_both_drivers};

use super::futures::drive;
use super::{LEN, PART, Rig, assert_patterns, eventually, loading, pattern_of};

const PATIENCE: Duration = Duration::from_secs(20);

/// One thread's objects, beside what they should hold.
struct Program<'a> {
    rig: &'a Rig,
    streams: [Stream; 2],
    objects: Vec<(Stored<u32>, Vec<u32>)>,
    /// Objects that all threads use, and that together fill the device.
    common: &'a [Stored<u32>],
    /// What this thread has added to each common object.
    added: u32,
    /// Other threads' guards may fill the device.
    has_company: bool,
    /// The program reads far more than it writes, so that objects are packed.
    packs: bool,
    seed: u64,
}

impl Program<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.seed = self
            .seed
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.seed >> 33) as usize % end
    }

    fn create(&mut self, stream: &Stream) -> Result<()> {
        let (storage, len) = (&self.rig.storage, [0, 1, 100, LEN / 2, LEN][self.below(5)]);
        let values = pattern_of(self.below(1000) as u32, len);
        self.objects.push(match self.seed >> 62 {
            0 => (storage.insert(&values)?, values),
            1 => (storage.adopt(stream.upload(&values)?)?, values),
            2 => (storage.lazy(len, loading(values.clone()))?, values),
            _ => (storage.zeros(len)?, vec![0; len]),
        });
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (Rig { storage, kernels, .. }, stream) = (self.rig, self.below(2));
        let stream = &self.streams[stream].clone();
        if self.objects.len() < 4 + self.below(12) {
            return self.create(stream);
        }
        let [first, second] = [(); 2].map(|()| self.below(self.objects.len()));
        let (choice, detail) = (self.below(if self.packs { 40 } else { 15 }), self.below(3));
        let increase =
            |values: &mut Vec<u32>| values.iter_mut().for_each(|v| *v = v.wrapping_add(1));
        let (object, values) = &mut self.objects[first];
        match choice {
            0 => drop(self.objects.swap_remove(first)),
            1 => assert!(
                *storage.acquire_on_host(object.shared()).wait_timeout(PATIENCE)? == **values
            ),
            2 | 15..22 => assert!(
                stream.download(&drive(storage.acquire(object.shared(), stream), || {})?)?
                    == *values
            ),
            3 => {
                drive(storage.acquire_on_host(object.unique()), || {})?.reverse();
                values.reverse();
            }
            4 | 5 => {
                let mut guard = storage.acquire(object.unique(), stream).wait_timeout(PATIENCE)?;
                kernels.increase(stream, &mut guard, 1).map(|()| increase(values))?;
            }
            6 => object.evict_to([Tier::Pinned, Tier::Host, Tier::Disk][detail])?,
            7 => object.prefetch(stream)?,
            8 => object.set_next_use([0, 9, u64::MAX][detail]),
            9 => object.set_priority([Priority::Low, Priority::Normal, Priority::High][detail]),
            10 if detail == 0 => {
                let key = format!("{}", self.seed);
                object.persist(&key)?;
                *object = storage.open(&key)?.unwrap();
            }
            11 if first != second => {
                let [(from, source), (to, target)] =
                    self.objects.get_disjoint_mut([first, second]).unwrap();
                let len = from.len().min(to.len());
                let (from, mut to) =
                    storage.acquire((from.shared(), to.unique()), stream).wait_timeout(PATIENCE)?;
                stream.copy(&from.slice(..len)?, &mut to.slice_mut(..len)?)?;
                target[..len].copy_from_slice(&source[..len]);
            }
            12 => {
                let some = &mut self.objects[first.min(second)..];
                let parts = Vec::from_iter(some.iter().map(|(object, _)| object.clone()));
                for (step, guard) in storage.scan_mut(&parts, stream).passes(detail).enumerate() {
                    kernels.increase(stream, &mut guard?, 1)?;
                    increase(&mut some[step % parts.len()].1);
                }
            }
            13 => {
                // This set needs every reader gone and the whole budget, and must get its turn.
                let all =
                    storage.acquire(Vec::from_iter(self.common.iter().map(Stored::unique)), stream);
                let mut guards =
                    if detail == 0 { drive(all, || {}) } else { all.wait_timeout(PATIENCE) }?;
                guards.iter_mut().try_for_each(|guard| kernels.increase(stream, guard, 1))?;
                self.added += 1;
            }
            14 => drop(object.pin(stream)?),
            22..32 => assert!(stream.download(&object.read(stream)?)? == *values),
            32..38 => object.evict()?,
            _ => {
                let some = &self.objects[first.min(second)..];
                let scan =
                    storage.scan(some.iter().map(|(object, _)| object), stream).passes(detail);
                for (guard, (_, values)) in scan.zip(some.iter().cycle()) {
                    assert!(stream.download(&guard?)? == *values);
                }
            }
        }
        Ok(())
    }

    fn run(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            match self.step() {
                Err(error) if self.has_company && error.kind() == ErrorKind::OutOfMemory => {}
                outcome => outcome?,
            }
        }
        self.objects.iter().try_for_each(|(object, values)| {
            let elements =
                self.rig.storage.acquire_on_host(object.shared()).wait_timeout(PATIENCE)?;
            assert!(*elements == **values);
            Ok(())
        })
    }
}

fn run_programs(gpu: &Gpu, seed: u64, threads: u64, packs: bool) -> Result<()> {
    let [device, pinned, host] =
        [[2, 1, 1], [3, 4, 2], [6, 2, 8]][seed as usize % 3].map(|parts| parts * PART);
    let rig = Rig::with(gpu, |builder| {
        let builder = builder.device_budget(device).pinned_budget(pinned).host_budget(host);
        let builder = if packs { builder.least_packed(100) } else { builder };
        let share = 1 + seed as usize % 2;
        builder.device_soft_limit(device / share).pinned_soft_limit(pinned / share)
    })?;
    let owned = rig.parts((device / PART) as u32)?;
    let (common, is_over) = (&*owned, AtomicBool::new(threads == 1));
    // Between them, these readers never leave the first object free.
    let read_without_pause = || {
        while !is_over.load(Ordering::Relaxed) {
            let _held =
                rig.storage.acquire(common[0].shared(), &rig.stream).wait_timeout(PATIENCE)?;
            thread::sleep(Duration::from_millis(1));
        }
        Result::<()>::Ok(())
    };
    let run = |thread| {
        let (streams, has_company) = ([rig.pool.new_stream()?, gpu.stream()?], threads > 1);
        let seed = seed << 8 | thread;
        let mut program = Program {
            rig: &rig,
            streams,
            objects: Vec::new(),
            common,
            added: 0,
            has_company,
            packs,
            seed,
        };
        program.run(240 / threads as usize).map(|()| program.added)
    };
    let added = thread::scope(|scope| {
        let readers = [(); 3].map(|()| scope.spawn(read_without_pause));
        let threads = Vec::from_iter((0..threads).map(|thread| scope.spawn(move || run(thread))));
        let added = Vec::from_iter(threads.into_iter().map(|thread| thread.join()));
        is_over.store(true, Ordering::Relaxed);
        readers.into_iter().try_for_each(|reader| reader.join().unwrap())?;
        added.into_iter().map(Result::unwrap).sum::<Result<u32>>()
    })?;
    assert_patterns(common, added)?;
    drop(owned);
    rig.assert_within_budgets();
    eventually(|| {
        let stats = rig.storage.stats();
        stats.objects + stats.device.bytes + stats.pinned.bytes + stats.host.bytes == 0
    });
    Ok(())
}

seeded_on_both_drivers!(a_random_program_matches_the_model, 12);
fn a_random_program_matches_the_model(gpu: &Gpu, seed: u64) -> Result<()> {
    run_programs(gpu, seed, 1, false)
}

seeded_on_both_drivers!(random_programs_on_four_threads_match_the_model, 12);
fn random_programs_on_four_threads_match_the_model(gpu: &Gpu, seed: u64) -> Result<()> {
    run_programs(gpu, seed, 4, false)
}

seeded_on_both_drivers!(random_programs_that_pack_match_the_model, 12);
fn random_programs_that_pack_match_the_model(gpu: &Gpu, seed: u64) -> Result<()> {
    run_programs(gpu, seed, 1 + seed / 6 % 2, true)
}
