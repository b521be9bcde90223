//! The float code. Each element is rotated so that its top byte is its exponent, the *symbol*. The
//! other bytes are stored as they are. Symbols are coded in three levels: at each level, the three
//! most frequent symbols that are left get a 2-bit code, and the fourth code *escapes* to the next
//! level. Symbols that escape from the last level are stored as literals.

use std::array::from_fn;
use std::cmp::Reverse;
use std::iter::zip;
use std::sync::LazyLock;

use crate::format::{BLOCK_BYTES, ESCAPE_UNITS, FloatLayout, Level, MOST_ESCAPES, Type};

const ESCAPE: u16 = 3;
/// Where each of eight codes is in their 16 bits. A GPU then finds four at a time, one to a nibble.
const CODE_SHIFTS: [u32; 8] = [0, 4, 8, 12, 2, 6, 10, 14];
const MAX_SYMBOLS: usize = BLOCK_BYTES / 2;
/// The bits of mantissa in the top byte of a rotated `f16`, which are no part of its symbol.
const F16_MANTISSA_BITS: usize = 3;

/// The block after its rotation. Two 16-bit elements rotate as a single word, and so swap their
/// signs.
fn rotated(block: &[u8], kind: Type) -> Vec<u8> {
    let mut block = block.to_vec();
    for (index, word) in block.as_chunks_mut().0.iter_mut().enumerate() {
        let bits = if kind == Type::F64 { index as u32 % 2 * 4 } else { 1 };
        *word = u32::from_le_bytes(*word).rotate_left(bits).to_le_bytes();
    }
    block
}

fn symbols(rotated: &[u8], kind: Type) -> Vec<u8> {
    let mask = if kind == Type::F16 { u8::MAX << F16_MANTISSA_BITS } else { u8::MAX };
    rotated.chunks(kind.size()).map(|element| element[kind.size() - 1] & mask).collect()
}

/// Gives each level the three most frequent symbols that are left, the lesser first among equals.
pub(super) fn choose(block: &[u8], kind: Type) -> Option<[Level; 3]> {
    let mut counts = [0; 256];
    symbols(&rotated(block, kind), kind).iter().for_each(|&symbol| counts[symbol as usize] += 1);
    let mut ranked: [u8; 256] = from_fn(|symbol| symbol as u8);
    ranked.sort_by_key(|&symbol| Reverse(counts[symbol as usize]));
    let mut left = block.len() / kind.size();
    let levels: [Level; 3] = from_fn(|level| {
        let common: [u8; 3] = ranked.as_chunks().0[level];
        left -= common.iter().map(|&symbol| counts[symbol as usize]).sum::<usize>();
        Level { common, escapes: left.next_multiple_of(ESCAPE_UNITS[level]) }
    });
    zip(levels, MOST_ESCAPES).all(|(level, most)| level.escapes <= most).then_some(levels)
}

/// Encodes a block. `payload` must start as zeros, which also pad its parts.
pub(super) fn encode(levels: &[Level; 3], kind: Type, block: &[u8], payload: &mut [u8]) {
    let (layout, size) = (FloatLayout::new(levels, kind, block.len()), kind.size());
    let (rotated, count) = (rotated(block, kind), block.len() / size);
    for (index, element) in rotated.chunks(size).enumerate() {
        for width in [4, 2, 1].into_iter().filter(|&width| width < size) {
            let below = size - 2 * width;
            payload[below * count + index * width..][..width]
                .copy_from_slice(&element[below..][..width]);
        }
        for (bit, plane) in payload[layout.bit_planes.clone()].chunks_mut(count / 8).enumerate() {
            plane[index / 8] |= (element[1] >> bit & 1) << (index % 8);
        }
    }
    let mut symbols = symbols(&rotated, kind);
    for (Level { common, .. }, codes) in zip(levels, layout.codes) {
        for (octet, codes) in zip(symbols.chunks(8), payload[codes].as_chunks_mut().0) {
            let code = |symbol| common.iter().position(|known| known == symbol);
            let shifted =
                |(symbol, shift)| code(symbol).map_or(ESCAPE, |code| code as u16) << shift;
            *codes = zip(octet, CODE_SHIFTS).map(shifted).sum::<u16>().to_le_bytes();
        }
        symbols.retain(|symbol| !common.contains(symbol));
    }
    payload[layout.literals][..symbols.len()].copy_from_slice(&symbols);
}

/// Room for a level's symbols, and for reading eight at the last of them.
type Symbols = [u8; MAX_SYMBOLS + 8];

const ONES: u64 = u64::from_le_bytes([1; 8]);

/// For the low byte of eight codes, its four codes in their symbols' bytes.
static CODES_IN_BYTES: LazyLock<[u64; 256]> = LazyLock::new(|| {
    from_fn(|codes| u64::from_le_bytes(CODE_SHIFTS.map(|shift| (codes >> shift & 3) as u8)))
});

/// How to move the next escapes to their places among eight symbols.
#[derive(Default)]
struct Moves {
    /// The bytes that are filled from 4, then 2, then 1 bytes below.
    steps: [u64; 3],
    count: usize,
}

/// One bit for each escape among eight codes.
fn escapes_in(codes: u16) -> usize {
    let both = codes & codes >> 1 & 0x5555;
    usize::from((both | both >> 7) as u8)
}

/// Indexed by the result of [`escapes_in`].
static MOVES: LazyLock<[Moves; 256]> = LazyLock::new(|| {
    from_fn(|escapes| {
        let mut moves = Moves::default();
        for place in (0..8).filter(|&i| escapes & escapes_in(ESCAPE << CODE_SHIFTS[i]) != 0) {
            let distance = place - moves.count;
            for (mask, step) in zip(&mut moves.steps, [4, 2, 1]).filter(|it| distance & it.1 != 0) {
                *mask |= 0xff << (8 * (place - distance % step));
            }
            moves.count += 1;
        }
        moves
    })
});

/// Turns a level's codes into symbols, eight at a time and with no branch on their values. `None`
/// if they ask for more escapes than the level has.
fn expand(level: Level, codes: &[u8], escapes: &Symbols, symbols: &mut Symbols) -> Option<()> {
    let (in_bytes, all_moves, [a, b, c]) = (&*CODES_IN_BYTES, &*MOVES, level.common.map(u64::from));
    let mut taken = 0;
    for (&[low, high], octet) in zip(codes.as_chunks().0, symbols.as_chunks_mut().0) {
        let codes = in_bytes[usize::from(low)] | in_bytes[usize::from(high)] << 16;
        let (odd, upper) = (codes & ONES, codes >> 1 & ONES);
        let common = (ONES * a) ^ (odd * (a ^ b)) ^ (upper * (a ^ c));

        let Moves { steps, count } = all_moves[escapes_in(u16::from_le_bytes([low, high]))];
        let next = u64::from_le_bytes(*escapes.get(taken..)?.first_chunk()?);
        let select = |mask: u64, chosen: u64, other: u64| other ^ (other ^ chosen) & mask;
        let moved = zip(steps, [32, 16, 8])
            .fold(next, |next, (mask, bits)| select(mask, next << bits, next));
        *octet = select((odd & upper) * 0xff, moved, common).to_le_bytes();
        taken += count;
    }
    (taken <= level.escapes).then_some(())
}

/// Decodes a block. `payload` must have the length that `levels` call for.
pub(super) fn decode(
    levels: &[Level; 3],
    kind: Type,
    payload: &[u8],
    block: &mut [u8],
) -> Option<()> {
    let FloatLayout { planes, codes, bit_planes, literals } =
        FloatLayout::new(levels, kind, block.len());
    let (mut symbols, mut spare) = (&mut [0; size_of::<Symbols>()], &mut [0; size_of::<Symbols>()]);
    symbols[..literals.len()].copy_from_slice(&payload[literals]);
    for (&level, codes) in zip(levels, codes).rev() {
        expand(level, &payload[codes], symbols, spare)?;
        (symbols, spare) = (spare, symbols);
    }
    let count = block.len() / kind.size();
    for (bit, plane) in payload[bit_planes].chunks(count / 8).enumerate() {
        for (octet, &bits) in zip(symbols.as_chunks_mut().0, plane) {
            // Moves each of four bits to a byte of its own.
            let spread = |four: u8| (u64::from(four) * 0x0020_4081) & 0x0101_0101;
            let mantissas = (spread(bits & 15) | spread(bits >> 4) << 32) << bit;
            *octet = (u64::from_le_bytes(*octet) | mantissas).to_le_bytes();
        }
    }
    join(kind, &payload[planes], &symbols[..count], block);
    Some(())
}

/// Puts the elements together, and undoes their rotation.
fn join(kind: Type, planes: &[u8], tops: &[u8], block: &mut [u8]) {
    let (wider, bytes) = planes.split_at(planes.len() - tops.len());
    let uppers = zip(bytes, tops).map(|(&byte, &top)| u16::from_le_bytes([byte, top]));
    let word =
        |half: &[u8; 2], upper: u16| u32::from(u16::from_le_bytes(*half)) | u32::from(upper) << 16;
    match kind.size() {
        2 => {
            zip(block.as_chunks_mut().0, uppers).for_each(|(to, upper)| *to = upper.to_le_bytes());
            for pair in block.as_chunks_mut().0 {
                *pair = u32::from_le_bytes(*pair).rotate_right(1).to_le_bytes();
            }
        }
        4 => {
            for (to, (half, upper)) in
                zip(block.as_chunks_mut().0, zip(wider.as_chunks().0, uppers))
            {
                *to = word(half, upper).rotate_right(1).to_le_bytes();
            }
        }
        _ => {
            let (lows, halves) = wider.split_at(4 * tops.len());
            let parts = zip(lows.as_chunks().0, zip(halves.as_chunks().0, uppers));
            for (to, (low, (half, upper))) in zip(block.as_chunks_mut().0, parts) {
                let high = u64::from(word(half, upper).rotate_right(4));
                *to = (u64::from(u32::from_le_bytes(*low)) | high << 32).to_le_bytes();
            }
        }
    }
}
