//! Looks into a disk tier's folder without a GPU, as `custrata store` does.
//!
//! These functions never create the folder. All but [`force_collect_garbage`] are safe to call
//! while other processes use it.
//!
//! ```
//! # use custrata_storage::inspect;
//! # let folder = tempfile::tempdir()?;
//! for object in inspect::verify(&folder)?.objects {
//!     if let Some(error) = object.error {
//!         eprintln!("{error}");
//!     }
//! }
//! println!("freed {} bytes", inspect::collect_garbage(&folder)?.bytes);
//! # Ok::<(), custrata_driver::Error>(())
//! ```

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use custrata_driver::{Error, Result};

use super::blob::read_chunks;
use super::catalog::{self, NamedFile, OpenObject};
use super::error::{DiskError, name_of, name_of_file};
use super::folder::Options;
use super::os::Os;
use super::pieces::{IoThreads, LARGEST_PIECE};
pub use super::sweep::Usage;
use super::sweep::{self, Sessions, SweepMode};

/// What a folder holds.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Contents {
    /// The persistent objects, in the order of their keys.
    pub objects: Vec<ObjectFile>,
    /// The temporary files of running processes.
    pub in_use: Usage,
    /// The temporary files of dead processes, which [`collect_garbage`] removes.
    pub garbage: Usage,
    /// The temporary files of processes that may be running on another machine, which only
    /// [`force_collect_garbage`] removes.
    pub unproven: Usage,
}

/// A persistent object's file.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(into = "FlatObjectFile"))]
#[non_exhaustive]
pub struct ObjectFile {
    /// Where the file is.
    pub path: PathBuf,
    /// The file's header, unless that cannot be read.
    pub header: Option<Header>,
    /// What is wrong with the file.
    pub error: Option<Error>,
}

/// The description of a persistent object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// Its key. This is any text, so escape it before printing it.
    pub key: String,
    /// The size of its value.
    pub bytes: u64,
    /// The size in bytes of one element.
    pub element_size: u32,
    /// The name of its [type](crate::TypeTag). This too is any text.
    pub tag: String,
    /// When it was written, to the second.
    pub written: SystemTime,
}

/// How an [`ObjectFile`] is serialised. The header's fields are null if it cannot be read.
#[cfg(feature = "serde")]
#[derive(serde::Serialize)]
struct FlatObjectFile {
    key: Option<String>,
    bytes: Option<u64>,
    element_size: Option<u32>,
    tag: Option<String>,
    written_unix_s: Option<u64>,
    file: String,
    error: Option<String>,
}

#[cfg(feature = "serde")]
impl From<ObjectFile> for FlatObjectFile {
    fn from(ObjectFile { path, header, error }: ObjectFile) -> Self {
        let header = header.as_ref();
        let written = header.and_then(|header| header.written.duration_since(UNIX_EPOCH).ok());
        Self {
            key: header.map(|header| header.key.clone()),
            bytes: header.map(|header| header.bytes),
            element_size: header.map(|header| header.element_size),
            tag: header.map(|header| header.tag.clone()),
            written_unix_s: written.map(|written| written.as_secs()),
            file: path.to_string_lossy().into(),
            error: error.map(|error| error.to_string()),
        }
    }
}

/// Lists `folder`, checking each object's header and length but not its data.
pub fn list(folder: impl AsRef<Path>) -> Result<Contents> {
    examine(folder.as_ref(), |_| Ok(()))
}

/// Lists `folder`, and checks every byte of every persistent object.
///
/// A damaged object does not fail the call; see its [`error`](ObjectFile::error).
pub fn verify(folder: impl AsRef<Path>) -> Result<Contents> {
    let threads = IoThreads::new(Options::default().threads);
    examine(folder.as_ref(), |OpenObject { file, layout, .. }| {
        let offsets = (0..layout.len).step_by(LARGEST_PIECE);
        threads.for_each(offsets, |offset, buffer| {
            buffer.resize(LARGEST_PIECE.min(layout.len - offset));
            read_chunks(file, layout, offset, buffer)
        })
    })
}

/// Removes the temporary files of dead processes from `folder`, and says how much that was.
///
/// Persistent objects stay, even damaged ones, and so does every file that custrata did not make.
pub fn collect_garbage(folder: impl AsRef<Path>) -> Result<Usage> {
    collect(folder.as_ref(), SweepMode::ProvenDead)
}

/// As [`collect_garbage`], and also removes the [unproven](Contents::unproven) files.
///
/// Call it only when no other machine uses `folder`, or if the file system's locks reach every
/// machine. Otherwise running processes lose their spilled objects.
pub fn force_collect_garbage(folder: impl AsRef<Path>) -> Result<Usage> {
    collect(folder.as_ref(), SweepMode::Unlocked)
}

fn collect(folder: &Path, mode: SweepMode) -> Result<Usage> {
    sweep::sweep(&Os::new(false, None), folder, mode)
        .map_err(|error| DiskError::Io(error).during("remove dead processes' files", folder))
}

fn examine(
    folder: &Path,
    check: impl Fn(&OpenObject) -> Result<(), DiskError>,
) -> Result<Contents> {
    let os = Os::new(false, None);
    let failed = |error| DiskError::Io(error).during("list the objects", folder);
    let describe = |NamedFile { number, path, .. }| {
        let (header, cause) = match catalog::open(&os, folder, number).transpose()? {
            Ok(opened) => {
                let cause = check(&opened).err();
                (Some(header_of(opened)), cause)
            }
            Err(cause) => (None, Some(cause)),
        };
        let error = cause.map(|cause| {
            let name = match &header {
                Some(header) => name_of(&header.key),
                None => name_of_file(&path),
            };
            cause.during(format!("read {name}"), folder)
        });
        Some(ObjectFile { path, header, error })
    };
    let found = catalog::objects(&os, folder).map_err(failed)?;
    let mut objects: Vec<_> = found.into_iter().filter_map(describe).collect();
    objects.sort_unstable_by(|a, b| order(a).cmp(&order(b)));
    let Sessions { alive, dead, unproven } = sweep::count(&os, folder).map_err(failed)?;
    Ok(Contents { objects, in_use: alive, garbage: dead, unproven })
}

fn order(object: &ObjectFile) -> (Option<&str>, &Path) {
    (object.header.as_ref().map(|header| header.key.as_str()), &object.path)
}

fn header_of(OpenObject { header, layout, .. }: OpenObject) -> Header {
    Header {
        key: header.key,
        bytes: layout.len as u64,
        element_size: header.tag.element_size,
        tag: header.tag.name,
        written: UNIX_EPOCH.checked_add(Duration::from_secs(header.written)).unwrap_or(UNIX_EPOCH),
    }
}
