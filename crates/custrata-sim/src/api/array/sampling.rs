//! What a kernel can do with textures and surfaces.

use bytemuck::Pod;
use custrata_sys::{CU_TRSF_NORMALIZED_COORDINATES, CU_TRSF_SRGB, CUaddress_mode, CUfilter_mode};

use super::layout::{ChannelKind, Format, Level};
use super::objects::{ObjectKind, Source};
use crate::execution::Fault;
use crate::kernel::Launch;

/// Four channels, each the bits of an integer or a float.
type Value = [u32; 4];

/// An index with its weight. No index means the border.
type Tap = (Option<usize>, f32);

const LINEAR: CUfilter_mode = CUfilter_mode::CU_TR_FILTER_MODE_LINEAR;

impl Launch<'_> {
    /// Samples a texture, as `tex1D`, `tex2D`, `tex3D` or `tex1Dfetch` does. A layered texture
    /// takes the layer as one more coordinate.
    ///
    /// `T` is `f32`, or `u32` or `i32` if the texture reads as integers. Channels that the
    /// elements lack are 0.
    pub fn sample<T: Pod>(&mut self, texture: u64, at: &[f32]) -> Result<[T; 4], Fault> {
        self.sample_level(texture, at, 0.0)
    }

    /// As [`Launch::sample`], at a mipmap level, as `tex2DLod` does.
    pub fn sample_level<T: Pod>(
        &mut self,
        texture: u64,
        at: &[f32],
        level: f32,
    ) -> Result<[T; 4], Fault> {
        let at: Vec<_> = at.iter().copied().map(f64::from).collect();
        let value = self.sample_bits(texture, &at, level)?;
        bytemuck::try_cast(value).map_err(|_| self.misuse("samples a type that is not 4 bytes"))
    }

    /// The coordinates are wide enough for any index of `tex1Dfetch`.
    pub(crate) fn sample_bits(
        &mut self,
        texture: u64,
        at: &[f64],
        level: f32,
    ) -> Result<Value, Fault> {
        let source = self.source(ObjectKind::Texture, texture)?;
        self.check_coordinates(&source.levels[0], at.len())?;
        let sampling = &source.sampling;
        let level = (level + sampling.mipmapLevelBias).max(sampling.minMipmapLevelClamp);
        let level = level.min(sampling.maxMipmapLevelClamp).min(source.levels.len() as f32 - 1.0);
        let levels = neighbours((level.max(0.0) + 0.5).into(), sampling.mipmapFilterMode == LINEAR);
        let mut samples = Vec::new();
        for (index, weight) in levels {
            let level = &source.levels[index as usize];
            for (element, share) in footprint(&source, level, at) {
                samples.push((self.texel(&source, level, element)?, weight * share));
            }
        }
        Ok(match samples[..] {
            [(only, _)] => only,
            _ => [0, 1, 2, 3].map(|channel| {
                let terms = samples.iter().map(|(value, w)| f32::from_bits(value[channel]) * w);
                terms.sum::<f32>().to_bits()
            }),
        })
    }

    /// Loads an element of a surface. Unlike in `surf2Dread`, x counts elements and not bytes. A
    /// layered surface takes the layer as one more coordinate. It faults outside the array.
    pub fn surface_read<T: Pod>(&mut self, surface: u64, at: &[usize]) -> Result<T, Fault> {
        let (address, mut value) = (self.surface_address::<T>(surface, at)?, T::zeroed());
        self.execution.read(address, bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    /// Stores an element of a surface, at coordinates as for [`Launch::surface_read`].
    pub fn surface_write<T: Pod>(
        &mut self,
        surface: u64,
        at: &[usize],
        value: T,
    ) -> Result<(), Fault> {
        let address = self.surface_address::<T>(surface, at)?;
        self.execution.write(address, bytemuck::bytes_of(&value))
    }

    fn surface_address<T>(&mut self, surface: u64, at: &[usize]) -> Result<u64, Fault> {
        let level = self.source(ObjectKind::Surface, surface)?.levels[0];
        self.check_coordinates(&level, at.len())?;
        let (size, expected) = (size_of::<T>(), level.format.bytes());
        if size != expected {
            return Err(self.misuse(&format!("takes {size} bytes for an element of {expected}")));
        }
        let mut element = [0; 3];
        element[..level.dimensions].copy_from_slice(&at[..level.dimensions]);
        if level.layered {
            element[2] = at[level.dimensions];
        }
        if element.iter().zip(level.extent).any(|(&index, size)| index >= size) {
            let what = format!("touches {at:?} of a surface of {:?}", level.extent);
            self.execution.report(crate::ViolationKind::IllegalAddress, &what);
            return Err(Fault::ILLEGAL_ADDRESS);
        }
        Ok(level.address_of(element))
    }

    /// As [`custrata_ptx::Host::surface`].
    pub(crate) fn surface_bytes(
        &mut self,
        surface: u64,
        at: &[i32],
        bytes: usize,
        clamps: bool,
    ) -> Result<Option<u64>, Fault> {
        let level = self.source(ObjectKind::Surface, surface)?.levels[0];
        self.check_coordinates(&level, at.len())?;
        let [width, height, depth] = level.extent.map(|size| size as i64);
        let last = [
            (width * level.format.bytes() as i64 / bytes as i64 - 1) * bytes as i64,
            height - 1,
            depth - 1,
        ];
        let mut wanted = [0; 3];
        for (axis, &coordinate) in at.iter().enumerate() {
            wanted[if axis < level.dimensions { axis } else { 2 }] = i64::from(coordinate);
        }
        let nearest @ [x, y, z] = [0, 1, 2].map(|axis| wanted[axis].min(last[axis]).max(0));
        let is_inside = last[0] >= 0 && (clamps || nearest == wanted);
        Ok(is_inside.then(|| level.address_of([0, y as usize, z as usize]) + x as u64))
    }

    fn check_coordinates(&mut self, level: &Level, given: usize) -> Result<(), Fault> {
        let needed = level.dimensions + usize::from(level.layered);
        if given == needed {
            return Ok(());
        }
        Err(self.misuse(&format!("gives {given} coordinates where {needed} are needed")))
    }

    /// Reads and converts an element, or gives the border.
    fn texel(
        &mut self,
        source: &Source,
        level: &Level,
        element: Option<[usize; 3]>,
    ) -> Result<Value, Fault> {
        let (format, mut value) = (level.format, [0; 4]);
        let Some(element) = element else {
            let border = source.sampling.borderColor.map(f32::to_bits);
            value[..format.channels].copy_from_slice(&border[..format.channels]);
            return Ok(value);
        };
        let bytes = &mut [0; size_of::<Value>()][..format.bytes()];
        self.execution.read(level.address_of(element), bytes)?;
        for (channel, bytes) in bytes.chunks(format.channel_bytes).enumerate() {
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
            let srgb = source.has(CU_TRSF_SRGB) && channel < 3;
            value[channel] = convert(bits, format, source.gives_integers(), srgb);
        }
        Ok(value)
    }
}

/// The elements that a sample blends, each with its weight. `None` is the border.
fn footprint(source: &Source, level: &Level, at: &[f64]) -> Vec<(Option<[usize; 3]>, f32)> {
    let layer = at.get(level.dimensions).map_or(0, |&layer| layer as usize);
    let mut elements = vec![(Some([0, 0, layer.min(level.extent[2] - 1)]), 1.0)];
    for (axis, &coordinate) in at[..level.dimensions].iter().enumerate() {
        let taps = taps(source, axis, level.extent[axis], coordinate);
        let spread = |(element, weight): (Option<[usize; 3]>, f32)| {
            taps.iter().map(move |&(index, share)| {
                let moved = element.zip(index).map(|(mut element, index)| {
                    element[axis] = index;
                    element
                });
                (moved, weight * share)
            })
        };
        elements = elements.into_iter().flat_map(spread).collect();
    }
    elements
}

fn taps(source: &Source, axis: usize, size: usize, coordinate: f64) -> Vec<Tap> {
    let normalized = source.has(CU_TRSF_NORMALIZED_COORDINATES);
    let position = if normalized { (coordinate as f32 * size as f32).into() } else { coordinate };
    let size = size as i64;
    let address = |index: i64| match source.sampling.addressMode[axis] {
        CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER => (0..size).contains(&index).then_some(index),
        CUaddress_mode::CU_TR_ADDRESS_MODE_WRAP if normalized => Some(index.rem_euclid(size)),
        CUaddress_mode::CU_TR_ADDRESS_MODE_MIRROR if normalized => {
            let index = index.rem_euclid(2 * size);
            Some(index.min(2 * size - 1 - index))
        }
        _ => Some(index.clamp(0, size - 1)),
    };
    let taps = neighbours(position, source.sampling.filterMode == LINEAR);
    taps.map(|(index, weight)| (address(index).map(|index| index as usize), weight)).collect()
}

/// The cells around a position, with their weights, which have 8 fractional bits as on the
/// hardware. Cell `i` is centred on `i + 0.5`.
fn neighbours(position: f64, blends: bool) -> impl Iterator<Item = (i64, f32)> {
    let steps = if blends { ((position - 0.5) * 256.0).round() } else { position.floor() * 256.0 };
    let (first, share) = (steps as i64 >> 8, (steps as i64 & 255) as f32 / 256.0);
    let share = if blends { share } else { 0.0 };
    [(first, 1.0 - share), (first + 1, share)].into_iter().filter(|&(_, weight)| weight > 0.0)
}

fn convert(bits: u32, format: Format, as_integer: bool, srgb: bool) -> u32 {
    let unused = 32 - 8 * format.channel_bytes as u32;
    let signed = (bits << unused) as i32 >> unused;
    let float = match format.number {
        ChannelKind::Unsigned if as_integer => return bits,
        ChannelKind::Signed if as_integer => return signed as u32,
        ChannelKind::Float if unused == 0 => return bits,
        ChannelKind::Float => from_half(bits),
        ChannelKind::Signed => (signed as f32 / (i32::MAX >> unused) as f32).max(-1.0),
        ChannelKind::Unsigned if srgb && format.channel_bytes == 1 => {
            from_srgb(bits as f32 / 255.0)
        }
        ChannelKind::Unsigned => bits as f32 / (u32::MAX >> unused) as f32,
    };
    float.to_bits()
}

fn from_half(bits: u32) -> f32 {
    let (exponent, fraction) = ((bits >> 10 & 31) as i32, (bits & 1023) as f32 / 1024.0);
    let magnitude = match exponent {
        0 => fraction * 2_f32.powi(-14),
        31 if fraction == 0.0 => f32::INFINITY,
        31 => f32::NAN,
        _ => (1.0 + fraction) * 2_f32.powi(exponent - 15),
    };
    if bits >> 15 == 0 { magnitude } else { -magnitude }
}

fn from_srgb(encoded: f32) -> f32 {
    if encoded <= 0.04045 { encoded / 12.92 } else { ((encoded + 0.055) / 1.055).powf(2.4) }
}
