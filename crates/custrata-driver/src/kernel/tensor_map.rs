//! Tensor maps, through which kernels move whole tiles with the Tensor Memory Accelerator.

use std::{fmt, ptr};

use custrata_sys::{
    CUdevice_attribute, CUtensorMap, CUtensorMapDataType as DataType, CUtensorMapFloatOOBfill,
    CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::args::Seal;
use crate::{Arg, ArgList, Error, ErrorKind, Refused, Result, Slice, SliceMut, View, ViewMut};

const MAX_RANK: usize = 5;

/// What a tensor's elements are to the hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum TensorElement {
    /// `u8`, or any other single byte.
    U8 = DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8.0,
    /// `u16`.
    U16 = DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16.0,
    /// `u32`.
    U32 = DataType::CU_TENSOR_MAP_DATA_TYPE_UINT32.0,
    /// `i32`.
    I32 = DataType::CU_TENSOR_MAP_DATA_TYPE_INT32.0,
    /// `u64`.
    U64 = DataType::CU_TENSOR_MAP_DATA_TYPE_UINT64.0,
    /// `i64`.
    I64 = DataType::CU_TENSOR_MAP_DATA_TYPE_INT64.0,
    /// A half-precision float.
    F16 = DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16.0,
    /// A bfloat16.
    Bf16 = DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16.0,
    /// `f32`.
    F32 = DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32.0,
    /// `f32`, loaded as TensorFloat-32.
    Tf32 = DataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32.0,
    /// `f64`.
    F64 = DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64.0,
}

impl TensorElement {
    fn bytes(self) -> u64 {
        match self {
            Self::U8 => 1,
            Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 | Self::Tf32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::Tf32 | Self::F64)
    }
}

/// A tensor of 1 to 5 dimensions, and the tile that a kernel moves at a time. Every list starts
/// with the dimension whose elements are adjacent.
///
/// Interleaved layouts, im2col maps and elements smaller than a byte are not offered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct TensorLayout {
    element: TensorElement,
    extents: Vec<u64>,
    tile: Vec<u32>,
    strides: Vec<u64>,
    steps: Vec<u32>,
    swizzle_bytes: u32,
    l2_promotion_bytes: u32,
    fills_with_nan: bool,
}

impl TensorLayout {
    /// A tensor with no gaps. A tile has up to 256 elements in each dimension, and its rows, like
    /// the tensor's, are a multiple of 16 bytes.
    pub fn new<const RANK: usize>(
        element: TensorElement,
        extents: [usize; RANK],
        tile: [u32; RANK],
    ) -> Self {
        let extents = extents.map(|extent| extent as u64).to_vec();
        let strides = extents[..RANK.saturating_sub(1)].iter().scan(element.bytes(), |size, &n| {
            *size = size.saturating_mul(n);
            Some(*size)
        });
        Self {
            element,
            strides: strides.collect(),
            extents,
            tile: tile.into(),
            steps: vec![1; RANK],
            swizzle_bytes: 0,
            l2_promotion_bytes: 0,
            fills_with_nan: false,
        }
    }

    /// The bytes from one index to the next in each dimension but the first: multiples of 16.
    pub fn stride_bytes(self, strides: &[usize]) -> Self {
        Self { strides: strides.iter().map(|&stride| stride as u64).collect(), ..self }
    }

    /// Takes only every so many elements of a tile, from 1 to 8, in each dimension but the first.
    pub fn steps(self, steps: &[u32]) -> Self {
        Self { steps: [&[1], steps].concat(), ..self }
    }

    /// Swizzles a tile in shared memory over 32, 64 or 128 bytes, which its rows may not exceed.
    pub fn swizzle_bytes(self, bytes: u32) -> Self {
        Self { swizzle_bytes: bytes, ..self }
    }

    /// Fills the L2 cache 64, 128 or 256 bytes at a time.
    pub fn l2_promotion_bytes(self, bytes: u32) -> Self {
        Self { l2_promotion_bytes: bytes, ..self }
    }

    /// Loads floats beyond the tensor's edge as NaN, not as 0.
    pub fn fill_with_nan(self) -> Self {
        Self { fills_with_nan: true, ..self }
    }

    /// The bytes from the first element to the end of the last, if the layout is valid.
    fn span(&self) -> Result<u128> {
        let (rank, element) = (self.extents.len(), self.element.bytes());
        let row = self.tile.first().map_or(0, |&width| u64::from(width) * element);
        let rules = [
            ((1..=MAX_RANK).contains(&rank), "1 to 5 dimensions"),
            (self.extents.iter().all(|n| (1..=1 << 32).contains(n)), "extents of 1 to 2^32"),
            (
                self.strides.len() + 1 == rank && self.steps.len() == rank,
                "a stride and a step for each dimension but the first",
            ),
            (
                self.strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40),
                "strides that are multiples of 16 bytes below 2^40, so pad its rows",
            ),
            (self.tile.iter().all(|n| (1..=256).contains(n)), "a tile with extents of 1 to 256"),
            (row.is_multiple_of(16), "a tile whose rows are a multiple of 16 bytes"),
            (self.steps.iter().all(|n| (1..=8).contains(n)), "steps of 1 to 8"),
            (
                self.swizzle_bytes == 0
                    || (matches!(self.swizzle_bytes, 32 | 64 | 128)
                        && row <= self.swizzle_bytes.into()),
                "a swizzle of 32, 64 or 128 bytes that holds a row of the tile",
            ),
            (
                matches!(self.l2_promotion_bytes, 0 | 64 | 128 | 256),
                "an L2 promotion of 64, 128 or 256 bytes",
            ),
            (!self.fills_with_nan || self.element.is_float(), "float elements to fill with NaN"),
        ];
        if let Some((_, rule)) = rules.into_iter().find(|&(holds, _)| !holds) {
            let message = format!("a tensor map needs {rule}: {self:?}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let strides = [element].into_iter().chain(self.strides.iter().copied());
        let offsets = self.extents.iter().zip(strides).map(|(n, s)| (n - 1) as u128 * s as u128);
        Ok(offsets.sum::<u128>() + u128::from(element))
    }
}

/// A kernel argument that describes a tensor in `memory`: a buffer that it owns, or a slice that
/// it borrows. Passing `&map` reads that memory, and `&mut map` writes it.
///
/// The kernel declares it as `const __grid_constant__ CUtensorMap`.
pub struct TensorMap<V> {
    raw: CUtensorMap,
    /// The address and the size of the memory that `raw` describes.
    described: (u64, usize),
    memory: V,
}

impl<V: View> TensorMap<V> {
    /// Describes the tensor at the start of `memory`, which is aligned to 16 bytes.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) before compute capability 9.0, and
    /// [`OutOfBounds`](ErrorKind::OutOfBounds) if the tensor is larger than the memory.
    pub fn new(memory: V, layout: &TensorLayout) -> Result<Self, Refused<V>> {
        let slice = memory.as_slice();
        let described = (slice.address(), slice.bytes());
        match Self::encode(slice, layout) {
            Ok(raw) => Ok(Self { raw, described, memory }),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }

    fn encode(slice: Slice<'_, V::Element>, layout: &TensorLayout) -> Result<CUtensorMap> {
        let span = layout.span()?;
        let (context, address) = (slice.as_use().resource.context(), slice.address());
        let support = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED;
        if context.device().raw_attribute(support)? == 0 {
            let message = format!("{:?} has no tensor maps; pass the buffer", context.device());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if span > slice.bytes() as u128 {
            let bytes = slice.bytes();
            let message = format!("the tensor spans {span} bytes, but its memory has {bytes}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        if !address.is_multiple_of(16) {
            let message = format!("a tensor must start at a multiple of 16, not at {address:#x}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // The driver numbers both kinds of size by powers of two, starting at 1.
        let doublings =
            |bytes: u32, least: u32| (bytes / least).checked_ilog2().map_or(0, |n| n + 1);
        // The driver wants a list of strides even where there are none.
        let strides = [&layout.strides[..], &[0]].concat();
        let mut raw = CUtensorMap::default();
        // SAFETY: each list has an entry for every dimension, and the output is a live local.
        context.call(|driver| unsafe {
            driver.cuTensorMapEncodeTiled(
                &raw mut raw,
                DataType(layout.element as u32),
                layout.extents.len() as u32,
                ptr::without_provenance_mut(address as usize),
                layout.extents.as_ptr(),
                strides.as_ptr(),
                layout.tile.as_ptr(),
                layout.steps.as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle(doublings(layout.swizzle_bytes, 32)),
                CUtensorMapL2promotion(doublings(layout.l2_promotion_bytes, 64)),
                CUtensorMapFloatOOBfill(layout.fills_with_nan.into()),
            )
        })?;
        Ok(raw)
    }

    /// Borrows the memory, for copies and other launches.
    pub fn memory(&self) -> Slice<'_, V::Element> {
        self.memory.as_slice()
    }

    /// Borrows the memory uniquely.
    pub fn memory_mut(&mut self) -> SliceMut<'_, V::Element>
    where
        V: ViewMut,
    {
        self.memory.as_slice_mut()
    }

    /// Gives the memory back.
    pub fn into_memory(self) -> V {
        self.memory
    }
}

#[derive(Debug)]
pub enum Mapped {}

/// A user's own view can lend other memory than it did at first, which may be freed by now. The
/// kernel then gets a blank map, and faults.
fn push_map(list: &mut ArgList<'_>, raw: CUtensorMap, is_current: bool) {
    list.push(if is_current { raw } else { CUtensorMap::default() }.opaque);
}

impl<'a, 'b: 'a, V: View> Arg<'a, Mapped> for &'b TensorMap<V> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let memory = self.memory();
        list.declare_buffer(memory.as_use(), memory.address(), memory.bytes());
        push_map(list, self.raw, self.described == (memory.address(), memory.bytes()));
    }
}

impl<'a, 'b: 'a, V: ViewMut> Arg<'a, Mapped> for &'b mut TensorMap<V> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let memory = self.memory.as_slice_mut();
        list.declare_buffer(memory.as_use(), memory.address(), memory.bytes());
        push_map(list, self.raw, self.described == (memory.address(), memory.bytes()));
    }
}

impl<V: fmt::Debug> fmt::Debug for TensorMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMap({:?})", self.memory)
    }
}
