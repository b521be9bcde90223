//! Project tasks. See [`USAGE`].

mod capi;
mod chart;
mod dist;
mod folder;
mod installs;
mod mutants;
mod pack;
mod python;
mod release;
mod simulator;
mod tests;
#[cfg(test)]
mod tidy;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
cargo xtask test [SUITE]...       run the tests on the simulator: rust, loom, python
cargo xtask dist [DIR]            build the crate packages, the wheel and the C library
cargo xtask check-installs        install in each way outside the checkout, and run a program
cargo xtask api-changes           list what the Rust API has lost or changed since the last release
cargo xtask capi DIR [PROFILE]    install the C library, header and pkg-config file under DIR
cargo xtask chart FILE            draw the README's chart from the benchmarks' output
cargo xtask codegen [--check]     regenerate the bindings, function table, PTX and C header
cargo xtask gpu-test [FILTER]...  run the tests on the real driver
cargo xtask gpu-test --pack DIR   write a folder that runs them on a GPU host without Rust
cargo xtask mutants [FILTER]...   remove each wait and checksum check, and see that a test fails";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["test", suites @ ..] => tests::on_simulator(suites),
        ["dist"] => dist::write(&target_dir().join("dist"), "release"),
        ["dist", folder] if !folder.starts_with('-') => dist::write(Path::new(folder), "release"),
        ["api-changes"] => release::list_api_changes(),
        ["chart", table] => chart::write(Path::new(table)),
        ["check-installs"] => installs::check(),
        ["capi", prefix, profile @ ..] if profile.len() < 2 && !prefix.starts_with('-') => {
            capi::install(Path::new(prefix), profile.first().unwrap_or(&"release"))
        }
        // A crate of its own, so that no other task has to build bindgen.
        ["codegen", flags @ ..] if matches!(flags, [] | ["--check"]) => {
            run(cargo().args(["run", "--quiet", "--package", "xtask-codegen", "--"]).args(flags))
        }
        ["gpu-test", "--pack", folder] => pack::write(Path::new(folder)),
        ["gpu-test", filters @ ..] if !filters.contains(&"--pack") => tests::on_gpu(filters),
        ["mutants", filters @ ..] => mutants::check(filters),
        [] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => Err(format!("unknown task; the tasks are\n{USAGE}").into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs a cargo build, and gives what it says of each thing built.
fn artifacts(build: &mut Command) -> Result<Vec<Value>> {
    let messages = output(build.arg("--message-format=json-render-diagnostics"))?;
    Ok(messages.lines().map(serde_json::from_str).collect::<serde_json::Result<_>>()?)
}

/// What a command that has to succeed prints on standard output.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let finished = command.stderr(Stdio::inherit()).output();
    let finished = finished.map_err(|error| format!("cannot run {program}: {error}"))?;
    match finished.status.success() {
        true => Ok(String::from_utf8(finished.stdout)?),
        false => Err(format!("{program} ended with {}", finished.status).into()),
    }
}
