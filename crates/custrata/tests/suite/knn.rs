//! The nearest-neighbour example, run as a user runs it.

use std::fs::{self, File};
use std::time::UNIX_EPOCH;

use custrata::Result;
use custrata_testkit::{Gpu, on_both_drivers};
use serde_json::json;

use crate::kmeans::npy;
use crate::{driver_flag, example, json_of};

const HEADER: &str = "{'descr': '<f8', 'fortran_order': False, 'shape': (900, 4), }";
const QUERIES: [usize; 3] = [0, 450, 899];

/// Small whole numbers, so that distances are exact and many are tied.
fn embeddings(seed: u32) -> Vec<f32> {
    (0..3600_u32).map(|i| ((i * i + seed).wrapping_mul(0x9e37_79b1) >> 29) as f32).collect()
}

/// The seven nearest, as distances and rows.
fn by_sorting(values: &[f32], query: usize) -> (Vec<f64>, Vec<usize>) {
    let distance = |row: &[f32]| {
        row.iter().zip(&values[query * 4..]).map(|(a, b)| (a - b).powi(2) as u32).sum()
    };
    let mut all: Vec<(u32, usize)> = values.chunks(4).map(distance).zip(0..).collect();
    all.sort_unstable();
    all[..7].iter().map(|&(distance, row)| (f64::from(distance), row)).unzip()
}

on_both_drivers!(the_answer_is_exact_and_follows_a_file_that_keeps_its_size_and_time);
fn the_answer_is_exact_and_follows_a_file_that_keeps_its_size_and_time(gpu: &Gpu) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("embeddings.npy");
    for seed in [1, 2] {
        let values = embeddings(seed);
        fs::write(&file, npy(HEADER, &Vec::from_iter(values.iter().copied().map(f64::from))))?;
        File::options().write(true).open(&file)?.set_modified(UNIX_EPOCH)?;
        let (distances, rows): (Vec<_>, Vec<_>) =
            QUERIES.map(|it| by_sorting(&values, it)).into_iter().unzip();

        let mut command = example("knn");
        command.arg(&file).args(driver_flag(gpu));
        let flags = ["--rows=0,450,899", "--k=7", "--device-budget=4KiB"];
        let report = json_of(command.args(flags)).unwrap();
        assert_eq!(
            (&report["neighbours"], &report["distances"]),
            (&json!(rows), &json!(distances))
        );
        assert_eq!((&report["parts"], &report["built_parts"]), (&json!(57), &json!(0)));
        let peaks =
            ["peak_device_bytes", "peak_host_bytes"].map(|key| report[key].as_u64().unwrap());
        assert!(peaks.iter().all(|&peak| peak <= 4096), "{report}");
    }
    Ok(())
}

on_both_drivers!(every_type_of_element_is_searched_as_float32);
fn every_type_of_element_is_searched_as_float32(gpu: &Gpu) -> Result<()> {
    const VALUES: [i8; 4] = [-3, 5, -1, 0];
    let header = |name| HEADER.replace("f8", name).replace("900, 4", "4, 1");
    let search = |bytes: Vec<u8>| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        json_of(example("knn").arg(file.path()).arg("--k=4").args(driver_flag(gpu)))
    };
    // A wrong sign or width would change the distances.
    let files = [
        npy(&header("f2"), &VALUES.map(half::f16::from)),
        npy(&header("f4"), &VALUES.map(f32::from)),
        npy(&header("i1"), &VALUES),
        npy(&header("i8"), &VALUES.map(i64::from)),
        npy(&header("u2"), &VALUES.map(|value| (i32::from(value) + 32_768) as u16)),
    ];
    for file in files {
        assert_eq!(search(file).unwrap()["distances"], json!([[0.0, 4.0, 9.0, 64.0]]));
    }
    let message = search(npy(&header("f8"), &[0.0, 1.0, 1e300, f64::NAN])).unwrap_err();
    assert!(message.contains("row 2, column 0 is NaN, or too large"), "{message}");
    Ok(())
}

#[test]
fn other_budgets_replace_the_cached_parts_and_give_the_same_answer() {
    let folder = tempfile::tempdir().unwrap();
    let run = |budget| {
        let mut command = example("knn");
        command.args(["--driver=sim", "--generate=8KiB", budget, "--cache-dir"]);
        let report = json_of(command.arg(folder.path())).unwrap();
        let files = folder.path().read_dir().unwrap().flatten().filter(|it| it.path().is_file());
        assert_eq!(report["parts"], files.count());
        report["distances"].clone()
    };
    assert_eq!(run("--device-budget=16KiB"), run("--device-budget=32KiB"));
}

#[test]
fn bad_settings_get_their_cause() {
    let cases =
        [("--rows=16", "the last is 15"), ("--k=17", "not 16"), ("--host-budget=300", "two")];
    let folder = tempfile::tempdir().unwrap();
    for (flag, cause) in cases {
        let mut command = example("knn");
        command.args(["--driver=sim", "--generate=4KiB", flag, "--cache-dir"]).arg(folder.path());
        let message = json_of(&mut command).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        let mut command = example("knn");
        command.args(["--driver=sim", "--generate=8KiB", "--device-budget=32KiB", "--cache-dir"]);
        let report = json_of(command.arg(folder.path())).unwrap();
        (report["built_parts"].clone(), report["distances"].clone())
    };
    let (_, distances) = run();
    // The header is checked on opening, and the value only during the search.
    for place in [20, 5000] {
        let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let mut bytes = fs::read(&file).unwrap();
        bytes[place] ^= 1;
        fs::write(file, bytes).unwrap();
        assert_eq!([run(), run()], [2, 0].map(|built| (json!(built), distances.clone())));
    }
}

#[test]
fn data_larger_than_the_disk_is_refused_before_any_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let disk = rustix::fs::statvfs(folder.path()).unwrap();
    if disk.f_blocks == 0 || disk.f_bavail * disk.f_frsize > 1000 << 30 {
        return println!(
            "this file system keeps no count, or has room for the most generated data"
        );
    }
    let (mut command, cache) = (example("knn"), folder.path().join("cache"));
    command.args(["--driver=sim", "--generate=1023GiB", "--cache-dir"]).arg(&cache);
    let message = json_of(&mut command).unwrap_err();
    assert!(message.contains("free; use less data"), "{message}");
    assert!(cache.read_dir().unwrap().all(|entry| !entry.unwrap().path().is_file()));
}
