//! The storage manager: against hand-written pipelines, LRU, and the raw link and disk.

mod compression;
mod lower_tiers;
mod pipelines;
mod residency;
mod sets;
mod small_files;

use std::env;
use std::time::Duration;

use custrata::pool::{DevicePool, PinnedPool};
use custrata::storage::{ElementType, Storage, StorageBuilder, Stored};
use custrata::sys::setting;
use custrata::{Result, Stream};
use custrata_testkit::Kernels;

use crate::bench::{Bench, timed};
use crate::samples::Sample;

/// One case's pools, which give their memory back when it ends.
struct Rig {
    pinned: PinnedPool,
    storage: Storage,
    stream: Stream,
    kernels: Kernels,
    noise: Sample,
}

impl Rig {
    fn new(bench: &Bench, set: impl FnOnce(StorageBuilder) -> StorageBuilder) -> Result<Self> {
        bench.context.device().wait_for_cleanup();
        let (device, pinned) = (DevicePool::new(&bench.context)?, PinnedPool::new(&bench.context)?);
        // As a runtime would, so that every row can be measured without compression too.
        let packs = env::var("CUSTRATA_COMPRESSION").map_or(Ok(true), |it| setting::switch(&it))?;
        let storage = set(Storage::builder(&device, &pinned).compression(packs)).build()?;
        let (stream, kernels) = (device.new_stream()?, Kernels::load(&bench.context)?);
        Ok(Self { pinned, storage, stream, kernels, noise: Sample::noise(ElementType::U32) })
    }

    /// Random numbers, which compression cannot speed up.
    fn parts(&self, count: usize, bytes: usize) -> Result<Vec<Stored<u32>>> {
        (0..count).map(|_| self.part_of(&self.noise, bytes)).collect()
    }

    fn part_of(&self, sample: &Sample, bytes: usize) -> Result<Stored<u32>> {
        let fill = |elements: &mut [u32]| {
            sample.fill(elements);
            Ok(())
        };
        let part = self.storage.insert_with(bytes / size_of::<u32>(), fill)?;
        part.set_element_type(Some(sample.element_type));
        Ok(part)
    }

    /// The time of `work` until the GPU has done all of it, and the bytes that it uploaded.
    fn measure(&self, work: impl Fn() -> Result<()>) -> Result<(Duration, usize)> {
        let before = self.storage.stats().uploaded_bytes;
        let time = timed(1, || work().and_then(|()| self.stream.context().synchronize()))?;
        Ok((time, (self.storage.stats().uploaded_bytes - before) as usize))
    }

    /// A pass of kernels that read each part.
    fn read_all(&self, parts: &[Stored<u32>]) -> Result<()> {
        let mut sums = self.stream.alloc(parts[0].len())?;
        self.storage.scan(parts, &self.stream).try_for_each(|part| {
            let part = part?;
            self.kernels.add(&self.stream, &part, &part, &mut sums)
        })
    }

    /// A pass of kernels that change each part.
    fn update_all(&self, parts: &[Stored<u32>]) -> Result<()> {
        let mut scan = self.storage.scan_mut(parts, &self.stream);
        scan.try_for_each(|part| self.kernels.increase(&self.stream, &mut part?, 1))
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let cases: [(&str, crate::bench::Suite); 8] = [
        ("process memory", lower_tiers::process_memory),
        ("update", pipelines::update),
        ("read loop", pipelines::read_loop),
        ("hit rates", residency::hit_rates),
        ("pageable", lower_tiers::pageable),
        ("disk", lower_tiers::disk),
        ("small spills", small_files::spill),
        ("small keys", small_files::persist),
    ];
    cases.into_iter().try_for_each(|(name, case)| {
        timed(1, || case(bench)).map(|time| println!("storage, {name}: {time:.1?}"))
    })
}

/// Many small objects in memory, where the host's work for each is the limit.
pub fn run_small(bench: &mut Bench) -> Result<()> {
    residency::acquire(bench).and_then(|()| sets::scattered(bench))
}

pub fn run_compressed(bench: &mut Bench) -> Result<()> {
    [compression::weights, compression::columns, compression::noise]
        .iter()
        .try_for_each(|case| case(bench))
}
