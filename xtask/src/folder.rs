//! Folders that tasks write and read.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;

/// Marks a folder as ours to replace.
const MARKER: &str = ".custrata-xtask";

/// Makes `folder` anew, unless it holds something that no task wrote.
pub fn claim(folder: &Path) -> Result<()> {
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
