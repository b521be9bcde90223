//! The storage manager, as its users see it.

mod acquiring;
mod budgets;
mod bulk;
mod capacity;
mod compaction;
mod compression;
mod failures;
mod fairness;
mod files;
mod futures;
mod gather;
mod graphs;
mod hints;
mod kinds;
mod liveness;
mod misuse;
mod model;
mod on_disk;
mod scans;
mod sets;
mod small;
mod steering;
mod stress;
mod writes;

use std::thread;
use std::time::{Duration, Instant};

use custrata_driver::{Error, ErrorKind, Result, Stream};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_storage::{Storage, StorageBuilder, Stored};
use custrata_testkit::{Gpu, Kernels};
use tempfile::TempDir;

/// The elements of a part.
const LEN: usize = 1024;
/// The bytes of a part.
const PART: usize = LEN * size_of::<u32>();

/// A storage, and all that a test needs around it.
struct Rig {
    storage: Storage,
    stream: Stream,
    kernels: Kernels,
    pool: DevicePool,
    folder: TempDir,
}

impl Rig {
    /// With room for this many parts on the device, and no other limit.
    fn new(gpu: &Gpu, parts: usize) -> Result<Self> {
        Self::with(gpu, |builder| builder.device_budget(parts * PART))
    }

    /// With room for this many parts on the device, in pinned and in pageable memory, and a disk.
    fn tiered(gpu: &Gpu, [device, pinned, host]: [usize; 3]) -> Result<Self> {
        Self::with(gpu, |builder| {
            builder
                .device_budget(device * PART)
                .pinned_budget(pinned * PART)
                .host_budget(host * PART)
        })
    }

    fn without_disk(gpu: &Gpu, [device, pinned]: [usize; 2]) -> Result<Self> {
        Self::with(gpu, |it| {
            it.device_budget(device * PART)
                .pinned_budget(pinned * PART)
                .host_budget(0)
                .disk_budget(0)
        })
    }

    fn with(gpu: &Gpu, set: impl FnOnce(StorageBuilder) -> StorageBuilder) -> Result<Self> {
        Self::on(gpu, DevicePool::new(&gpu.context)?, set)
    }

    fn on(
        gpu: &Gpu,
        pool: DevicePool,
        set: impl FnOnce(StorageBuilder) -> StorageBuilder,
    ) -> Result<Self> {
        let folder = TempDir::new()?;
        let builder = Storage::builder(&pool, &PinnedPool::new(&gpu.context)?);
        let storage = set(builder.cache_dir(folder.path())).build()?;
        Ok(Self { storage, stream: pool.new_stream()?, kernels: gpu.kernels()?, pool, folder })
    }

    /// Part `i` holds `pattern(i)`.
    fn parts(&self, count: u32) -> Result<Vec<Stored<u32>>> {
        (0..count).map(|i| self.storage.insert(&pattern(i))).collect()
    }

    fn increase(&self, part: &Stored<u32>, by: u32) -> Result<()> {
        self.kernels.increase(&self.stream, &mut part.write(&self.stream)?, by)
    }

    /// The elements, as the device sees them.
    fn download(&self, part: &Stored<u32>) -> Result<Vec<u32>> {
        self.stream.download(&part.read(&self.stream)?)
    }

    fn assert_within_budgets(&self) {
        let stats = self.storage.stats();
        for tier in [stats.device, stats.pinned, stats.host, stats.disk] {
            assert!(tier.peak_bytes <= tier.budget, "{stats:#?}");
        }
    }
}

fn pattern(first: u32) -> Vec<u32> {
    pattern_of(first, LEN)
}

/// Adding `n` to each element gives the pattern of `first + n`.
fn pattern_of(first: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| first.wrapping_add(i.wrapping_mul(65_537))).collect()
}

fn loading(values: Vec<u32>) -> impl Fn(&mut [u32]) -> Result<()> {
    move |elements| {
        elements.copy_from_slice(&values);
        Ok(())
    }
}

#[track_caller]
fn assert_patterns(parts: &[Stored<u32>], increased_by: u32) -> Result<()> {
    for (i, part) in (0..).zip(parts) {
        assert!(*part.read_host()? == pattern_of(i + increased_by, part.len()), "part {i}");
    }
    Ok(())
}

#[track_caller]
fn refused<T>(outcome: Result<T>, kind: ErrorKind) -> Error {
    let error = outcome.err().expect("a refusal");
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Waits for something that another thread brings about.
#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came about");
        thread::sleep(Duration::from_micros(200));
    }
}
