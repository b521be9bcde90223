//! Device memory whose rows are padded for fast access.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::area::{Area, AreaMemory, Rows};
use super::objects::ArrayArgument;
use super::{volume, xyz};
use crate::core::plain_allocator::PlainDevice;
use crate::core::tracking::{Access, Block, Pending, Resource, Use};
use crate::kernel::args::Seal;
use crate::memory::plumbing::bytes_of;
use crate::{
    Arg, ArgList, Context, Pod, Region, RegionMut, RegionView, RegionViewMut, Result, Texel,
    Texture, TextureDescriptor,
};

/// The widest access that a kernel can make, which the driver chooses the pitch for.
const WIDEST_ACCESS: u32 = 16;

/// 2D or 3D device memory in which every row is aligned. Row `y` of plane `z` starts
/// `(z * height + y) * pitch` bytes from the start.
///
/// A kernel gets a pointer for it, as for any buffer; pass the [pitch](Self::pitch) beside it.
pub struct PitchedBuffer<T> {
    resource: Arc<Resource>,
    extent: [usize; 3],
    pitch: usize,
    _elements: PhantomData<T>,
}

impl Context {
    /// Allocates `[width, height]` or `[width, height, depth]` elements with unspecified values,
    /// from the driver.
    pub fn alloc_pitched<T: Pod, const N: usize>(
        &self,
        extent: [usize; N],
    ) -> Result<PitchedBuffer<T>> {
        let extent @ [width, height, depth] = xyz(extent, 1);
        let bytes = bytes_of::<T>(volume(extent))?;
        let (mut address, mut pitch, mut padded) = (0, 0, 0);
        if bytes > 0 {
            let (row_bytes, rows) = (width * size_of::<T>(), height * depth);
            // SAFETY: the pointers are to live locals.
            self.allocating(bytes, "pitched", |driver| unsafe {
                let (address, pitch) = (&raw mut address, &raw mut pitch);
                driver.cuMemAllocPitch(address, pitch, row_bytes, rows, WIDEST_ACCESS)
            })?;
            padded = pitch * rows;
        }
        let (owner, block) = (Arc::new(PlainDevice(self.clone())), Block::new(address, padded, 0));
        // SAFETY: the block is new, and is freed as one from `cuMemAlloc` is, or is empty.
        let resource = unsafe { Resource::new(owner, block, Pending::new()) };
        Ok(PitchedBuffer { resource, extent, pitch, _elements: PhantomData })
    }
}

impl<T: Pod> PitchedBuffer<T> {
    /// Bytes from the start of one row to the next.
    pub fn pitch(&self) -> usize {
        self.pitch
    }

    /// The address of the first element, as kernels see it. Work that uses the address must
    /// declare the buffer, or it is neither ordered nor keeps the memory alive.
    pub fn address(&self) -> u64 {
        self.resource.block().address
    }

    /// The context that allocated it.
    pub fn context(&self) -> &Context {
        self.resource.context()
    }

    crate::region_methods!(T);
    crate::region_mut_methods!(T);

    /// Makes a texture over a 2D buffer. It is not cached.
    pub fn texture(&self, descriptor: &TextureDescriptor) -> Result<Texture<'static>>
    where
        T: Texel,
    {
        Texture::over_rows(&self.area(), T::FORMAT, descriptor)
    }

    fn area(&self) -> Area<'_> {
        let rows = Rows { address: self.address(), pitch: self.pitch, per_plane: self.extent[1] };
        Area {
            resource: Some(&self.resource),
            memory: AreaMemory::Rows(rows),
            extent: self.extent,
            element_bytes: size_of::<T>(),
        }
    }
}

impl<T: Pod> RegionView for PitchedBuffer<T> {
    type Element = T;

    fn as_region(&self) -> Region<'_, T> {
        Region::of(self.area())
    }
}

impl<T: Pod> RegionViewMut for PitchedBuffer<T> {
    fn as_region_mut(&mut self) -> RegionMut<'_, T> {
        RegionMut::of(self.area())
    }
}

impl<'a, 'b: 'a, T: Pod> Arg<'a, ArrayArgument> for &'b PitchedBuffer<T> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let used = Use { resource: &self.resource, access: Access::Read };
        list.declare_buffer(used, self.address(), self.resource.block().bytes).push(self.address());
    }
}

impl<'a, 'b: 'a, T: Pod> Arg<'a, ArrayArgument> for &'b mut PitchedBuffer<T> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let used = Use { resource: &self.resource, access: Access::Write };
        list.declare_buffer(used, self.address(), self.resource.block().bytes).push(self.address());
    }
}

impl<T> fmt::Debug for PitchedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = std::any::type_name::<T>();
        write!(f, "PitchedBuffer<{element}>({:?}, pitch {})", self.extent, self.pitch)
    }
}
