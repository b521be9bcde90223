//! Texture and surface objects, which keep nothing alive.

use std::sync::Arc;

use custrata_sys::{
    CU_TRSF_NORMALIZED_COORDINATES, CU_TRSF_READ_AS_INTEGER, CUDA_ARRAY3D_SURFACE_LDST,
    CUDA_RESOURCE_DESC, CUDA_RESOURCE_VIEW_DESC, CUDA_TEXTURE_DESC, CUaddress_mode,
    CUdevice_attribute as Attribute, CUfilter_mode, CUresourcetype, CUresult, CUsurfObject,
    CUtexObject,
};

use super::layout::{ChannelKind, Format, Level};
use crate::ViolationKind;
use crate::api::copy::MemoryType;
use crate::entry::{In, Out};
use crate::execution::Fault;
use crate::handles::RawHandle;
use crate::kernel::Launch;
use crate::schedule::OperationInfo;
use crate::state::{Call, Status, require};

pub(super) struct ArrayObject {
    /// The id of the context.
    pub(super) context: u64,
    /// The `State::now` of its creation.
    created_at: u64,
    source: Source,
    /// The last kernel on each queue that used it.
    users: Vec<Arc<OperationInfo>>,
}

/// What an object reads. A surface has one level, and ignores `sampling`.
#[derive(Clone)]
pub(super) struct Source {
    pub(super) levels: Arc<[Level]>,
    pub(super) sampling: CUDA_TEXTURE_DESC,
}

impl Source {
    pub(super) fn has(&self, flag: u32) -> bool {
        self.sampling.flags & flag != 0
    }

    pub(super) fn gives_integers(&self) -> bool {
        let Format { number, channel_bytes, .. } = self.levels[0].format;
        number != ChannelKind::Float && (channel_bytes == 4 || self.has(CU_TRSF_READ_AS_INTEGER))
    }
}

impl Call<'_> {
    fn new_object(&mut self, source: Source) -> Status<ArrayObject> {
        Ok(ArrayObject {
            context: self.current()?.id,
            created_at: self.now,
            source,
            users: Vec::new(),
        })
    }

    /// Linear or pitched memory, of `[width, height]` elements.
    fn linear_level(
        &mut self,
        address: u64,
        format: Format,
        [width, height]: [usize; 2],
        pitch: Option<usize>,
    ) -> Status<Level> {
        let device = self.current()?.device;
        let get = |attribute| self.devices[device].attribute(attribute);
        let alignment = get(Attribute::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT);
        require(width > 0 && height > 0 && address.is_multiple_of(alignment as u64))?;
        let row = width.saturating_mul(format.bytes());
        require(match pitch {
            None => width <= get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LINEAR_WIDTH),
            Some(pitch) => {
                pitch.is_multiple_of(get(Attribute::CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT))
                    && (row..=get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_PITCH))
                        .contains(&pitch)
                    && width <= get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_WIDTH)
                    && height <= get(Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_HEIGHT)
            }
        })?;
        let (dimensions, pitch) = pitch.map_or((1, row), |pitch| (2, pitch));
        require(self.memory_type(address, pitch * (height - 1) + row)? != MemoryType::Pageable)?;
        Ok(Level { address, format, extent: [width, height, 1], pitch, dimensions, layered: false })
    }

    /// # Safety
    /// `resType` names the member of the union that is set.
    unsafe fn levels_of(&mut self, memory: &CUDA_RESOURCE_DESC) -> Status<Arc<[Level]>> {
        require(memory.flags == 0)?;
        // SAFETY: each arm reads the member that `resType` names.
        let level = unsafe {
            match memory.resType {
                CUresourcetype::CU_RESOURCE_TYPE_ARRAY => {
                    self.mapped_level(memory.res.array.hArray.addr())
                }
                CUresourcetype::CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => {
                    let levels = self.mipmapped(memory.res.mipmap.hMipmappedArray)?.levels;
                    return levels.into_iter().map(|level| self.mapped_level(level)).collect();
                }
                CUresourcetype::CU_RESOURCE_TYPE_LINEAR => {
                    let linear = memory.res.linear;
                    let format = Format::new(linear.format, linear.numChannels)?;
                    let width = linear.sizeInBytes / format.bytes();
                    self.linear_level(linear.devPtr, format, [width, 1], None)
                }
                CUresourcetype::CU_RESOURCE_TYPE_PITCH2D => {
                    let rows = memory.res.pitch2D;
                    let format = Format::new(rows.format, rows.numChannels)?;
                    let extent = [rows.width, rows.height];
                    self.linear_level(rows.devPtr, format, extent, Some(rows.pitchInBytes))
                }
                _ => Err(CUresult::CUDA_ERROR_INVALID_VALUE),
            }
        };
        Ok([level?].into())
    }

    pub(crate) unsafe fn cuTexObjectCreate(
        &mut self,
        out: Out<CUtexObject>,
        memory: In<CUDA_RESOURCE_DESC>,
        sampling: In<CUDA_TEXTURE_DESC>,
        view: *const CUDA_RESOURCE_VIEW_DESC,
    ) -> Status {
        if !view.is_null() {
            return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED);
        }
        let (memory, mut sampling) = (memory.get()?, sampling.get()?);
        require(sampling.addressMode.iter().all(|mode| mode.0 < 4))?;
        require(sampling.filterMode.0 < 2 && sampling.mipmapFilterMode.0 < 2)?;
        if memory.resType == CUresourcetype::CU_RESOURCE_TYPE_LINEAR {
            // Linear memory is fetched by index, and reads as zero out of range.
            sampling = CUDA_TEXTURE_DESC {
                addressMode: [CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER; 3],
                flags: sampling.flags & !CU_TRSF_NORMALIZED_COORDINATES,
                ..Default::default()
            };
        }
        // SAFETY: the caller gives a valid description.
        let source = Source { levels: unsafe { self.levels_of(&memory) }?, sampling };
        let blends = sampling.filterMode == CUfilter_mode::CU_TR_FILTER_MODE_LINEAR;
        require(!(blends && source.gives_integers()))?;
        require(source.levels.len() == 1 || source.has(CU_TRSF_NORMALIZED_COORDINATES))?;
        let texture = self.new_object(source)?;
        out.set(self.arrays.textures.insert(texture) as u64)
    }

    pub(crate) unsafe fn cuSurfObjectCreate(
        &mut self,
        out: Out<CUsurfObject>,
        memory: In<CUDA_RESOURCE_DESC>,
    ) -> Status {
        let memory = memory.get()?;
        require(memory.resType == CUresourcetype::CU_RESOURCE_TYPE_ARRAY)?;
        // SAFETY: `resType` says that this member is set.
        let (array, levels) = unsafe { (memory.res.array.hArray, self.levels_of(&memory)?) };
        require(self.array(array.addr())?.descriptor.Flags & CUDA_ARRAY3D_SURFACE_LDST != 0)?;
        let surface = self.new_object(Source { levels, sampling: Default::default() })?;
        out.set(self.arrays.surfaces.insert(surface) as u64)
    }

    pub(crate) fn cuTexObjectDestroy(&mut self, texture: CUtexObject) -> Status {
        self.current()?;
        let removed = self.arrays.textures.remove(texture as RawHandle);
        self.check_destroyed(removed, "a texture object")
    }

    pub(crate) fn cuSurfObjectDestroy(&mut self, surface: CUsurfObject) -> Status {
        self.current()?;
        let removed = self.arrays.surfaces.remove(surface as RawHandle);
        self.check_destroyed(removed, "a surface object")
    }

    /// Destroying waits for nothing, so the host has to know that the object's work is done.
    fn check_destroyed(&mut self, removed: Option<ArrayObject>, what: &str) -> Status {
        let object = removed.ok_or_else(|| self.stale(what))?;
        if let Some(user) = object.users.iter().find(|user| !user.is_observed()) {
            let message = format!(
                "{} destroys {what} with no proof that {} on stream {} is done",
                self.name, user.label, user.queue
            );
            self.report(ViolationKind::UseAfterFree, message);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ObjectKind {
    Texture,
    Surface,
}

impl Launch<'_> {
    /// Looks an object up for a kernel, and records the use.
    pub(super) fn source(&mut self, kind: ObjectKind, handle: u64) -> Result<Source, Fault> {
        let (state, info) = (&mut *self.execution.state, &self.execution.operation.info);
        let found = match kind {
            ObjectKind::Texture => state.arrays.textures.get_mut(handle as RawHandle),
            ObjectKind::Surface => state.arrays.surfaces.get_mut(handle as RawHandle),
        };
        // An object or region newer than its user has taken over the handle or the address.
        let (violation, problem) = match found.filter(|o| o.created_at <= info.submitted_at) {
            None => (ViolationKind::StaleHandle, "does not exist"),
            Some(object) => {
                let region = state.memory.region_at(object.source.levels[0].address);
                if region.is_some_and(|region| region.created_at <= object.created_at) {
                    object.users.retain(|user| user.queue != info.queue && !user.is_observed());
                    object.users.push(info.clone());
                    return Ok(object.source.clone());
                }
                (ViolationKind::UseAfterFree, "outlived its memory")
            }
        };
        self.execution.report(violation, &format!("uses {kind:?} {handle:#x}, which {problem}"));
        Err(Fault::ILLEGAL_ADDRESS)
    }
}
