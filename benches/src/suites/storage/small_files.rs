//! Small objects on the disk, against large ones.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use custrata::{KIB, MIB, Result};
use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use super::Rig;
use crate::bench::{Bench, Goal, gb_s, median, timed};

const SMALL: usize = 16 * KIB;

/// Writes out what the page cache holds of the files under `path`, and drops it.
fn empty_page_cache(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| empty_page_cache(&entry?.path()));
    }
    let file = File::open(path)?;
    file.sync_data()?;
    Ok(fadvise(&file, 0, None, Advice::DontNeed).map_err(io::Error::from)?)
}

/// The time to insert `total` bytes one part at a time, and to scan them.
fn write_and_scan(bench: &Bench, total: usize, part: usize, is_cold: bool) -> Result<Duration> {
    let folder = TempDir::new()?;
    let rig = Rig::new(bench, |builder| {
        let builder = builder.device_budget(total / 4).pinned_budget(total / 8);
        builder.host_budget(0).cache_dir(folder.path())
    })?;
    let (mut parts, mut steps) = (Vec::new(), [Duration::ZERO; 3]);
    steps[0] = timed(1, || rig.parts(total / part, part).map(|made| parts = made))?;
    steps[1] = timed(is_cold.into(), || empty_page_cache(folder.path()))?;
    steps[2] = rig.measure(|| rig.read_all(&parts))?.0;
    println!("parts of {part} bytes: writing, emptying the page cache, scanning: {steps:.1?}");
    Ok(steps.into_iter().sum())
}

pub(super) fn spill(bench: &mut Bench) -> Result<()> {
    const ROUNDS: usize = 3;
    let (total, large) = (bench.scaled(1024 * MIB), bench.scaled(32 * MIB));
    let cases = [(large, false), (SMALL, false), (SMALL, true)];
    let mut times = cases.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((part, is_cold), times) in cases.into_iter().zip(&mut times) {
            times.push(write_and_scan(bench, total, part, is_cold)?);
        }
    }
    let [large, cached, cold] = times.map(median);
    let rows = [
        ("Writing and scanning 16 KiB objects through the disk", cached, Goal::AtLeast(0.8)),
        ("The same, with the page cache written out and emptied between", cold, Goal::None),
    ];
    for (work, ours, goal) in rows {
        let baseline = format!("32 MiB parts {}", gb_s(total, large));
        bench.report(work, &gb_s(total, ours), &baseline, large / ours, goal);
    }
    Ok(())
}

pub(super) fn persist(bench: &mut Bench) -> Result<()> {
    const OBJECTS: usize = 400;
    let folder = TempDir::new()?;
    let rig = Rig::new(bench, |builder| builder.cache_dir(folder.path()))?;
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..bench.scaled(9) {
        for (count, times) in [OBJECTS, 1].into_iter().zip(&mut times) {
            let parts = rig.parts(count, OBJECTS / count * SMALL)?;
            let keys = Vec::from_iter((0..count).map(|i| format!("{round}/{count}/{i}")));
            times.push(timed(1, || rig.storage.persist_all(keys.iter().zip(&parts)))?);
        }
    }
    println!("persisting many, and one: {times:.1?}");
    let [many, one] = times.map(median);
    let milliseconds = |seconds: f64| format!("{:.1} ms", seconds * 1e3);
    let baseline = format!("one object of their total size {}", milliseconds(one));
    let work = "Persisting 400 objects of 16 KiB";
    bench.report(work, &milliseconds(many), &baseline, many / one, Goal::AtMost(4.0));
    Ok(())
}
