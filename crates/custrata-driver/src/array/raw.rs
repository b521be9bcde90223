//! An untyped array: its memory, the record of its uses, and its cache of textures and surfaces.

use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, mem};

use custrata_sys::{CUDA_RESOURCE_DESC, CUresourcetype};

use super::allocation::{ArrayAllocation, ArrayDescriptor, ArrayHandle};
use super::area::{Area, AreaMemory};
use super::objects::ArrayObject;
use crate::base::sync::Mutex;
use crate::core::tracking::{Block, Owner, Pending, Resource};
use crate::{Context, Error, ErrorKind, Result, Surface, Texture, TextureDescriptor};

/// Takes an array's memory back, with the work that still uses it. It runs in `Drop`, under the
/// rules of [`Owner::release`].
pub type Recycle = Box<dyn FnOnce(Arc<ArrayAllocation>, Pending) + Send>;

/// What [`Array`](crate::Array) wraps, for holders that do not know the element type.
pub struct RawArray {
    resource: Arc<Resource>,
    lease: Arc<ArrayOwner>,
    /// Counts the live textures and surfaces, each of which has a clone.
    objects: Arc<()>,
}

/// Owns an allocation on behalf of one array, until it is recycled. It holds no reference to the
/// array's resource, so the cached objects keep nothing alive; releasing the resource destroys
/// them.
struct ArrayOwner {
    allocation: Arc<ArrayAllocation>,
    cache: Mutex<HashMap<ObjectKey, ArrayObject>>,
    recycle: Mutex<Option<Recycle>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ObjectKey {
    Texture(TextureDescriptor),
    Surface { level: usize },
}

// SAFETY: the objects are destroyed after their work, and the recycler gets that work too.
unsafe impl Owner for ArrayOwner {
    fn context(&self) -> &Context {
        self.allocation.context()
    }

    unsafe fn release(&self, _: Block, pending: Pending) {
        let objects = mem::take(&mut *self.cache.lock());
        if !objects.is_empty() {
            let objects = objects.into_values().collect();
            ArrayObject::destroy_after(
                self.context(),
                pending.clone(),
                objects,
                self.allocation.clone(),
            );
        }
        let recycle = self.recycle.lock().take();
        if let Some(recycle) = recycle {
            recycle(self.allocation.clone(), pending);
        }
    }
}

impl RawArray {
    /// Allocates from the driver.
    pub fn new(context: &Context, descriptor: ArrayDescriptor) -> Result<Self> {
        let allocation = ArrayAllocation::new(context, descriptor)?;
        // SAFETY: it is new, and is freed after its work.
        Ok(unsafe {
            Self::lease(allocation, Pending::new(), Box::new(ArrayAllocation::free_after))
        })
    }

    /// Wraps memory that `recycle` gets back once the array, its textures and surfaces, and the
    /// graphs that use it are all dropped.
    ///
    /// # Safety
    /// Only `pending` uses the allocation. `recycle` neither drops nor leases it without an order
    /// after the work that it is given.
    pub unsafe fn lease(
        allocation: Arc<ArrayAllocation>,
        pending: Pending,
        recycle: Recycle,
    ) -> Self {
        let block = Block::new(0, allocation.descriptor().packed_bytes(), 0);
        let recycle = Mutex::new(Some(recycle));
        let lease = Arc::new(ArrayOwner { allocation, cache: Mutex::default(), recycle });
        // SAFETY: by the caller's promise.
        let resource = unsafe { Resource::new(lease.clone(), block, pending) };
        Self { resource, lease, objects: Arc::default() }
    }

    /// Whether a texture or a surface of the array lives.
    pub fn has_objects(&self) -> bool {
        Arc::strong_count(&self.objects) > 1
    }

    /// The resource that records its uses, whose block has the packed size, and no address.
    pub fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// The array's shape and format.
    pub fn descriptor(&self) -> &ArrayDescriptor {
        self.lease.allocation.descriptor()
    }

    pub(super) fn level(&self, level: usize) -> Result<Area<'_>> {
        self.levels().nth(level).ok_or_else(|| {
            let shape = self.descriptor().shape;
            let message = format!("an array of {shape} has no level {level}; they count from 0");
            Error::new(ErrorKind::OutOfBounds, message)
        })
    }

    pub(super) fn levels(&self) -> impl Iterator<Item = Area<'_>> {
        let extents = self.descriptor().shape.level_extents().enumerate();
        extents.map(|(level, extent)| Area { extent, ..self.area(level) })
    }

    pub(super) fn first_level(&self) -> Area<'_> {
        self.area(0)
    }

    fn area(&self, level: usize) -> Area<'_> {
        let ArrayDescriptor { shape, format } = self.descriptor();
        Area {
            resource: Some(&self.resource),
            memory: AreaMemory::Array {
                handle: self.lease.allocation.level(level),
                origin: [0; 3],
            },
            extent: shape.extent(),
            element_bytes: format.bytes(),
        }
    }

    pub(super) fn texture<'a>(&self, sampling: &TextureDescriptor) -> Result<Texture<'a>> {
        let handle = self.cached(ObjectKey::Texture(*sampling), |context| {
            let ArrayDescriptor { shape, format } = *self.descriptor();
            let sampling = sampling.for_driver(format, shape.dimensions(), shape.levels())?;
            // SAFETY: the lease keeps the array alive for longer than its cache.
            unsafe {
                ArrayObject::texture(context, &describe(self.lease.allocation.handle()), &sampling)
            }
        })?;
        Ok(Texture::over_array(handle, self.resource.clone(), self.objects.clone()))
    }

    pub(super) fn surface<'a>(&self, level: usize) -> Result<Surface<'a>> {
        let handle = self.cached(ObjectKey::Surface { level }, |context| {
            let shape = self.descriptor().shape;
            self.level(level)?;
            if let Some(limits) = shape.exceeded_surface_limits(context.device())? {
                let message = format!(
                    "an array of {shape} exceeds the device's {limits:?} for surfaces; write it \
                     with copies"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            let level = ArrayHandle::Plain(self.lease.allocation.level(level));
            // SAFETY: the lease keeps the array alive for longer than its cache.
            unsafe { ArrayObject::surface(context, &describe(level)) }
        })?;
        Ok(Surface::new(handle, self.resource.clone(), self.objects.clone()))
    }

    /// The lock is not held across the driver call, so two threads may both make the object.
    fn cached(
        &self,
        key: ObjectKey,
        make: impl FnOnce(&Context) -> Result<ArrayObject>,
    ) -> Result<u64> {
        if let Some(known) = self.lease.cache.lock().get(&key) {
            return Ok(known.handle());
        }
        let (context, allocation) = (self.lease.context(), &self.lease.allocation);
        let made = make(context)?;
        let kept = *self.lease.cache.lock().entry(key).or_insert(made);
        if kept != made {
            ArrayObject::destroy_after(context, Pending::new(), vec![made], allocation.clone());
        }
        Ok(kept.handle())
    }
}

fn describe(handle: ArrayHandle) -> CUDA_RESOURCE_DESC {
    let mut described = CUDA_RESOURCE_DESC::default();
    match handle {
        ArrayHandle::Plain(raw) => {
            described.resType = CUresourcetype::CU_RESOURCE_TYPE_ARRAY;
            described.res.array.hArray = raw.get();
        }
        ArrayHandle::Mipmapped(raw) => {
            described.resType = CUresourcetype::CU_RESOURCE_TYPE_MIPMAPPED_ARRAY;
            described.res.mipmap.hMipmappedArray = raw.get();
        }
    }
    described
}

impl fmt::Debug for RawArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ArrayDescriptor { shape, format } = self.descriptor();
        write!(f, "{shape} of {} bytes each", format.bytes())
    }
}
