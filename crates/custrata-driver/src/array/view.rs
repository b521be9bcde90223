//! Typed arrays, and borrows of them.

use std::fmt;
use std::marker::PhantomData;

use super::allocation::ArrayDescriptor;
use super::raw::RawArray;
use crate::{
    ArrayShape, Context, Region, RegionMut, RegionView, RegionViewMut, Result, Surface, Texel,
    Texture, TextureDescriptor,
};

/// A whole array that GPU work can read: an [`Array`], a borrow of one, or a storage guard.
pub trait ArrayView {
    /// The type of the elements.
    type Texel: Texel;

    /// Borrows the array.
    fn as_array(&self) -> ArrayRef<'_, Self::Texel>;
}

/// A whole array that GPU work can write.
pub trait ArrayViewMut: ArrayView {
    /// Borrows the array uniquely.
    fn as_array_mut(&mut self) -> ArrayMut<'_, Self::Texel>;
}

/// A CUDA array: device memory in the tiled layout that textures and surfaces need.
///
/// Dropping it never waits. The memory is given back once its textures and surfaces are dropped
/// too, and the work that uses any of them is done.
pub struct Array<T> {
    raw: RawArray,
    _elements: PhantomData<T>,
}

/// A shared borrow of an array.
#[derive(Clone, Copy, Debug)]
pub struct ArrayRef<'a, T> {
    pub(super) raw: &'a RawArray,
    _elements: PhantomData<T>,
}

/// A unique borrow of an array, which cannot replace it.
#[derive(Debug)]
pub struct ArrayMut<'a, T>(pub(super) ArrayRef<'a, T>);

/// Gives an [`ArrayView`] its methods. `$life` is how long its textures may live.
#[doc(hidden)]
#[macro_export]
macro_rules! array_methods {
    ($element:ty, $life:lifetime) => {
        $crate::region_methods!($element);

        /// The dimensions, layers and levels.
        pub fn shape(&self) -> $crate::ArrayShape {
            $crate::ArrayView::as_array(self).raw().descriptor().shape
        }

        /// Borrows one mipmap level, counted from 0.
        pub fn level(&self, level: usize) -> $crate::Result<$crate::Region<'_, $element>> {
            $crate::ArrayView::as_array(self).into_level(level)
        }

        /// The texture that samples the array in this way. It is made on first use, and cached
        /// until the array is dropped.
        pub fn texture(
            &self,
            descriptor: &$crate::TextureDescriptor,
        ) -> $crate::Result<$crate::Texture<$life>> {
            $crate::ArrayView::as_array(self).unbounded_texture(descriptor)
        }
    };
}

/// As [`array_methods`], for an [`ArrayViewMut`].
#[doc(hidden)]
#[macro_export]
macro_rules! array_mut_methods {
    ($element:ty, $life:lifetime) => {
        $crate::region_mut_methods!($element);

        /// Borrows one mipmap level uniquely.
        pub fn level_mut(
            &mut self,
            level: usize,
        ) -> $crate::Result<$crate::RegionMut<'_, $element>> {
            $crate::ArrayViewMut::as_array_mut(self).into_level(level)
        }

        /// The surface through which kernels load and store the first level. It is made on first
        /// use, and cached until the array is dropped.
        pub fn surface(&mut self) -> $crate::Result<$crate::Surface<$life>> {
            self.level_surface(0)
        }

        /// The surface of one mipmap level.
        pub fn level_surface(&mut self, level: usize) -> $crate::Result<$crate::Surface<$life>> {
            $crate::ArrayViewMut::as_array_mut(self).unbounded_surface(level)
        }
    };
}

impl Context {
    /// Allocates an array with unspecified values, from the driver.
    ///
    /// An empty shape or an impossible number of levels is `InvalidInput`. A shape over the
    /// device's limits is `Unsupported`, and the message gives the limits. You fill mipmap levels
    /// yourself.
    pub fn alloc_array<T: Texel>(&self, shape: impl Into<ArrayShape>) -> Result<Array<T>> {
        let raw = RawArray::new(self, ArrayDescriptor::new::<T>(shape.into()))?;
        // SAFETY: it is new, and was made for `T`.
        Ok(unsafe { Array::from_raw(raw) })
    }

    /// The device memory that an array would take, with its padding.
    ///
    /// This is the driver's figure, or an estimate on a device that lacks deferred mapping.
    pub fn array_bytes<T: Texel>(&self, shape: impl Into<ArrayShape>) -> Result<usize> {
        ArrayDescriptor::new::<T>(shape.into()).padded_bytes(self)
    }
}

impl<T: Texel> Array<T> {
    /// # Safety
    /// The array was made for `T`.
    #[doc(hidden)]
    pub unsafe fn from_raw(raw: RawArray) -> Self {
        Self { raw, _elements: PhantomData }
    }

    #[doc(hidden)]
    pub fn into_raw(self) -> RawArray {
        self.raw
    }

    /// The context that allocated it.
    pub fn context(&self) -> &Context {
        self.raw.resource().context()
    }

    crate::array_methods!(T, 'static);
    crate::array_mut_methods!(T, 'static);
}

impl<'a, T: Texel> ArrayRef<'a, T> {
    /// # Safety
    /// The array was made for `T`, and for `'a` nothing can start to write it.
    #[doc(hidden)]
    pub unsafe fn from_raw(raw: &'a RawArray) -> Self {
        Self { raw, _elements: PhantomData }
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &'a RawArray {
        self.raw
    }

    #[doc(hidden)]
    pub fn into_level(self, level: usize) -> Result<Region<'a, T>> {
        self.raw.level(level).map(Region::of)
    }

    /// A texture keeps its memory alive, so any lifetime is sound.
    #[doc(hidden)]
    pub fn unbounded_texture<'b>(self, descriptor: &TextureDescriptor) -> Result<Texture<'b>> {
        self.raw.texture(descriptor)
    }

    crate::array_methods!(T, 'a);
}

impl<'a, T: Texel> ArrayMut<'a, T> {
    /// # Safety
    /// The array was made for `T`, and for `'a` nothing else can start to use it.
    #[doc(hidden)]
    pub unsafe fn from_raw(raw: &'a RawArray) -> Self {
        // SAFETY: the caller promises more than this needs.
        Self(unsafe { ArrayRef::from_raw(raw) })
    }

    #[doc(hidden)]
    pub fn into_level(self, level: usize) -> Result<RegionMut<'a, T>> {
        self.0.raw.level(level).map(RegionMut::of)
    }

    /// A surface keeps its memory alive, so any lifetime is sound.
    #[doc(hidden)]
    pub fn unbounded_surface<'b>(self, level: usize) -> Result<Surface<'b>> {
        self.0.raw.surface(level)
    }

    crate::array_methods!(T, '_);
    crate::array_mut_methods!(T, '_);
}

impl<T: Texel> ArrayView for Array<T> {
    type Texel = T;

    fn as_array(&self) -> ArrayRef<'_, T> {
        ArrayRef { raw: &self.raw, _elements: PhantomData }
    }
}

impl<T: Texel> ArrayViewMut for Array<T> {
    fn as_array_mut(&mut self) -> ArrayMut<'_, T> {
        ArrayMut(self.as_array())
    }
}

impl<T: Texel> ArrayView for ArrayRef<'_, T> {
    type Texel = T;

    fn as_array(&self) -> ArrayRef<'_, T> {
        *self
    }
}

impl<T: Texel> ArrayView for ArrayMut<'_, T> {
    type Texel = T;

    fn as_array(&self) -> ArrayRef<'_, T> {
        self.0
    }
}

impl<T: Texel> ArrayViewMut for ArrayMut<'_, T> {
    fn as_array_mut(&mut self) -> ArrayMut<'_, T> {
        ArrayMut(self.0)
    }
}

impl<A: ArrayView> RegionView for A {
    type Element = A::Texel;

    fn as_region(&self) -> Region<'_, A::Texel> {
        Region::of(self.as_array().raw.first_level())
    }
}

impl<A: ArrayViewMut> RegionViewMut for A {
    fn as_region_mut(&mut self) -> RegionMut<'_, A::Texel> {
        RegionMut::of(self.as_array_mut().0.raw.first_level())
    }
}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array<{}>({})", std::any::type_name::<T>(), self.raw.descriptor().shape)
    }
}
