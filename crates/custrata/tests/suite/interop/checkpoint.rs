//! The `checkpoint` example.

use std::fs;
use std::process::Command;

use half::bf16;
use serde_json::json;

use super::{on_path, stand_in_with_cublas};
use crate::checkpoints::{Tensor, safetensors};
use crate::{example, json_of};

fn check_sums(command: &mut Command) {
    let values = |first: i16| Vec::from_iter((first..first + 24).map(f32::from));
    let singles = [values(1), values(-30)];
    let halves = Vec::from_iter(values(100).into_iter().map(bf16::from_f32));
    let tensors: [Tensor; 4] = [
        ("a", "F32", &[3, 8], bytemuck::cast_slice(&singles[0])),
        ("b", "BF16", &[6, 4], bytemuck::cast_slice(&halves)),
        ("bias", "F32", &[24], bytemuck::cast_slice(&singles[0])),
        ("c", "F32", &[12, 2], bytemuck::cast_slice(&singles[1])),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, safetensors(&tensors)).unwrap();
    let report = json_of(command.arg(file.path()).arg("--device-budget=150")).unwrap();
    assert_eq!(report["sums"], json!({"a": 300.0, "b": 2676.0, "c": -444.0}));
    assert!(report["peak_device_bytes"].as_u64().unwrap() <= 150, "{report}");
}

#[test]
fn matrices_larger_than_the_budget_give_their_sums() {
    let folder = stand_in_with_cublas();
    for seed in ["0", "1", "2"] {
        check_sums(on_path(&mut example("checkpoint"), &folder).env("CUSTRATA_SIM_SEED", seed));
    }
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn cublas_gives_the_sums() {
    check_sums(&mut example("checkpoint"));
}
