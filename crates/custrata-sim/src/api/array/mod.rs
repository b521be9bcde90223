//! Arrays, textures and surfaces.
//!
//! An array's levels lie row after row in a region whose address the program never learns, so
//! races, unwritten reads and early frees are found as they are in any other memory.

mod copy;
mod layout;
mod objects;
mod sampling;

use std::ffi::c_uint;
use std::sync::Arc;

use custrata_sys::{
    CUDA_ARRAY_MEMORY_REQUIREMENTS, CUDA_ARRAY3D_DEFERRED_MAPPING, CUDA_ARRAY3D_DESCRIPTOR,
    CUarray, CUdevice, CUdevice_attribute, CUmipmappedArray, CUresult,
};

use self::layout::{Level, PAGE_BYTES};
use self::objects::ArrayObject;
use crate::entry::{In, Out};
use crate::handles::{RawHandle, Table, opaque};
use crate::memory::RegionKind;
use crate::state::{Call, Status, Subsystem, require};

/// What one call allocated.
#[derive(Clone, Copy, Debug)]
struct Allocation {
    /// The id of the context.
    context: u64,
    /// `None` with deferred mapping.
    base: Option<u64>,
    bytes: usize,
}

#[derive(Clone, Copy, Debug)]
struct Array {
    allocation: Allocation,
    descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    level: Level,
    /// Whether it is a level of a mipmapped array, and so cannot be destroyed alone.
    is_level: bool,
}

#[derive(Clone, Debug)]
struct Mipmapped {
    allocation: Allocation,
    levels: Vec<RawHandle>,
}

#[derive(Default)]
pub(crate) struct Arrays {
    arrays: Table<Array, 40>,
    mipmapped: Table<Mipmapped, 41>,
    textures: Table<ArrayObject, 42>,
    surfaces: Table<ArrayObject, 43>,
}

impl Subsystem for Arrays {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        let arrays = self.arrays.iter().filter(|(_, array)| !array.is_level);
        let all = arrays
            .map(|(_, array)| (array.allocation.context, "an array"))
            .chain(self.mipmapped.iter().map(|(_, m)| (m.allocation.context, "a mipmapped array")))
            .chain(self.textures.iter().map(|(_, texture)| (texture.context, "a texture object")))
            .chain(self.surfaces.iter().map(|(_, surface)| (surface.context, "a surface object")));
        all.map(|(context, what)| (Some(context), what.to_owned())).collect()
    }

    fn destroy_context(&mut self, context: u64) {
        self.arrays.extract(|array| array.allocation.context == context);
        self.mipmapped.extract(|mipmapped| mipmapped.allocation.context == context);
        self.textures.extract(|texture| texture.context == context);
        self.surfaces.extract(|surface| surface.context == context);
    }
}

impl Call<'_> {
    fn array(&mut self, handle: RawHandle) -> Status<Array> {
        self.current()?;
        self.arrays.arrays.get(handle).copied().ok_or_else(|| self.stale("an array"))
    }

    /// The layout of an array. Fails if the array has no memory.
    fn mapped_level(&mut self, handle: RawHandle) -> Status<Level> {
        let array = self.array(handle)?;
        require(array.allocation.base.is_some()).map(|()| array.level)
    }

    fn mipmapped(&mut self, handle: CUmipmappedArray) -> Status<Mipmapped> {
        self.current()?;
        let found = self.arrays.mipmapped.get(handle.addr()).cloned();
        found.ok_or_else(|| self.stale("a mipmapped array"))
    }

    /// Makes a handle for each level. `levels` is `None` for a plain array.
    fn allocate_array(
        &mut self,
        descriptor: CUDA_ARRAY3D_DESCRIPTOR,
        levels: Option<u32>,
    ) -> Status<Mipmapped> {
        let (context, device) = self.current().map(|context| (context.id, context.device))?;
        let first = Level::first(&descriptor, &self.devices[device], levels.is_some())?;
        let chain = |first: Level| first.chain().take(levels.unwrap_or(1).max(1) as usize);
        let padded: usize = chain(first).map(|level| level.padded_bytes()).sum();
        let bytes = padded.next_multiple_of(PAGE_BYTES);
        let mut allocation = Allocation { context, base: None, bytes };
        if descriptor.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING != 0 {
            let feature =
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED;
            self.require_feature(device, feature)?;
        } else {
            let physical = Arc::new(self.device_memory(device, bytes)?);
            let base = self.memory.take_addresses(bytes, PAGE_BYTES)?;
            self.add_region(base, RegionKind::Plain, physical, Some(context));
            allocation.base = Some(base);
        }
        let first = Level { address: allocation.base.unwrap_or(0), ..first };
        let arrays = chain(first).map(|level| Array {
            allocation,
            descriptor: level.describe(descriptor),
            level,
            is_level: levels.is_some(),
        });
        let levels = arrays.map(|array| self.arrays.arrays.insert(array)).collect();
        Ok(Mipmapped { allocation, levels })
    }

    /// Like the real driver, this waits for the context's work.
    fn free_array(&mut self, allocation: Allocation, levels: &[RawHandle]) -> Status {
        self.drain_context(allocation.context)?;
        levels.iter().for_each(|&level| _ = self.arrays.arrays.remove(level));
        allocation.base.into_iter().for_each(|base| self.remove_region(base));
        Ok(())
    }

    pub(crate) fn cuArray3DCreate(
        &mut self,
        out: Out<CUarray>,
        descriptor: In<CUDA_ARRAY3D_DESCRIPTOR>,
    ) -> Status {
        out.set(opaque(self.allocate_array(descriptor.get()?, None)?.levels[0]))
    }

    pub(crate) fn cuArray3DGetDescriptor(
        &mut self,
        out: Out<CUDA_ARRAY3D_DESCRIPTOR>,
        array: CUarray,
    ) -> Status {
        out.set(self.array(array.addr())?.descriptor)
    }

    pub(crate) fn cuArrayGetMemoryRequirements(
        &mut self,
        out: Out<CUDA_ARRAY_MEMORY_REQUIREMENTS>,
        array: CUarray,
        _device: CUdevice,
    ) -> Status {
        out.set(self.array(array.addr())?.allocation.requirements()?)
    }

    pub(crate) fn cuArrayDestroy(&mut self, handle: CUarray) -> Status {
        let array = self.array(handle.addr())?;
        require(!array.is_level)?;
        self.free_array(array.allocation, &[handle.addr()])
    }

    pub(crate) fn cuMipmappedArrayCreate(
        &mut self,
        out: Out<CUmipmappedArray>,
        descriptor: In<CUDA_ARRAY3D_DESCRIPTOR>,
        levels: c_uint,
    ) -> Status {
        let mipmapped = self.allocate_array(descriptor.get()?, Some(levels))?;
        out.set(opaque(self.arrays.mipmapped.insert(mipmapped)))
    }

    pub(crate) fn cuMipmappedArrayGetLevel(
        &mut self,
        out: Out<CUarray>,
        mipmapped: CUmipmappedArray,
        level: c_uint,
    ) -> Status {
        let found = self.mipmapped(mipmapped)?.levels.get(level as usize).copied();
        out.set(opaque(found.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?))
    }

    pub(crate) fn cuMipmappedArrayGetMemoryRequirements(
        &mut self,
        out: Out<CUDA_ARRAY_MEMORY_REQUIREMENTS>,
        mipmapped: CUmipmappedArray,
        _device: CUdevice,
    ) -> Status {
        out.set(self.mipmapped(mipmapped)?.allocation.requirements()?)
    }

    pub(crate) fn cuMipmappedArrayDestroy(&mut self, handle: CUmipmappedArray) -> Status {
        let Mipmapped { allocation, levels } = self.mipmapped(handle)?;
        self.free_array(allocation, &levels)?;
        self.arrays.mipmapped.remove(handle.addr());
        Ok(())
    }
}

impl Allocation {
    /// The driver answers only for an array with deferred mapping.
    fn requirements(self) -> Status<CUDA_ARRAY_MEMORY_REQUIREMENTS> {
        require(self.base.is_none())?;
        let (size, alignment) = (self.bytes, PAGE_BYTES);
        Ok(CUDA_ARRAY_MEMORY_REQUIREMENTS { size, alignment, ..Default::default() })
    }
}
