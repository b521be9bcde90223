//! Handles to stored objects, and their guards.

/// Declares a typed handle, with the ways to acquire it on a device.
macro_rules! handle {
    ($(#[$docs:meta])* $name:ident<$kind:ident: $bound:path>, $guard:ident, $guard_mut:ident) => {
        $(#[$docs])*
        ///
        /// Clones are the same object, which goes with its last handle and guard. It has all the
        /// methods of [`Object`].
        pub struct $name<$kind>(pub(super) Object, ::std::marker::PhantomData<fn($kind) -> $kind>);

        impl<$kind: $bound> $name<$kind> {
            pub(super) fn new(object: Object) -> Self {
                Self(object, ::std::marker::PhantomData)
            }

            /// Acquires it for reading on the stream's device. It waits for a unique holder, but
            /// not for an upload from pinned memory: work that uses the guard follows that.
            ///
            /// If only other guards could make room, it fails at once. For other kinds of waiting
            /// see [`Storage::acquire`].
            #[inline]
            pub fn read(&self, stream: &Stream) -> Result<$guard<$kind>> {
                self.0.acquire(Some(stream))
            }

            /// As [`read`](Self::read), for writing. It waits for every other holder.
            #[inline]
            pub fn write(&self, stream: &Stream) -> Result<$guard_mut<$kind>> {
                self.0.acquire(Some(stream))
            }

            /// Names it in a [`WorkingSet`](crate::WorkingSet), for reading.
            pub fn shared(&self) -> $crate::Shared<Self> {
                $crate::Shared(self.clone())
            }

            /// Names it in a [`WorkingSet`](crate::WorkingSet), for writing.
            pub fn unique(&self) -> $crate::Unique<Self> {
                $crate::Unique(self.clone(), false)
            }
        }

        impl<$kind: $bound> $crate::Lend<$crate::OnDevice> for $name<$kind> {
            type Guard = $guard<$kind>;
            type GuardMut = $guard_mut<$kind>;
        }

        impl<$kind> $crate::api::objects::Sealed<$crate::OnDevice> for $name<$kind> {}

        impl<$kind> Clone for $name<$kind> {
            fn clone(&self) -> Self {
                Self(self.0.clone(), self.1)
            }
        }

        impl<$kind> ::std::ops::Deref for $name<$kind> {
            type Target = Object;

            #[inline]
            fn deref(&self) -> &Object {
                &self.0
            }
        }

        impl<$kind> ::std::fmt::Debug for $name<$kind> {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                write!(f, "{}({:?})", stringify!($name), self.0)
            }
        }
    };
}

/// Declares a guard.
macro_rules! guard {
    ($(#[$docs:meta])* $name:ident, unique: $is_unique:literal) => {
        $(#[$docs])*
        ///
        /// The object stays where it is while the guard lives. Dropping the guard never waits for
        /// the GPU.
        pub struct $name<T>($crate::engine::Lease, ::std::marker::PhantomData<(T, fn(T))>);

        impl<T: 'static> $crate::api::objects::Guard for $name<T> {
            const IS_UNIQUE: bool = $is_unique;

            #[inline]
            fn new(lease: $crate::engine::Lease) -> Self {
                Self(lease, ::std::marker::PhantomData)
            }
        }

        impl<T> ::std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                write!(f, "{}({:?})", stringify!($name), self.0)
            }
        }
    };
}

mod access;
mod array;
mod buffer;
mod file;
mod object;
mod persistent;
mod value;

use std::ops::Deref;

pub use self::access::{OnDevice, OnHost, Shared, Unique};
pub use self::array::{ArrayGuard, ArrayGuardMut, StoredArray};
pub use self::buffer::{DeviceGuard, DeviceGuardMut, HostGuard, HostGuardMut, Stored};
pub use self::file::DataFile;
pub use self::object::{Object, PinGuard};
pub use self::value::{Storable, StoredValue, ValueGuard, ValueGuardMut};
use crate::engine::Lease;

/// It takes the place, or another crate could implement a sealed trait for a place of its own.
pub trait Sealed<Place = ()> {}

/// Made from a lease on an object of its own type, and at its own place.
pub trait Guard: Sized + 'static {
    const IS_UNIQUE: bool;

    fn new(lease: Lease) -> Self;

    fn next(leases: &mut dyn Iterator<Item = Lease>) -> Self {
        Self::new(leases.next().unwrap_or_else(|| unreachable!("each request has a lease")))
    }
}

/// A handle that can be acquired [`OnDevice`](crate::OnDevice) or [`OnHost`](crate::OnHost). The
/// trait is sealed:
///
/// ```compile_fail,E0277
/// # use custrata_storage::{HostGuard, Lend, Stored};
/// struct Elsewhere;
/// impl Lend<Elsewhere> for Stored<u8> {
///     type Guard = HostGuard<u8>;
///     type GuardMut = HostGuard<u8>;
/// }
/// ```
pub trait Lend<Place>: Sealed<Place> + Deref<Target = Object> + Send + Sync {
    /// What a reader gets.
    type Guard: Guard;
    /// What a writer gets.
    type GuardMut: Guard;
}
