//! The k-means example, run as a user runs it.

use std::fs;

use custrata::{KIB, Pod, Result};
use custrata_testkit::{Gpu, on_both_drivers};
use serde_json::{Value, json};

use crate::{driver_flag, example, json_of};

/// Started from its first two rows, 2 is as near to 0 as to 4, and must go to 0.
const TIED: [f32; 10] = [0.0, 7.0, 4.0, 7.0, 2.0, 7.0, 5.0, 7.0, 6.0, 7.0];
const HEADER: &str = "{'descr': '<f4', 'fortran_order': False, 'shape': (5, 2), }";

pub fn npy(header: &str, values: &[impl Pod]) -> Vec<u8> {
    let len = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &len[..], header.as_bytes(), bytemuck::cast_slice(values)].concat()
}

fn cluster(file: &[u8], flags: &[&str]) -> Result<Value, String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, file).unwrap();
    json_of(example("kmeans").arg(path.path()).args(flags))
}

on_both_drivers!(ties_go_to_the_lower_index_in_every_file_layout);
fn ties_go_to_the_lower_index_in_every_file_layout(gpu: &Gpu) -> Result<()> {
    let transposed = [0.0_f32, 4.0, 2.0, 5.0, 6.0, 7.0, 7.0, 7.0, 7.0, 7.0];
    let swapped = TIED.map(|value| f32::from_bits(value.to_bits().swap_bytes()));
    let files = [
        npy(HEADER, &TIED),
        npy(&HEADER.replace("False", "True"), &transposed),
        npy(&HEADER.replace('<', ">").replace('\'', "\""), &swapped),
        npy(&HEADER.replace("(5, 2)", "(5L, 2L)"), &TIED),
        npy(&HEADER.replace("f4", "f8"), &TIED.map(f64::from)),
        npy(&HEADER.replace("f4", "f2"), &TIED.map(half::f16::from_f32)),
        // Distances stay the same, and a wrong sign or width would change them.
        npy(&HEADER.replace("f4", "i8"), &TIED.map(|value| value as i64 - 3)),
        npy(&HEADER.replace("f4", "i4"), &TIED.map(|value| value as i32 - 3)),
        npy(&HEADER.replace("f4", "u2"), &TIED.map(|value| value as u16 + 32_765)),
        npy(&HEADER.replace("<f4", "|i1"), &TIED.map(|value| value as i8 - 3)),
        npy(&HEADER.replace("<f4", "|u1"), &TIED.map(|value| value as u8 + 125)),
    ];
    for file in files {
        let flags = [&driver_flag(gpu)[..], &["--k", "2", "--device-budget", "16"]].concat();
        let report = cluster(&file, &flags).unwrap();
        // {0, 2} round 1, and {4, 5, 6} round 5.
        assert_eq!((&report["counts"], &report["inertia"]), (&json!([2, 3]), &json!(4.0)));
        assert_eq!((&report["converged"], &report["driver"]), (&json!(true), &json!(flags[1])));
    }
    Ok(())
}

on_both_drivers!(the_budget_holds_and_does_not_change_the_answer);
fn the_budget_holds_and_does_not_change_the_answer(gpu: &Gpu) -> Result<()> {
    let run = |driver: [&str; 2], k: &str, budget: &str| {
        let flags =
            ["--generate", "128KiB", "--k", k, "--iterations", "2", "--device-budget", budget];
        json_of(example("kmeans").args(driver).args(flags)).unwrap()
    };
    // The kernel keeps the totals of 3 clusters in shared memory, and those of 32 not.
    for k in ["3", "32"] {
        let (roomy, tight) =
            (run(["--driver", "sim"], k, "1MiB"), run(driver_flag(gpu), k, "32KiB"));
        let figure = |report: &Value, key: &str| report[key].as_f64().unwrap();
        assert_eq!(tight["counts"], roomy["counts"]);
        assert!((figure(&tight, "inertia") / figure(&roomy, "inertia") - 1.0).abs() < 1e-9);
        assert!(figure(&tight, "peak_device_bytes") as usize <= 32 * KIB, "{tight}");
        assert!(
            (224 * KIB..=256 * KIB).contains(&(figure(&tight, "uploaded_bytes") as usize)),
            "{tight}"
        );
        assert_eq!(figure(&roomy, "uploaded_bytes") as usize, 128 * KIB);
    }
    Ok(())
}

#[test]
fn bad_input_gets_its_cause() {
    let mut with_nan = TIED;
    with_nan[7] = f32::NAN;
    let cases = [
        (b"1,2\n3,4\n".to_vec(), "--k=2", "not a .npy file"),
        (npy(&HEADER.replace("f4", "c8"), &[TIED; 2]), "--k=2", "holds complex64"),
        (npy(&HEADER.replace("f4", "f8"), &[1e300; 10]), "--k=2", "too large for float32"),
        (npy(&HEADER.replace("(5, 2)", "(10,)"), &TIED), "--k=2", "is not a matrix"),
        (npy(&HEADER.replace("5, 2", "9999999999999, 9999999999"), &TIED), "--k=2", "bad shape"),
        (npy(HEADER, &TIED[..9]), "--k=2", "cut short"),
        (npy(HEADER, &with_nan), "--k=2", "row 3, column 1 is NaN"),
        (npy(HEADER, &TIED), "--k=6", "allow 1 to 5"),
        (npy(HEADER, &TIED), "--device-budget=7", "at least one row"),
    ];
    for (file, flag, cause) in cases {
        let message = cluster(&file, &["--driver", "sim", flag]).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn too_little_or_too_much_data_is_refused_before_any_is_made() {
    let cases = [
        ("--generate=255", "--generate must hold at least one row"),
        ("--generate=1PiB", "needs 1 PiB on the host"),
        ("--device-budget=1PiB", "needs 5 PiB on the host"),
    ];
    for (flag, cause) in cases {
        let mut command = example("kmeans");
        // Small, so that a run that is not refused soon ends.
        command.envs([("CUSTRATA_PINNED_BUDGET", "1MiB"), ("CUSTRATA_HOST_BUDGET", "1MiB")]);
        let message = json_of(command.args(["--driver=sim", flag])).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn only_auto_falls_back_to_the_simulator_and_it_says_so() {
    let without_gpu = |driver: &str| {
        let mut command = example("kmeans");
        command.env("CUSTRATA_DRIVER", "/nowhere/libcuda.so.1");
        command.args(["--device-budget", "4KiB", "--driver", driver]).output().unwrap()
    };
    let (auto, cuda) = (without_gpu("auto"), without_gpu("cuda"));
    let text = |bytes| String::from_utf8(bytes).unwrap();
    assert!(auto.status.success() && text(auto.stderr).contains("simulator"));
    assert!(text(auto.stdout).contains("64 x 64, 16 KiB"), "four times the budget");
    assert!(cuda.status.code() == Some(1) && text(cuda.stderr).contains("/nowhere/libcuda.so.1"));
}
