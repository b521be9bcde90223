//! Whether an object is worth packing, and how.

use custrata_driver::{Error, ErrorKind, Result};

use crate::format::{Shape, Type};

/// The type of an object's elements, which chooses its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Element {
    /// Only blocks that repeat one value, of 1, 2, 4 or 8 bytes, are packed.
    Unknown,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl From<Element> for Type {
    fn from(element: Element) -> Self {
        // The integer code's differences wrap, so it serves both signs alike.
        match element {
            Element::Unknown => Self::Bytes,
            Element::U8 | Element::I8 => Self::Int8,
            Element::U16 | Element::I16 => Self::Int16,
            Element::U32 | Element::I32 => Self::Int32,
            Element::U64 | Element::I64 => Self::Int64,
            Element::F16 => Self::F16,
            Element::Bf16 => Self::Bf16,
            Element::F32 => Self::F32,
            Element::F64 => Self::F64,
        }
    }
}

/// How to pack the bytes that were measured. It holds only while they are unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) shape: Shape,
    pub(crate) kind: Type,
    packed_len: usize,
}

impl Plan {
    /// The plan for blocks whose payloads are `saved` bytes shorter than they are, if the object
    /// then shrinks by a twentieth.
    pub(crate) fn if_worthwhile(shape: Shape, kind: Type, saved: usize) -> Option<Self> {
        let packed_len = (shape.payloads_start() + shape.body_len()).checked_sub(saved)?;
        let pays = packed_len <= shape.len() - shape.len() / 20;
        (pays && packed_len >= shape.payloads_start()).then_some(Self { shape, kind, packed_len })
    }

    /// The length of the raw bytes.
    pub fn raw_len(&self) -> usize {
        self.shape.len()
    }

    /// The length of the packed bytes, a multiple of 8.
    pub fn packed_len(&self) -> usize {
        self.packed_len
    }

    pub(crate) fn check_lengths(&self, raw: usize, packed: usize) -> Result<()> {
        let (planned_raw, planned_packed) = (self.raw_len(), self.packed_len);
        if (raw, packed) == (planned_raw, planned_packed) {
            return Ok(());
        }
        let message = format!(
            "cannot pack {raw} bytes into {packed} by a plan for {planned_raw} into \
             {planned_packed}; use the plan's lengths"
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

/// Whether a few evenly spread blocks save enough for the rest to be measured. `saved_in` gives the
/// bytes that a block saves. The kernel `custrata_sample` must match this function.
pub(crate) fn is_promising(shape: Shape, saved_in: impl Fn(usize) -> usize) -> bool {
    let blocks = shape.blocks();
    let samples = (blocks / 16).clamp(4, 32).min(blocks);
    let saved: usize = (0..samples).map(|i| saved_in((2 * i + 1) * blocks / (2 * samples))).sum();
    saved * 32 >= samples * shape.block(0).len()
}
