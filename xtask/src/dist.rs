//! What users install: the crate packages, the wheel and the C library.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::folder::{claim, files_in};
use crate::python::Venv;
use crate::{Result, capi, cargo, output, run, target_dir};

pub fn write(folder: &Path, profile: &str) -> Result<()> {
    claim(folder)?;
    packages(&folder.join("crates"))?;
    Venv::for_development()?.build_portable_wheel(folder, profile)?;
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
    let options = ["package", "--quiet", "--allow-dirty", "--no-verify"];
    run(cargo().args(options).args(for_users()?.iter().map(|name| format!("--package={name}"))))?;
    fs::create_dir(folder)?;
    for package in staged()? {
        fs::copy(&package, folder.join(package.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

/// The crates that are not marked `publish = false`.
fn for_users() -> Result<Vec<String>> {
    let metadata = output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let public = packages.filter(|package| package["publish"].is_null());
    Ok(public.filter_map(|package| Some(package["name"].as_str()?.to_owned())).collect())
}
