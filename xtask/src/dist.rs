//! What users install: the crate packages, the wheel and the C library.

use std::fs;
use std::path::{Path, PathBuf};

use crate::folder::{claim, files_in};
use crate::python::Venv;
use crate::{Result, capi, cargo, run, target_dir};

pub fn write(folder: &Path, profile: &str) -> Result<()> {
    claim(folder)?;
    packages(&folder.join("crates"))?;
    Venv::for_development()?.build_wheel(folder, profile)?;
    capi::install(&folder.join("c"), profile)?;
    eprintln!("wrote {}", folder.display());
    Ok(())
}

fn packages(folder: &Path) -> Result<()> {
    let staging = target_dir().join("package");
    let staged = || -> Result<Vec<PathBuf>> { files_in(&staging, "crate") };
    if staging.exists() {
        staged()?.iter().try_for_each(fs::remove_file)?;
    }
    // The install checks build the packages, so cargo need not build each one again.
    run(cargo().args(["package", "--quiet", "--allow-dirty", "--no-verify"]).args([
        "--workspace",
        "--exclude=xtask*",
        "--exclude=custrata-benches",
        "--exclude=custrata-fuzz",
        "--exclude=custrata-models",
        "--exclude=custrata-python",
        "--exclude=custrata-testkit",
    ]))?;
    fs::create_dir(folder)?;
    for package in staged()? {
        fs::copy(&package, folder.join(package.file_name().unwrap_or_default()))?;
    }
    Ok(())
}
