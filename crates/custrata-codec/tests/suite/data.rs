//! Objects to pack, and ways to damage them.

use std::f32::consts::TAU;

use custrata_codec::{Element, encode, plan};
use fastrand::Rng;

pub const BLOCK: usize = 8192;

pub const ELEMENTS: [Element; 13] = {
    use Element::*;
    [Unknown, U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64]
};

/// An element's bytes, and for a float the bits of its exponent.
fn form(element: Element) -> (usize, Option<u32>) {
    use Element::*;
    match element {
        Unknown | U8 | I8 => (1, None),
        U16 | I16 => (2, None),
        U32 | I32 => (4, None),
        U64 | I64 => (8, None),
        F16 => (2, Some(5)),
        Bf16 => (2, Some(8)),
        F32 => (4, Some(8)),
        F64 => (8, Some(11)),
    }
}

pub fn bytes_of(element: Element, values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let size = form(element).0;
    values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(size)).collect()
}

pub fn noise(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// Normally distributed values, as a model's weights are, cut to a float with 8 bits of exponent.
pub fn weights(random: &mut Rng, element: Element, count: usize) -> Vec<u8> {
    let mut normal = || (-2.0 * random.f32().ln()).sqrt() * (random.f32() * TAU).cos() * 0.02;
    let dropped = 32 - 8 * form(element).0;
    bytes_of(element, (0..count).map(|_| u64::from(normal().to_bits() >> dropped)))
}

/// Exponents that thin out away from a random one, among zeros of both signs, subnormals,
/// infinities, and NaNs with payloads.
fn floats(random: &mut Rng, bits: u32, exponent_bits: u32, count: usize) -> Vec<u64> {
    let (shift, ones) = (bits - 1 - exponent_bits, (1 << exponent_bits) - 1);
    let (top, spread) = (random.u64(..), [0.0, 0.5, 1.5, 4.0, 12.0][random.usize(..5)]);
    let value = |_| {
        let usual = top.wrapping_sub((-random.f64().ln() * spread) as u64) & ones;
        let (exponent, sign, other) = (random.u8(..200), 1 << (bits - 1), random.u64(..));
        match exponent {
            0 => other & sign,
            1 => other & !(ones << shift),
            2 => other & sign | ones << shift,
            3 => other | ones << shift,
            _ => other & !(ones << shift) | usual << shift,
        }
    };
    (0..count).map(value).collect()
}

/// Offsets or steps of a random width, often around the ends of the signed or unsigned range.
fn integers(random: &mut Rng, bits: u32, count: usize) -> Vec<u64> {
    let mask = u64::MAX.unbounded_shr(64 - random.u32(..=bits));
    let middle = [0, 1 << (bits - 1), random.u64(..)][random.usize(..3)];
    let (base, is_walk, mut sum) = (middle.wrapping_sub(mask / 2), random.bool(), random.u64(..));
    let value = |_| {
        let next = base.wrapping_add(random.u64(..) & mask);
        sum = sum.wrapping_add(next);
        if is_walk { sum } else { next }
    };
    (0..count).map(value).collect()
}

/// Up to `blocks` blocks of different kinds, cut at any byte.
pub fn mixture(random: &mut Rng, element: Element, blocks: usize) -> Vec<u8> {
    let (size, exponent_bits) = form(element);
    let (bits, count) = (size as u32 * 8, BLOCK / size);
    let block = |_| match (random.u8(..8), exponent_bits) {
        (0, _) => noise(random, BLOCK),
        (1, _) => bytes_of(element, vec![random.u64(..); count]),
        (2, _) => {
            let mut almost_zeros = vec![0; BLOCK];
            almost_zeros[[0, BLOCK - 1, random.usize(..BLOCK)][random.usize(..3)]] = 1;
            almost_zeros
        }
        (_, Some(exponent_bits)) => bytes_of(element, floats(random, bits, exponent_bits, count)),
        (_, None) => bytes_of(element, integers(random, bits, count)),
    };
    let mut bytes: Vec<_> = (0..blocks).flat_map(block).collect();
    let cut = [0, random.usize(..BLOCK), BLOCK - random.usize(..600)][random.usize(..3)];
    bytes.truncate(bytes.len() - cut);
    bytes
}

/// The packed bytes, if packing pays.
pub fn pack(raw: &[u8], element: Element) -> Option<Vec<u8>> {
    let plan = plan(raw, element)?;
    let mut packed = vec![0xa5; plan.packed_len()];
    encode(plan, raw, &mut packed).unwrap();
    Some(packed)
}

/// A mixture that packs, and its packed bytes after some harm to them.
pub fn damaged(random: &mut Rng, element: Element) -> (Vec<u8>, Vec<u8>) {
    let (raw, mut packed) = loop {
        let raw = mixture(random, element, 2);
        if let Some(packed) = pack(&raw, element) {
            break (raw, packed);
        }
    };
    let (len, entries_end) = (packed.len(), packed.len().min(48));
    match random.u8(..7) {
        0 => packed[random.usize(..entries_end)] ^= 1 << random.u8(..8),
        1 => packed[4] = random.u8(..10),
        2 => random.fill(&mut packed[20..32]),
        3 => packed[[23, 27, 28, 31][random.usize(..4)]] = random.u8(..),
        4 => random.fill(&mut packed[entries_end..]),
        5 => packed[entries_end..].fill(0xff),
        _ => packed.truncate(random.usize(..len)),
    }
    (raw, packed)
}
