//! Stored CUDA arrays.

use std::sync::Arc;

use custrata_driver::plumbing::{ArrayDescriptor, RawArray, Resource};
use custrata_driver::{
    Array, ArrayMut, ArrayRef, ArrayView, ArrayViewMut, Error, ErrorKind, Refused, Result, Slice,
    SliceMut, Stream, Texel,
};

use super::Object;
use super::value::leased;
use crate::Storage;
use crate::codec::{Codec, Decoded};
use crate::core::Encoding;
use crate::engine::Data;

handle! {
    /// A CUDA array that a [`Storage`] keeps in whichever tier has room. It counts at its padded
    /// size on a device, and without the padding in lower tiers.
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

impl Decoded for RawArray {
    unsafe fn encode(&self, stream: &Stream, to: SliceMut<'_, u8>) -> Result<()> {
        stream.copy_from_raw_array(self, to)
    }

    fn resource(&self) -> Option<&Arc<Resource>> {
        Some(RawArray::resource(self))
    }
}

impl Codec for ArrayDescriptor {
    fn decode(&self, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Arc<dyn Decoded>> {
        let array = RawArray::new(stream.context(), *self)?;
        // SAFETY: the array is new.
        unsafe { stream.copy_to_raw_array(bytes, &array) }?;
        Ok(Arc::new(array))
    }
}

impl Storage {
    /// Stores an array as it is, with no copy and no wait for the work that writes it.
    ///
    /// An array that a texture or a surface still refers to is refused, as they would not follow
    /// the array when it moves. Make them from its guards instead.
    pub fn adopt_array<T: Texel>(
        &self,
        array: Array<T>,
    ) -> Result<StoredArray<T>, Refused<Array<T>>> {
        let prepare = |array: &Array<T>| {
            let raw = array.as_array().raw();
            if raw.has_objects() {
                let message = "a texture or a surface still refers to the array; drop it, and make \
                               it again from a guard";
                return Err(Error::new(ErrorKind::Busy, message));
            }
            let descriptor = ArrayDescriptor::new::<T>(array.shape());
            let mut entry = Object::encoded(descriptor.packed_bytes(), Encoding::Array, descriptor);
            entry.extras_mut().padding =
                descriptor.padded_bytes(array.context())?.saturating_sub(entry.bytes);
            Ok((entry, 0, self.engine.lock()?.tier_for(raw.resource())?))
        };
        let into_data = |array: Array<T>| Data::Decoded(Arc::new(array.into_raw()));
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
