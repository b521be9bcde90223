//! What a folder's handles, blobs and writers all share.

use std::path::PathBuf;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{AtomicUsize, Mutex};

use super::catalog::{self, OpenObject};
use super::deleter::Deleter;
use super::error::{DiskError, DiskFull};
use super::names::{OBJECT, key_number};
use super::os::{Os, is_shortage};
use super::pieces::IoThreads;
use super::quota::{Charge, Quota};
use super::session::Session;

/// An open folder. Dropping it finishes its deletions and ends its session.
#[derive(Debug)]
pub(super) struct FolderState {
    /// Absolute.
    pub(super) path: PathBuf,
    pub(super) os: Os,
    pub(super) threads: IoThreads,
    /// Declared before the session, so that it is dropped first.
    pub(super) deleter: Deleter,
    pub(super) session: Arc<Session>,
    pub(super) quota: Quota,
    /// Held while a write waits for quota, so that later writes cannot take what deletions free.
    reserving: Mutex<()>,
    /// Held while a batch of persistent objects has its files open.
    pub(super) persisting: Mutex<()>,
    /// How many descriptors are held for objects that can only be read.
    pub(super) kept_open: AtomicUsize,
}

impl FolderState {
    pub(super) fn new(
        path: PathBuf,
        os: Os,
        session: Session,
        quota: Quota,
        threads: usize,
    ) -> Self {
        let session = Arc::new(session);
        let (threads, deleter) = (IoThreads::new(threads), Deleter::new(&os, &session));
        let (reserving, persisting, kept_open) = Default::default();
        Self { path, os, threads, deleter, session, quota, reserving, persisting, kept_open }
    }

    /// Refuses a forked child, and a process that is exiting.
    pub(super) fn check_process(&self) -> Result<(), DiskError> {
        match &self.session {
            session if session.is_inherited() => Err(DiskError::Forked),
            session if session.has_ended() => Err(DiskError::Exiting),
            _ => Ok(()),
        }
    }

    /// Takes `bytes` of the quota, waiting for pending deletions if that helps.
    pub(super) fn reserve(&self, bytes: u64) -> Result<Arc<Charge>, DiskError> {
        let Self { os, quota, path, deleter, .. } = self;
        deleter.help_if_behind();
        let _reserving = self.reserving.lock();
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
        let was_behind = self.deleter.is_behind();
        match attempt() {
            Err(DiskError::Io(error)) if was_behind && is_shortage(&error) => {
                self.deleter.finish();
                attempt()
            }
            outcome => outcome,
        }
    }

    pub(super) fn key_path(&self, key: &str) -> PathBuf {
        self.path.join(OBJECT.name(key_number(key)))
    }

    pub(super) fn open_key(&self, key: &str) -> Result<Option<OpenObject>, DiskError> {
        match catalog::open(&self.os, &self.path, key_number(key))? {
            // Two keys have the same hash.
            Some(opened) if opened.header.key != key => Err(DiskError::Foreign(self.key_path(key))),
            opened => Ok(opened),
        }
    }

    /// A damaged file may be replaced, but not another user's file or another key's.
    pub(super) fn check_replaceable(&self, key: &str) -> Result<(), DiskError> {
        let path = self.key_path(key);
        let Some(status) = self.os.status(&path)? else { return Ok(()) };
        match self.open_key(key) {
            _ if !status.is_own_file() => Err(DiskError::Foreign(path)),
            Err(cause @ DiskError::Foreign(_)) => Err(cause),
            _ => Ok(()),
        }
    }
}
