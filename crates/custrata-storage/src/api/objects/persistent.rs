//! Buffers that stay on the disk under keys.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use custrata_driver::plumbing::{Promise, bytes_of};
use custrata_driver::{Completion, Error, ErrorKind, Pod, Result};

use super::{Object, Stored};
use crate::core::{BackingKind, Id, TierId};
use crate::disk::{Blob, check_key};
use crate::engine::{Caller, Data, Key};
use crate::{Storage, TypeTag};

/// An object's bytes, and the type that its file gives them.
type TaggedBytes = (Stored<u8>, TypeTag);

fn tagged<'a, K, T: Pod>(
    entries: impl IntoIterator<Item = (K, &'a Stored<T>)>,
) -> impl Iterator<Item = (K, &'a Stored<T>, TypeTag)> {
    entries.into_iter().map(|(key, stored)| (key, stored, TypeTag::of::<T>()))
}

impl Storage {
    /// Opens the value that was last flushed under `key`, if there is one. It is read from the
    /// disk when it is first acquired.
    ///
    /// Elements of another size are refused, and so are numbers or arrays of one kind as another,
    /// such as `f32` as `i32` or `[f32; 2]` as `f64`. A struct or a `[u8; N]` of the same size, on
    /// either side, reinterprets the bytes.
    ///
    /// Each call makes a new object. Two of one key share its file and nothing else: each has its
    /// own copies in memory and its own lock, and sees none of the other's writes. To share those,
    /// clone the handle.
    pub fn open<T: Pod>(&self, key: &str) -> Result<Option<Stored<T>>> {
        self.engine.copier.folder()?.get(key)?.map(|blob| self.adopt_typed(key, blob)).transpose()
    }

    /// As [`open`](Self::open) for each key, in order, reading many headers at once. It fails if
    /// any would.
    pub fn open_all<T: Pod>(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Option<Stored<T>>>> {
        self.adopt_all(&Vec::from_iter(keys), Self::adopt_typed)
    }

    fn adopt_all<R>(
        &self,
        keys: &[impl AsRef<str>],
        adopt: impl Fn(&Self, &str, Blob) -> Result<R>,
    ) -> Result<Vec<Option<R>>> {
        let blobs = self.engine.copier.folder()?.get_all(keys.iter().map(AsRef::as_ref).collect());
        let adopt = |(key, blob): (&str, Result<Option<Blob>>)| {
            blob?.map(|blob| adopt(self, key, blob)).transpose()
        };
        keys.iter().map(AsRef::as_ref).zip(blobs).map(adopt).collect()
    }

    /// As [`open_all`](Self::open_all), on a background thread.
    #[must_use = "the objects are dropped unless they are awaited"]
    pub fn open_all_async<T: Pod>(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Completion<Vec<Option<Stored<T>>>> {
        let keys = Vec::from_iter(keys.into_iter().map(|key| key.as_ref().to_owned()));
        self.in_background(move |storage| storage.open_all(keys))
    }

    /// As [`keys`](Self::keys), with an error for each file that is left out: a file that is
    /// damaged, that this user may not read, or that any other user could have put there.
    pub fn keys_and_errors(&self) -> Result<(Vec<String>, Vec<Error>)> {
        self.engine.copier.folder()?.keys_and_errors()
    }

    /// As [`Stored::persist`] for each key and object. Small objects are written and synced
    /// together, which is several times faster than a call each.
    ///
    /// Each key changes atomically, but not all at once: after an error or a crash, some may hold
    /// their new values and the rest their old ones. A key or an object that is named twice is
    /// refused, and nothing is written.
    pub fn persist_all<'a, T: Pod>(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, &'a Stored<T>)>,
    ) -> Result<()> {
        self.persist_tagged(tagged(entries))
    }

    /// As [`persist_all`](Self::persist_all), for bytes whose type is known only at run time. Each
    /// object must hold whole elements of its [`TypeTag`].
    pub fn persist_all_bytes<'a>(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, &'a Stored<u8>, TypeTag)>,
    ) -> Result<()> {
        self.persist_tagged(entries)
    }

    fn persist_tagged<'a, T: Pod>(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, &'a Stored<T>, TypeTag)>,
    ) -> Result<()> {
        let (keys, _objects) = self.check_entries(entries)?;
        self.engine.lock()?.persist(keys, Caller::current())
    }

    /// As [`persist_all`](Self::persist_all), on a background thread. It starts at once, and
    /// writes each object as it is at some moment before it completes.
    ///
    /// # Cancel safety
    /// Dropping the completion cancels nothing, and loses any error.
    #[must_use = "the keys are durable only once this has completed"]
    pub fn persist_all_async<'a, T: Pod>(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, &'a Stored<T>)>,
    ) -> Completion<()> {
        Completion::started_by(|| {
            let ((keys, objects), caller) =
                (self.check_entries(tagged(entries))?, Caller::current());
            Ok(self.in_background(move |storage| {
                let _objects = objects;
                storage.engine.lock()?.persist(keys, caller)
            }))
        })
    }

    /// Checks the entries. Returns each object's key, and handles that keep the objects' ids valid.
    fn check_entries<'a, T: Pod>(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, &'a Stored<T>, TypeTag)>,
    ) -> Result<(BTreeMap<Id, Key>, Vec<Object>)> {
        let (mut keys, mut objects) = (BTreeMap::new(), Vec::new());
        let entries = Vec::from_iter(entries);
        let mut seen = HashSet::with_capacity(entries.len());
        for (key, stored, tag) in &entries {
            let (key, object) = (key.as_ref(), &stored.0);
            check_key(key)?;
            let flaw = if !Arc::ptr_eq(&object.0.engine, &self.engine) {
                "belongs to another storage; persist it there"
            } else if !(stored.len() * size_of::<T>()).is_multiple_of(tag.element_size as usize) {
                "does not hold whole elements; correct its tag's `element_size`"
            } else if !seen.insert(key) {
                "has the key of an earlier one; name each key once"
            } else if keys.insert(object.0.id, Arc::new((key.to_owned(), tag.clone()))).is_some() {
                "is named twice, and can have only one key; name it once"
            } else {
                objects.push(object.clone());
                continue;
            };
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the object for {key:?} {flaw}"),
            ));
        }
        Ok((keys, objects))
    }

    fn in_background<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Self) -> Result<R> + Send + 'static,
    ) -> Completion<R> {
        Completion::started_by(|| {
            let ((promise, completion), storage) = (Promise::new(), self.clone());
            self.engine.callers.spawn(move || {
                let outcome = call(&storage);
                // Dropped before the caller is woken, so that dropping its handle closes the
                // folder.
                drop(storage);
                promise.settle(outcome);
            })?;
            Ok(completion)
        })
    }

    fn adopt_typed<T: Pod>(&self, key: &str, blob: Blob) -> Result<Stored<T>> {
        let found = blob.tag().cloned().unwrap_or_default();
        let len = blob.len().checked_div(size_of::<T>()).unwrap_or(0);
        let is_whole = bytes_of::<T>(len)? == blob.len();
        let Some(tag) = found.opened_as::<T>().filter(|_| is_whole) else {
            let message = format!(
                "{key:?} holds elements of {} bytes ({:?}), not `{}`; open it as that type",
                found.element_size,
                found.name,
                TypeTag::of::<T>().name
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        self.adopt_blob(key, blob, tag, len)
    }

    /// As [`open`](Self::open), whatever the elements are: gives their bytes, and their
    /// [`TypeTag`].
    pub fn open_bytes(&self, key: &str) -> Result<Option<TaggedBytes>> {
        self.engine.copier.folder()?.get(key)?.map(|blob| self.adopt_bytes(key, blob)).transpose()
    }

    /// As [`open_bytes`](Self::open_bytes) for each key, in order, reading many headers at once.
    pub fn open_all_bytes(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Option<TaggedBytes>>> {
        self.adopt_all(&Vec::from_iter(keys), Self::adopt_bytes)
    }

    fn adopt_bytes(&self, key: &str, blob: Blob) -> Result<TaggedBytes> {
        let (tag, len) = (blob.tag().cloned().unwrap_or_default(), blob.len());
        Ok((self.adopt_blob(key, blob, tag.clone(), len)?, tag))
    }

    fn adopt_blob<T: Pod>(
        &self,
        key: &str,
        blob: Blob,
        tag: TypeTag,
        len: usize,
    ) -> Result<Stored<T>> {
        let prepare = |blob: &Blob| {
            let mut entry = Object::entry(blob.len(), BackingKind::None);
            entry.element_type = tag.element_type();
            entry.extras_mut().attributes.key = Some(Arc::new((key.to_owned(), tag)));
            Ok((entry, len, TierId::DISK))
        };
        Ok(Stored::new(self.adopt_as(blob, prepare, |blob| Data::Disk(Arc::new(blob)))?))
    }
}

impl<T: Pod> Stored<T> {
    /// Makes it persistent under `key`, which is any text, and flushes it there in place of
    /// whatever the key held. [`Storage::open`] finds it, after a restart too.
    pub fn persist(&self, key: &str) -> Result<()> {
        check_key(key)?;
        let keys = BTreeMap::from([(self.0.0.id, Arc::new((key.to_owned(), TypeTag::of::<T>())))]);
        self.0.0.engine.lock()?.persist(keys, Caller::current())
    }

    /// Writes a persistent object under its key unless the key holds it already. The write is
    /// atomic and durable. Neither eviction nor dropping the object changes what the key holds.
    ///
    /// It waits for a unique guard, but as that may be the caller's own, it fails with
    /// [`Busy`](ErrorKind::Busy) after half a second if this thread acquired the guard, and after
    /// 30 seconds if another did.
    pub fn flush(&self) -> Result<()> {
        self.0.0.engine.lock()?.flush(self.0.0.id)
    }
}
