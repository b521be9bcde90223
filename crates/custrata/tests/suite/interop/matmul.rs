//! The `matmul` example.

use std::process::Command;

use super::{on_path, stand_in, stand_in_with_cublas};
use crate::{example, json_of};

fn matmul(size: usize, budget: usize) -> Command {
    let mut command = example("matmul");
    command.args(["--size", &size.to_string(), "--device-budget", &budget.to_string()]);
    command
}

/// The example fails unless the CPU agrees with the product.
fn check_four_times_the_budget(command: &mut Command, budget: usize) {
    let output = command.arg("--json").output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && complaints.is_empty(), "{}: {complaints}", output.status);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let [size, tile, data, peak] = ["size", "tile", "data_bytes", "peak_device_bytes"]
        .map(|key| report[key].as_u64().unwrap() as usize);
    assert!(data > 4 * budget && peak <= budget && size % tile != 0, "{report}");
}

#[test]
fn ragged_tiles_give_the_product_and_a_wrong_one_is_noticed() {
    let (folder, budget) = (stand_in_with_cublas(), 8192);
    for seed in ["0", "1"] {
        let mut command = matmul(55, budget);
        on_path(&mut command, &folder).env("CUSTRATA_SIM_SEED", seed);
        check_four_times_the_budget(&mut command, budget);
    }
    for error in ["1", "0.25", "nan"] {
        let mut command = matmul(1, budget);
        let outcome = json_of(on_path(&mut command, &folder).env("CUBLAS_STAND_IN_ERROR", error));
        assert!(outcome.unwrap_err().contains("differs from the CPU's"));
    }
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn cublas_gives_the_product() {
    check_four_times_the_budget(&mut matmul(3000, 16 << 20), 16 << 20);
}

#[test]
fn what_is_missing_is_named() {
    let folder = stand_in();
    let refusal = |size, budget| json_of(on_path(&mut matmul(size, budget), &folder)).unwrap_err();
    assert!(refusal(55, 0).contains("raise --device-budget"));
    assert!(refusal(1 << 18, 1 << 30).contains("lower --size"));
    let no_driver = json_of(matmul(55, 8192).env("CUSTRATA_DRIVER", "/no/libcuda.so"));
    assert!(no_driver.unwrap_err().contains("/no/libcuda.so"));
    // SAFETY: the library on the loader's path is trusted.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        assert!(refusal(55, 8192).contains("cuBLAS was not found"));
    }
}
