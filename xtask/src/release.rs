//! How the public Rust API differs from the last release's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Result, cargo, dist, output, root, run, target_dir};

/// The last release. Change it when a later commit is released.
const RELEASED_COMMIT: &str = "99314ce980aff119feed0babb9f776e566e8ec55";

/// Prints every change that could break a program written for the last release, and fails if there
/// is any.
pub fn list_api_changes() -> Result<()> {
    output(cargo().args(["semver-checks", "--version"]))
        .map_err(|_| "install the tool with `cargo install --locked cargo-semver-checks`")?;
    let folder = target_dir().join("api-changes");
    let released = check_out(&folder.join(RELEASED_COMMIT))?;
    // A library that was added since breaks nothing.
    let libraries = dist::published(&released)?;
    let libraries = libraries.iter().filter(|package| package["targets"][0]["kind"][0] == "lib");
    let libraries = Vec::from_iter(libraries.map(dist::name));
    let before = rustdoc_json(&released, &libraries, &released.join("target"))?;
    let after = rustdoc_json(root(), &libraries, &folder.join("current"))?;

    let mut changed = Vec::new();
    for library in libraries {
        eprintln!("== {library}");
        let file = library.replace('-', "_") + ".json";
        let mut check = cargo();
        // Whatever the version numbers say, a release may add to the API and take nothing away.
        check.args(["semver-checks", "--release-type=minor"]);
        check.arg("--baseline-rustdoc").arg(before.join(&file));
        if run(check.arg("--current-rustdoc").arg(after.join(&file))).is_err() {
            changed.push(library);
        }
    }
    if changed.is_empty() {
        return Ok(());
    }
    Err(format!(
        "see the changes to {} above. If the released manual or rustdoc shows the name, restore it \
         or give the upgrade step in CHANGELOG.md",
        changed.join(", ")
    )
    .into())
}

/// Unpacks the released commit into `folder`, unless it is there already.
fn check_out(folder: &Path) -> Result<PathBuf> {
    if !folder.exists() {
        let (archive, partial) =
            (tempfile::NamedTempFile::new()?, folder.with_extension("partial"));
        let mut git = Command::new("git");
        git.current_dir(root()).args(["archive", RELEASED_COMMIT, "--output"]).arg(archive.path());
        run(&mut git).map_err(|error| format!("{error}; in a shallow clone, fetch the history"))?;
        fs::create_dir_all(&partial)?;
        run(Command::new("tar").arg("-xf").arg(archive.path()).arg("-C").arg(&partial))?;
        fs::rename(partial, folder)?;
    }
    Ok(folder.into())
}

/// Documents a workspace's libraries in a single build, where cargo-semver-checks would make a build
/// for each. Returns the folder that holds the files.
fn rustdoc_json(workspace: &Path, libraries: &[String], target: &Path) -> Result<PathBuf> {
    let mut doc = cargo();
    doc.current_dir(workspace).env("CARGO_TARGET_DIR", target).env("RUSTC_BOOTSTRAP", "1");
    doc.env(
        "RUSTDOCFLAGS",
        "-Zunstable-options --output-format=json --document-private-items \
         --document-hidden-items --cap-lints=allow",
    );
    doc.args(["doc", "--quiet", "--lib", "--no-deps", "--all-features", "--locked"]);
    run(doc.args(libraries.iter().map(|name| format!("--package={name}"))))?;
    Ok(target.join("doc"))
}
