//! A self-contained folder of tests, examples, benchmarks, the CLI and the wheel, for a GPU host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::folder::recreate;
use crate::python::Venv;
use crate::{Result, artifacts, cargo, root, run, simulator};

const RUN_SCRIPT: &str = include_str!("run.sh");
const MAX_BYTES: u64 = 40 << 20;
/// What the tests and benchmarks read from the checkout.
const SOURCES: [&str; 7] = [
    "benches/peers",
    "benches/python",
    "benches/traces",
    "crates/custrata-python/examples",
    "crates/custrata-python/pyproject.toml",
    "crates/custrata-python/tests",
    "docs",
];

pub fn write(folder: &Path) -> Result<()> {
    recreate(folder)?;
    // Optimising the tests would take longer than all the rest. Unoptimised, they are the programs
    // that `cargo xtask test` builds. Unit tests need no GPU.
    let mut files = build(&["--test", "*"])?;
    files.retain(|(_, name)| name.starts_with("tests"));
    let packages = ["--package=custrata", "--package=custrata-cli", "--package=custrata-benches"];
    let targets = ["--profile=pack", "--bins", "--examples", "--bench=targets"];
    files.extend(build(&[&packages[..], &targets].concat())?);
    let staging = tempfile::tempdir()?;
    for (source, name) in files {
        let target = staging.path().join(name);
        fs::create_dir_all(target.parent().unwrap_or(folder))?;
        run(Command::new("strip").arg("-o").arg(target).arg(source))?;
    }
    Venv::for_development()?.build_portable_wheel(staging.path(), "pack")?;

    // Each program has its own copy of the libraries, which a large dictionary stores once.
    let archive = folder.join("contents.tar.xz");
    let mut tar = Command::new("tar");
    tar.env("XZ_OPT", "--lzma2=preset=1,dict=64MiB").args(["--exclude=__pycache__", "-cJf"]);
    run(tar
        .arg(&archive)
        .arg("-C")
        .arg(staging.path())
        .args([".", "-C"])
        .arg(root())
        .args(SOURCES))?;
    fs::write(folder.join("run"), RUN_SCRIPT)?;
    fs::set_permissions(folder.join("run"), fs::Permissions::from_mode(0o755))?;

    let bytes = fs::metadata(archive)?.len();
    let size = format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    if bytes > MAX_BYTES {
        return Err(
            format!("the pack has {size}, and must stay under {} MiB", MAX_BYTES >> 20).into()
        );
    }
    eprintln!("packed {size}; on the GPU host, run {}", folder.join("run").display());
    Ok(())
}

/// Builds some targets, and returns each program with its name in the pack.
fn build(options: &[&str]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut build = cargo();
    build.args(["build", "--all-features"]).args(options);
    build.env("CUDA_LIBRARY_PATH", simulator::toolkit()?);

    let mut files = Vec::new();
    for artifact in artifacts(&mut build)? {
        let (target, manifest) = (&artifact["target"], artifact["manifest_path"].as_str());
        let (Some(program), Some(name)) =
            (artifact["executable"].as_str(), target["name"].as_str())
        else {
            continue;
        };
        let package = manifest.and_then(|path| Path::new(path).parent()?.file_name()?.to_str());
        let name = match target["kind"][0].as_str() {
            Some("test") if has_gpu_tests(program)? => {
                format!("tests/{}-{name}", package.unwrap_or_default())
            }
            Some("example") => format!("examples/{name}"),
            Some("bench") => format!("benches/{name}"),
            Some("bin") => name.to_owned(),
            _ => continue,
        };
        files.push((program.into(), name.into()));
    }
    Ok(files)
}

fn has_gpu_tests(program: &str) -> Result<bool> {
    let listing = Command::new(program).args(["--list", "--ignored"]).output()?;
    Ok(String::from_utf8_lossy(&listing.stdout).contains(": test"))
}
