//! An open folder, and its keys.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use custrata_driver::Result;

use super::blob::FileRef;
use super::catalog::{self, Opened};
use super::error::{DiskError, DiskFull, name_of};
use super::format::Header;
use super::names::{OBJECT, key_number};
use super::os::{File, Os};
use super::pieces::IoThreads;
use super::quota::{Charge, Quota};
use super::session::{self, Session};
use super::{Blob, FaultHook, Meta, Writer, check_key};

/// How to open a [`Folder`].
#[derive(Clone, Debug)]
pub struct Options {
    /// The most bytes in the folder's persistent objects and this process's temporary ones.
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
#[derive(Clone, Debug)]
pub struct Folder(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    path: PathBuf,
    pub(super) os: Os,
    pub(super) threads: IoThreads,
    pub(super) session: Session,
    quota: Quota,
}

impl Folder {
    /// Makes the folder if it is missing, and removes what dead processes left in it.
    pub fn open(path: &Path, options: Options) -> Result<Self> {
        let Options { quota, direct, threads, faults } = options;
        let os = Os::new(direct, faults);
        let open = || -> io::Result<Self> {
            let path = std::path::absolute(path)?;
            os.ensure_folder(&path)?;
            if let Err(error) = session::sweep(&os, &path) {
                tracing::warn!(%error, folder = ?path, "cannot remove a dead process's files");
            }
            let session = Session::start(&os, &path)?;
            let quota = Quota::new(quota);
            quota.keys().observe_all(&catalog::objects(&os, &path)?);
            let threads = IoThreads::new(threads);
            Ok(Self(Arc::new(Shared { path, os, threads, session, quota })))
        };
        open().map_err(|error| DiskError::Io(error).during("keep files", path))
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The bytes that count against the quota.
    pub fn used(&self) -> u64 {
        self.0.quota.used()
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
    pub fn create_persistent(&self, key: &str, len: usize, meta: Meta) -> Result<Writer> {
        let written = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
        Writer::new(self, name_of(key), len, Some(Header { key: key.into(), meta, written }))
    }

    /// Opens the value that `key` holds now.
    pub fn get(&self, key: &str) -> Result<Option<Blob>> {
        check_key(key)?;
        let Shared { os, quota, .. } = &*self.0;
        let get = || -> Result<_, DiskError> {
            self.check_process()?;
            let mut keys = quota.keys();
            let Some(Opened { file, header, layout }) = self.open_key(key)? else {
                return Ok(None);
            };
            let status = file.status()?;
            let charge = keys.observe(key_number(key), status);
            drop(keys);
            let link = Spill::new(self);
            // The key may have been replaced since it was opened.
            let linked = os.link(&self.key_path(key), &link.path()).is_ok()
                && os.status(&link.path())?.is_some_and(|linked| linked.is_same_file(&status));
            let file_ref =
                if linked { FileRef::Name(link) } else { FileRef::Descriptor(file, self.clone()) };
            Ok(Some(Blob::new(file_ref, name_of(key), Some(header), layout, charge)))
        };
        get().map_err(|cause| cause.during(format!("open {}", name_of(key)), self.path()))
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

    /// The keys of the objects whose headers can be read, in order.
    pub fn keys(&self) -> Result<Vec<String>> {
        let list = || -> Result<_, DiskError> {
            let mut keys = Vec::new();
            for found in catalog::objects(&self.0.os, self.path())? {
                match catalog::open(&self.0.os, self.path(), found.number) {
                    Ok(opened) => keys.extend(opened.map(|opened| opened.header.key)),
                    Err(failed @ DiskError::Io(_)) => return Err(failed),
                    Err(cause) => tracing::warn!(%cause, file = ?found.path, "skipped a key"),
                }
            }
            keys.sort_unstable();
            Ok(keys)
        };
        list().map_err(|cause| cause.during("list the objects", self.path()))
    }

    pub(super) fn check_process(&self) -> Result<(), DiskError> {
        if self.0.session.is_inherited() { Err(DiskError::Forked) } else { Ok(()) }
    }

    pub(super) fn reserve(&self, bytes: u64) -> Result<Arc<Charge>, DiskError> {
        let Shared { os, quota, path, .. } = &*self.0;
        if let Some(charge) = quota.reserve(bytes) {
            return Ok(charge);
        }
        // Another process may have removed keys.
        quota.keys().observe_all(&catalog::objects(os, path)?);
        let full = || DiskError::Full(DiskFull::new(path, bytes, Some(quota.limit)));
        quota.reserve(bytes).ok_or_else(full)
    }

    /// Makes the finished `file`, which is named `spill`, the value of `key`.
    pub(super) fn publish(
        &self,
        key: &str,
        file: File,
        spill: Spill,
        charge: &Arc<Charge>,
    ) -> Result<FileRef, DiskError> {
        let Shared { os, quota, .. } = &*self.0;
        file.sync()?;
        let inode = file.status()?.inode;
        self.check_replaceable(key)?;
        let link = Spill::new(self);
        let file_ref = match os.link(&spill.path(), &link.path()) {
            Ok(()) => FileRef::Name(link),
            Err(_) => FileRef::Descriptor(os.open(&spill.path(), 0)?, self.clone()),
        };
        let mut keys = quota.keys();
        os.rename(&spill.path(), &self.key_path(key))?;
        keys.assign(key_number(key), inode, Arc::clone(charge));
        drop(keys);
        os.sync_folder(self.path())?;
        Ok(file_ref)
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
            _ if !status.is_own_file => Err(DiskError::Foreign(path)),
            Err(cause @ DiskError::Foreign(_)) => Err(cause),
            _ => Ok(()),
        }
    }
}

/// A name in the session's folder. Dropping it removes the file, if there is one.
#[derive(Debug)]
pub(super) struct Spill {
    pub(super) folder: Folder,
    serial: u64,
}

impl Spill {
    pub(super) fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone(), serial: folder.0.session.new_serial() }
    }

    pub(super) fn create(&self, size: u64) -> io::Result<File> {
        self.folder.0.session.create(self.serial, size)
    }

    pub(super) fn path(&self) -> PathBuf {
        self.folder.0.session.path(self.serial)
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        if self.folder.check_process().is_ok() {
            // If this fails, the session tries again when it ends.
            _ = self.folder.0.os.remove(&self.path());
        }
    }
}
