//! Folders that tasks write and read.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;

/// Marks a folder as ours to replace.
const MARKER: &str = ".custrata-xtask";

/// Makes `folder` anew, unless it holds something that no task wrote.
pub fn recreate(folder: &Path) -> Result<()> {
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
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    Ok(fs::write(folder.join(MARKER), "")?)
}

pub fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    Ok(paths)
}

/// The files under `base`, by their paths from it, without hidden ones and build output.
pub fn tree_files(base: &Path, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(base.join(folder))? {
        let (name, kind) = entry.and_then(|it| Ok((it.file_name(), it.file_type()?)))?;
        if name == "target" || name.as_encoded_bytes().starts_with(b".") {
            continue;
        } else if kind.is_dir() {
            files.extend(tree_files(base, &folder.join(name))?);
        } else if kind.is_file() {
            files.push(folder.join(name));
        }
    }
    Ok(files)
}
