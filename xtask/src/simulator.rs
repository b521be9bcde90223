//! The simulator's shared library, as a stand-in for `libcuda`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::{Result, cargo, run, target_dir};

pub fn library() -> Result<PathBuf> {
    run(cargo().args(["build", "--quiet", "--package", "custrata-sim-dylib"]))?;
    Ok(target_dir().join("debug/libcustrata_sim_dylib.so"))
}

/// A folder for `CUDA_LIBRARY_PATH`, where `cuda-driver-sys` looks for a library to link.
pub fn toolkit() -> Result<PathBuf> {
    let (library, toolkit) = (library()?, target_dir().join("cuda"));
    fs::create_dir_all(toolkit.join("lib64"))?;
    for link in ["lib64/libcuda.so", "lib64/libcuda.so.1"].map(|name| toolkit.join(name)) {
        _ = fs::remove_file(&link);
        symlink(&library, link)?;
    }
    Ok(toolkit)
}
