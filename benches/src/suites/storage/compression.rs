//! Scans of real and random data, with compression and without.

use std::time::Duration;

use custrata::storage::{ElementType, StorageBuilder, Stored};
use custrata::{MIB, Result};
use tempfile::TempDir;

use super::{Rig, percent};
use crate::bench::{Bench, Goal, gb_s, median, timed};
use crate::samples::{self, Sample, Samples};

/// A multiple of 8, of 6, and of the 18 parts that hold each column in proportion.
const PARTS: usize = 72;
/// An object is packed by its third upload, and those that stay resident take three passes more.
const WARM_UP: usize = 6;

/// Parts of one size, filled from the samples in turn, after enough passes to be packed.
struct Scan {
    parts: Vec<Stored<u32>>,
    rig: Rig,
}

impl Scan {
    fn new(
        bench: &Bench,
        samples: &[Sample],
        bytes: usize,
        set: impl FnOnce(StorageBuilder) -> StorageBuilder,
    ) -> Result<Self> {
        let rig = Rig::new(bench, set)?;
        let part = |sample: &Sample| {
            if rig.storage.stats().pinned.budget > 0 {
                return rig.part_of(sample, bytes);
            }
            // With no host budget, the part has to start on the device.
            let mut words = vec![0; bytes / size_of::<u32>()];
            sample.fill(&mut words);
            let part = rig.storage.adopt(rig.stream.upload(&words)?)?;
            part.set_element_type(Some(sample.element_type));
            Ok(part)
        };
        let parts = samples.iter().cycle().take(PARTS).map(part);
        let scan = Self { parts: parts.collect::<Result<_>>()?, rig };
        (0..WARM_UP).try_for_each(|_| scan.pass().map(drop))?;
        Ok(scan)
    }

    /// Scans once. Returns the time, and the bytes uploaded.
    fn pass(&self) -> Result<(Duration, usize)> {
        self.rig.measure(|| self.rig.read_all(&self.parts))
    }

    fn host_bytes(&self) -> usize {
        let stats = self.rig.storage.stats();
        stats.pinned.bytes + stats.host.bytes
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Pinned,
    Disk,
}

/// Scans 8 times the budget with compression and without, in turns, and gives the two scans.
fn compare(
    bench: &mut Bench,
    Samples { name, samples }: &Samples,
    source: Source,
    least: f64,
) -> Result<[Scan; 2]> {
    let (bytes, rounds, place) = match source {
        Source::Pinned => (32 * MIB, 11, "pinned memory"),
        Source::Disk => (16 * MIB, 5, "the disk"),
    };
    let (bytes, folder) = (bench.scaled(bytes), TempDir::new()?);
    let new = |packs| {
        Scan::new(bench, samples, bytes, |builder| {
            let builder = builder.compression(packs).device_budget(PARTS / 8 * bytes);
            match source {
                Source::Pinned => builder,
                Source::Disk => builder.pinned_budget(0).host_budget(0).cache_dir(folder.path()),
            }
        })
    };
    let (scans, mut times) = ([new(true)?, new(false)?], [Vec::new(), Vec::new()]);
    for turn in 0..2 * bench.scaled(rounds) {
        times[turn % 2].push(scans[turn % 2].pass()?.0);
    }
    let ([packed, raw], total) = (times.map(median), PARTS * bytes);
    let work = format!("Scan of {name} from {place}, 8 times the budget");
    let baseline = format!("without compression {}", gb_s(total, raw));
    bench.report(&work, &gb_s(total, packed), &baseline, raw / packed, Goal::AtLeast(least));
    Ok(scans)
}

fn report_memory(bench: &mut Bench, work: &str, [packed, raw]: [usize; 2], goal: Goal) {
    let (ours, baseline) =
        (format!("{} MiB", packed / MIB), format!("without compression {} MiB", raw / MIB));
    bench.report(work, &ours, &baseline, packed as f64 / raw as f64, goal);
}

pub(super) fn weights(bench: &mut Bench) -> Result<()> {
    let Some(weights) = samples::weights(bench)? else { return Ok(()) };
    let scans = compare(bench, &weights, Source::Pinned, 1.35)?;
    let stored = scans.each_ref().map(Scan::host_bytes);
    report_memory(bench, "Its host memory", stored, Goal::AtMost(0.73));
    let reserved = scans.map(|scan| scan.rig.pinned.stats().reserved_bytes);
    report_memory(bench, "What the pinned pool then keeps", reserved, Goal::None);
    fits_when_packed(bench, &weights)
}

fn fits_when_packed(bench: &mut Bench, Samples { name, samples }: &Samples) -> Result<()> {
    let bytes = bench.scaled(32 * MIB);
    let total = PARTS * bytes;
    let scan = Scan::new(bench, samples, bytes, |builder| {
        builder.compression(true).device_budget(total / 6 * 5)
    })?;
    let Rig { pinned, stream, .. } = &scan.rig;
    let (source, mut target) = (pinned.alloc::<u8>(8 * bytes)?, stream.alloc(8 * bytes)?);
    let mut link = |rounds| {
        let upload = || stream.copy(&source, &mut target).and_then(|()| stream.synchronize());
        timed(rounds, upload).map(|time| time * (PARTS / 8) as u32)
    };
    let mut most_uploaded = 0;
    let mut passes = |rounds| {
        let mut one = || scan.pass().inspect(|&(_, sent)| most_uploaded = sent.max(most_uploaded));
        (0..rounds).map(|_| one().map(|(time, _)| time)).sum()
    };
    let [ours, link] = bench.race("fits when packed", [&mut passes, &mut link])?;

    let work = format!("Loop over {name}, 1.2 times the budget");
    let baseline = format!("pinned upload {}", gb_s(total, link));
    bench.report(&work, &gb_s(total, ours), &baseline, link / ours, Goal::AtLeast(10.0));
    let share = most_uploaded as f64 / total as f64;
    let work = "Uploaded in its worst pass";
    bench.report(work, &percent(share), "all the data", share, Goal::AtMost(0.0));
    Ok(())
}

pub(super) fn columns(bench: &mut Bench) -> Result<()> {
    let Some(columns) = samples::columns(bench)? else { return Ok(()) };
    compare(bench, &columns, Source::Pinned, 3.5)?;
    compare(bench, &columns, Source::Disk, 3.5).map(drop)
}

pub(super) fn noise(bench: &mut Bench) -> Result<()> {
    let noise = Samples { name: "random bytes", samples: vec![Sample::noise(ElementType::Bf16)] };
    compare(bench, &noise, Source::Pinned, 0.97)?;
    compare(bench, &noise, Source::Disk, 0.95).map(drop)
}
