//! The objects, which all threads share, and what each thread does to them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use custrata::storage::{Stored, Tier};
use custrata::{DeviceBuffer, ErrorKind, Result, Runtime, Slice, SliceMut, Stream, View, ViewMut};
use fastrand::Rng;

use crate::pattern::{self, Kernels};

/// An acquire that takes longer than this counts as a hang.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(60);
const WORD: usize = size_of::<u32>();
const MAX_SCAN_OBJECTS: usize = 12;

struct Object {
    words: Stored<u32>,
    /// The seed of the pattern in `words`. It is accessed only under a guard of `words`, so the two
    /// agree only if the storage's locking is right.
    salt: AtomicU32,
}

/// A place for one object at a time.
struct Slot {
    min_len: usize,
    object: Mutex<Option<Arc<Object>>>,
}

impl Slot {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<Object>>> {
        self.object.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Workload {
    pub gpu: Runtime,
    kernels: Kernels,
    slots: Vec<Slot>,
    pub steps: AtomicU64,
    pub checked_bytes: AtomicU64,
    pub wrong_words: AtomicU64,
}

impl Workload {
    /// Slots for at least `bytes`, in objects from one word to `largest` bytes, most of them large.
    pub fn new(gpu: Runtime, kernels: Kernels, bytes: usize, largest: usize, seed: u64) -> Self {
        let (mut random, mut slots, mut total) = (Rng::with_seed(seed), Vec::new(), 0);
        let longest = (largest / WORD * 8 / 9) as f64;
        while total < bytes {
            let min_len = longest.powf(1.0 - random.f64().powi(3)) as usize;
            slots.push(Slot { min_len, object: Mutex::new(None) });
            total += min_len * WORD;
        }
        let [steps, checked_bytes, wrong_words] = Default::default();
        Self { gpu, kernels, slots, steps, checked_bytes, wrong_words }
    }

    pub fn objects(&self) -> usize {
        self.slots.len()
    }

    fn all(&self) -> impl Iterator<Item = Arc<Object>> {
        self.slots.iter().filter_map(|slot| slot.lock().clone())
    }

    pub fn bytes(&self) -> usize {
        self.all().map(|object| object.words.bytes()).sum()
    }

    /// Changes one word without updating its object's salt, so that the next check fails.
    pub fn corrupt(&self) -> Result<()> {
        self.all().take(1).try_for_each(|object| {
            object.words.write_host().map(|mut words| words[0] = words[0].wrapping_add(1))
        })
    }
}

/// The state of one thread.
pub struct Worker<'a> {
    shared: &'a Workload,
    random: Rng,
    /// Two streams, each with a counter of the wrong words that its kernels have found. The current
    /// step uses the first.
    streams: [(Stream, DeviceBuffer<u64>); 2],
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Workload, seed: u64) -> Result<Self> {
        let stream = || -> Result<_> {
            let stream = shared.gpu.device_pool().new_stream()?;
            stream.zeros(1).map(|wrong| (stream, wrong))
        };
        Ok(Self { shared, random: Rng::with_seed(seed), streams: [stream()?, stream()?] })
    }

    fn stream(&self) -> Stream {
        self.streams[0].0.clone()
    }

    /// Puts a new object in a slot, and drops the old one after a last check.
    pub fn replace(&mut self, slot: usize) -> Result<()> {
        let (storage, stream) = (self.shared.gpu.storage(), self.stream());
        let (slot, salt) = (&self.shared.slots[slot], self.random.u32(..));
        let len = slot.min_len + self.random.usize(..=slot.min_len / 8);
        let words = if self.random.bool() {
            storage.insert_with(len, |words| {
                pattern::write(words, salt);
                Ok(())
            })?
        } else {
            let mut buffer = stream.alloc(len)?;
            self.shared.kernels.write(&stream, buffer.as_slice_mut(), salt)?;
            storage.adopt(buffer)?
        };
        let old = slot.lock().replace(Arc::new(Object { words, salt: salt.into() }));
        old.map_or(Ok(()), |old| self.read(&old))
    }

    /// Checks what a slot holds.
    pub fn check(&mut self, slot: usize) -> Result<()> {
        let object = self.shared.slots[slot].lock().clone();
        object.map_or(Ok(()), |object| self.read(&object))
    }

    /// A random slot, most often one of the first few, so that all tiers are busy at once.
    fn some_slot(&mut self) -> usize {
        let share = [1, 4, 16, 16][self.random.usize(..4)];
        self.random.usize(..self.shared.slots.len().div_ceil(share))
    }

    fn some_objects(&mut self, count: usize) -> Vec<Arc<Object>> {
        let slots = self.shared.slots[self.some_slot()..].iter();
        slots.filter_map(|slot| slot.lock().clone()).take(count).collect()
    }

    pub fn step(&mut self) -> Result<()> {
        self.streams.swap(0, self.random.usize(..2));
        self.shared.steps.fetch_add(1, Relaxed);
        let (storage, stream) = (self.shared.gpu.storage(), self.stream());
        let Some(object) = self.some_objects(1).pop() else { return Ok(()) };
        let words = &object.words;
        match self.random.u8(..32) {
            0..12 => self.read(&object),
            12..18 => {
                let mut guard =
                    storage.acquire(words.unique(), &stream).wait_timeout(ACQUIRE_TIMEOUT)?;
                self.rewrite(guard.as_slice_mut(), &object)
            }
            18..22 => {
                let mut guard =
                    storage.acquire_on_host(words.unique()).wait_timeout(ACQUIRE_TIMEOUT)?;
                let salt = self.random.u32(..);
                self.check_on_host(&guard, object.salt.swap(salt, Relaxed));
                pattern::write(&mut guard, salt);
                Ok(())
            }
            22..24 => {
                let guard =
                    storage.acquire(words.shared(), &stream).wait_timeout(ACQUIRE_TIMEOUT)?;
                self.check_on_host(&stream.download(&guard)?, object.salt.load(Relaxed));
                Ok(())
            }
            24..28 => {
                let slot = self.some_slot();
                self.replace(slot)
            }
            28 => match words
                .evict_to([Tier::Pinned, Tier::Host, Tier::Disk][self.random.usize(..3)])
            {
                // Another thread holds the object.
                Err(error) if error.kind() == ErrorKind::Busy => Ok(()),
                outcome => outcome,
            },
            29 => words.prefetch(&stream),
            _ => self.scan(),
        }
    }

    fn read(&mut self, object: &Object) -> Result<()> {
        let (storage, wanted) = (self.shared.gpu.storage(), object.words.shared());
        if self.random.u8(..3) == 0 {
            let guard = storage.acquire_on_host(wanted).wait_timeout(ACQUIRE_TIMEOUT)?;
            self.check_on_host(&guard, object.salt.load(Relaxed));
            return Ok(());
        }
        let guard = storage.acquire(wanted, &self.stream()).wait_timeout(ACQUIRE_TIMEOUT)?;
        self.check_on_device(guard.as_slice(), object)
    }

    fn scan(&mut self) -> Result<()> {
        let (storage, stream) = (self.shared.gpu.storage(), self.stream());
        let (count, passes) = (self.random.usize(1..=MAX_SCAN_OBJECTS), self.random.usize(1..=2));
        let objects = self.some_objects(count);
        let (parts, in_turn) = (objects.iter().map(|object| &object.words), objects.iter().cycle());
        if self.random.bool() {
            let mut scan = storage.scan(parts, &stream).passes(passes).zip(in_turn);
            scan.try_for_each(|(guard, object)| self.check_on_device(guard?.as_slice(), object))
        } else {
            let mut scan = storage.scan_mut(parts, &stream).passes(passes).zip(in_turn);
            scan.try_for_each(|(guard, object)| self.rewrite(guard?.as_slice_mut(), object))
        }
    }

    fn rewrite(&mut self, words: SliceMut<u32>, object: &Object) -> Result<()> {
        self.check_on_device(words.as_slice(), object)?;
        let salt = self.random.u32(..);
        object.salt.store(salt, Relaxed);
        self.shared.kernels.write(&self.stream(), words, salt)
    }

    fn check_on_device(&mut self, words: Slice<u32>, object: &Object) -> Result<()> {
        let (stream, wrong) = &mut self.streams[0];
        self.shared.checked_bytes.fetch_add((words.len() * WORD) as u64, Relaxed);
        self.shared.kernels.check(stream, words, object.salt.load(Relaxed), wrong)
    }

    fn check_on_host(&self, words: &[u32], salt: u32) {
        self.shared.checked_bytes.fetch_add(size_of_val(words) as u64, Relaxed);
        self.shared.wrong_words.fetch_add(pattern::wrong_words(words, salt), Relaxed);
    }

    /// Waits for the kernels, and adds what they have found to the total.
    pub fn collect(&mut self) -> Result<()> {
        self.streams.iter_mut().try_for_each(|(stream, wrong)| {
            self.shared.wrong_words.fetch_add(stream.download(&*wrong)?[0], Relaxed);
            stream.fill(wrong, 0)
        })
    }
}
