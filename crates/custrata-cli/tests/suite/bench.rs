//! `custrata bench storage`.

use std::path::PathBuf;

use serde_json::Value;

use crate::{Run, custrata};

fn bench(driver: &str, flags: &str) -> Run {
    custrata(["bench", "storage", "--driver", driver].into_iter().chain(flags.split_whitespace()))
}

fn report(driver: &str, flags: &str) -> Value {
    let report = bench(driver, &format!("{flags} --json")).json();
    assert_eq!(report["mismatches"], 0, "{flags}");
    report
}

fn uploads(report: &Value) -> Vec<u64> {
    serde_json::from_value(report["uploaded_bytes"].clone()).unwrap()
}

#[test]
fn a_loop_uploads_little_with_hints_and_without() {
    for (flag, from_pass, percent) in [("", 1, 40), ("--no-hints", 2, 45)] {
        let flags = format!("--data 96KiB --part 1KiB --device-budget 64KiB --passes 5 {flag}");
        let report = report("sim", &flags);
        let uploads = uploads(&report);
        assert_eq!((uploads.len(), uploads[0]), (5, 96 << 10));
        assert!(uploads[from_pass..].iter().all(|it| it * 100 <= percent * (96 << 10)), "{report}");
        let missed = uploads.iter().sum::<u64>() as f64 / f64::from((5 * 96) << 10);
        assert!((report["hit_rate"].as_f64().unwrap() + missed - 1.0).abs() < 1e-9, "{report}");
        assert!(report["gb_s"].as_f64().unwrap() > 0.0);
    }
}

fn every_pattern_keeps_its_bytes_and_budgets(driver: &str) {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        ("loop --write", 8, 8),
        ("zipf --write --threads 3", 8, 0),
        ("shift --write --no-hints --threads 6", 0, 8),
        ("random --threads 6", 0, 0),
        ("zipf --write --set 4 --threads 3", 8, 8),
        ("loop --set 3 --no-hints", 8, 0),
    ];
    for (flags, pinned, host) in cases {
        let flags = format!(
            "--data 60000 --part 2047 --device-budget 8KiB --pinned-budget {pinned}KiB \
             --host-budget {host}KiB --spill-dir {} --pattern {flags}",
            folder.path().display()
        );
        let report = report(driver, &flags);
        let peak = |tier: &str| report["peak_bytes"][tier].as_u64().unwrap();
        assert!(peak("device") <= 8 << 10 && peak("pinned") <= pinned << 10, "{report}");
        assert!(peak("host") <= host << 10 && peak("disk") > 0, "{report}");
    }
    let sessions = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let left =
        Vec::from_iter(sessions.flat_map(|it| it.read_dir().unwrap()).map(|it| it.unwrap().path()));
    assert_eq!(left, [] as [PathBuf; 0]);
}

#[test]
fn every_pattern_keeps_its_bytes_and_budgets_simulated() {
    every_pattern_keeps_its_bytes_and_budgets("sim");
}

#[test]
#[ignore = "needs a GPU"]
fn every_pattern_keeps_its_bytes_and_budgets_real() {
    every_pattern_keeps_its_bytes_and_budgets("cuda");
}

fn large_sets_move_each_part_once(driver: &str) {
    let flags = "--data 96KiB --part 255 --device-budget 64KiB --write --set 100";
    let uploads = uploads(&report(driver, flags));
    assert!(uploads[0] == 96 << 10 && uploads[2] < 96 << 10, "{uploads:?}");
    // A set larger than the data is the whole pass.
    let whole = report(driver, "--data 4KiB --part 64 --device-budget 4KiB --set 4000000000");
    assert_eq!(whole["uploaded_bytes"], serde_json::json!([4096, 0, 0]));
}

#[test]
fn large_sets_move_each_part_once_simulated() {
    large_sets_move_each_part_once("sim");
}

#[test]
#[ignore = "needs a GPU"]
fn large_sets_move_each_part_once_real() {
    large_sets_move_each_part_once("cuda");
}

#[test]
fn the_seed_chooses_the_accesses_and_hints_do_no_harm() {
    let run = |flags: &str| {
        report("sim", &format!("--data 16KiB --part 64 --device-budget 4KiB --passes 8 {flags}"))
    };
    let zipf = |seed| uploads(&run(&format!("--pattern zipf --seed {seed}")));
    assert!(zipf(1) == zipf(1) && zipf(1) != zipf(2));
    for pattern in ["zipf", "shift", "random"] {
        let hit_rate = |flag| run(&format!("--pattern {pattern} {flag}"))["hit_rate"].as_f64();
        let (with, without) = (hit_rate(""), hit_rate("--no-hints"));
        assert!(with >= without, "{pattern}: {with:?} against {without:?}");
    }
}

#[test]
fn impossible_settings_are_refused_by_name_and_text_names_the_simulator() {
    let cases = [
        ("--data 0 --part 1", "at least 1 byte"),
        ("--data 1MiB --part 8KiB", "lower --part"),
        ("--data 1MiB --part 1KiB --set 5", "lower --set"),
        ("--data 1TiB --part 1", "raise --part"),
        ("--data 1MiB --part 1KiB --pinned-budget 8KiB --host-budget 0", "--spill-dir"),
    ];
    for (flags, remedy) in cases {
        let run = bench("sim", &format!("--device-budget 4KiB {flags}"));
        assert!(run.error().contains(remedy), "{}", run.stderr);
    }
    let text = bench("sim", "--data 3 --part 1GiB --device-budget 3").stdout;
    assert!(text.contains("no timing") && text.contains("Wrong bytes"), "{text}");
}

#[test]
fn more_than_the_machine_has_is_refused_before_anything_is_stored() {
    let folder = tempfile::tempdir().unwrap();
    let on_disk =
        format!("--host-budget 0 --device-budget 1GiB --spill-dir {}", folder.path().display());
    let cases = [
        ("--host-budget 0 --device-budget 8PiB", "GiB on the device"),
        ("--host-budget 8PiB --device-budget 1GiB", "of the machine's"),
        (&on_disk, "--spill-dir with room"),
    ];
    for (flags, cause) in cases {
        let run = bench("sim", &format!("--data 4PiB --part 1GiB --pinned-budget 0 {flags}"));
        assert!(run.error().contains(cause), "{}", run.stderr);
    }
}

/// A folder with `two.safetensors`, of `bf16` and `i32` tensors, and `none.npy`, with no elements.
fn files() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let header = r#"{"a":{"dtype":"BF16","shape":[3001],"data_offsets":[0,6002]},
        "b":{"dtype":"I32","shape":[0],"data_offsets":[6002,6002]},
        "c":{"dtype":"I32","shape":[50,100],"data_offsets":[6002,26002]}}"#;
    let weights = (0..3001_u32).flat_map(|i| (0x3c00 + (i * i % 251) as u16).to_le_bytes());
    let values =
        Vec::from_iter(weights.chain((0..5000_i32).flat_map(|i| (i * i % 13).to_le_bytes())));
    let checkpoint = [&header.len().to_le_bytes(), header.as_bytes(), &values].concat();
    std::fs::write(folder.path().join("two.safetensors"), checkpoint).unwrap();
    let header = format!("{:117}\n", "{'descr': '<f4', 'fortran_order': False, 'shape': (0,)}");
    let empty = [b"\x93NUMPY\x01\0\x76\0", header.as_bytes()].concat();
    std::fs::write(folder.path().join("none.npy"), empty).unwrap();
    folder
}

#[test]
fn parts_come_from_a_file_once_or_repeated() {
    let folder = files();
    let from = |name: &str| format!("--from {}", folder.path().join(name).display());
    let whole = format!("{} --part 4097 --device-budget 1MiB", from("two.safetensors"));
    assert_eq!(uploads(&report("sim", &whole)), [26_002, 0, 0]);
    let repeated = report("sim", &format!("{whole} --data 100000 --write --set 2 --threads 2"));
    assert_eq!(repeated["parts"], 25);
    for (name, cause) in [("none.npy", "no elements"), ("missing.npy", "missing.npy")] {
        let run = bench("sim", &format!("{} --part 1KiB --device-budget 4KiB", from(name)));
        assert!(run.error().contains(cause), "{}", run.stderr);
    }
}

#[test]
fn the_ratio_is_that_of_the_data() {
    let folder = files();
    let flags = "--data 1MiB --part 256KiB --device-budget 512KiB --passes 4";
    let ratio = |flags: &str| report("sim", flags)["compression_ratio"].as_f64().unwrap();
    let path = folder.path().join("two.safetensors");
    assert!(ratio(&format!("{flags} --from {}", path.display())) > 1.4);
    assert_eq!(ratio(flags), 1.0);
}
