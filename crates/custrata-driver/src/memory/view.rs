//! Borrowed ranges of buffers, which copies and launches take.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::core::tracking::{Access, Resource, Use};
use crate::{Error, ErrorKind, Pod, Result};

/// Elements that GPU work can read: a buffer, a slice of one, or a storage guard.
///
/// A type of your own that wraps one of these may implement it, and [`ViewMut`], by forwarding.
/// Copies and launches then take that type too.
pub trait View {
    /// The type of the elements.
    type Element: Pod;

    /// Borrows all the elements.
    fn as_slice(&self) -> Slice<'_, Self::Element>;
}

/// Elements that GPU work can write.
pub trait ViewMut: View {
    /// Borrows all the elements uniquely.
    fn as_slice_mut(&mut self) -> SliceMut<'_, Self::Element>;
}

/// A shared borrow of part of a buffer. Its uses are ordered as uses of the whole buffer.
pub struct Slice<'a, T> {
    resource: &'a Arc<Resource>,
    /// In bytes.
    offset: usize,
    len: usize,
    _elements: PhantomData<T>,
}

/// A unique borrow of part of a buffer. Its uses are ordered as uses of the whole buffer.
#[derive(Debug)]
pub struct SliceMut<'a, T>(Slice<'a, T>);

/// Gives a [`View`] the methods of [`Slice`], so that users need not import a trait.
#[doc(hidden)]
#[macro_export]
macro_rules! view_methods {
    ($element:ty) => {
        /// The number of elements.
        #[inline]
        pub fn len(&self) -> usize {
            $crate::View::as_slice(self).len()
        }

        /// Whether there are no elements.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The address of the first element, as kernels see it. Work that uses the address must
        /// declare the buffer, or it is neither ordered nor keeps the memory alive.
        #[inline]
        pub fn address(&self) -> u64 {
            $crate::View::as_slice(self).address()
        }

        /// Borrows a range of the elements.
        pub fn slice(
            &self,
            range: impl ::std::ops::RangeBounds<usize>,
        ) -> $crate::Result<$crate::Slice<'_, $element>> {
            $crate::View::as_slice(self).slice(range)
        }

        /// Borrows the elements `len` at a time. The last chunk may be shorter.
        pub fn chunks(
            &self,
            len: usize,
        ) -> $crate::Result<impl ExactSizeIterator<Item = $crate::Slice<'_, $element>>> {
            $crate::View::as_slice(self).chunks(len)
        }
    };
}

/// As [`view_methods`], for a [`ViewMut`].
#[doc(hidden)]
#[macro_export]
macro_rules! view_mut_methods {
    ($element:ty) => {
        /// Borrows a range of the elements uniquely.
        pub fn slice_mut(
            &mut self,
            range: impl ::std::ops::RangeBounds<usize>,
        ) -> $crate::Result<$crate::SliceMut<'_, $element>> {
            $crate::ViewMut::as_slice_mut(self).into_slice(range)
        }

        /// Borrows the elements before `middle`, and the rest, uniquely.
        pub fn split_at_mut(
            &mut self,
            middle: usize,
        ) -> $crate::Result<($crate::SliceMut<'_, $element>, $crate::SliceMut<'_, $element>)> {
            $crate::ViewMut::as_slice_mut(self).into_halves(middle)
        }

        /// Borrows the elements uniquely, `len` at a time. The last chunk may be shorter.
        pub fn chunks_mut(
            &mut self,
            len: usize,
        ) -> $crate::Result<impl ExactSizeIterator<Item = $crate::SliceMut<'_, $element>>> {
            $crate::ViewMut::as_slice_mut(self).into_chunks(len)
        }
    };
}

impl<'a, T: Pod> Slice<'a, T> {
    /// # Safety
    /// The resource holds `len` aligned elements from byte `offset`, and for `'a` nothing can
    /// start to write them.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_resource(resource: &'a Arc<Resource>, offset: usize, len: usize) -> Self {
        Self { resource, offset, len, _elements: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first element, as kernels see it.
    #[inline]
    pub fn address(&self) -> u64 {
        self.resource.block().device_address + self.offset as u64
    }

    /// Narrows the borrow to a range.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        // Wide enough that no bound overflows.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let message = format!("the range {start}..{end} is not within 0..{}", self.len);
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let offset = self.offset + start as usize * size_of::<T>();
        Ok(Self { offset, len: (end - start) as usize, ..*self })
    }

    /// Divides the borrow, `len` elements at a time. The last chunk may be shorter.
    pub fn chunks(&self, len: usize) -> Result<impl ExactSizeIterator<Item = Self> + use<'a, T>> {
        if len == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "a chunk needs at least one element"));
        }
        let whole = *self;
        Ok((0..whole.len).step_by(len).map(move |start| {
            let offset = whole.offset + start * size_of::<T>();
            Self { offset, len: len.min(whole.len - start), ..whole }
        }))
    }

    /// Reads the same bytes as another type, which their length and address must suit.
    pub fn cast<U: Pod>(&self) -> Result<Slice<'a, U>> {
        let (bytes, size, alignment) = (self.bytes(), size_of::<U>(), align_of::<U>());
        if size == 0
            || !bytes.is_multiple_of(size)
            || !self.address().is_multiple_of(alignment as u64)
        {
            let message = format!(
                "{bytes} bytes at {:#x} are not whole elements of {size} bytes aligned to {alignment}",
                self.address()
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (resource, offset) = (self.resource, self.offset);
        Ok(Slice { resource, offset, len: bytes / size, _elements: PhantomData })
    }

    #[doc(hidden)]
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The address for copies and, in host memory, for the host.
    #[doc(hidden)]
    #[inline]
    pub fn unified_address(&self) -> u64 {
        self.resource.block().address + self.offset as u64
    }

    #[doc(hidden)]
    #[inline]
    pub fn as_use(&self) -> Use<'a> {
        Use { resource: self.resource, access: Access::Read }
    }
}

impl<'a, T: Pod> SliceMut<'a, T> {
    /// # Safety
    /// The resource holds `len` aligned elements from byte `offset`, and for `'a` nothing else
    /// can start to use them.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_resource(resource: &'a Arc<Resource>, offset: usize, len: usize) -> Self {
        // SAFETY: the caller promises more than this needs.
        Self(unsafe { Slice::from_resource(resource, offset, len) })
    }

    crate::view_methods!(T);
    crate::view_mut_methods!(T);

    /// As [`Slice::cast`].
    pub fn cast<U: Pod>(self) -> Result<SliceMut<'a, U>> {
        self.0.cast().map(SliceMut)
    }

    #[doc(hidden)]
    pub fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    #[doc(hidden)]
    pub fn into_chunks(self, len: usize) -> Result<impl ExactSizeIterator<Item = Self>> {
        Ok(self.0.chunks(len)?.map(Self))
    }

    #[doc(hidden)]
    pub fn into_halves(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..middle)?), Self(self.0.slice(middle..)?)))
    }

    #[doc(hidden)]
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    #[doc(hidden)]
    #[inline]
    pub fn unified_address(&self) -> u64 {
        self.0.unified_address()
    }

    #[doc(hidden)]
    #[inline]
    pub fn as_use(&self) -> Use<'a> {
        Use { access: Access::Write, ..self.0.as_use() }
    }
}

impl<T: Pod> View for Slice<'_, T> {
    type Element = T;

    #[inline]
    fn as_slice(&self) -> Slice<'_, T> {
        *self
    }
}

impl<T: Pod> View for SliceMut<'_, T> {
    type Element = T;

    #[inline]
    fn as_slice(&self) -> Slice<'_, T> {
        self.0
    }
}

impl<T: Pod> ViewMut for SliceMut<'_, T> {
    #[inline]
    fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        SliceMut(self.0)
    }
}

impl<T> Clone for Slice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slice<'_, T> {}

impl<T> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slice({} elements from byte {} of {:?})", self.len, self.offset, self.resource)
    }
}
