//! The driver's arrays: making, measuring and destroying them.

use std::ptr;
use std::sync::Arc;

use custrata_sys::{
    CUDA_ARRAY_MEMORY_REQUIREMENTS, CUDA_ARRAY3D_DEFERRED_MAPPING, CUDA_ARRAY3D_DESCRIPTOR,
    CUDA_ARRAY3D_LAYERED, CUDA_ARRAY3D_SURFACE_LDST, CUarray_st, CUmipmappedArray_st, CUresult,
    CallError,
};

use super::format::TexelFormat;
use crate::base::handle::Raw;
use crate::core::tracking::Pending;
use crate::{ArrayShape, Context, Driver, ErrorKind, Result, Texel};

/// An array's shape and format. Arrays with equal descriptors can reuse each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArrayDescriptor {
    /// The dimensions.
    pub shape: ArrayShape,
    /// The element type.
    pub format: TexelFormat,
}

impl ArrayDescriptor {
    /// For elements of type `T`.
    pub fn new<T: Texel>(shape: ArrayShape) -> Self {
        Self { shape, format: T::FORMAT }
    }

    /// The size of all levels with no padding, as a whole-array copy moves them.
    pub fn packed_bytes(&self) -> usize {
        self.shape.elements().saturating_mul(self.format.bytes())
    }

    /// The device memory that such an array takes. It makes and destroys a handle, so keep the
    /// answer.
    pub fn padded_bytes(&self, context: &Context) -> Result<usize> {
        let described = self.for_driver(context, CUDA_ARRAY3D_DEFERRED_MAPPING)?;
        let measured = context.call_relaxed(|driver| ArrayHandle::create(driver, &described, self));
        let measured = measured.and_then(|handle| {
            let probe = OwnedArrayHandle { context: context.clone(), handle };
            // SAFETY: the probe keeps the handle alive.
            context.call_relaxed(|_| unsafe { probe.handle.bytes(context) })
        });
        measured.or_else(|error| {
            let cannot_say = error.kind() == ErrorKind::Unsupported
                || error.status() == Some(CUresult::CUDA_ERROR_INVALID_VALUE);
            if cannot_say { Ok(self.estimated_bytes()) } else { Err(error) }
        })
    }

    /// An estimate for a device without deferred mapping, whose driver cannot report the size.
    fn estimated_bytes(&self) -> usize {
        const ROW_BYTES: usize = 512;
        const TILE_ROWS: usize = 8;
        const PAGE_BYTES: usize = 64 << 10;
        let levels = self.shape.level_extents().map(|[width, height, depth]| {
            let row = (width * self.format.bytes()).next_multiple_of(ROW_BYTES);
            row * height.next_multiple_of(TILE_ROWS) * depth
        });
        levels.sum::<usize>().next_multiple_of(PAGE_BYTES)
    }

    /// Checks the shape. Every array that is small enough can be a surface.
    fn for_driver(&self, context: &Context, mut flags: u32) -> Result<CUDA_ARRAY3D_DESCRIPTOR> {
        let (shape, [width, height, depth]) = (self.shape, self.shape.extent());
        shape.check(context.device())?;
        if shape.exceeded_surface_limits(context.device())?.is_none() {
            flags |= CUDA_ARRAY3D_SURFACE_LDST;
        }
        Ok(CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: if shape.dimensions() > 1 { height } else { 0 },
            Depth: if shape.dimensions() > 2 { depth } else { shape.layers().unwrap_or(0) },
            Format: self.format.channel,
            NumChannels: self.format.channels,
            Flags: flags | shape.layers().map_or(0, |_| CUDA_ARRAY3D_LAYERED),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ArrayHandle {
    Plain(Raw<CUarray_st>),
    Mipmapped(Raw<CUmipmappedArray_st>),
}

impl ArrayHandle {
    fn create(
        driver: &Driver,
        described: &CUDA_ARRAY3D_DESCRIPTOR,
        descriptor: &ArrayDescriptor,
    ) -> Result<Self, CallError> {
        let (mut plain, mut mipmapped) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to live values.
        unsafe {
            match descriptor.shape.levels() as u32 {
                1 => driver
                    .cuArray3DCreate(&raw mut plain, described)
                    .map(|()| Self::Plain(Raw::new(plain))),
                levels => driver
                    .cuMipmappedArrayCreate(&raw mut mipmapped, described, levels)
                    .map(|()| Self::Mipmapped(Raw::new(mipmapped))),
            }
        }
    }

    /// # Safety
    /// The handle is alive.
    unsafe fn bytes(self, context: &Context) -> Result<usize, CallError> {
        let (driver, device) = (context.driver(), context.device().as_raw());
        let mut needs = CUDA_ARRAY_MEMORY_REQUIREMENTS::default();
        let out = &raw mut needs;
        // SAFETY: by the caller's promise; the pointer is to a live local.
        unsafe {
            match self {
                Self::Plain(raw) => driver.cuArrayGetMemoryRequirements(out, raw.get(), device),
                Self::Mipmapped(raw) => {
                    driver.cuMipmappedArrayGetMemoryRequirements(out, raw.get(), device)
                }
            }
        }?;
        Ok(needs.size)
    }

    /// # Safety
    /// The handle is alive.
    unsafe fn level(self, driver: &Driver, level: usize) -> Result<Raw<CUarray_st>, CallError> {
        let mut found = ptr::null_mut();
        match self {
            Self::Plain(raw) => Ok(raw),
            // SAFETY: by the caller's promise; the pointer is to a live local.
            Self::Mipmapped(raw) => unsafe {
                driver.cuMipmappedArrayGetLevel(&raw mut found, raw.get(), level as u32)?;
                Ok(Raw::new(found))
            },
        }
    }
}

#[derive(Debug)]
struct OwnedArrayHandle {
    context: Context,
    handle: ArrayHandle,
}

impl Drop for OwnedArrayHandle {
    fn drop(&mut self) {
        let handle = self.handle;
        // SAFETY: this is the handle's only owner, which is kept until its work is done.
        self.context.destroy_later(move |driver| unsafe {
            match handle {
                ArrayHandle::Plain(raw) => driver.cuArrayDestroy(raw.get()),
                ArrayHandle::Mipmapped(raw) => driver.cuMipmappedArrayDestroy(raw.get()),
            }
        });
    }
}

/// An array of the driver's, with no record of its uses. The last reference destroys it, so a
/// reference to an array that work may still use must be dropped with
/// [`ArrayAllocation::free_after`].
#[derive(Debug)]
pub struct ArrayAllocation {
    owned: OwnedArrayHandle,
    descriptor: ArrayDescriptor,
    levels: Vec<Raw<CUarray_st>>,
}

impl ArrayAllocation {
    /// Allocates from the driver.
    pub fn new(context: &Context, descriptor: ArrayDescriptor) -> Result<Arc<Self>> {
        let described = descriptor.for_driver(context, 0)?;
        let handle = context.allocating(descriptor.packed_bytes(), "array", |driver| {
            ArrayHandle::create(driver, &described, &descriptor)
        })?;
        let owned = OwnedArrayHandle { context: context.clone(), handle };
        let levels = context.call_relaxed(|driver| {
            let levels = 0..descriptor.shape.levels();
            // SAFETY: `owned` keeps the handle alive.
            levels.map(|level| unsafe { handle.level(driver, level) }).collect()
        })?;
        Ok(Arc::new(Self { owned, descriptor, levels }))
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.owned.context
    }

    /// The array's shape and format.
    pub fn descriptor(&self) -> &ArrayDescriptor {
        &self.descriptor
    }

    /// Drops this reference once `pending` is done, without waiting.
    pub fn free_after(self: Arc<Self>, pending: Pending) {
        self.context().clone().device().cleanup().defer(pending, move || drop(self));
    }

    pub(super) fn handle(&self) -> ArrayHandle {
        self.owned.handle
    }

    /// The level must exist.
    pub(super) fn level(&self, level: usize) -> Raw<CUarray_st> {
        self.levels[level]
    }
}
