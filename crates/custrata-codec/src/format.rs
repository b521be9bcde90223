//! The packed format: a header, an entry for each block, the tail, and the blocks' payloads.
//!
//! `gpu/format.cuh` must match this file. The manual specifies the format.

use std::ops::Range;

use custrata_driver::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"CPK1";
pub(crate) const HEADER_BYTES: usize = 16;
pub(crate) const ENTRY_BYTES: usize = 16;
pub(crate) const BLOCK_BYTES: usize = 8192;
/// A block's length is a multiple of this. The rest of an object is its tail.
const GRANULE: usize = 64;
/// Payloads start at multiples of this.
pub(crate) const UNIT: usize = 8;
/// The longest object: an entry's 32-bit start, in units, can point no further.
const MAX_BYTES: usize = u32::MAX as usize * UNIT;
pub(crate) const LANES: usize = 32;
pub(crate) const VECTOR_BYTES: usize = 16;
pub(crate) const ROW_BYTES: usize = LANES * VECTOR_BYTES;

/// The last byte of an entry. Any value under `REPEATED` is the float code's count of literals.
const REPEATED: u8 = 0xf0;
const STORED: u8 = 0xf1;
const OFFSETS: u8 = 0xf2;
const DELTAS: u8 = 0xf3;

/// The escapes from each level of the float code are padded to a multiple of this.
pub(crate) const ESCAPE_UNITS: [usize; 3] = [16, 16, 8];
/// The most escapes from each level, as limited by an entry's fields and the decoder's shared
/// memory.
pub(crate) const MOST_ESCAPES: [usize; 3] = [4080, 2048, (REPEATED as usize - 1) * 8];

pub(crate) fn damage(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Corrupt, format!("the packed bytes are damaged: {problem}"))
}

/// What the header says of the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Bytes,
    Int8,
    Int16,
    Int32,
    Int64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Type {
    fn from_number(number: u32) -> Option<Self> {
        use Type::*;
        [Bytes, Int8, Int16, Int32, Int64, F16, Bf16, F32, F64].get(number as usize).copied()
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::Bytes | Self::Int8 => 1,
            Self::Int16 | Self::F16 | Self::Bf16 => 2,
            Self::Int32 | Self::F32 => 4,
            Self::Int64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64)
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

/// How an object of some length divides into blocks and a tail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape(usize);

impl Shape {
    /// `None` if the object is too short or too long to be packed.
    pub(crate) fn of(len: usize) -> Option<Self> {
        (GRANULE..=MAX_BYTES).contains(&len).then_some(Self(len))
    }

    /// The shape of `raw` bytes, if `packed` bytes reach as far as its payloads' start.
    pub(crate) fn for_decoding(packed: usize, raw: usize) -> Result<Self> {
        Self::of(raw)
            .filter(|shape| shape.payloads_start() <= packed)
            .ok_or_else(|| damage(format_args!("{packed} of them cannot hold {raw} raw bytes")))
    }

    pub(crate) fn len(self) -> usize {
        self.0
    }

    pub(crate) fn body_len(self) -> usize {
        self.0 / GRANULE * GRANULE
    }

    pub(crate) fn blocks(self) -> usize {
        self.body_len().div_ceil(BLOCK_BYTES)
    }

    /// Where a block is in the raw bytes.
    pub(crate) fn block(self, index: usize) -> Range<usize> {
        index * BLOCK_BYTES..self.body_len().min((index + 1) * BLOCK_BYTES)
    }

    /// Where the tail is in the packed bytes.
    pub(crate) fn tail(self) -> Range<usize> {
        let start = HEADER_BYTES + self.blocks() * ENTRY_BYTES;
        start..start + self.0 % GRANULE
    }

    pub(crate) fn payloads_start(self) -> usize {
        self.tail().end.next_multiple_of(UNIT)
    }

    pub(crate) fn header(self, kind: Type) -> [u8; HEADER_BYTES] {
        let first = u128::from(u32::from_le_bytes(MAGIC));
        (first | (kind as u128) << 32 | (self.0 as u128) << 64).to_le_bytes()
    }

    /// The type in the header of `packed`, if that is a header for this shape.
    pub(crate) fn read_header(self, packed: &[u8]) -> Result<Type> {
        let number = |bytes: &[u8; 8]| (u64::from_le_bytes(*bytes) >> 32) as u32;
        let kind = packed.first_chunk().map(number).and_then(Type::from_number);
        kind.filter(|&kind| packed.starts_with(&self.header(kind)))
            .ok_or_else(|| damage(format_args!("their header is not one for {} raw bytes", self.0)))
    }
}

/// How a block is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Repeated(u64),
    Stored,
    Integers(Integers),
    Floats([Level; 3]),
}

/// Each element is `base` plus an offset of `width` bits. With deltas, the previous element is
/// added too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Integers {
    pub(crate) is_deltas: bool,
    pub(crate) base: u64,
    pub(crate) width: usize,
}

impl Integers {
    /// The bytes before the bit streams. Deltas keep there the value before the first element.
    pub(crate) fn streams_start(self) -> usize {
        if self.is_deltas { 8 } else { 0 }
    }
}

/// One level of the float code: three symbols have codes, and the others escape to the next level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Level {
    pub(crate) common: [u8; 3],
    /// The number of symbols that escape, padding included.
    pub(crate) escapes: usize,
}

/// Where the parts of a float block's payload are.
pub(crate) struct FloatLayout {
    /// The elements' low halves, then the low halves of what is left, and so on down to bytes.
    pub(crate) planes: Range<usize>,
    pub(crate) codes: [Range<usize>; 3],
    pub(crate) bit_planes: Range<usize>,
    pub(crate) literals: Range<usize>,
}

impl FloatLayout {
    pub(crate) fn new(levels: &[Level; 3], kind: Type, bytes: usize) -> Self {
        let (count, mut end) = (bytes / kind.size(), 0);
        let mut next = |len| {
            end += len;
            end - len..end
        };
        let planes = next(bytes - count);
        let codes = [count, levels[0].escapes, levels[1].escapes].map(|codes| next(codes / 4));
        let bit_planes = next(if kind == Type::F16 { count / 8 * 3 } else { 0 });
        let start = end.next_multiple_of(UNIT);
        Self { planes, codes, bit_planes, literals: start..start + levels[2].escapes }
    }
}

impl Code {
    /// The payload's length for a block of `bytes`, a multiple of [`UNIT`].
    pub(crate) fn payload_len(&self, kind: Type, bytes: usize) -> usize {
        match self {
            Self::Repeated(_) => 0,
            Self::Stored => bytes,
            Self::Integers(code) => {
                let per_lane = bytes.div_ceil(ROW_BYTES) * VECTOR_BYTES / kind.size();
                code.streams_start() + (per_lane * code.width).div_ceil(32) * LANES * 4
            }
            Self::Floats(levels) => FloatLayout::new(levels, kind, bytes).literals.end,
        }
    }

    /// The entry of a block whose payload is at `start`.
    pub(crate) fn entry(&self, start: usize) -> [u8; ENTRY_BYTES] {
        let tagged = |tag: u8, base: u64, width: usize| {
            u128::from(base) | (width as u128) << 64 | u128::from(tag) << 88
        };
        let rest = match *self {
            Self::Repeated(value) => tagged(REPEATED, value, 0),
            Self::Stored => tagged(STORED, 0, 0),
            Self::Integers(Integers { is_deltas, base, width }) => {
                tagged(if is_deltas { DELTAS } else { OFFSETS }, base, width)
            }
            Self::Floats(levels) => (0..3).fold(0, |words, i| {
                let Level { common: [a, b, c], escapes } = levels[i];
                let word = u32::from_le_bytes([a, b, c, (escapes / ESCAPE_UNITS[i]) as u8]);
                words | u128::from(word) << (32 * i)
            }),
        };
        ((start / UNIT) as u128 | rest << 32).to_le_bytes()
    }

    /// An entry's code and its payload's start, or `None` if no block of that type has it.
    pub(crate) fn from_entry(entry: &[u8; ENTRY_BYTES], kind: Type) -> Option<(Self, usize)> {
        let whole = u128::from_le_bytes(*entry);
        let (base, width, tag) = ((whole >> 32) as u64, usize::from(entry[12]), entry[15]);
        let code = match tag {
            REPEATED => Self::Repeated(base),
            STORED => Self::Stored,
            OFFSETS | DELTAS if kind.is_integer() && width <= kind.size() * 8 => {
                let is_deltas = tag == DELTAS;
                (!is_deltas || kind != Type::Int8).then_some(Self::Integers(Integers {
                    is_deltas,
                    base,
                    width,
                }))?
            }
            ..REPEATED if kind.is_float() => {
                let levels: [Level; 3] = std::array::from_fn(|i| {
                    let [a, b, c, units] = entry.as_chunks().0[i + 1];
                    Level { common: [a, b, c], escapes: usize::from(units) * ESCAPE_UNITS[i] }
                });
                (levels[1].escapes <= MOST_ESCAPES[1]).then_some(Self::Floats(levels))?
            }
            _ => return None,
        };
        Some((code, whole as u32 as usize * UNIT))
    }
}
