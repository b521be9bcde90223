//! A self-contained folder of tests, examples, benchmarks and the CLI, for a GPU host.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{Result, cargo, root, run};

const RUN_SCRIPT: &str = include_str!("run.sh");
const MOST_BYTES: u64 = 40 << 20;
/// Marks a folder as ours to replace.
const MARKER: &str = ".custrata-pack";

pub fn write(folder: &Path) -> Result<()> {
    let foreign = match fs::read_dir(folder) {
        Ok(mut entries) => entries.next().is_some() && !folder.join(MARKER).exists(),
        Err(error) => error.kind() != ErrorKind::NotFound,
    };
    if foreign {
        let folder = folder.display();
        return Err(
            format!("{folder} is in use for something else; name a new or empty folder").into()
        );
    }
    // Unit tests need no GPU, so only the integration tests are built.
    let mut files = build("pack-tests", &["--test", "*"])?;
    files.retain(|(_, name)| name.starts_with("tests"));
    files.extend(build("pack", &["--bins", "--examples", "--bench", "targets"])?);
    for data in ["benches/peers", "benches/traces"] {
        for entry in fs::read_dir(root().join(data))? {
            let entry = entry?;
            files.push((entry.path(), Path::new(data).join(entry.file_name())));
        }
    }

    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    fs::write(folder.join(MARKER), "")?;
    fs::write(folder.join("run"), RUN_SCRIPT)?;
    fs::set_permissions(folder.join("run"), fs::Permissions::from_mode(0o755))?;
    let mut bytes = 0;
    for (source, name) in &files {
        let target = folder.join(name);
        fs::create_dir_all(target.parent().unwrap_or(folder))?;
        bytes += if name.starts_with("tests") {
            // Each test program has its own copy of the libraries, and they would not fit otherwise.
            let packed = fs::File::create(target.with_added_extension("gz"))?;
            run(Command::new("gzip").stdin(fs::File::open(source)?).stdout(packed.try_clone()?))?;
            packed.metadata()?.len()
        } else {
            fs::copy(source, target)?
        };
    }
    let size = format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    if bytes > MOST_BYTES {
        return Err(
            format!("the pack has {size}, and must stay under {} MiB", MOST_BYTES >> 20).into()
        );
    }
    eprintln!("packed {size}; on the GPU host, run {}", folder.join("run").display());
    Ok(())
}

/// Builds some targets, and returns each program with its name in the pack.
fn build(profile: &str, targets: &[&str]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut build = cargo();
    build.args(["build", "--profile", profile, "--workspace", "--exclude", "xtask*"]);
    build.arg("--all-features").args(targets);
    run(&mut build)?;
    let listing =
        build.args(["--quiet", "--message-format", "json"]).stderr(Stdio::null()).output()?;

    let mut files = Vec::new();
    for line in String::from_utf8(listing.stdout)?.lines() {
        let artifact: Value = serde_json::from_str(line)?;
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
