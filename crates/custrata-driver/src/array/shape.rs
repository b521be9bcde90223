//! The shapes of arrays, and the device's limits on them.

use std::fmt;

use custrata_sys::CUdevice_attribute as Attribute;

use super::{invalid, volume, xyz};
use crate::{Device, Error, ErrorKind, Result};

/// An array's dimensions, layers and mipmap levels. `[width, height]` converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArrayShape {
    extent: [usize; 3],
    dimensions: usize,
    layered: bool,
    levels: usize,
}

impl ArrayShape {
    /// A 1D, 2D or 3D array, in elements.
    pub const fn new<const N: usize>(extent: [usize; N]) -> Self {
        Self { extent: xyz(extent, 1), dimensions: N, layered: false, levels: 1 }
    }

    /// A stack of 1D or 2D layers, which filtering never mixes.
    pub const fn layered<const N: usize>(extent: [usize; N], layers: usize) -> Self {
        const { assert!(N <= 2, "layers have one or two dimensions") };
        let [width, height, _] = xyz(extent, 1);
        Self { extent: [width, height, layers], dimensions: N, layered: true, levels: 1 }
    }

    /// With this many mipmap levels, each half the size of the one before.
    #[must_use]
    pub const fn with_levels(self, levels: usize) -> Self {
        Self { levels, ..self }
    }

    /// With every mipmap level, down to one element.
    #[must_use]
    pub fn with_all_levels(self) -> Self {
        self.with_levels(self.most_levels())
    }

    /// Width, height and depth, with 1 for a dimension that it lacks. Layers count as depth.
    pub fn extent(&self) -> [usize; 3] {
        self.extent
    }

    /// 1, 2 or 3, not counting layers.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The number of layers, if it is layered.
    pub fn layers(&self) -> Option<usize> {
        self.layered.then_some(self.extent[2])
    }

    /// The number of mipmap levels.
    pub fn levels(&self) -> usize {
        self.levels
    }

    /// The elements in all levels together.
    pub fn elements(&self) -> usize {
        self.level_extents().map(volume).fold(0, usize::saturating_add)
    }

    pub(super) fn level_extents(self) -> impl Iterator<Item = [usize; 3]> {
        (0..self.levels.min(self.most_levels())).map(move |level| {
            let mut extent = self.extent;
            for size in &mut extent[..self.dimensions] {
                *size = (*size >> level).max(1).min(*size);
            }
            extent
        })
    }

    fn most_levels(&self) -> usize {
        let longest = self.extent[..self.dimensions].iter().fold(1, |most, &size| size.max(most));
        longest.ilog2() as usize + 1
    }

    /// The size of each dimension, with the layers last.
    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.extent.into_iter().take(self.dimensions).chain(self.layers())
    }

    pub(super) fn check(&self, device: &Device) -> Result<()> {
        if self.extent.contains(&0) {
            return Err(invalid(format!("an array of {self} is empty; no size may be 0")));
        }
        let most = self.most_levels();
        if !(1..=most).contains(&self.levels) {
            return Err(invalid(format!("an array of {self} must have 1 to {most} levels")));
        }
        let alternate = Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE;
        let limits = self.limits(device, self.first_limits().0)?;
        if self.fits(&limits) || self.dimensions == 3 && self.fits(&self.limits(device, alternate)?)
        {
            return Ok(());
        }
        let message = format!("an array of {self} exceeds the device's {limits:?}; use tiles");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// The device's limits on surfaces, if the shape exceeds them.
    pub(super) fn exceeded_surface_limits(&self, device: &Device) -> Result<Option<Vec<usize>>> {
        Ok(Some(self.limits(device, self.first_limits().1)?).filter(|limits| !self.fits(limits)))
    }

    fn fits(&self, limits: &[usize]) -> bool {
        self.sizes().zip(limits).all(|(size, &limit)| size <= limit)
    }

    /// The device's limit on each size. The attributes of the other sizes come right after `width`.
    fn limits(&self, device: &Device, width: Attribute) -> Result<Vec<usize>> {
        let ids = (width.0..).take(self.sizes().count());
        ids.map(|id| Ok(device.raw_attribute(Attribute(id))? as usize)).collect()
    }

    /// The attributes that limit the width of a texture, and of a surface.
    fn first_limits(&self) -> (Attribute, Attribute) {
        let texture = match (self.dimensions, self.layered, self.levels > 1) {
            (1, true, _) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_WIDTH,
            (1, _, true) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH,
            (1, ..) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH,
            (2, true, _) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_WIDTH,
            (2, _, true) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH,
            (2, ..) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH,
            _ => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH,
        };
        let surface = match (self.dimensions, self.layered) {
            (1, true) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_LAYERED_WIDTH,
            (1, _) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_WIDTH,
            (2, true) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_WIDTH,
            (2, _) => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_WIDTH,
            _ => Attribute::CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_WIDTH,
        };
        (texture, surface)
    }
}

impl<const N: usize> From<[usize; N]> for ArrayShape {
    fn from(extent: [usize; N]) -> Self {
        Self::new(extent)
    }
}

impl fmt::Display for ArrayShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self.extent[..self.dimensions])?;
        if let Some(layers) = self.layers() {
            write!(f, " in {layers} layers")?;
        }
        if self.levels != 1 {
            write!(f, " with {} levels", self.levels)?;
        }
        Ok(())
    }
}
