//! How a texture samples its memory.

use custrata_sys::{
    CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION, CU_TRSF_NORMALIZED_COORDINATES,
    CU_TRSF_READ_AS_INTEGER, CU_TRSF_SRGB, CUDA_TEXTURE_DESC, CUaddress_mode, CUarray_format,
    CUfilter_mode,
};

use super::format::TexelFormat;
use super::invalid;
use crate::Result;

/// What a texture gives between elements, or between mipmap levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Filter {
    /// The nearest element or level.
    #[default]
    Nearest,
    /// A blend of the neighbours, with 8-bit weights. The texture must read as floats.
    Linear,
}

/// What a texture gives outside its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressMode {
    /// The element at the edge.
    #[default]
    Clamp,
    /// The [border colour](TextureDescriptor::border).
    Border,
    /// The memory again. It needs normalised coordinates.
    Wrap,
    /// The memory again, reversed every other time. It needs normalised coordinates.
    Mirror,
}

bitflags::bitflags! {
    /// How a texture reads coordinates and values.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct TextureFlags: u32 {
        /// Coordinates run from 0 to 1, not from 0 to the size. Mipmaps need this.
        const NORMALIZED_COORDINATES = CU_TRSF_NORMALIZED_COORDINATES;
        /// 8- and 16-bit integers read as they are, not as floats from 0 (or -1) to 1.
        const READ_AS_INTEGER = CU_TRSF_READ_AS_INTEGER;
        /// Colours in `u8` are converted from sRGB to linear, before filtering. Alpha is not.
        const SRGB = CU_TRSF_SRGB;
        /// Always blends two mipmap levels, even where one would look much the same.
        const EXACT_TRILINEAR = CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION;
    }
}

/// How a texture samples. The default is the nearest element, clamped, with no flags.
///
/// Making a texture with settings that do not suit each other or the elements is `InvalidInput`,
/// also where the driver would silently sample in another way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct TextureDescriptor {
    filter: Filter,
    level_filter: Filter,
    address: [AddressMode; 3],
    flags: TextureFlags,
    anisotropy: u32,
    level_bias: Bits,
    level_range: Option<[Bits; 2]>,
    border: [Bits; 4],
}

/// An `f32`, in a form that can be a key.
type Bits = u32;

impl TextureDescriptor {
    /// The default.
    pub fn new() -> Self {
        Self::default()
    }

    /// The filter between elements.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// The address mode of every dimension.
    pub fn address_mode(self, mode: AddressMode) -> Self {
        self.address_modes([mode; 3])
    }

    /// The address mode of each dimension.
    pub fn address_modes(self, address: [AddressMode; 3]) -> Self {
        Self { address, ..self }
    }

    /// Replaces the flags.
    pub fn flags(self, flags: TextureFlags) -> Self {
        Self { flags, ..self }
    }

    /// The colour for [`AddressMode::Border`], zero by default. A texture that reads as integers
    /// gives these floats' bits.
    pub fn border(self, colour: [f32; 4]) -> Self {
        Self { border: colour.map(f32::to_bits), ..self }
    }

    /// The filter between mipmap levels.
    pub fn level_filter(self, level_filter: Filter) -> Self {
        Self { level_filter, ..self }
    }

    /// What is added to the mipmap level before it is used.
    pub fn level_bias(self, bias: f32) -> Self {
        Self { level_bias: bias.to_bits(), ..self }
    }

    /// The mipmap levels to keep within; all of them by default.
    pub fn level_range(self, first: f32, last: f32) -> Self {
        Self { level_range: Some([first, last].map(f32::to_bits)), ..self }
    }

    /// The greatest ratio of anisotropic filtering, which the driver keeps within 1 to 16.
    pub fn anisotropy(self, anisotropy: u32) -> Self {
        Self { anisotropy, ..self }
    }

    /// Refuses what the driver would refuse, or would silently do in another way.
    pub(super) fn for_driver(
        &self,
        format: TexelFormat,
        dimensions: usize,
        levels: usize,
    ) -> Result<CUDA_TEXTURE_DESC> {
        // The hardware could blend the border in along a dimension that the texture lacks.
        let mut address = self.address;
        address[dimensions..].fill(AddressMode::Clamp);
        let mut flags = self.flags & TextureFlags::all();
        let asked = flags.contains(TextureFlags::READ_AS_INTEGER);
        let gives_integers = format.is_integer() && (asked || format.channel_bytes() == 4);
        flags.set(TextureFlags::READ_AS_INTEGER, gives_integers);
        let normalized = flags.contains(TextureFlags::NORMALIZED_COORDINATES);
        let repeats = |mode: &AddressMode| matches!(mode, AddressMode::Wrap | AddressMode::Mirror);
        let is_u8 = format.channel == CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8;
        let top = (levels - 1) as f32;
        let [first, last] = self.level_range.map_or([0.0, top], |range| range.map(f32::from_bits));
        let bias = f32::from_bits(self.level_bias);
        let problems = [
            (
                gives_integers && [self.filter, self.level_filter].contains(&Filter::Linear),
                "cannot blend integers; use `Filter::Nearest`, or elements that read as floats",
            ),
            (
                !normalized && address.iter().any(repeats),
                "can only wrap or mirror with `TextureFlags::NORMALIZED_COORDINATES`",
            ),
            (
                !normalized && levels > 1,
                "over mipmaps needs `TextureFlags::NORMALIZED_COORDINATES`",
            ),
            (
                flags.contains(TextureFlags::SRGB) && (gives_integers || !is_u8),
                "can only convert sRGB from `u8` channels that read as floats",
            ),
            (
                !(bias.is_finite() && (0.0..=last).contains(&first)),
                "needs a finite level bias, and a level range that rises from 0 or more",
            ),
        ];
        if let Some((_, problem)) = problems.into_iter().find(|(found, _)| *found) {
            return Err(invalid(format!("a texture {problem}")));
        }
        Ok(CUDA_TEXTURE_DESC {
            addressMode: address.map(AddressMode::for_driver),
            filterMode: self.filter.for_driver(),
            flags: flags.bits(),
            maxAnisotropy: self.anisotropy,
            mipmapFilterMode: self.level_filter.for_driver(),
            mipmapLevelBias: bias,
            minMipmapLevelClamp: first.min(top),
            maxMipmapLevelClamp: last.min(top),
            borderColor: self.border.map(f32::from_bits),
            reserved: [0; _],
        })
    }
}

impl Filter {
    fn for_driver(self) -> CUfilter_mode {
        match self {
            Self::Nearest => CUfilter_mode::CU_TR_FILTER_MODE_POINT,
            Self::Linear => CUfilter_mode::CU_TR_FILTER_MODE_LINEAR,
        }
    }
}

impl AddressMode {
    fn for_driver(self) -> CUaddress_mode {
        match self {
            Self::Clamp => CUaddress_mode::CU_TR_ADDRESS_MODE_CLAMP,
            Self::Border => CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER,
            Self::Wrap => CUaddress_mode::CU_TR_ADDRESS_MODE_WRAP,
            Self::Mirror => CUaddress_mode::CU_TR_ADDRESS_MODE_MIRROR,
        }
    }
}
