//! Texture and surface objects.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use custrata_sys::{
    CUDA_RESOURCE_DESC, CUDA_TEXTURE_DESC, CUdevice_attribute as Attribute, CUresourcetype,
    CUsurfObject, CUtexObject,
};

use super::area::Area;
use super::format::TexelFormat;
use super::invalid;
use crate::core::tracking::{Access, Block, Owner, Pending, Resource, Use};
use crate::kernel::args::Seal;
use crate::{Arg, ArgList, Context, Error, ErrorKind, Result, TextureDescriptor};

/// A way to sample an array or pitched memory, which it keeps alive. Clones are cheap.
///
/// Pass `&texture` to a kernel that takes a `cudaTextureObject_t`: that is a read of the memory.
/// One from an owned array or pitched buffer is `'static`; one from a borrow ends with it:
///
/// ```compile_fail
/// # use custrata_driver::{Array, ArrayView, Texture, TextureDescriptor};
/// fn escape(array: Array<f32>) -> Texture<'static> {
///     let texture = array.as_array().texture(&TextureDescriptor::new());
///     texture.unwrap()
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Texture<'a> {
    handle: CUtexObject,
    memory: Arc<Resource>,
    /// `None` if the memory's cache owns the object.
    object: Option<Arc<Resource>>,
    /// Lets an array count its textures.
    _counted: Option<Arc<()>>,
    _borrow: PhantomData<&'a ()>,
}

/// A way for kernels to load and store one level of an array, which it keeps alive.
///
/// Pass it to a kernel that takes a `cudaSurfaceObject_t`: `&surface` is a read of the array, and
/// `&mut surface` a write.
#[derive(Debug)]
pub struct Surface<'a> {
    handle: CUsurfObject,
    memory: Arc<Resource>,
    /// Lets the array count its surfaces.
    _counted: Arc<()>,
    _borrow: PhantomData<&'a ()>,
}

/// The driver's texture or surface object, which has to be destroyed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ArrayObject {
    Texture(CUtexObject),
    Surface(CUsurfObject),
}

impl ArrayObject {
    /// # Safety
    /// The memory is alive.
    pub(super) unsafe fn texture(
        context: &Context,
        memory: &CUDA_RESOURCE_DESC,
        sampling: &CUDA_TEXTURE_DESC,
    ) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: by the caller's promise; the view is optional.
        context.call_relaxed(|driver| unsafe {
            driver.cuTexObjectCreate(&raw mut handle, memory, sampling, ptr::null())
        })?;
        Ok(Self::Texture(handle))
    }

    /// # Safety
    /// The memory is alive.
    pub(super) unsafe fn surface(context: &Context, memory: &CUDA_RESOURCE_DESC) -> Result<Self> {
        let mut handle = 0;
        let out = &raw mut handle;
        // SAFETY: by the caller's promise.
        context.call_relaxed(|driver| unsafe { driver.cuSurfObjectCreate(out, memory) })?;
        Ok(Self::Surface(handle))
    }

    pub(super) fn handle(self) -> u64 {
        let (Self::Texture(handle) | Self::Surface(handle)) = self;
        handle
    }

    /// Destroys objects that only `pending` uses, and only then drops their `memory`.
    pub(super) fn destroy_after(
        context: &Context,
        pending: Pending,
        objects: Vec<Self>,
        memory: impl Send + 'static,
    ) {
        let owner = context.clone();
        context.device().cleanup().defer(pending, move || {
            for object in objects {
                // SAFETY: its work is done, and nothing else refers to it.
                owner.destroy_now(|driver| unsafe {
                    match object {
                        Self::Texture(handle) => driver.cuTexObjectDestroy(handle),
                        Self::Surface(handle) => driver.cuSurfObjectDestroy(handle),
                    }
                });
            }
            drop(memory);
        });
    }
}

/// Owns a texture object over linear memory.
struct PitchedTextureOwner {
    object: ArrayObject,
    memory: Arc<Resource>,
}

// SAFETY: the object is destroyed after its work, and only its own context reaches it.
unsafe impl Owner for PitchedTextureOwner {
    fn context(&self) -> &Context {
        self.memory.context()
    }

    unsafe fn release(&self, _: Block, pending: Pending) {
        ArrayObject::destroy_after(self.context(), pending, vec![self.object], self.memory.clone());
    }
}

impl Texture<'_> {
    pub(super) fn over_array(handle: u64, memory: Arc<Resource>, count: Arc<()>) -> Self {
        Self { handle, memory, object: None, _counted: Some(count), _borrow: PhantomData }
    }

    pub(super) fn over_rows(
        area: &Area<'_>,
        format: TexelFormat,
        sampling: &TextureDescriptor,
    ) -> Result<Self> {
        let (Some(memory), Some(rows), [width @ (1..), height @ (1..), 1]) =
            (area.resource, area.rows(), area.extent)
        else {
            return Err(invalid(
                "a region's texture needs one plane of a buffer, with at least one element; copy \
                 anything else into an array",
            ));
        };
        let address = memory.block().device_address + (rows.address - memory.block().address);
        check_rows(memory.context(), address, [width, height, rows.pitch])?;
        let mut described = CUDA_RESOURCE_DESC {
            resType: CUresourcetype::CU_RESOURCE_TYPE_PITCH2D,
            ..Default::default()
        };
        described.res.pitch2D.devPtr = address;
        described.res.pitch2D.format = format.channel;
        described.res.pitch2D.numChannels = format.channels;
        described.res.pitch2D.width = width;
        described.res.pitch2D.height = height;
        described.res.pitch2D.pitchInBytes = rows.pitch;
        let sampling = sampling.for_driver(format, 2, 1)?;
        // SAFETY: the area borrows the memory.
        let object = unsafe { ArrayObject::texture(memory.context(), &described, &sampling) }?;
        let owner = Arc::new(PitchedTextureOwner { object, memory: memory.clone() });
        // SAFETY: the owner destroys the object, which is new. A token other than 0 makes the empty
        // block be released.
        let tracked = unsafe { Resource::new(owner, Block::new(0, 0, 1), Pending::new()) };
        let (handle, memory) = (object.handle(), memory.clone());
        Ok(Self { handle, memory, object: Some(tracked), _counted: None, _borrow: PhantomData })
    }

    /// The driver's handle, to store in a table or a struct. Work that uses it must declare the
    /// texture, as [`Indirect`](crate::Indirect) does.
    pub fn as_raw(&self) -> CUtexObject {
        self.handle
    }
}

/// Checks a pitched texture's address, and its width, height and pitch.
fn check_rows(context: &Context, address: u64, sizes @ [.., pitch]: [usize; 3]) -> Result<()> {
    let get = |attribute| Ok::<_, Error>(context.device().raw_attribute(attribute)? as usize);
    let alignment = get(Attribute::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT)?;
    let pitch_alignment = get(Attribute::CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT)?;
    if !address.is_multiple_of(alignment as u64) || !pitch.is_multiple_of(pitch_alignment) {
        return Err(invalid(format!(
            "a texture needs an address aligned to {alignment} bytes and a pitch to \
             {pitch_alignment}, not {address:#x} and {pitch}; use a pitched buffer"
        )));
    }
    let limits = [
        get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_WIDTH)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_HEIGHT)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_PITCH)?,
    ];
    if sizes.iter().zip(&limits).any(|(size, limit)| size > limit) {
        let message = format!(
            "a texture's width, height and pitch {sizes:?} exceed the device's {limits:?}; use tiles"
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}

impl Surface<'_> {
    pub(super) fn new(handle: u64, memory: Arc<Resource>, count: Arc<()>) -> Self {
        Self { handle, memory, _counted: count, _borrow: PhantomData }
    }

    /// The driver's handle, to store in a table or a struct. Work that uses it must declare the
    /// surface, as [`Indirect`](crate::Indirect) does.
    pub fn as_raw(&self) -> CUsurfObject {
        self.handle
    }
}

/// The marker of this module's kernel arguments.
#[derive(Debug)]
pub enum ArrayArgument {}

impl<'a, 'b: 'a> Arg<'a, ArrayArgument> for &'b Texture<'_> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        if let Some(resource) = &self.object {
            list.declare(Use { resource, access: Access::Hold });
        }
        list.declare(Use { resource: &self.memory, access: Access::Read }).push(self.handle);
    }
}

impl<'a, 'b: 'a> Arg<'a, ArrayArgument> for &'b Surface<'_> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.declare(Use { resource: &self.memory, access: Access::Read }).push(self.handle);
    }
}

impl<'a, 'b: 'a> Arg<'a, ArrayArgument> for &'b mut Surface<'_> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.declare(Use { resource: &self.memory, access: Access::Write }).push(self.handle);
    }
}
