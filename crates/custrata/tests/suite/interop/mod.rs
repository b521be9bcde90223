//! The features that fit other crates.

#[cfg(feature = "cuda-driver-sys")]
mod abi;
mod checkpoint;
mod cudarc_handles;
mod cudarc_memory;
mod halves;
mod keys;
mod matmul;
#[cfg(feature = "cuda-driver-sys")]
mod statuses;

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, thread};

use custrata::interop::cudarc::{SharedStream, export_context};
use custrata::{Result, Stream};
use custrata_testkit::{Gpu, LATE, child_process, child_role, run_real};
use tempfile::TempDir;

/// A folder in which the simulator's library has the driver's names.
fn stand_in() -> TempDir {
    let library = env::current_exe().unwrap().with_file_name("libcustrata_sim_dylib.so");
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        symlink(&library, folder.path().join(name)).unwrap();
    }
    folder
}

fn stand_in_with_cublas() -> TempDir {
    let folder = stand_in();
    let built = Command::new("gcc")
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "libcublas.so"])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/interop/cublas.c"))
        .args(["-L.", "-lcuda"])
        .current_dir(&folder)
        .status();
    assert!(built.expect("gcc").success());
    folder
}

fn on_path<'c>(command: &'c mut Command, folder: &TempDir) -> &'c mut Command {
    command.env("LD_LIBRARY_PATH", folder.path()).env_remove("CUSTRATA_DRIVER")
}

/// cudarc finds its driver by name, so each seed gets a process whose `libcuda` is the simulator.
fn run_on_stand_in(body: impl Fn(&Gpu) -> Result<()>) {
    if child_role().is_some() {
        return run_real(body);
    }
    let folder = stand_in();
    for seed in ["0", "1", "2"] {
        let mut child = child_process("stand-in");
        let output = on_path(&mut child, &folder).env("CUSTRATA_SIM_SEED", seed).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let is_clean = text.contains("1 passed") && !text.contains("custrata-sim:");
        assert!(output.status.success() && is_clean, "seed {seed}: {}\n{text}", output.status);
    }
}

/// As `on_both_drivers!`, for a body that calls cudarc.
macro_rules! with_cudarc {
    ($name:ident) => {
        mod $name {
            #[test]
            fn simulated() {
                crate::interop::run_on_stand_in(super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                custrata_testkit::run_real(super::$name);
            }
        }
    };
}
use with_cudarc;

fn export(stream: &Stream) -> Result<SharedStream> {
    // SAFETY: these tests capture nothing through cudarc, and launch only on the shared stream.
    unsafe { SharedStream::export(stream, &export_context(stream.context())?) }
}

/// Makes a stream's next work run late. The simulator's library has no kernel that could.
fn delay(stream: &Stream) -> Result<()> {
    stream.host_function(|| thread::sleep(LATE))
}
