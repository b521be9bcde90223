//! Users' own kinds of object.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use custrata_driver::plumbing::Resource;
use custrata_driver::{Result, Slice, SliceMut, Stream};

use super::Object;
use crate::manager::Lease;
use crate::transfer::{Data, Origin, Value};
use crate::{Rejected, Storage};

/// A value that owns device memory, and can be put away as bytes and rebuilt from them.
///
/// `save` and `load` may run on any thread, and may not acquire stored objects. They queue their
/// work on the stream that they are given, and need not wait for it. An error or a panic in either
/// leaves the object where it was.
pub trait Storable: Send + Sync + Sized + 'static {
    /// What `load` needs beside the bytes, such as lengths. It stays in host memory.
    type Layout: Send + Sync + 'static;

    /// The layout. Like the size it is asked for once, when the value is stored, and holds for as
    /// long as it is.
    fn layout(&self) -> Self::Layout;

    /// The bytes that it takes of a budget, and that `save` fills.
    fn size(&self) -> usize;

    /// Writes the value into `bytes`.
    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()>;

    /// Rebuilds it on the stream's device. The stream allocates from the storage's pool.
    fn load(layout: &Self::Layout, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self>;
}

handle! {
    /// A [`Storable`] value that a [`Storage`] keeps in whichever tier has room.
    ///
    /// The storage cannot see which of its buffers a graph has captured, so
    /// [pin](Object::pin) it while the graph lives.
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

struct Cell<K>(UnsafeCell<K>);

// SAFETY: the manager grants access to it as a reader-writer lock does.
unsafe impl<K: Send + Sync> Sync for Cell<K> {}

impl<K: Storable> Value for Cell<K> {
    unsafe fn save(&self, stream: &Stream, to: SliceMut<'_, u8>) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { &*self.0.get() }.save(stream, to)
    }

    fn resource(&self) -> Option<&Arc<Resource>> {
        None
    }
}

fn into_data<K: Storable>(value: K) -> Data {
    Data::Value(Arc::new(Cell(UnsafeCell::new(value))))
}

/// The value that a lease on a device lends.
pub(super) fn leased<V: Value>(lease: &Lease) -> &V {
    let value = match &lease.data {
        Data::Value(value) => (&**value as &dyn Any).downcast_ref(),
        _ => None,
    };
    value.unwrap_or_else(|| unreachable!("a guard has the type of its handle"))
}

impl Storage {
    /// Stores a value that is on this handle's device.
    pub fn adopt_value<K: Storable>(&self, value: K) -> Result<StoredValue<K>, Rejected<K>> {
        let prepare = |value: &K| {
            let layout = value.layout();
            let load =
                move |to: &Stream, bytes: Slice<u8>| K::load(&layout, to, bytes).map(into_data);
            Ok((Object::entry(value.size(), Origin::Value(Arc::new(load))), 0, self.device))
        };
        self.adopt_as(value, prepare, into_data).map(StoredValue::new)
    }
}

impl<K: Storable> Deref for ValueGuard<K> {
    type Target = K;

    fn deref(&self) -> &K {
        // SAFETY: no guard has the value uniquely.
        unsafe { &*leased::<Cell<K>>(&self.0).0.get() }
    }
}

impl<K: Storable> Deref for ValueGuardMut<K> {
    type Target = K;

    fn deref(&self) -> &K {
        // SAFETY: this is the value's only holder.
        unsafe { &*leased::<Cell<K>>(&self.0).0.get() }
    }
}

impl<K: Storable> DerefMut for ValueGuardMut<K> {
    fn deref_mut(&mut self) -> &mut K {
        // SAFETY: this is the value's only holder.
        unsafe { &mut *leased::<Cell<K>>(&self.0).0.get() }
    }
}
