//! Ranges of a file in the page cache, against one upload from pinned memory.

use std::io::Write;
use std::time::Duration;

use custrata::storage::{DataFile, Stored};
use custrata::{GIB, KIB, MIB, Result, Runtime};

use crate::bench::{Bench, Goal, gb_s, timed};

/// No range is aligned in the file.
const HEADER: usize = 13;

pub fn run(bench: &mut Bench) -> Result<()> {
    let (bytes, mut file) = (bench.scaled(2 * GIB), tempfile::NamedTempFile::new()?);
    file.write_all(&vec![1; HEADER + bytes])?;
    let gpu = Runtime::builder().context(&bench.context).build()?;
    let (storage, stream) = (gpu.storage(), gpu.stream());
    let file = storage.open_file(file.path())?;
    let (pinned, mut target) =
        (gpu.pinned_pool().alloc::<u8>(bytes / 8)?, stream.alloc(bytes / 8)?);
    let mut link = |rounds| {
        timed(rounds, || stream.copy(&pinned, &mut target).and_then(|()| stream.synchronize()))
    };
    let link = bytes as f64 / 8.0 / bench.time("pinned upload", &mut link)?;

    let acquire = |parts: &[Stored<u8>]| {
        storage.acquire(Vec::from_iter(parts.iter().map(Stored::shared)), &stream).wait().map(drop)
    };
    let scan = |parts: &[Stored<u8>]| storage.scan(parts, &stream).try_for_each(|it| it.map(drop));
    type Load<'a> = &'a dyn Fn(&[Stored<u8>]) -> Result<()>;
    // The share of the file that is read, each range's size, and the distance between their starts.
    let cases: [(&str, Load, _); _] = [
        ("one range", &acquire, [1, bytes, bytes]),
        ("a scan of 32 MiB ranges", &scan, [1, 32 * MIB, 32 * MIB]),
        ("a scan of 1 MiB ranges", &scan, [1, MIB, MIB]),
        ("a set of adjacent 64 KiB ranges", &acquire, [4, 64 * KIB, 64 * KIB]),
        ("a set of scattered 64 KiB ranges", &acquire, [1, 64 * KIB, 256 * KIB]),
        ("a set of scattered 4 KiB ranges", &acquire, [1, 4 * KIB, 128 * KIB]),
    ];
    for (name, load, [fraction, len, stride]) in cases {
        let open = || ranges(&file, bytes / fraction, len.min(bytes / fraction), stride);
        // New objects each time, as a second read would fill the host tiers.
        let round = |_| -> Result<Duration> {
            let parts = open()?;
            timed(1, || load(&parts).and_then(|()| gpu.context().synchronize()))
        };
        let seconds = bench.time(name, |rounds| (0..rounds).map(round).sum())?;
        let read: usize = open()?.iter().map(Stored::len).sum();
        let (ours, theirs) = (gb_s(read, seconds), gb_s(link as usize, 1.0));
        let (work, theirs) = (format!("A cached file: {name}"), format!("pinned upload {theirs}"));
        bench.report(&work, &ours, &theirs, read as f64 / seconds / link, Goal::None);
    }
    Ok(())
}

fn ranges(file: &DataFile, bytes: usize, len: usize, stride: usize) -> Result<Vec<Stored<u8>>> {
    (0..=bytes - len)
        .step_by(stride)
        .map(|start| file.range((HEADER + start) as u64, len))
        .collect()
}
