//! Element formats, and where each element of an array or texture lies.

use std::iter;

use custrata_sys::{
    CUDA_ARRAY3D_DEFERRED_MAPPING, CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_LAYERED,
    CUDA_ARRAY3D_SURFACE_LDST, CUDA_ARRAY3D_TEXTURE_GATHER, CUarray_format,
    CUdevice_attribute as Attribute, CUresult,
};

use crate::devices::Device;
use crate::state::{Status, require};

/// An array takes whole pages, and each level whole tiles.
pub(super) const PAGE_BYTES: usize = 64 << 10;
const TILE_BYTES: usize = 64;
const TILE_ROWS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChannelKind {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Format {
    pub(super) number: ChannelKind,
    pub(super) channel_bytes: usize,
    pub(super) channels: usize,
}

impl Format {
    pub(super) fn new(format: CUarray_format, channels: u32) -> Status<Self> {
        require(matches!(channels, 1 | 2 | 4))?;
        let (number, channel_bytes) = match format {
            CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8 => (ChannelKind::Unsigned, 1),
            CUarray_format::CU_AD_FORMAT_UNSIGNED_INT16 => (ChannelKind::Unsigned, 2),
            CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32 => (ChannelKind::Unsigned, 4),
            CUarray_format::CU_AD_FORMAT_SIGNED_INT8 => (ChannelKind::Signed, 1),
            CUarray_format::CU_AD_FORMAT_SIGNED_INT16 => (ChannelKind::Signed, 2),
            CUarray_format::CU_AD_FORMAT_SIGNED_INT32 => (ChannelKind::Signed, 4),
            CUarray_format::CU_AD_FORMAT_HALF => (ChannelKind::Float, 2),
            CUarray_format::CU_AD_FORMAT_FLOAT => (ChannelKind::Float, 4),
            CUarray_format(0) => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
            _ => return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
        };
        Ok(Self { number, channel_bytes, channels: channels as usize })
    }

    pub(super) fn bytes(self) -> usize {
        self.channel_bytes * self.channels
    }
}

/// One mipmap level, or a texture's linear memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub(super) address: u64,
    pub(super) format: Format,
    /// Width, height and depth, each at least 1. Layers count as depth.
    pub(super) extent: [usize; 3],
    pub(super) pitch: usize,
    /// 1, 2 or 3; layers do not count.
    pub(super) dimensions: usize,
    pub(super) layered: bool,
}

impl Level {
    /// Checks a descriptor against the device, and gives the first level, at address 0.
    pub(super) fn first(
        descriptor: &CUDA_ARRAY3D_DESCRIPTOR,
        device: &Device,
        mipmapped: bool,
    ) -> Status<Self> {
        const SIMULATED: u32 = CUDA_ARRAY3D_LAYERED
            | CUDA_ARRAY3D_SURFACE_LDST
            | CUDA_ARRAY3D_TEXTURE_GATHER
            | CUDA_ARRAY3D_DEFERRED_MAPPING;
        let CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth, Flags, .. } = *descriptor;
        if Flags & !SIMULATED != 0 {
            return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED);
        }
        let format = Format::new(descriptor.Format, descriptor.NumChannels)?;
        let layered = Flags & CUDA_ARRAY3D_LAYERED != 0;
        require(Width > 0 && if layered { Depth > 0 } else { Height > 0 || Depth == 0 })?;
        let dimensions = 1 + usize::from(Height > 0) + usize::from(Depth > 0 && !layered);
        // The limits on the other sizes have the ids that follow the width's.
        let fits = |width: Attribute| {
            let sizes = [Width, Height, Depth].into_iter().filter(|&size| size > 0);
            sizes.zip(width.0..).all(|(size, id)| size <= device.attribute(Attribute(id)))
        };
        let (texture, surface) = width_limits(dimensions, layered, mipmapped);
        let alternate = Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE;
        let gather = Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_GATHER_WIDTH;
        require(fits(texture) || dimensions == 3 && fits(alternate))?;
        require(Flags & CUDA_ARRAY3D_SURFACE_LDST == 0 || fits(surface))?;
        require(
            Flags & CUDA_ARRAY3D_TEXTURE_GATHER == 0 || Height > 0 && Depth == 0 && fits(gather),
        )?;
        let (extent, pitch) = ([Width, Height.max(1), Depth.max(1)], Width * format.bytes());
        Ok(Self { address: 0, format, extent, pitch, dimensions, layered })
    }

    /// This level and all the smaller ones, which follow it in memory.
    pub(super) fn chain(self) -> impl Iterator<Item = Self> {
        iter::successors(Some(self), |level| {
            let mut extent = level.extent;
            extent[..level.dimensions].iter_mut().for_each(|size| *size = (*size / 2).max(1));
            let (address, pitch) =
                (level.address_of([0, 0, level.extent[2]]), extent[0] * level.format.bytes());
            (extent != level.extent).then_some(Self { address, extent, pitch, ..*level })
        })
    }

    /// The first level's descriptor, with this level's sizes.
    pub(super) fn describe(&self, first: CUDA_ARRAY3D_DESCRIPTOR) -> CUDA_ARRAY3D_DESCRIPTOR {
        let [width, height, depth] = self.extent;
        let (height, depth) = (height.min(first.Height), depth.min(first.Depth));
        CUDA_ARRAY3D_DESCRIPTOR { Width: width, Height: height, Depth: depth, ..first }
    }

    pub(super) fn padded_bytes(&self) -> usize {
        let [_, height, depth] = self.extent;
        self.pitch.next_multiple_of(TILE_BYTES) * height.next_multiple_of(TILE_ROWS) * depth
    }

    pub(super) fn address_of(&self, [x, y, z]: [usize; 3]) -> u64 {
        self.address + ((z * self.extent[1] + y) * self.pitch + x * self.format.bytes()) as u64
    }
}

/// The attributes that limit the width of any such array, and of one that can be a surface.
fn width_limits(dimensions: usize, layered: bool, mipmapped: bool) -> (Attribute, Attribute) {
    let plain = |single, with_levels| if mipmapped { with_levels } else { single };
    match (dimensions, layered) {
        (1, false) => (
            plain(
                Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH,
                Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH,
            ),
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_WIDTH,
        ),
        (2, false) => (
            plain(
                Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH,
                Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH,
            ),
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_WIDTH,
        ),
        (1, true) => (
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_WIDTH,
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_LAYERED_WIDTH,
        ),
        (2, true) => (
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_WIDTH,
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_WIDTH,
        ),
        _ => (
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH,
            Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_WIDTH,
        ),
    }
}
