//! Data in pageable memory and on disk.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;
use std::{io, thread};

use custrata::storage::Stored;
use custrata::{MIB, Result};
use rustix::fs::OFlags;
use tempfile::TempDir;

use super::Rig;
use crate::bench::{Bench, Goal, gb_s, resident_bytes, timed};

/// What the process may take beyond its host budgets, as the manual states it.
const OVERHEAD: usize = 256 * MIB;

/// The time that a pass would take if it uploaded `total` bytes.
fn time_per_upload(rig: &Rig, parts: &[Stored<u32>], total: usize) -> Result<Duration> {
    let (time, uploaded) = rig.measure(|| rig.read_all(parts))?;
    Ok(time.mul_f64(total as f64 / uploaded as f64))
}

pub(super) fn pageable(bench: &mut Bench) -> Result<()> {
    const PARTS: usize = 32;
    let bytes = bench.scaled(64 * MIB);
    let rig = Rig::new(bench, |builder| builder.device_budget(PARTS / 4 * bytes).pinned_budget(0))?;
    let (parts, total) = (rig.parts(PARTS, bytes)?, PARTS * bytes);
    let mut target = rig.stream.alloc(parts[0].len())?;
    let mut staged = || {
        parts
            .iter()
            .try_for_each(|part| rig.stream.copy_from_host(&part.read_host()?, &mut target))?;
        rig.stream.synchronize()
    };
    let mut scan = |rounds| (0..rounds).map(|_| time_per_upload(&rig, &parts, total)).sum();
    let [ours, staged] =
        bench.race("pageable", [&mut scan, &mut |rounds| timed(rounds, &mut staged)])?;
    let (work, baseline) =
        ("Uploads of a scan from pageable memory", format!("staged copy {}", gb_s(total, staged)));
    bench.report(work, &gb_s(total, ours), &baseline, staged / ours, Goal::AtLeast(0.85));
    Ok(())
}

/// Eight threads each take every eighth piece of the file.
fn in_pieces(
    memory: &mut [u8],
    piece: usize,
    transfer: impl Fn(&mut [u8], u64) -> io::Result<()> + Sync,
) -> Result<()> {
    let mut shares: [Vec<_>; 8] = Default::default();
    memory
        .chunks_mut(piece)
        .enumerate()
        .for_each(|(i, bytes)| shares[i % 8].push((i * piece, bytes)));
    let work = |share: Vec<(usize, &mut [u8])>| {
        share.into_iter().try_for_each(|(at, bytes)| transfer(bytes, at as u64))
    };
    thread::scope(|scope| {
        let threads = shares.map(|share| scope.spawn(|| work(share)));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

pub(super) fn disk(bench: &mut Bench) -> Result<()> {
    const PARTS: usize = 16;
    const ROUNDS: usize = 3;
    let (bytes, piece, folder) = (bench.scaled(64 * MIB), bench.scaled(4 * MIB), TempDir::new()?);
    let rig = Rig::new(bench, |builder| {
        builder.device_budget(4 * bytes).pinned_budget(0).host_budget(0).cache_dir(folder.path())
    })?;
    let total = PARTS * bytes;
    let parts: Vec<_> = (0..PARTS).map(|_| rig.storage.zeros(bytes / 4)).collect::<Result<_>>()?;
    let mut noise = vec![0; bytes / 4];
    rig.noise.fill(&mut noise);
    let noise = rig.stream.upload(&noise)?;
    let (spill, _) = rig.measure(|| {
        let mut scan = rig.storage.scan_mut(&parts, &rig.stream);
        scan.try_for_each(|part| rig.stream.copy(&noise, &mut part?))?;
        drop(scan);
        parts.iter().try_for_each(|part| part.evict())
    })?;

    let is_direct = rig.storage.uses_direct_io();
    let direct = if is_direct { OFlags::DIRECT } else { OFlags::empty() };
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).custom_flags(direct.bits() as i32);
    let file: File = options.open(folder.path().join("baseline"))?;
    let mut memory = rig.pinned.alloc::<u8>(total)?;
    let mut memory = memory.write()?;
    memory.fill(1);
    let write =
        timed(1, || in_pieces(&mut memory, piece, |bytes, at| file.write_all_at(bytes, at)))?;

    let (mut ours, mut raw) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(time_per_upload(&rig, &parts, total)?);
        raw.push(timed(1, || {
            in_pieces(&mut memory, piece, |bytes, at| file.read_exact_at(bytes, at))
        })?);
    }
    println!("disk passes: {ours:.1?}; raw: {raw:.1?}");
    let [ours, raw] = [ours, raw].map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);

    let kind = if is_direct { "raw direct I/O" } else { "raw buffered I/O (direct was refused)" };
    let rows = [
        ("Uploads of a scan from disk", ours, raw, Goal::AtLeast(0.85)),
        ("Spills from the device to disk", spill, write, Goal::None),
    ];
    for (work, ours, raw, goal) in rows {
        let (ours, raw) = (ours.as_secs_f64(), raw.as_secs_f64());
        bench.report(
            work,
            &gb_s(total, ours),
            &format!("{kind} {}", gb_s(total, raw)),
            raw / ours,
            goal,
        );
    }
    Ok(())
}

/// The growth of the process while data passes through all tiers, and with ten times the data.
pub(super) fn process_memory(bench: &mut Bench) -> Result<()> {
    let (bytes, folder) = (bench.scaled(16 * MIB), TempDir::new()?);
    let budget = 4 * bytes;
    let rig = Rig::new(bench, |builder| {
        builder
            .device_budget(budget)
            .pinned_budget(budget)
            .host_budget(budget)
            .cache_dir(folder.path())
    })?;
    let (before, mut most) = (resident_bytes()?, 0);
    for count in [16, 160] {
        let parts = rig.parts(count, bytes)?;
        for part in rig.storage.scan_mut(&parts, &rig.stream) {
            rig.kernels.increase(&rig.stream, &mut part?, 1)?;
            most = most.max(resident_bytes()?.saturating_sub(before));
        }
        let allowed = 2 * budget + OVERHEAD;
        let work = format!("Growth of the process with {} MiB of data", count * bytes / MIB);
        let baseline = format!("host budgets and overhead {} MiB", allowed / MIB);
        let ratio = most as f64 / allowed as f64;
        bench.report(&work, &format!("{} MiB", most / MIB), &baseline, ratio, Goal::AtMost(1.0));
    }
    Ok(())
}
