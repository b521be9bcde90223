//! Borrowed rectangles and boxes, which 2D and 3D copies take.

use std::fmt;
use std::marker::PhantomData;

use super::area::Area;
use super::xyz;
use crate::{Pod, Result, Slice, Texel, Texture, TextureDescriptor, View, ViewMut};

/// A box of elements that a copy can read: a [`Region`], a pitched buffer, or an array's first
/// level.
pub trait RegionView {
    /// The type of the elements.
    type Element: Pod;

    /// Borrows the whole box.
    fn as_region(&self) -> Region<'_, Self::Element>;
}

/// A box of elements that a copy can write.
pub trait RegionViewMut: RegionView {
    /// Borrows the whole box uniquely.
    fn as_region_mut(&mut self) -> RegionMut<'_, Self::Element>;
}

/// A shared borrow of a row, rectangle or box of elements, in an array, a buffer of any kind or a
/// Rust slice. Its uses are ordered as uses of the whole array or buffer.
pub struct Region<'a, T> {
    pub(super) area: Area<'a>,
    _elements: PhantomData<&'a [T]>,
}

/// A unique borrow of a row, rectangle or box of elements.
pub struct RegionMut<'a, T> {
    pub(super) area: Area<'a>,
    _elements: PhantomData<&'a mut [T]>,
}

/// Gives a [`RegionView`] the methods of [`Region`], so that users need not import a trait.
#[doc(hidden)]
#[macro_export]
macro_rules! region_methods {
    ($element:ty) => {
        /// Width, height and depth, in elements.
        pub fn extent(&self) -> [usize; 3] {
            $crate::RegionView::as_region(self).extent()
        }

        /// Borrows the part at `origin`, as [`Region::part`]($crate::Region::part) does.
        pub fn part<const N: usize>(
            &self,
            origin: [usize; N],
            extent: [usize; N],
        ) -> $crate::Result<$crate::Region<'_, $element>> {
            $crate::RegionView::as_region(self).part(origin, extent)
        }
    };
}

/// As [`region_methods`], for a [`RegionViewMut`].
#[doc(hidden)]
#[macro_export]
macro_rules! region_mut_methods {
    ($element:ty) => {
        /// Borrows the part at `origin` uniquely.
        pub fn part_mut<const N: usize>(
            &mut self,
            origin: [usize; N],
            extent: [usize; N],
        ) -> $crate::Result<$crate::RegionMut<'_, $element>> {
            $crate::RegionViewMut::as_region_mut(self).into_part(origin, extent)
        }
    };
}

fn over_slice<T: Pod>(slice: Slice<'_, T>, extent: [usize; 3]) -> Result<Area<'_>> {
    let elements = (slice.unified_address(), slice.len());
    Area::packed(Some(slice.as_use().resource), elements, extent, size_of::<T>())
}

pub(super) fn over_host<'a, T>(slice: *const [T], extent: [usize; 3]) -> Result<Area<'a>> {
    let elements = (slice.expose_provenance() as u64, slice.len());
    Area::packed(None, elements, extent, size_of::<T>())
}

impl<'a, T: Pod> Region<'a, T> {
    /// The area's elements are `T`s that may be read for `'a`.
    pub(super) fn of(area: Area<'a>) -> Self {
        Self { area, _elements: PhantomData }
    }

    /// Sees a whole buffer as `[width, height]` or `[width, height, depth]`, row after row. If
    /// rows are padded, give the padded width, and take a [`part`](Self::part).
    pub fn in_buffer<const N: usize>(
        buffer: &'a impl View<Element = T>,
        extent: [usize; N],
    ) -> Result<Self> {
        over_slice(buffer.as_slice(), xyz(extent, 1)).map(Self::of)
    }

    /// As [`Region::in_buffer`], for a Rust slice.
    pub fn in_host<const N: usize>(slice: &'a [T], extent: [usize; N]) -> Result<Self> {
        over_host(slice, xyz(extent, 1)).map(Self::of)
    }

    /// Width, height and depth, in elements.
    pub fn extent(&self) -> [usize; 3] {
        self.area.extent
    }

    /// Narrows the borrow to `extent` elements from `origin`. A dimension left out starts at 0
    /// and is 1 deep.
    pub fn part<const N: usize>(&self, origin: [usize; N], extent: [usize; N]) -> Result<Self> {
        self.area.part(xyz(origin, 0), xyz(extent, 1)).map(Self::of)
    }

    /// Makes a 2D texture over one plane of a buffer. Its address and pitch need the device's
    /// texture alignments, usually 512 and 32 bytes. It is not cached.
    ///
    /// A pool aligns its buffers to only 256 bytes, unless it is asked for more with `aligned`.
    pub fn texture(&self, descriptor: &TextureDescriptor) -> Result<Texture<'a>>
    where
        T: Texel,
    {
        Texture::over_rows(&self.area, T::FORMAT, descriptor)
    }
}

impl<'a, T: Pod> RegionMut<'a, T> {
    /// The area's elements are `T`s that may be written for `'a`.
    pub(super) fn of(area: Area<'a>) -> Self {
        Self { area, _elements: PhantomData }
    }

    /// As [`Region::in_buffer`].
    pub fn in_buffer<const N: usize>(
        buffer: &'a mut impl ViewMut<Element = T>,
        extent: [usize; N],
    ) -> Result<Self> {
        // Not `as_slice`, which a user's type could answer with memory that it only shares.
        let slice = buffer.as_slice_mut();
        let (resource, elements) =
            (slice.as_use().resource, (slice.unified_address(), slice.len()));
        Area::packed(Some(resource), elements, xyz(extent, 1), size_of::<T>()).map(Self::of)
    }

    /// As [`Region::in_host`].
    pub fn in_host<const N: usize>(slice: &'a mut [T], extent: [usize; N]) -> Result<Self> {
        over_host(&raw mut *slice, xyz(extent, 1)).map(Self::of)
    }

    crate::region_methods!(T);
    crate::region_mut_methods!(T);

    /// As [`RegionMut::part_mut`], for the whole of the borrow.
    pub fn into_part<const N: usize>(self, origin: [usize; N], extent: [usize; N]) -> Result<Self> {
        self.area.part(xyz(origin, 0), xyz(extent, 1)).map(Self::of)
    }
}

impl<T: Pod> RegionView for Region<'_, T> {
    type Element = T;

    fn as_region(&self) -> Region<'_, T> {
        *self
    }
}

impl<T: Pod> RegionView for RegionMut<'_, T> {
    type Element = T;

    fn as_region(&self) -> Region<'_, T> {
        Region::of(self.area)
    }
}

impl<T: Pod> RegionViewMut for RegionMut<'_, T> {
    fn as_region_mut(&mut self) -> RegionMut<'_, T> {
        RegionMut::of(self.area)
    }
}

impl<T> Clone for Region<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Region<'_, T> {}

impl<T> fmt::Debug for Region<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:?})", self.area.extent)
    }
}

impl<T> fmt::Debug for RegionMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RegionMut({:?})", self.area.extent)
    }
}
