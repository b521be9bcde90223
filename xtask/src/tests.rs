//! The test suites, on the simulator and on a GPU.

use std::thread;

use crate::folder::{files_in, recreate};
use crate::python::{self, Venv};
use crate::{Result, cargo, run, simulator, target_dir};

type Suite = (&'static str, fn() -> Result<()>);

const SUITES: &[Suite] = &[("rust", rust), ("loom", loom), ("python", python)];

/// Runs the named suites on the simulator, or all of them.
pub fn on_simulator(names: &[&str]) -> Result<()> {
    let known: Vec<_> = SUITES.iter().map(|(name, _)| *name).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        return Err(format!("there is no suite {name:?}; choose from {}", known.join(", ")).into());
    }
    let chosen = SUITES.iter().filter(|(name, _)| names.is_empty() || names.contains(name));
    chosen.into_iter().try_for_each(|(_, suite)| suite())
}

fn rust() -> Result<()> {
    let toolkit = simulator::toolkit()?;
    let test = || {
        let mut test = cargo();
        test.env("CUDA_LIBRARY_PATH", &toolkit).args(["test", "--all-features"]);
        test
    };
    run(&mut test())?;
    run(test().args(["--test", "interop_linked"]).env("LD_LIBRARY_PATH", toolkit.join("lib64")))?;
    run(cargo().args(["test", "--package", "xtask"]))?;
    // The benchmarks run too, so that they keep working. Their figures mean nothing here.
    run(cargo().args([
        "test",
        "--package",
        "custrata-benches",
        "--bench",
        "targets",
        "--",
        "--sim",
    ]))
}

/// The `loom` profile has its own build folder, so that the `cfg` flag rebuilds nothing else.
fn loom() -> Result<()> {
    let mut test = cargo();
    test.args(["test", "--package", "custrata-loom-tests", "--profile", "loom"]);
    run(test.env("RUSTFLAGS", "--cfg custrata_loom"))
}

/// Tests the wheel as it is installed, not the source tree.
fn python() -> Result<()> {
    let (venv, wheels) = (Venv::for_development()?, target_dir().join("test-wheel"));
    recreate(&wheels)?;
    thread::scope(|scope| {
        let torch = scope.spawn(|| venv.install_torch().map_err(|error| error.to_string()));
        venv.build_wheel(&wheels, "dev")?;
        Result::Ok(torch.join().expect("installing does not panic")?)
    })?;
    run(venv
        .pip_install()
        .args(["--force-reinstall", "--no-deps"])
        .args(files_in(&wheels, "whl")?))?;
    run(venv.python().current_dir(python::package()).args([
        "-m",
        "pytest",
        "-n",
        "auto",
        "--maxprocesses=4",
    ]))
}

pub fn on_gpu(filters: &[&str]) -> Result<()> {
    let driver = custrata_sys::Driver::load().map_err(|error| {
        format!("{error}\ngpu-test needs a GPU; without one, `cargo test` uses the simulator")
    })?;
    eprintln!("testing on {driver:?}");
    // One at a time: tests share the context, and some stall it.
    let harness = ["--ignored", "--test-threads", "1"];
    run(cargo()
        .args(["test", "--release", "--all-features", "--tests", "--no-fail-fast", "--"])
        .args(harness)
        .args(filters))
}
