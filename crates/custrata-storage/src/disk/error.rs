//! Turns a failed file operation into an error that names the object, the cause and the remedy.

use std::io;
use std::path::{Path, PathBuf};

use custrata_driver::{Error, ErrorKind};

use super::os::is_read_only;

/// Why a file could not be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum DiskError {
    #[error(transparent)]
    Io(io::Error),
    #[error("its file is missing; store the object again")]
    Missing,
    #[error("its file is truncated; store the object again")]
    Truncated,
    #[error("its file is corrupt ({0}); store the object again")]
    Malformed(&'static str),
    #[error("its file is corrupt (chunk {0} fails its checksum); store the object again")]
    Checksum(usize),
    #[error("its file has a newer format ({0}); upgrade custrata")]
    Newer(String),
    #[error("{} is not this object's file, or not this user's; move it away", .0.display())]
    Foreign(PathBuf),
    #[error("{} is a link or no regular file; put a copy of the file in its place", .0.display())]
    NotAFile(PathBuf),
    #[error(
        "its file is another user's, in a folder that anyone can write to; run `chmod o-w` on \
         the folder, or copy the file as this user"
    )]
    Untrusted,
    #[error("this user may not read its file; have its owner run `chmod -R a+rX` on the folder")]
    Unreadable(#[source] io::Error),
    #[error("its key has been given another value, or removed; open it again")]
    Replaced,
    #[error("the process is exiting")]
    Exiting,
    #[error("the folder was opened before this process forked; open it again in the child")]
    Forked,
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Full(DiskFull),
}

impl From<io::Error> for DiskError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            _ => Self::Io(error),
        }
    }
}

impl DiskError {
    /// The error for having failed to do `action` in `folder`.
    pub(super) fn during(self, action: impl Into<String>, folder: &Path) -> Error {
        let kind = match &self {
            Self::Io(error) if error.kind() == io::ErrorKind::NotFound => ErrorKind::NotFound,
            Self::Io(_) | Self::Foreign(_) | Self::NotAFile(_) => ErrorKind::Io,
            Self::Untrusted | Self::Unreadable(_) => ErrorKind::Io,
            Self::Missing | Self::Replaced => ErrorKind::NotFound,
            Self::Truncated | Self::Malformed(_) | Self::Checksum(_) => ErrorKind::Corrupt,
            Self::Newer(_) => ErrorKind::Unsupported,
            Self::Forked | Self::Exiting => ErrorKind::ShutDown,
            Self::Invalid(_) => ErrorKind::InvalidInput,
            Self::Full(_) => ErrorKind::OutOfMemory,
        };
        let remedy = match &self {
            Self::Io(error) if is_read_only(error) => {
                "; check the folder's permissions and mount, or choose another folder"
            }
            _ => "",
        };
        let cause: Box<dyn std::error::Error + Send + Sync> = match self {
            Self::Io(error) => error.into(),
            Self::Full(full) => full.into(),
            other => other.into(),
        };
        Error::new(
            kind,
            FailedAction { action: action.into(), folder: folder.into(), cause, remedy },
        )
    }

    /// The error for having failed to write the `bytes` of `name` in `folder`.
    pub(super) fn writing(self, name: &str, bytes: u64, folder: &Path) -> Error {
        use io::ErrorKind::{NotFound, QuotaExceeded, StorageFull};
        let cause = match self {
            Self::Io(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                Self::Full(DiskFull::new(folder, bytes, None))
            }
            Self::Io(error) if error.kind() == NotFound => Self::Missing,
            other => other,
        };
        cause.during(format!("write {name}"), folder)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} in {}: {cause}{remedy}", folder.display())]
struct FailedAction {
    action: String,
    folder: PathBuf,
    remedy: &'static str,
    #[source]
    cause: Box<dyn std::error::Error + Send + Sync>,
}

/// The detail of [`ErrorKind::OutOfMemory`] when it is the disk tier that has no space.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no room for {asked_bytes} bytes, as {}", shortage(*quota))]
pub struct DiskFull {
    folder: PathBuf,
    asked_bytes: u64,
    quota: Option<u64>,
}

fn shortage(quota: Option<u64>) -> String {
    match quota {
        Some(quota) => format!("the disk quota is {quota} bytes; free objects or raise the quota"),
        None => "the disk is full; free some space or choose another folder".into(),
    }
}

impl DiskFull {
    pub(super) fn new(folder: &Path, asked_bytes: u64, quota: Option<u64>) -> Self {
        Self { folder: folder.into(), asked_bytes, quota }
    }

    /// The disk tier's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The size in bytes of the file that did not fit.
    pub fn asked_bytes(&self) -> u64 {
        self.asked_bytes
    }

    /// The quota that refused it, or `None` if the file system did.
    pub fn quota(&self) -> Option<u64> {
        self.quota
    }
}

/// How errors name the object under `key`: quoted, escaped, and cut if it is long.
pub(super) fn name_of(key: &str) -> String {
    let shown = &key[..key.floor_char_boundary(200)];
    format!("object {shown:?}{}", if shown.len() < key.len() { "..." } else { "" })
}

/// How errors name an object whose key is not known.
pub(super) fn name_of_file(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
