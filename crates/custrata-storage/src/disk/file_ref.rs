//! A reference that keeps a file on the disk, and counts it against the quota.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use custrata_driver::plumbing::sync::Ordering;

use super::deleter::Deletion;
use super::error::DiskError;
use super::os::{File, Status, if_present};
use super::quota::Charge;
use super::state::FolderState;
use crate::limits::descriptor_limit;

/// Keeps a file by a name in the session's folder, by a descriptor, or by both while it is written.
/// Once the reference is dropped, a background thread removes the name and closes the descriptor.
#[derive(Debug)]
pub(super) struct FileRef {
    pub(super) folder: Arc<FolderState>,
    /// The number of its name in the session's folder.
    serial: Option<u64>,
    descriptor: Option<File>,
    /// For a reference with neither name nor descriptor: the key's path, and the file found there.
    under_key: Option<Box<(PathBuf, Status)>>,
    /// Whether the descriptor counts in the folder's `kept_open`.
    is_kept_open: bool,
    pub(super) charge: Arc<Charge>,
}

/// Files that are only read keep at most the process's limit on descriptors divided by this.
const DESCRIPTOR_DIVISOR: usize = 4;

impl FileRef {
    /// Makes a file of `size` bytes, open for writing.
    pub(super) fn create(
        folder: &Arc<FolderState>,
        size: u64,
        charge: &Arc<Charge>,
    ) -> io::Result<Self> {
        let serial = folder.session.new_serial();
        // The reference comes first, to delete any file that a failed creation leaves.
        let mut created = Self::new(folder, Some(serial), None, charge);
        created.descriptor = Some(folder.session.create(serial, size)?);
        Ok(created)
    }

    /// Gives the file at `path` another name, if the file system allows it.
    pub(super) fn link(
        folder: &Arc<FolderState>,
        path: &Path,
        charge: &Arc<Charge>,
    ) -> Option<Self> {
        if !folder.session.is_started() {
            return None;
        }
        let serial = folder.session.new_serial();
        folder.os.link(path, &folder.session.path(serial)).ok()?;
        Some(Self::new(folder, Some(serial), None, charge))
    }

    /// Keeps the file by its descriptor, where a hard link cannot be made.
    pub(super) fn keep_open(folder: &Arc<FolderState>, file: File, charge: &Arc<Charge>) -> Self {
        Self::new(folder, None, Some(file), charge)
    }

    /// For a file that this process can neither link nor replace. A store may have more of those
    /// than the process has descriptors, so the later ones are opened from `path` for each read.
    pub(super) fn keep_or_reopen(
        folder: &Arc<FolderState>,
        file: File,
        (path, status): (PathBuf, Status),
        charge: &Arc<Charge>,
    ) -> Self {
        let most = descriptor_limit() / DESCRIPTOR_DIVISOR;
        let take = |kept| (kept < most).then_some(kept + 1);
        let mut new = Self::new(folder, None, None, charge);
        match folder.kept_open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(_) => (new.descriptor, new.is_kept_open) = (Some(file), true),
            Err(_) => new.under_key = Some(Box::new((path, status))),
        }
        new
    }

    fn new(
        folder: &Arc<FolderState>,
        serial: Option<u64>,
        descriptor: Option<File>,
        charge: &Arc<Charge>,
    ) -> Self {
        let (folder, charge) = (folder.clone(), Arc::clone(charge));
        Self { folder, serial, descriptor, under_key: None, is_kept_open: false, charge }
    }

    pub(super) fn path(&self) -> Option<PathBuf> {
        self.serial.map(|serial| self.folder.session.path(serial))
    }

    /// Calls `work` with the file, which is opened to read about `size` bytes unless it is open.
    pub(super) fn with_file<T>(
        &self,
        size: u64,
        work: impl FnOnce(&File) -> Result<T, DiskError>,
    ) -> Result<T, DiskError> {
        if let Some(file) = &self.descriptor {
            return work(file);
        }
        if let Some((path, known)) = self.under_key.as_deref() {
            let file = if_present(self.folder.os.open(path, size))?.ok_or(DiskError::Replaced)?;
            // A new file may reuse the inode number, but its chunks then fail the old checksums.
            let is_same = file.status()?.is_same_file(known);
            return if is_same { work(&file) } else { Err(DiskError::Replaced) };
        }
        let path = self.path().ok_or(DiskError::Missing)?;
        work(&if_present(self.folder.os.open(&path, size))?.ok_or(DiskError::Missing)?)
    }

    /// `None` if someone has removed the file.
    pub(super) fn status(&self) -> io::Result<Option<Status>> {
        match (self.path(), self.under_key.as_deref()) {
            (Some(path), _) => self.folder.os.status(&path),
            (None, Some((path, known))) => {
                Ok(self.folder.os.status(path)?.filter(|now| now.changed == known.changed))
            }
            (None, None) => self.descriptor.as_ref().map(File::status).transpose(),
        }
    }

    /// Closes the descriptor, and keeps the name.
    pub(super) fn close(mut self) -> Self {
        self.descriptor = None;
        self
    }

    /// Moves the file to `path`, which leaves nothing to delete.
    pub(super) fn rename(mut self, path: &Path) -> Result<(), DiskError> {
        self.folder.os.rename(&self.path().ok_or(DiskError::Missing)?, path)?;
        (self.serial, self.descriptor) = (None, None);
        Ok(())
    }
}

impl Drop for FileRef {
    fn drop(&mut self) {
        if self.is_kept_open {
            self.folder.kept_open.fetch_sub(1, Ordering::Relaxed);
        }
        let (path, descriptor) = (self.path(), self.descriptor.take());
        if (path.is_some() || descriptor.is_some()) && self.folder.check_process().is_ok() {
            let _charge = Arc::clone(&self.charge);
            self.folder.deleter.push(Deletion::File { path, descriptor, _charge });
        }
    }
}
