//! The C library, its header and its pkg-config file, laid out under a prefix.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::{Result, artifacts, cargo, output, root};

/// What `-lcustrata_capi` finds, and what programs that were linked with 0.1.0 load.
const LINK_NAME: &str = "libcustrata_capi.so";
/// The number changes only if programs that are already linked would stop working.
pub const SONAME: &str = "libcustrata_capi.so.0";

pub fn install(prefix: &Path, profile: &str) -> Result<()> {
    let (package, lib) = (root().join("crates/custrata-capi"), prefix.join("lib"));
    for folder in [prefix.join("include"), lib.join("pkgconfig")] {
        fs::create_dir_all(&folder)
            .map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
    }
    let copy = |from: &Path, to: PathBuf| replace(&to, |fresh| fs::copy(from, fresh).map(drop));
    for library in build(profile)? {
        let name = library.file_name().unwrap_or_default();
        copy(&library, lib.join(if name == LINK_NAME { SONAME.as_ref() } else { name }))?;
    }
    replace(&lib.join(LINK_NAME), |fresh| symlink(SONAME, fresh))?;
    copy(&package.join("include/custrata.h"), prefix.join("include/custrata.h"))?;
    let facts =
        fs::read_to_string(package.join("custrata.pc.in"))?.replace("@VERSION@", &version()?);
    replace(&lib.join("pkgconfig/custrata.pc"), |fresh| fs::write(fresh, facts))
}

pub fn version() -> Result<String> {
    let id = output(cargo().args(["pkgid", "custrata-capi"]))?;
    Ok(id.trim().rsplit(['#', '@']).next().unwrap_or_default().to_owned())
}

/// Writing over a library in place would crash the programs that are running it.
fn replace(target: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let fresh = target.with_added_extension("new");
    _ = fs::remove_file(&fresh);
    write(&fresh)
        .and_then(|()| fs::rename(&fresh, target))
        .map_err(|error| format!("cannot write {}: {error}", target.display()))?;
    eprintln!("wrote {}", target.display());
    Ok(())
}

fn build(profile: &str) -> Result<Vec<PathBuf>> {
    // Without the rlib, which only tests need, the libraries get link-time optimisation.
    let mut build = cargo();
    build.args(["rustc", "--package", "custrata-capi", "--lib", "--profile", profile]);
    build.args(["--crate-type", "cdylib,staticlib"]).env("CAPI_SONAME", SONAME);
    for artifact in artifacts(&mut build)? {
        if artifact["target"]["name"] == "custrata_capi" {
            return Ok(serde_json::from_value(artifact["filenames"].clone())?);
        }
    }
    Err("the build named no library".into())
}
