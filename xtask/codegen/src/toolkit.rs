//! Finds the CUDA headers and NVRTC: under `CUDA_HOME`, or in pinned wheels fetched with pip.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::Result;

const PINS: &str = include_str!("../wheels.txt");

pub struct Toolkit {
    pub include: PathBuf,
    pub libraries: PathBuf,
}

impl Toolkit {
    pub fn locate(root: &Path) -> Result<Self> {
        if let Some(home) = env::var_os("CUDA_HOME").filter(|home| !home.is_empty()) {
            let home = PathBuf::from(home);
            if !home.join("include/cuda.h").is_file() {
                let home = home.display();
                return Err(format!("{home} has no include/cuda.h; fix or unset CUDA_HOME").into());
            }
            return Ok(Self { include: home.join("include"), libraries: home.join("lib64") });
        }
        let cache = root.join("target/cuda-toolkit");
        if fs::read_to_string(cache.join("fetched.txt")).ok().as_deref() != Some(PINS) {
            fetch(root, &cache)?;
        }
        Ok(Self {
            include: cache.join("nvidia/cu13/include"),
            libraries: cache.join("nvidia/cuda_nvrtc/lib"),
        })
    }
}

fn fetch(root: &Path, cache: &Path) -> Result<()> {
    if cache.exists() {
        fs::remove_dir_all(cache)?;
    }
    let installed = Command::new("python3")
        .args(["-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"])
        .args(["--require-hashes", "--requirement"])
        .arg(root.join("xtask/codegen/wheels.txt"))
        .arg("--target")
        .arg(cache)
        .env("PIP_ROOT_USER_ACTION", "ignore")
        .status();
    if !installed.is_ok_and(|status| status.success()) {
        return Err("pip could not fetch the CUDA wheels; install pip, or set CUDA_HOME".into());
    }
    Ok(fs::write(cache.join("fetched.txt"), PINS)?)
}
