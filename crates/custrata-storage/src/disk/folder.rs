//! An open folder, and its keys.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use custrata_driver::{Error, Result};

use super::blob::Blob;
use super::catalog::{self, OpenObject};
use super::error::{DiskError, name_of, name_of_file};
use super::faults::FaultHook;
use super::file_ref::FileRef;
use super::format::{FileHeader, check_key};
use super::names::{OBJECT, key_number};
use super::os::{Os, is_read_only, is_shortage};
use super::quota::Quota;
use super::scope::LockScope;
use super::segment::IdleSegments;
use super::session::Session;
use super::state::FolderState;
use super::sweep::{SweepMode, sweep};
use super::writer::Writer;
use crate::TypeTag;

/// How to open a [`Folder`].
#[derive(Clone, Debug)]
pub struct Options {
    /// The most bytes in this user's persistent objects and this process's temporary ones.
    pub quota: u64,
    /// Whether to bypass the page cache where the file system allows it.
    pub direct: bool,
    /// The most threads that one read or write uses.
    pub threads: usize,
    /// Makes file operations fail.
    pub faults: Option<FaultHook>,
}

impl Default for Options {
    fn default() -> Self {
        Self { quota: u64::MAX, direct: true, threads: 8, faults: None }
    }
}

/// A folder of objects, which other processes may be using too.
///
/// It closes when its last clone, [`Blob`] and [`Writer`] are gone, and then finishes its
/// deletions.
#[derive(Clone, Debug)]
pub struct Folder {
    pub(super) state: Arc<FolderState>,
    pub(super) segments: Arc<IdleSegments>,
}

impl Folder {
    /// Makes the folder if it is missing, and removes what processes that are known to be dead left
    /// in it. A folder that cannot be written opens if it has objects to read.
    pub fn open(path: &Path, options: Options) -> Result<Self> {
        let Options { quota, direct, threads, faults } = options;
        let os = Os::new(direct, faults);
        let open = || -> io::Result<Self> {
            let path = std::path::absolute(path)?;
            os.ensure_folder(&path)?;
            if let Err(error) = sweep(&os, &path, SweepMode::ProvenDead) {
                tracing::warn!(%error, folder = ?path, "cannot remove a dead process's files");
            }
            let scope = LockScope::of(&os, &path)?;
            let quota = Quota::new(quota);
            quota.keys().refresh(&os, &path)?;
            let session = match Session::start(&os, &path, &scope) {
                Err(error)
                    if (is_read_only(&error) || is_shortage(&error))
                        && catalog::find(&os, &path, OBJECT)?.next().is_some() =>
                {
                    tracing::warn!(%error, folder = ?path, "the folder can only be read for now");
                    Session::unstarted(&os, &path, &scope)
                }
                started => started?,
            };
            let state = Arc::new(FolderState::new(path, os, session, quota, threads));
            Ok(Self { state, segments: Arc::default() })
        };
        open().map_err(|error| DiskError::Io(error).during("keep files", path))
    }

    /// The folder's absolute path.
    pub fn path(&self) -> &Path {
        &self.state.path
    }

    /// The bytes that count against the quota. A file counts until it has been deleted.
    pub fn used(&self) -> u64 {
        self.state.quota.used()
    }

    /// Waits until the files of the blobs and writers dropped so far are deleted. A file that
    /// cannot be deleted goes on counting against the quota.
    pub fn finish_deletions(&self) {
        self.state.deleter.finish();
    }

    /// The most that [`used`](Self::used) has been.
    pub fn peak(&self) -> u64 {
        self.state.quota.peak()
    }

    /// False if direct I/O was not asked for, or once the file system has refused it.
    pub fn is_direct(&self) -> bool {
        self.state.os.is_direct()
    }

    /// Starts a temporary object of `len` bytes, which errors call `name`.
    pub fn create(&self, name: &str, len: usize) -> Result<Writer> {
        Writer::new(&self.state, name.into(), len, None)
    }

    /// Starts an object that replaces whatever `key` holds when it is finished.
    pub fn create_persistent(&self, key: &str, len: usize, tag: TypeTag) -> Result<Writer> {
        let written = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
        Writer::new(
            &self.state,
            name_of(key),
            len,
            Some(FileHeader { key: key.into(), tag, written }),
        )
    }

    /// Opens the value that `key` holds now.
    pub fn get(&self, key: &str) -> Result<Option<Blob>> {
        check_key(key)?;
        let get = || -> Result<_, DiskError> {
            // The header is read before the keys are locked, so that threads can read many at once.
            let Some(mut opened) = self.state.open_key(key)? else { return Ok(None) };
            let mut status = opened.file.status()?;
            let mut keys = self.state.quota.keys();
            if !self
                .state
                .os
                .status(&self.state.key_path(key))?
                .is_some_and(|it| it.is_same_file(&status))
            {
                let Some(newer) = self.state.open_key(key)? else { return Ok(None) };
                (status, opened) = (newer.file.status()?, newer);
            }
            let OpenObject { file, header, layout } = opened;
            let (path, is_own) = (self.state.key_path(key), status.is_own_file());
            let charge = match is_own {
                true => keys.observe(key_number(key), status),
                false => self.state.quota.empty_charge(),
            };
            drop(keys);
            // Sweeps never remove another user's file, so a link to such a file could stay for
            // ever.
            let file_ref =
                match is_own.then(|| FileRef::link(&self.state, &path, &charge)).flatten() {
                    // The key may have been replaced since it was opened.
                    Some(link) if link.status()?.is_some_and(|it| it.is_same_file(&status)) => link,
                    _ if is_own && self.state.session.is_started() => {
                        FileRef::keep_open(&self.state, file, &charge)
                    }
                    _ => FileRef::keep_or_reopen(&self.state, file, (path, status), &charge),
                };
            Ok(Some(Blob::new(file_ref, name_of(key), Some(header), layout)))
        };
        self.state
            .check_process()
            .and_then(|()| self.state.retry_after_deletions(get))
            .map_err(|cause| cause.during(format!("open {}", name_of(key)), self.path()))
    }

    /// Removes `key` durably, even if its file is damaged. Returns whether it was there.
    pub fn remove(&self, key: &str) -> Result<bool> {
        check_key(key)?;
        let remove = || -> Result<_, DiskError> {
            self.state.check_process()?;
            self.state.check_replaceable(key)?;
            let mut keys = self.state.quota.keys();
            let removed = self.state.os.remove(&self.state.key_path(key))?;
            keys.forget(key_number(key));
            drop(keys);
            self.state.os.sync_folder(self.path())?;
            Ok(removed)
        };
        remove().map_err(|cause| cause.during(format!("remove {}", name_of(key)), self.path()))
    }

    /// The keys of the objects whose headers can be read, in order. Other files are logged.
    pub fn keys(&self) -> Result<Vec<String>> {
        let (keys, left_out) = self.keys_and_errors()?;
        left_out.iter().for_each(|error| tracing::warn!(%error, "left a key out"));
        Ok(keys)
    }

    /// As [`keys`](Self::keys), with an error for each file that is left out.
    pub fn keys_and_errors(&self) -> Result<(Vec<String>, Vec<Error>)> {
        let list = || -> Result<_, DiskError> {
            let (mut keys, mut left_out) = (Vec::new(), Vec::new());
            let mut objects = catalog::objects(&self.state.os, self.path())?;
            objects.sort_unstable_by_key(|found| found.number);
            for found in objects {
                match catalog::open(&self.state.os, self.path(), found.number) {
                    Ok(opened) => keys.extend(opened.map(|opened| opened.header.key)),
                    Err(failed @ DiskError::Io(_)) => return Err(failed),
                    Err(cause) => {
                        let action = format!("read {}", name_of_file(&found.path));
                        left_out.push(cause.during(action, self.path()));
                    }
                }
            }
            keys.sort_unstable();
            Ok((keys, left_out))
        };
        list().map_err(|cause| cause.during("list the objects", self.path()))
    }
}
