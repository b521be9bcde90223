//! One binary, so that it links once and packs small.

mod checkpoints;
mod completion;
mod failures;
mod instance;
mod interop;
mod kmeans;
mod knn;
mod machines;
mod model;
mod profile;
mod runtime;
mod soak;
mod soundness;

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// An example program, which `cargo test` builds beside the tests.
fn example(name: &str) -> Command {
    let built = || env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let program =
        env::var_os("CUSTRATA_PACK").map_or_else(built, PathBuf::from).join("examples").join(name);
    assert!(program.exists(), "build it first: cargo build --example {name}");
    Command::new(program)
}

/// The JSON that a program prints, or its message if it exits with 1.
fn json_of(command: &mut Command) -> Result<serde_json::Value, String> {
    let output = command.arg("--json").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    match output.status.code() {
        Some(0) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        Some(1) => Err(message),
        _ => panic!("{}: {message}", output.status),
    }
}

/// The `--driver` that matches a test's.
fn driver_flag(gpu: &custrata_testkit::Gpu) -> [&'static str; 2] {
    ["--driver", if gpu.sim.is_some() { "sim" } else { "cuda" }]
}
