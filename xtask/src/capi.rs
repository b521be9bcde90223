//! The C library, its header and its pkg-config file, laid out under a prefix.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Result, artifacts, cargo, root};

pub fn install(prefix: &Path, profile: &str) -> Result<()> {
    let package = root().join("crates/custrata-capi");
    let mut files = vec![
        (package.join("include/custrata.h"), "include"),
        (package.join("custrata.pc"), "lib/pkgconfig"),
    ];
    for folder in files.iter().map(|(_, folder)| prefix.join(folder)) {
        fs::create_dir_all(&folder)
            .map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
    }
    files.extend(build(profile)?.into_iter().map(|library| (library, "lib")));
    for (source, folder) in files {
        let target = prefix.join(folder).join(source.file_name().unwrap_or_default());
        // Writing over a library in place would crash the programs that are running it.
        let fresh = target.with_added_extension("new");
        fs::copy(&source, &fresh)
            .and_then(|_| fs::rename(&fresh, &target))
            .map_err(|error| format!("cannot write {}: {error}", target.display()))?;
        eprintln!("wrote {}", target.display());
    }
    Ok(())
}

fn build(profile: &str) -> Result<Vec<PathBuf>> {
    // Without the rlib, which only tests need, the libraries get link-time optimisation.
    let mut build = cargo();
    build.args(["rustc", "--package", "custrata-capi", "--lib", "--profile", profile]);
    build.args(["--crate-type", "cdylib,staticlib"]);
    for artifact in artifacts(&mut build)? {
        if artifact["target"]["name"] == "custrata_capi" {
            return Ok(serde_json::from_value(artifact["filenames"].clone())?);
        }
    }
    Err("the build named no library".into())
}
