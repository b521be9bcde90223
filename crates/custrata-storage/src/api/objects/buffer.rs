//! Stored buffers of plain elements.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use custrata_driver::plumbing::{Resource, copy_in_parallel};
use custrata_driver::{DeviceBuffer, Pod, Refused, Result, Slice, SliceMut, Stream, View, ViewMut};

use super::{Lend, Object, PinGuard};
use crate::backing::Backing;
use crate::core::BackingKind;
use crate::engine::{Data, Lease};
use crate::{OnHost, Storage};

/// `insert` copies more bytes than this on several threads.
const PARALLEL_COPY: usize = 1 << 20;

handle! {
    /// Elements that a [`Storage`] keeps in whichever tier has room.
    Stored<T: Pod>, DeviceGuard, DeviceGuardMut
}

guard! {
    /// Lends a [`Stored`] buffer on a device: `&guard` is an argument for copies and launches.
    DeviceGuard, unique: false
}

guard! {
    /// Lends a [`Stored`] buffer on a device uniquely: `&mut guard` is an argument that is written.
    DeviceGuardMut, unique: true
}

guard! {
    /// Lends a [`Stored`] buffer as a slice.
    HostGuard, unique: false
}

guard! {
    /// Lends a [`Stored`] buffer as a mutable slice.
    HostGuardMut, unique: true
}

impl Storage {
    fn buffer<T: Pod>(&self, len: usize, backing: BackingKind) -> Result<Stored<T>> {
        self.create(Object::buffer_entry::<T>(len, backing)?, len).map(Stored::new)
    }

    /// Stores a copy of `elements`, in host memory until a device needs it.
    pub fn insert<T: Pod>(&self, elements: &[T]) -> Result<Stored<T>> {
        self.insert_overwriting(elements.len(), |stored| {
            if size_of_val(elements) > PARALLEL_COPY {
                return copy_in_parallel(cast_slice(elements), cast_slice_mut(stored));
            }
            stored.copy_from_slice(elements);
            Ok(())
        })
    }

    /// Stores `len` elements, which `fill` writes in place. They start as zeros.
    pub fn insert_with<T: Pod>(
        &self,
        len: usize,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Stored<T>> {
        self.insert_overwriting(len, |stored| {
            bytemuck::fill_zeroes(stored);
            fill(stored)
        })
    }

    /// As [`insert_with`](Self::insert_with), for a `fill` that writes every element.
    fn insert_overwriting<T: Pod>(
        &self,
        len: usize,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Stored<T>> {
        let stored = self.buffer(len, BackingKind::None)?;
        fill(&mut stored.write_host()?)?;
        Ok(stored)
    }

    /// Stores a device buffer as it is, with no copy and no wait for the work that writes it.
    pub fn adopt<T: Pod>(
        &self,
        buffer: DeviceBuffer<T>,
    ) -> Result<Stored<T>, Refused<DeviceBuffer<T>>> {
        let prepare = |buffer: &DeviceBuffer<T>| {
            let entry = Object::buffer_entry::<T>(buffer.len(), BackingKind::None)?;
            Ok((entry, buffer.len(), self.engine.lock()?.tier_for(buffer.resource())?))
        };
        self.adopt_as(buffer, prepare, |buffer| Data::Device(buffer.into_resource()))
            .map(Stored::new)
    }

    /// Stores `len` zeros, which take no memory until they are acquired.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Stored<T>> {
        self.buffer(len, BackingKind::Zeros)
    }

    /// As [`zeros`](Self::zeros), but eviction discards the elements instead of saving them. They
    /// are then zeros again, and guards say so with [`was_discarded`](DeviceGuard::was_discarded).
    pub fn scratch<T: Pod>(&self, len: usize) -> Result<Stored<T>> {
        self.buffer(len, BackingKind::Scratch)
    }

    /// Stores `len` elements that `load` writes whenever they are needed and no tier has them.
    /// They start as zeros. Eviction drops them, unless they were acquired for writing.
    ///
    /// `load` may run on any thread, and may not acquire stored objects. Its error, or its panic,
    /// becomes the error of the acquire.
    pub fn lazy<T: Pod>(
        &self,
        len: usize,
        load: impl Fn(&mut [T]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Stored<T>> {
        let load = move |bytes: &mut [u8]| match bytes {
            [] => Ok(()),
            bytes => load(cast_slice_mut(bytes)),
        };
        let mut entry = Object::buffer_entry::<T>(len, BackingKind::Loader)?;
        entry.extras_mut().attributes.backing = Backing::Loader(Arc::new(load));
        self.create(entry, len).map(Stored::new)
    }
}

impl<T: Pod> Stored<T> {
    /// The same object. Its bytes are whole elements of `U`, and neither type is empty.
    #[cfg(any(feature = "npy", feature = "safetensors"))]
    pub(crate) fn cast<U: Pod>(&self) -> Stored<U> {
        Stored::new(self.0.clone())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        elements::<T>(self.0.0.len)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Acquires it for reading on the host. It waits for a unique holder, and for the GPU work
    /// that writes it.
    pub fn read_host(&self) -> Result<HostGuard<T>> {
        self.0.acquire(None)
    }

    /// Acquires it for writing on the host. It waits for every other holder.
    pub fn write_host(&self) -> Result<HostGuardMut<T>> {
        self.0.acquire(None)
    }
}

impl<T> super::Sealed<OnHost> for Stored<T> {}

impl<T: Pod> Lend<OnHost> for Stored<T> {
    type Guard = HostGuard<T>;
    type GuardMut = HostGuardMut<T>;
}

/// The elements in a handle's `len`.
#[inline]
fn elements<T>(len: usize) -> usize {
    len / size_of::<T>().max(1)
}

#[inline]
fn device_memory(lease: &Lease) -> &Arc<Resource> {
    match &lease.data {
        Data::Device(resource) => resource,
        _ => unreachable!("a buffer was leased on a device"),
    }
}

macro_rules! buffer_guards {
    ($($guard:ident)*) => {$(
        impl<T> $guard<T> {
            /// Whether this is a [scratch](Storage::scratch) object whose elements were discarded,
            /// and have not been acquired for writing since.
            pub fn was_discarded(&self) -> bool {
                self.0.was_discarded
            }
        }
    )*};
}

macro_rules! device_guards {
    ($($guard:ident)*) => {$(
        impl<T: Pod> $guard<T> {
            custrata_driver::view_methods!(T);

            /// Keeps this copy on the device after the guard is dropped, as [`Object::pin`] does,
            /// but with no second acquire.
            pub fn pin(&self) -> Result<PinGuard> {
                Object::pin_leased(&self.0)
            }
        }

        impl<T: Pod> View for $guard<T> {
            type Element = T;

            #[inline]
            fn as_slice(&self) -> Slice<'_, T> {
                // SAFETY: the replica holds the elements, and only a unique guard, through `&mut`,
                // could write them.
                unsafe { Slice::from_resource(device_memory(&self.0), 0, elements::<T>(self.0.len())) }
            }
        }
    )*};
}

macro_rules! host_guards {
    ($($guard:ident)*) => {$(
        impl<T: Pod> Deref for $guard<T> {
            type Target = [T];

            #[inline]
            fn deref(&self) -> &[T] {
                // SAFETY: the elements are initialised and aligned, the GPU's writes are done, and
                // only a unique guard, through `&mut`, could write them.
                unsafe { &*self.0.data.on_host(elements::<T>(self.0.len())) }
            }
        }
    )*};
}

buffer_guards!(DeviceGuard DeviceGuardMut HostGuard HostGuardMut);
device_guards!(DeviceGuard DeviceGuardMut);
host_guards!(HostGuard HostGuardMut);

impl<T: Pod> DeviceGuardMut<T> {
    custrata_driver::view_mut_methods!(T);
}

impl<T: Pod> ViewMut for DeviceGuardMut<T> {
    #[inline]
    fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        // SAFETY: the replica holds the elements, and this is its only holder.
        unsafe { SliceMut::from_resource(device_memory(&self.0), 0, elements::<T>(self.0.len())) }
    }
}

impl<T: Pod> DerefMut for HostGuardMut<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the elements are initialised and aligned, all GPU work on them is done, and
        // this is their only holder.
        unsafe { &mut *self.0.data.on_host(elements::<T>(self.0.len())) }
    }
}
