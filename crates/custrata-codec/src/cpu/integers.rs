//! The integer code. A block is rows of 32 vectors of 16 bytes. Lane `n` takes vector `n` of every
//! row, and has a bit stream of its own, whose words alternate with the other lanes'.

use crate::format::{Code, Integers, LANES, ROW_BYTES, Type, VECTOR_BYTES};

fn low_bits(count: usize) -> u64 {
    u64::MAX.unbounded_shr(64 - count as u32)
}

fn widen(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Chooses offsets from a base, or deltas if those are smaller. Bytes never use deltas.
pub(super) fn choose(block: &[u8], kind: Type) -> Code {
    let values: Vec<_> = block.chunks(kind.size()).map(widen).collect();
    let bits = kind.size() * 8;
    let spanning = |is_deltas, origin: u64, differences: &mut dyn Iterator<Item = u64>| {
        let signed =
            differences.map(|difference| (difference << (64 - bits)) as i64 >> (64 - bits));
        let (least, most) = signed
            .fold((i64::MAX, i64::MIN), |(least, most), next| (least.min(next), most.max(next)));
        let base = origin.wrapping_add_signed(least) & low_bits(bits);
        let width = 64 - most.abs_diff(least).leading_zeros() as usize;
        Code::Integers(Integers { is_deltas, base, width })
    };
    let first = values[0];
    let offsets = spanning(false, first, &mut values.iter().map(|value| value.wrapping_sub(first)));
    let deltas = spanning(true, 0, &mut values.windows(2).map(|two| two[1].wrapping_sub(two[0])));
    let len = |code: Code| code.payload_len(kind, block.len());
    if kind != Type::Int8 && len(deltas) < len(offsets) { deltas } else { offsets }
}

/// Encodes a block. `payload` must start as zeros.
pub(super) fn encode(code: Integers, kind: Type, block: &[u8], payload: &mut [u8]) {
    let (size, mask) = (kind.size(), low_bits(kind.size() * 8));
    let (start, streams) = payload.split_at_mut(code.streams_start());
    let mut before = 0;
    if code.is_deltas {
        before = widen(&block[..size]).wrapping_sub(code.base) & mask;
        start.copy_from_slice(&before.to_le_bytes());
    }
    let (words, per_vector) = (streams.as_chunks_mut().0, VECTOR_BYTES / size);
    for (index, value) in block.chunks(size).map(widen).enumerate() {
        let offset = value.wrapping_sub(before).wrapping_sub(code.base) & mask;
        before = if code.is_deltas { value } else { 0 };
        let (vector, place) = (index / per_vector, index % per_vector);
        let bit = (vector / LANES * per_vector + place) * code.width;
        let (mut bits, mut at) =
            (u128::from(offset) << (bit % 32), bit / 32 * LANES + vector % LANES);
        while bits != 0 {
            words[at] = (u32::from_le_bytes(words[at]) | bits as u32).to_le_bytes();
            (bits, at) = (bits >> 32, at + LANES);
        }
    }
}

/// Decodes a block. `payload` must have the length that `code` calls for.
pub(super) fn decode(code: Integers, kind: Type, payload: &[u8], block: &mut [u8]) {
    match kind.size() {
        1 => decode_as::<1>(code, payload, block),
        2 => decode_as::<2>(code, payload, block),
        4 => decode_as::<4>(code, payload, block),
        _ => decode_as::<8>(code, payload, block),
    }
}

/// Reads `count` bits, at most 32, at the same position of every lane's stream.
#[inline]
fn fields(streams: &[[[u8; 4]; LANES]], bit: usize, count: usize) -> [u32; LANES] {
    let words = |index| streams.get(index).unwrap_or(&[[0; 4]; LANES]);
    let (low, high) = (words(bit / 32), words(bit / 32 + 1));
    let (shift, mask) = (bit % 32, low_bits(count) as u32);
    std::array::from_fn(|lane| {
        let (low, high) = (u32::from_le_bytes(low[lane]), u32::from_le_bytes(high[lane]));
        (low >> shift | high << 1 << (31 - shift)) & mask
    })
}

fn decode_as<const SIZE: usize>(code: Integers, payload: &[u8], block: &mut [u8]) {
    let (start, streams) = payload.split_at(code.streams_start());
    let (streams, mut before) = (streams.as_chunks().0.as_chunks().0, widen(start));
    let (Integers { base, width, .. }, per_vector) = (code, VECTOR_BYTES / SIZE);
    let (mut bit, mut offsets) = (0, [0; ROW_BYTES]);
    for row in block.chunks_mut(ROW_BYTES) {
        for place in 0..per_vector {
            let low = fields(streams, bit, width.min(32));
            let high = if width > 32 { fields(streams, bit + 32, width - 32) } else { [0; LANES] };
            for lane in 0..LANES {
                offsets[lane * per_vector + place] =
                    u64::from(low[lane]) | u64::from(high[lane]) << 32;
            }
            bit += width;
        }
        let elements = row.as_chunks_mut::<SIZE>().0.iter_mut().zip(&offsets);
        if code.is_deltas {
            for (element, &offset) in elements {
                before = before.wrapping_add(base.wrapping_add(offset));
                element.copy_from_slice(&before.to_le_bytes()[..SIZE]);
            }
        } else {
            for (element, &offset) in elements {
                element.copy_from_slice(&base.wrapping_add(offset).to_le_bytes()[..SIZE]);
            }
        }
    }
}
