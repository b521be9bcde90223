//! What users install: the crate packages, the wheel and the C library.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::folder::{files_in, recreate};
use crate::python::Venv;
use crate::{Result, capi, cargo, output, root, run, target_dir};

pub fn write(folder: &Path, profile: &str) -> Result<()> {
    recreate(folder)?;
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
    run(cargo()
        .args(options)
        .args(published(root())?.iter().map(|it| format!("--package={}", name(it)))))?;
    fs::create_dir(folder)?;
    for package in staged()? {
        fs::copy(&package, folder.join(package.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

/// The metadata of a workspace's crates that are not marked `publish = false`.
pub fn published(workspace: &Path) -> Result<Vec<Value>> {
    let mut metadata = cargo();
    metadata.current_dir(workspace).args(["metadata", "--no-deps", "--format-version=1"]);
    let mut metadata: Value = serde_json::from_str(&output(&mut metadata)?)?;
    let mut packages: Vec<Value> = serde_json::from_value(metadata["packages"].take())?;
    packages.retain(|package| package["publish"].is_null());
    Ok(packages)
}

pub fn name(package: &Value) -> String {
    package["name"].as_str().unwrap_or_default().to_owned()
}
