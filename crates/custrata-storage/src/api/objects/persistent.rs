//! Buffers that stay on the disk under keys.

use std::sync::Arc;

use custrata_driver::plumbing::bytes_of;
use custrata_driver::{Error, ErrorKind, Pod, Result};

use super::{Object, Stored};
use crate::Storage;
use crate::backing::Backing;
use crate::core::TierId;
use crate::disk::{Blob, Meta, check_key};
use crate::engine::Data;

impl Storage {
    /// Opens the value that was last flushed under `key`, if there is one. It is read from the
    /// disk when it is first acquired.
    ///
    /// Elements of another size are refused, and so are numbers or arrays of one kind as another,
    /// such as `f32` as `i32` or `[f32; 2]` as `f64`. A struct or a `[u8; N]` of the same size, on
    /// either side, reinterprets the bytes.
    pub fn open<T: Pod>(&self, key: &str) -> Result<Option<Stored<T>>> {
        let Some(blob) = self.engine.copier.folder()?.get(key)? else { return Ok(None) };
        let found = blob.meta().cloned().unwrap_or_default();
        let len = blob.len().checked_div(size_of::<T>()).unwrap_or(0);
        let is_whole = bytes_of::<T>(len)? == blob.len();
        let Some(meta) = found.opened_as::<T>().filter(|_| is_whole) else {
            let message = format!(
                "{key:?} holds elements of {} bytes ({:?}), not `{}`; open it as that type",
                found.element_size,
                found.tag,
                Meta::of::<T>().tag
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        self.adopt_blob(key, blob, meta, len).map(Some)
    }

    /// As [`open`](Self::open), whatever the elements, with what the file says of them.
    #[doc(hidden)]
    pub fn open_bytes(&self, key: &str) -> Result<Option<(Stored<u8>, Meta)>> {
        let Some(blob) = self.engine.copier.folder()?.get(key)? else { return Ok(None) };
        let (meta, len) = (blob.meta().cloned().unwrap_or_default(), blob.len());
        Ok(Some((self.adopt_blob(key, blob, meta.clone(), len)?, meta)))
    }

    fn adopt_blob<T: Pod>(
        &self,
        key: &str,
        blob: Blob,
        meta: Meta,
        len: usize,
    ) -> Result<Stored<T>> {
        let prepare = |blob: &Blob| {
            let mut entry = Object::entry(blob.len(), Backing::None);
            entry.recipe.key = Some(Arc::new((key.to_owned(), meta)));
            Ok((entry, len, TierId::DISK))
        };
        Ok(Stored::new(self.adopt_as(blob, prepare, |blob| Data::Disk(Arc::new(blob)))?))
    }
}

impl<T: Pod> Stored<T> {
    /// Makes it persistent under `key`, which is any text, and flushes it there in place of
    /// whatever the key held. [`Storage::open`] finds it, after a restart too.
    pub fn persist(&self, key: &str) -> Result<()> {
        self.persist_as(key, Meta::of::<T>())
    }

    /// As [`persist`](Self::persist), for elements that another language describes.
    #[doc(hidden)]
    pub fn persist_as(&self, key: &str, meta: Meta) -> Result<()> {
        check_key(key)?;
        let key = Arc::new((key.to_owned(), meta));
        self.0.0.engine.lock()?.flush(self.0.0.id, Some(key))
    }

    /// Writes a persistent object under its key unless the key holds it already. The write is
    /// atomic and durable. Neither eviction nor dropping the object changes what the key holds.
    ///
    /// It waits for a unique guard, but as that may be the caller's own, it fails with
    /// [`Busy`](ErrorKind::Busy) after half a second if this thread acquired the guard, and after
    /// 30 seconds if another did.
    pub fn flush(&self) -> Result<()> {
        self.0.0.engine.lock()?.flush(self.0.0.id, None)
    }
}
