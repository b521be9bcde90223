//! Buffers whose elements are in a user's file.

use std::path::Path;
use std::sync::Arc;

use custrata_driver::plumbing::bytes_of;
use custrata_driver::sys::setting;
use custrata_driver::{ErrorKind, Pod, Result};

use super::{Object, Stored};
use crate::Storage;
use crate::backing::{Backing, FileRange, UserFile};
use crate::core::BackingKind;

/// A file whose ranges can be stored objects, from [`Storage::open_file`].
#[derive(Clone, Debug)]
pub struct DataFile {
    storage: Storage,
    pub(crate) file: Arc<UserFile>,
}

impl Storage {
    /// Opens a file, to make objects of its [ranges](DataFile::range). It is never written.
    ///
    /// If the file is renamed, replaced by a rename, or deleted, the objects keep their values. If
    /// it is cut short or written in place, each acquire that has to read it fails with
    /// [`Corrupt`](ErrorKind::Corrupt), even if its size and modification time are as before.
    ///
    /// Writes through a memory map are noticed too; for that, this call first flushes a file that
    /// is open for writing. There are two exceptions. A map from before this call can go unnoticed
    /// on tmpfs, or where the kernel grants no lease on the file, as for another user's. So can a
    /// map whose writer puts the modification time back.
    ///
    /// Open files keep up to half of the descriptors that the process may have. Further files are
    /// opened for each read, so renaming or deleting one of those is an error too.
    pub fn open_file(&self, path: impl AsRef<Path>) -> Result<DataFile> {
        let file = Arc::new(UserFile::open(&setting::path(path)?)?);
        Ok(DataFile { storage: self.clone(), file })
    }
}

impl DataFile {
    /// The file's size when it was opened.
    pub fn bytes(&self) -> u64 {
        self.file.len()
    }

    /// Stores the `len` elements that start at byte `offset`, which needs no alignment.
    ///
    /// The object takes no memory until it is acquired, and eviction drops it. If it has to be read
    /// for a device a second time, it is also cached in free host memory. Once it is acquired for
    /// writing, it is an ordinary object.
    pub fn range<T: Pod>(&self, offset: u64, len: usize) -> Result<Stored<T>> {
        let bytes = bytes_of::<T>(len)?;
        if offset.checked_add(bytes as u64).is_none_or(|end| end > self.bytes()) {
            let flaw =
                format!("has {} bytes, too few for {bytes} from byte {offset}", self.bytes());
            return Err(self.file.error(ErrorKind::OutOfBounds, flaw));
        }
        let mut entry = Object::buffer_entry::<T>(len, BackingKind::File)?;
        let range = FileRange { file: self.file.clone(), offset };
        entry.extras_mut().attributes.backing = Backing::File(range);
        self.storage.create(entry, len).map(Stored::new)
    }
}
