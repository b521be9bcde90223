//! Finds custrata's files in a folder, and opens those that can be trusted.

use std::io;
use std::path::{Path, PathBuf};

use super::error::DiskError;
use super::format::{self, FileHeader, FileLayout};
use super::names::{self, OBJECT, Pattern};
use super::os::{File, Os, Status, if_present};

/// A file or folder whose name fits a [`Pattern`].
pub(super) struct NamedFile {
    pub(super) number: u128,
    pub(super) path: PathBuf,
    pub(super) status: Status,
}

/// Everything in `folder` that is named by `pattern`, of any type and owner.
pub(super) fn find(
    os: &Os,
    folder: &Path,
    pattern: Pattern,
) -> io::Result<impl Iterator<Item = io::Result<NamedFile>>> {
    let examine = move |name: io::Result<std::ffi::OsString>| {
        let name = name?;
        let Some(number) = pattern.number(&name) else { return Ok(None) };
        let path = folder.join(name);
        Ok(os.status(&path)?.map(|status| NamedFile { number, path, status }))
    };
    Ok(os.list(folder)?.filter_map(move |name| examine(name).transpose()))
}

/// Everything in `folder` that is named as a persistent object.
pub(super) fn objects(os: &Os, folder: &Path) -> io::Result<Vec<NamedFile>> {
    find(os, folder, OBJECT)?.collect()
}

/// A persistent object's open file, with its checked header.
pub(super) struct OpenObject {
    pub(super) file: File,
    pub(super) header: FileHeader,
    pub(super) layout: FileLayout,
}

/// Opens the object whose key hashes to `number`, if there is one.
pub(super) fn open(os: &Os, folder: &Path, number: u128) -> Result<Option<OpenObject>, DiskError> {
    let path = folder.join(OBJECT.name(number));
    let Some(status) = os.status(&path)? else { return Ok(None) };
    if !status.is_file {
        return Err(DiskError::NotAFile(path));
    }
    if !status.is_own_file() && os.folder_status(folder)?.is_none_or(|it| it.is_world_writable) {
        return Err(DiskError::Untrusted);
    }
    let file = match if_present(os.open(&path, 0)) {
        Ok(Some(file)) => file,
        Ok(None) => return Ok(None),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Err(DiskError::Unreadable(error));
        }
        Err(error) => return Err(error.into()),
    };
    let (header, layout) = format::decode(&file)?;
    if names::key_number(&header.key) != number {
        return Err(DiskError::Malformed("it holds another key's object"));
    }
    Ok(Some(OpenObject { file, header, layout }))
}
