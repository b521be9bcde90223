//! Tensor maps, and the tiles that kernels move through them.

use std::ffi::c_void;
use std::slice;

use bytemuck::Pod;
use custrata_sys::{
    CUdevice_attribute, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill,
    CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use crate::entry::Out;
use crate::state::{Call, Status, require};
use crate::{Fault, Launch};

/// Element sizes, indexed by `CUtensorMapDataType`. The floats start at [`FIRST_FLOAT`].
const ELEMENT_BYTES: [u64; 13] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4];
const FIRST_FLOAT: u32 = CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16.0;
/// Tells our maps from other bytes. A map's words are this, the address, the rank, whether it
/// fills with NaN, and then two for each dimension.
const MAGIC: u64 = u64::from_le_bytes(*b"tensor 1");

#[derive(Clone, Copy)]
struct Dimension {
    extent: u64,
    stride: u64,
    tile: u64,
    step: u64,
}

impl Dimension {
    fn encode(self) -> [u64; 2] {
        [self.extent | self.tile << 48, self.stride | self.step << 48]
    }

    fn decode(words: &[u64]) -> Self {
        let low = |word: u64| word & ((1 << 48) - 1);
        let (tile, step) = (words[0] >> 48, (words[1] >> 48).max(1));
        Self { extent: low(words[0]), stride: low(words[1]), tile, step }
    }
}

impl Call<'_> {
    /// Interleaved layouts and packed elements are not simulated.
    pub(crate) unsafe fn cuTensorMapEncodeTiled(
        &mut self,
        out: Out<CUtensorMap>,
        element: CUtensorMapDataType,
        rank: u32,
        address: *mut c_void,
        extents: *const u64,
        strides: *const u64,
        tile: *const u32,
        steps: *const u32,
        interleave: CUtensorMapInterleave,
        swizzle: CUtensorMapSwizzle,
        promotion: CUtensorMapL2promotion,
        fill: CUtensorMapFloatOOBfill,
    ) -> Status {
        let device = self.current()?.device;
        let support = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED;
        self.require_feature(device, support)?;
        require((element.0 as usize) < ELEMENT_BYTES.len() && (1..=5).contains(&rank))?;
        require(interleave.0 == 0 && swizzle.0 <= 3 && promotion.0 <= 3)?;
        require(fill.0 == 0 || (fill.0 == 1 && element.0 >= FIRST_FLOAT))?;
        require(!address.is_null() && address.addr().is_multiple_of(16))?;
        require(!(extents.is_null() || strides.is_null() || tile.is_null() || steps.is_null()))?;
        let (size, rank) = (ELEMENT_BYTES[element.0 as usize], rank as usize);
        // SAFETY: the caller gives an entry for each dimension, but no stride for the first.
        let (extents, strides, tile, steps) = unsafe {
            use slice::from_raw_parts as list;
            (list(extents, rank), list(strides, rank - 1), list(tile, rank), list(steps, rank))
        };
        let row = u64::from(tile[0]) * size;
        require(row.is_multiple_of(16) && (swizzle.0 == 0 || row <= 16 << swizzle.0))?;
        require(strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40))?;
        let mut words = vec![MAGIC, address.addr() as u64, rank as u64, fill.0.into()];
        for axis in 0..rank {
            let (extent, tile, step) = (extents[axis], tile[axis].into(), steps[axis].into());
            require((1..=1 << 32).contains(&extent) && (1..=256).contains(&tile))?;
            require((1..=8).contains(&step))?;
            let (stride, step) = if axis == 0 { (size, 1) } else { (strides[axis - 1], step) };
            words.extend(Dimension { extent, stride, tile, step }.encode());
        }
        let mut map = CUtensorMap::default();
        map.opaque[..words.len()].copy_from_slice(&words);
        out.set(map)
    }
}

impl Launch<'_> {
    /// The address of each element of a tile, or `None` beyond the tensor's edge; and whether the
    /// map fills with NaN.
    fn tile<T>(&mut self, index: usize, origin: &[i32]) -> Result<(Vec<Option<u64>>, bool), Fault> {
        let [magic, address, rank, fill, words @ ..] = self.arg::<[u64; 16]>(index)?;
        let (given, size) = (origin.len(), size_of::<T>());
        if (magic, rank, Dimension::decode(&words).stride) != (MAGIC, given as u64, size as u64) {
            let what =
                format!("has no map of {given} dimensions of {size}-byte elements at {index}");
            return Err(self.misuse(&what));
        }
        let mut addresses = vec![Some(address)];
        for (dimension, &start) in words.chunks(2).map(Dimension::decode).zip(origin) {
            let offsets = (0..dimension.tile).step_by(dimension.step as usize).map(|i| {
                let at = i.checked_add_signed(start.into()).filter(|&at| at < dimension.extent);
                at.map(|at| at.wrapping_mul(dimension.stride))
            });
            let inner = &addresses;
            addresses = offsets
                .flat_map(|offset| inner.iter().map(move |&at| Some(at?.wrapping_add(offset?))))
                .collect();
        }
        Ok((addresses, fill != 0))
    }

    /// Loads the tile at `origin` through the tensor map in parameter `index`. Its elements come
    /// row by row, never swizzled, and those beyond the tensor's edge are 0 or NaN.
    pub fn read_tile<T: Pod>(&mut self, index: usize, origin: &[i32]) -> Result<Vec<T>, Fault> {
        let (addresses, fills_with_nan) = self.tile::<T>(index, origin)?;
        let mut beyond = T::zeroed();
        bytemuck::bytes_of_mut(&mut beyond).fill(if fills_with_nan { 0xff } else { 0 });
        let read = |at: Option<u64>| at.map_or(Ok(beyond), |at| Ok(self.read(at, 1)?[0]));
        addresses.into_iter().map(read).collect()
    }

    /// Stores a whole tile, laid out as for [`Launch::read_tile`]. Elements beyond the tensor's
    /// edge are skipped.
    pub fn write_tile<T: Pod>(
        &mut self,
        index: usize,
        origin: &[i32],
        tile: &[T],
    ) -> Result<(), Fault> {
        let (addresses, _) = self.tile::<T>(index, origin)?;
        if addresses.len() != tile.len() {
            let what = format!("stores {} elements as a tile of {}", tile.len(), addresses.len());
            return Err(self.misuse(&what));
        }
        let mut within = addresses.into_iter().zip(tile).filter_map(|(at, &v)| Some((at?, v)));
        within.try_for_each(|(at, value)| self.write(at, &[value]))
    }
}
