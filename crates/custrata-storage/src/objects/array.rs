//! Stored CUDA arrays.

use std::sync::Arc;

use custrata_driver::plumbing::{RawArray, Resource};
use custrata_driver::{
    Array, ArrayMut, ArrayRef, ArrayView, ArrayViewMut, Refused, Result, Slice, SliceMut, Stream,
    Texel,
};

use super::Object;
use super::value::leased;
use crate::Storage;
use crate::manager::Entry;
use crate::transfer::{Data, Origin, Value};

handle! {
    /// A CUDA array that a [`Storage`] keeps in whichever tier has room. It counts at its padded
    /// size on a device, and at its packed size below.
    StoredArray<T: Texel>, ArrayGuard, ArrayGuardMut
}

guard! {
    /// Lends a [`StoredArray`] on a device.
    ArrayGuard, unique: false
}

guard! {
    /// Lends a [`StoredArray`] on a device uniquely.
    ArrayGuardMut, unique: true
}

impl Value for RawArray {
    unsafe fn save(&self, stream: &Stream, to: SliceMut<'_, u8>) -> Result<()> {
        stream.copy_from_raw_array(self, to)
    }

    fn resource(&self) -> Option<&Arc<Resource>> {
        Some(RawArray::resource(self))
    }
}

impl Storage {
    /// Stores an array as it is, with no copy and no wait for the work that writes it.
    pub fn adopt_array<T: Texel>(
        &self,
        array: Array<T>,
    ) -> Result<StoredArray<T>, Refused<Array<T>>> {
        let prepare = |array: &Array<T>| {
            let descriptor = custrata_driver::plumbing::ArrayDescriptor::new::<T>(array.shape());
            let load = move |stream: &Stream, bytes: Slice<u8>| {
                let array = RawArray::new(stream.context(), descriptor)?;
                // SAFETY: the array is new.
                unsafe { stream.copy_to_raw_array(bytes, &array) }?;
                Ok(Data::Value(Arc::new(array)))
            };
            let (packed, padded) =
                (descriptor.packed_bytes(), descriptor.padded_bytes(array.context())?);
            let entry = Entry::new(packed, padded, Origin::Value(Arc::new(load)));
            Ok((entry, 0, self.manager.lock()?.level_for(array.as_array().raw().resource())?))
        };
        let into_data = |array: Array<T>| Data::Value(Arc::new(array.into_raw()));
        self.adopt_as(array, prepare, into_data).map(StoredArray::new)
    }
}

macro_rules! array_guards {
    ($($guard:ident)*) => {$(
        impl<T: Texel> $guard<T> {
            custrata_driver::array_methods!(T, '_);
        }

        impl<T: Texel> ArrayView for $guard<T> {
            type Texel = T;

            fn as_array(&self) -> ArrayRef<'_, T> {
                // SAFETY: the array has these texels, and only a unique guard, through `&mut`,
                // could write them.
                unsafe { ArrayRef::from_raw(leased(&self.0)) }
            }
        }
    )*};
}

array_guards!(ArrayGuard ArrayGuardMut);

impl<T: Texel> ArrayGuardMut<T> {
    custrata_driver::array_mut_methods!(T, '_);
}

impl<T: Texel> ArrayViewMut for ArrayGuardMut<T> {
    fn as_array_mut(&mut self) -> ArrayMut<'_, T> {
        // SAFETY: the array has these texels, and this is its only holder.
        unsafe { ArrayMut::from_raw(leased(&self.0)) }
    }
}
