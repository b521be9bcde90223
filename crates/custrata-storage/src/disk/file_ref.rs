//! What keeps a file on the disk, and counts it against the quota.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use custrata_driver::plumbing::sync::Ordering;

use super::Folder;
use super::deleter::Deletion;
use super::error::DiskError;
use super::os::{File, Status, descriptor_limit, if_present};
use super::quota::Charge;

/// A file's name in the session's folder, its descriptor, or both while it is written. Dropping it
/// leaves them to the background.
#[derive(Debug)]
pub(super) struct FileRef {
    pub(super) folder: Folder,
    serial: Option<u64>,
    descriptor: Option<File>,
    /// With neither a name nor a descriptor of its own: its key's path, and the file found there.
    under_key: Option<Box<(PathBuf, Status)>>,
    /// Whether it counts among the folder's `kept_open`.
    is_kept_open: bool,
    pub(super) charge: Arc<Charge>,
}

/// Files that are only read keep at most this share of the process's descriptors.
const DESCRIPTOR_DIVISOR: usize = 4;

impl FileRef {
    /// Makes a file of `size` bytes, open for writing.
    pub(super) fn create(folder: &Folder, size: u64, charge: &Arc<Charge>) -> io::Result<Self> {
        let serial = folder.0.session.new_serial();
        // Named first, since a creation that fails may leave a file.
        let mut created = Self::new(folder, Some(serial), None, charge);
        created.descriptor = Some(folder.0.session.create(serial, size)?);
        Ok(created)
    }

    /// Gives the file at `path` another name, if the file system allows it.
    pub(super) fn link(folder: &Folder, path: &Path, charge: &Arc<Charge>) -> Option<Self> {
        if !folder.0.session.is_started() {
            return None;
        }
        let serial = folder.0.session.new_serial();
        folder.0.os.link(path, &folder.0.session.path(serial)).ok()?;
        Some(Self::new(folder, Some(serial), None, charge))
    }

    /// For where a hard link cannot be made.
    pub(super) fn keep_open(folder: &Folder, file: File, charge: &Arc<Charge>) -> Self {
        Self::new(folder, None, Some(file), charge)
    }

    /// For a file that this process can neither link nor replace. A store may have more of those
    /// than the process has descriptors, so the later ones are opened from `path` for each read.
    pub(super) fn keep_or_reopen(
        folder: &Folder,
        file: File,
        (path, status): (PathBuf, Status),
        charge: &Arc<Charge>,
    ) -> Self {
        let most = descriptor_limit() / DESCRIPTOR_DIVISOR;
        let take = |kept| (kept < most).then_some(kept + 1);
        let mut new = Self::new(folder, None, None, charge);
        match folder.0.kept_open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(_) => (new.descriptor, new.is_kept_open) = (Some(file), true),
            Err(_) => new.under_key = Some(Box::new((path, status))),
        }
        new
    }

    fn new(
        folder: &Folder,
        serial: Option<u64>,
        descriptor: Option<File>,
        charge: &Arc<Charge>,
    ) -> Self {
        let (folder, charge) = (folder.clone(), Arc::clone(charge));
        Self { folder, serial, descriptor, under_key: None, is_kept_open: false, charge }
    }

    pub(super) fn path(&self) -> Option<PathBuf> {
        self.serial.map(|serial| self.folder.0.session.path(serial))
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
            let file = if_present(self.folder.0.os.open(path, size))?.ok_or(DiskError::Replaced)?;
            // Should a new file have the old one's inode, its chunks fail the old checksums.
            let is_same = file.status()?.is_same_file(known);
            return if is_same { work(&file) } else { Err(DiskError::Replaced) };
        }
        let path = self.path().ok_or(DiskError::Missing)?;
        work(&if_present(self.folder.0.os.open(&path, size))?.ok_or(DiskError::Missing)?)
    }

    /// `None` if someone has removed the file.
    pub(super) fn status(&self) -> io::Result<Option<Status>> {
        match (self.path(), self.under_key.as_deref()) {
            (Some(path), _) => self.folder.0.os.status(&path),
            (None, Some((path, known))) => {
                Ok(self.folder.0.os.status(path)?.filter(|now| now.changed == known.changed))
            }
            (None, None) => self.descriptor.as_ref().map(File::status).transpose(),
        }
    }

    /// Keeps only the name.
    pub(super) fn close(mut self) -> Self {
        self.descriptor = None;
        self
    }

    /// Moves the file to `path`, which leaves nothing to delete.
    pub(super) fn rename(mut self, path: &Path) -> Result<(), DiskError> {
        self.folder.0.os.rename(&self.path().ok_or(DiskError::Missing)?, path)?;
        (self.serial, self.descriptor) = (None, None);
        Ok(())
    }
}

impl Drop for FileRef {
    fn drop(&mut self) {
        if self.is_kept_open {
            self.folder.0.kept_open.fetch_sub(1, Ordering::Relaxed);
        }
        let (path, descriptor) = (self.path(), self.descriptor.take());
        if (path.is_some() || descriptor.is_some()) && self.folder.check_process().is_ok() {
            let _charge = Arc::clone(&self.charge);
            self.folder.0.deleter.push(Deletion::File { path, descriptor, _charge });
        }
    }
}
