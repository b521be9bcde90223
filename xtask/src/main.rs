//! Project tasks. See [`USAGE`].

mod capi;
mod pack;

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
cargo xtask capi DIR [PROFILE]    install the C library, header and pkg-config file under DIR
cargo xtask codegen [--check]     regenerate the bindings, function table, PTX and C header
cargo xtask gpu-test [FILTER]...  run the tests on the real driver
cargo xtask gpu-test --pack DIR   write a folder that runs them on a GPU host without Rust";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["capi", prefix, profile @ ..] if profile.len() < 2 && !prefix.starts_with('-') => {
            capi::install(Path::new(prefix), profile.first().unwrap_or(&"release"))
        }
        // A crate of its own, so that no other task has to build bindgen.
        ["codegen", flags @ ..] if matches!(flags, [] | ["--check"]) => {
            run(cargo().args(["run", "--quiet", "--package", "xtask-codegen", "--"]).args(flags))
        }
        ["gpu-test", "--pack", folder] => pack::write(Path::new(folder)),
        ["gpu-test", filters @ ..] if !filters.contains(&"--pack") => gpu_test(filters),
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

fn gpu_test(filters: &[&str]) -> Result<()> {
    let driver = custrata_sys::Driver::load().map_err(|error| {
        format!("{error}\ngpu-test needs a GPU; without one, `cargo test` uses the simulator")
    })?;
    eprintln!("testing on {driver:?}");
    // One at a time: tests share the context, and some stall it.
    let harness = ["--ignored", "--test-threads", "1"];
    run(cargo()
        .args(["test", "--release", "--tests", "--no-fail-fast", "--"])
        .args(harness)
        .args(filters))
}

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    if status.success() { Ok(()) } else { Err(format!("the task ended with {status}").into()) }
}
