//! Users' own kinds of object.

use std::any::{Any, type_name};
use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use custrata_driver::plumbing::Resource;
use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::{Error, ErrorKind, Refused, Result, Slice, SliceMut, Stream};

use super::Object;
use crate::Storage;
use crate::codec::{Codec, Decoded};
use crate::core::Encoding;
use crate::engine::{Data, Lease};

/// A value that owns device memory, and can be saved as bytes and rebuilt from them.
///
/// `save` and `load` may run on any thread, and may not acquire stored objects. They queue their
/// work on the stream that they are given, and need not wait for it. An error or a panic in either
/// leaves the object where it was.
pub trait Storable: Send + Sync + Sized + 'static {
    /// What `load` needs beside the bytes, such as lengths. It stays in host memory.
    type Layout: Send + Sync + 'static;

    /// The value's present layout. `load` gets the layout as of the last save.
    fn layout(&self) -> Self::Layout;

    /// The number of bytes that `save` fills. Budgets always count the size that the value had when
    /// it was stored. The value may shrink, but while it is larger it cannot be evicted.
    fn size(&self) -> usize;

    /// Writes the value into `bytes`.
    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()>;

    /// Rebuilds it on the stream's device. The stream allocates from the storage's pool.
    fn load(layout: &Self::Layout, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self>;
}

handle! {
    /// A [`Storable`] value that a [`Storage`] keeps in whichever tier has capacity.
    ///
    /// A value may change through `&self`, so every guard counts as a write: it is saved at its
    /// next eviction, and lent on one device at a time. [`freeze`](Object::freeze) lifts both
    /// rules for a value that never changes.
    StoredValue<K: Storable>, ValueGuard, ValueGuardMut
}

guard! {
    /// Lends a [`StoredValue`] on a device.
    ValueGuard, unique: false
}

guard! {
    /// Lends a [`StoredValue`] on a device uniquely.
    ValueGuardMut, unique: true
}

/// The layout and the size of the value, as of its last save.
struct SavedLayout<K: Storable>(Arc<Mutex<(K::Layout, usize)>>);

impl<K: Storable> SavedLayout<K> {
    fn wrap(&self, value: K) -> Arc<dyn Decoded> {
        let (value, saved) = (UnsafeCell::new(value), Self(self.0.clone()));
        Arc::new(ValueCell { value, saved, captured: Mutex::default() })
    }
}

impl<K: Storable> Codec for SavedLayout<K> {
    fn decode(&self, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Arc<dyn Decoded>> {
        let (layout, size) = &*self.0.lock();
        K::load(layout, stream, bytes.slice(..*size)?).map(|value| self.wrap(value))
    }
}

/// A value while it is on a device.
struct ValueCell<K: Storable> {
    value: UnsafeCell<K>,
    saved: SavedLayout<K>,
    /// A part of the value that a graph was found to use.
    captured: Mutex<Weak<Resource>>,
}

// SAFETY: the table grants access to it as a reader-writer lock does.
unsafe impl<K: Storable> Sync for ValueCell<K> {}

impl<K: Storable> Decoded for ValueCell<K> {
    unsafe fn encode(&self, stream: &Stream, mut to: SliceMut<'_, u8>) -> Result<()> {
        // SAFETY: by the caller's promise.
        let value = unsafe { &*self.value.get() };
        let (layout, size, capacity) = (value.layout(), value.size(), to.len());
        if size > capacity {
            let message = format!(
                "a stored `{}` has grown from {capacity} to {size} bytes, and cannot be saved; store \
                 the larger value as a new object",
                type_name::<K>()
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        value.save(stream, to.slice_mut(..size)?)?;
        *self.saved.0.lock() = (layout, size);
        Ok(())
    }

    fn captured(&self) -> Option<Arc<Resource>> {
        self.captured.lock().upgrade()
    }

    fn set_captured(&self, part: &Arc<Resource>) {
        *self.captured.lock() = Arc::downgrade(part);
    }
}

/// The value that a lease on a device lends.
pub(super) fn leased<V: Decoded>(lease: &Lease) -> &V {
    let value = match &lease.data {
        Data::Decoded(value) => (&**value as &dyn Any).downcast_ref(),
        _ => None,
    };
    value.unwrap_or_else(|| unreachable!("a guard has the type of its handle"))
}

impl Storage {
    /// Stores a value that is on this handle's device.
    pub fn adopt_value<K: Storable>(&self, value: K) -> Result<StoredValue<K>, Refused<K>> {
        let size = value.size();
        let saved = SavedLayout(Arc::new(Mutex::new((value.layout(), size))));
        let entry = Object::encoded(size, Encoding::Value, SavedLayout::<K>(saved.0.clone()));
        let prepare = |_: &K| Ok((entry, 0, self.device));
        self.adopt_as(value, prepare, |value| Data::Decoded(saved.wrap(value)))
            .map(StoredValue::new)
    }
}

impl<K: Storable> Deref for ValueGuard<K> {
    type Target = K;

    fn deref(&self) -> &K {
        // SAFETY: no guard has the value uniquely.
        unsafe { &*leased::<ValueCell<K>>(&self.0).value.get() }
    }
}

impl<K: Storable> Deref for ValueGuardMut<K> {
    type Target = K;

    fn deref(&self) -> &K {
        // SAFETY: this is the value's only holder.
        unsafe { &*leased::<ValueCell<K>>(&self.0).value.get() }
    }
}

impl<K: Storable> DerefMut for ValueGuardMut<K> {
    fn deref_mut(&mut self) -> &mut K {
        // SAFETY: this is the value's only holder.
        unsafe { &mut *leased::<ValueCell<K>>(&self.0).value.get() }
    }
}
