//! An open folder, and its keys.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use custrata_driver::plumbing::sync::{AtomicUsize, Mutex};
use custrata_driver::{Error, Result};

use super::catalog::{self, Opened};
use super::deleter::Deleter;
use super::error::{DiskError, DiskFull, name_of, name_of_file};
use super::file_ref::FileRef;
use super::format::Header;
use super::names::{OBJECT, key_number};
use super::os::{Os, is_read_only, is_shortage};
use super::pieces::IoThreads;
use super::quota::{Charge, Quota};
use super::scope::LockScope;
use super::segment::Tails;
use super::session::Session;
use super::sweep::{Reach, sweep};
use super::{Blob, FaultHook, Writer, check_key};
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
/// It closes when its last clone, [`Blob`] and [`Writer`] are gone, and then finishes its deletions.
#[derive(Clone, Debug)]
pub struct Folder(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    path: PathBuf,
    pub(super) os: Os,
    pub(super) threads: IoThreads,
    /// Before the session, so that it finishes before the session ends.
    pub(super) deleter: Deleter,
    pub(super) session: Arc<Session>,
    pub(super) quota: Quota,
    pub(super) tails: Tails,
    reserving: Mutex<()>,
    /// Held while a batch of persistent objects has its files open.
    pub(super) persisting: Mutex<()>,
    /// How many descriptors are held for objects that can only be read.
    pub(super) kept_open: AtomicUsize,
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
            if let Err(error) = sweep(&os, &path, Reach::ProvenDead) {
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
            let session = Arc::new(session);
            let (threads, deleter) = (IoThreads::new(threads), Deleter::new(&os, &session));
            let (tails, reserving, persisting, kept_open) = Default::default();
            Ok(Self(Arc::new(Shared {
                path,
                os,
                threads,
                deleter,
                session,
                quota,
                tails,
                reserving,
                persisting,
                kept_open,
            })))
        };
        open().map_err(|error| DiskError::Io(error).during("keep files", path))
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The bytes that count against the quota. A file counts until it has been deleted.
    pub fn used(&self) -> u64 {
        self.0.quota.used()
    }

    /// Waits until the files of the blobs and writers dropped so far are deleted. A file that cannot
    /// be deleted goes on counting against the quota.
    pub fn finish_deletions(&self) {
        self.0.deleter.finish();
    }

    /// The most that [`used`](Self::used) has been.
    pub fn peak(&self) -> u64 {
        self.0.quota.peak()
    }

    /// False if direct I/O was not asked for, or once the file system has refused it.
    pub fn is_direct(&self) -> bool {
        self.0.os.is_direct()
    }

    /// Starts a temporary object of `len` bytes, which errors call `name`.
    pub fn create(&self, name: &str, len: usize) -> Result<Writer> {
        Writer::new(self, name.into(), len, None)
    }

    /// Starts an object that replaces whatever `key` holds when it is finished.
    pub fn create_persistent(&self, key: &str, len: usize, tag: TypeTag) -> Result<Writer> {
        let written = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
        Writer::new(self, name_of(key), len, Some(Header { key: key.into(), tag, written }))
    }

    /// Opens the value that `key` holds now.
    pub fn get(&self, key: &str) -> Result<Option<Blob>> {
        check_key(key)?;
        let get = || -> Result<_, DiskError> {
            // Without the lock, so that many keys' headers can be read at once.
            let Some(mut opened) = self.open_key(key)? else { return Ok(None) };
            let mut status = opened.file.status()?;
            let mut keys = self.0.quota.keys();
            if !self.0.os.status(&self.key_path(key))?.is_some_and(|it| it.is_same_file(&status)) {
                let Some(newer) = self.open_key(key)? else { return Ok(None) };
                (status, opened) = (newer.file.status()?, newer);
            }
            let Opened { file, header, layout } = opened;
            let (path, is_own) = (self.key_path(key), status.is_own_file());
            let charge = match is_own {
                true => keys.observe(key_number(key), status),
                false => self.0.quota.empty_charge(),
            };
            drop(keys);
            // A sweep leaves another user's file, so a link to one could stay for ever.
            let file_ref = match is_own.then(|| FileRef::link(self, &path, &charge)).flatten() {
                // The key may have been replaced since it was opened.
                Some(link) if link.status()?.is_some_and(|it| it.is_same_file(&status)) => link,
                _ if is_own && self.0.session.is_started() => {
                    FileRef::keep_open(self, file, &charge)
                }
                _ => FileRef::keep_or_reopen(self, file, (path, status), &charge),
            };
            Ok(Some(Blob::new(file_ref, name_of(key), Some(header), layout)))
        };
        self.check_process()
            .and_then(|()| self.retry_after_deletions(get))
            .map_err(|cause| cause.during(format!("open {}", name_of(key)), self.path()))
    }

    /// Removes `key` durably, even if its file is damaged. Returns whether it was there.
    pub fn remove(&self, key: &str) -> Result<bool> {
        check_key(key)?;
        let remove = || -> Result<_, DiskError> {
            self.check_process()?;
            self.check_replaceable(key)?;
            let mut keys = self.0.quota.keys();
            let removed = self.0.os.remove(&self.key_path(key))?;
            keys.forget(key_number(key));
            drop(keys);
            self.0.os.sync_folder(self.path())?;
            Ok(removed)
        };
        remove().map_err(|cause| cause.during(format!("remove {}", name_of(key)), self.path()))
    }

    /// The keys of the objects whose headers can be read, in order. The others are logged.
    pub fn keys(&self) -> Result<Vec<String>> {
        let (keys, left_out) = self.keys_and_errors()?;
        left_out.iter().for_each(|error| tracing::warn!(%error, "left a key out"));
        Ok(keys)
    }

    /// As [`keys`](Self::keys), with an error for each file that is left out.
    pub fn keys_and_errors(&self) -> Result<(Vec<String>, Vec<Error>)> {
        let list = || -> Result<_, DiskError> {
            let (mut keys, mut left_out) = (Vec::new(), Vec::new());
            let mut objects = catalog::objects(&self.0.os, self.path())?;
            objects.sort_unstable_by_key(|found| found.number);
            for found in objects {
                match catalog::open(&self.0.os, self.path(), found.number) {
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

    pub(super) fn check_process(&self) -> Result<(), DiskError> {
        match &self.0.session {
            session if session.is_inherited() => Err(DiskError::Forked),
            session if session.has_ended() => Err(DiskError::Exiting),
            _ => Ok(()),
        }
    }

    pub(super) fn reserve(&self, bytes: u64) -> Result<Arc<Charge>, DiskError> {
        let Shared { os, quota, path, deleter, .. } = &*self.0;
        // Held while waiting, so that later writes cannot take the room that deletions make.
        let _turn = self.0.reserving.lock();
        let mut charge = quota.reserve(bytes);
        if charge.is_none() && bytes <= quota.limit {
            deleter.finish_until(|| {
                charge = quota.reserve(bytes);
                charge.is_some()
            });
        }
        if charge.is_none() {
            // Another process may have removed keys.
            quota.keys().refresh(os, path)?;
            charge = quota.reserve(bytes);
        }
        charge.ok_or_else(|| DiskError::Full(DiskFull::new(path, bytes, Some(quota.limit))))
    }

    /// Runs `attempt` again if it lacked space or descriptors that pending deletions were holding.
    pub(super) fn retry_after_deletions<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, DiskError>,
    ) -> Result<T, DiskError> {
        let was_behind = self.0.deleter.is_behind();
        match attempt() {
            Err(DiskError::Io(error)) if was_behind && is_shortage(&error) => {
                self.finish_deletions();
                attempt()
            }
            outcome => outcome,
        }
    }

    /// Makes the `written` file, which is synced, the value of `key`. The folder must be synced next.
    pub(super) fn publish(&self, key: &str, written: FileRef) -> Result<FileRef, DiskError> {
        let Shared { os, quota, .. } = &*self.0;
        let (path, charge) = (written.path().ok_or(DiskError::Missing)?, written.charge.clone());
        let inode = written.with_file(0, |file| Ok(file.status()?.inode))?;
        // A link replaces nothing, and gives a new key both names in one step.
        let link = || os.link(&path, &self.key_path(key));
        if quota.add_key(key_number(key), (inode, charge.clone()), link).is_ok() {
            return Ok(written.close());
        }
        self.check_replaceable(key)?;
        let kept = match FileRef::link(self, &path, &charge) {
            Some(link) => link,
            None => FileRef::keep_open(self, os.open(&path, 0)?, &charge),
        };
        let mut keys = quota.keys();
        written.rename(&self.key_path(key))?;
        keys.assign(key_number(key), inode, charge);
        Ok(kept)
    }

    pub(super) fn key_path(&self, key: &str) -> PathBuf {
        self.path().join(OBJECT.name(key_number(key)))
    }

    fn open_key(&self, key: &str) -> Result<Option<Opened>, DiskError> {
        match catalog::open(&self.0.os, self.path(), key_number(key))? {
            // Two keys with one hash.
            Some(opened) if opened.header.key != key => Err(DiskError::Foreign(self.key_path(key))),
            opened => Ok(opened),
        }
    }

    /// A damaged file may be replaced; somebody else's may not.
    fn check_replaceable(&self, key: &str) -> Result<(), DiskError> {
        let path = self.key_path(key);
        let Some(status) = self.0.os.status(&path)? else { return Ok(()) };
        match self.open_key(key) {
            _ if !status.is_own_file() => Err(DiskError::Foreign(path)),
            Err(cause @ DiskError::Foreign(_)) => Err(cause),
            _ => Ok(()),
        }
    }
}
