//! Operands for each type: every pair of its edge values, then seeded random ones. The record of the
//! hardware's answers is for exactly these, so the generator is our own and must not change.

pub const THREADS: usize = 1024;
const EDGES: usize = 24;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }
}

/// The bits of a float type's exponent and fraction.
pub fn float_layout(kind: &str) -> Option<(u32, u32)> {
    match kind.trim_end_matches("x2") {
        "f16" => Some((5, 10)),
        "bf16" => Some((8, 7)),
        "f32" => Some((8, 23)),
        "f64" => Some((11, 52)),
        _ => None,
    }
}

/// The bits of the register that holds the type.
pub fn register_bits(kind: &str) -> u32 {
    match kind {
        "pred" => 1,
        _ if kind.ends_with("64") => 64,
        _ if kind.ends_with("16") || kind.ends_with('8') => 16,
        _ => 32,
    }
}

fn float_edges((exponent, fraction): (u32, u32)) -> [u64; EDGES] {
    let (sign, unit) = (1 << (exponent + fraction), 1_u64 << fraction);
    let (infinity, one) = (sign - unit, (sign / 2 - 1) & !(unit - 1));
    let power = |n: u64| (one + n * unit).min(infinity - unit);
    #[rustfmt::skip]
    let edges = [
        0, sign, 1, sign | 1, unit - 1, unit, sign | (unit + 1), one, sign | one, one - 1, one + 1,
        one - unit, sign | (one + unit / 2), one + unit + unit / 4, one - u64::from(fraction + 1) * unit,
        power(8) - 1, power(31), sign | power(63), infinity - 1, sign | (infinity - 1), infinity,
        sign | infinity, infinity | (unit / 2) | 5, sign | infinity | 3,
    ];
    edges
}

fn integer_edges(bits: u32) -> [u64; EDGES] {
    let (sign, all) = (1_u64 << (bits - 1), u64::MAX);
    #[rustfmt::skip]
    let edges = [
        0, 1, 2, 3, 7, 127, 128, 255, 256, 0x7fff, 0x8000, 0xffff, 0x80_0000, 0x100_0001, 0xffff_ffff,
        all, all - 1, all - 127, all - 128, sign, sign - 1, sign + 1, all / 3, sign >> (bits / 2 - 1),
    ];
    edges
}

/// Each warp draws from one distribution, so that some matrices hold only ordinary numbers.
fn random_float((exponent, fraction): (u32, u32), warp: usize, random: &mut Random) -> u64 {
    let (bits, bias) = (random.next(), (1_u64 << (exponent - 1)) - 1);
    let power = match warp % 7 {
        0 => return bits,
        1 => random.next() % 4,
        2 => bias + random.next() % bias.min(66),
        3 => bias - random.next() % bias.min(150),
        4 => bias - 6 + random.next() % 12,
        _ => bias - 2 + random.next() % 4,
    };
    // Short fractions make ties.
    let dropped = if warp.is_multiple_of(2) { random.next() % u64::from(fraction) } else { 0 };
    let digits = (bits & ((1 << fraction) - 1)) >> dropped << dropped;
    (bits >> 63) << (exponent + fraction) | power << fraction | digits
}

/// What each thread has as operand number `slot` of a form.
pub fn operands(kind: &str, slot: usize) -> Vec<u64> {
    if let Some(half) = kind.strip_suffix("x2") {
        let pairs = operands(half, slot).into_iter().zip(operands(half, slot + 16));
        return pairs.map(|(low, high)| low | high << 16).collect();
    }
    let (layout, bits) = (float_layout(kind), register_bits(kind));
    let mut random = Random(slot as u64 * 1000 + u64::from(bits));
    let edges = layout.map_or_else(|| integer_edges(bits.max(16)), float_edges);
    let value = |thread: usize| match (kind, layout) {
        ("pred", _) if thread < 512 => (thread >> (5 + slot % 4)) as u64 & 1,
        ("shift", _) if thread % 16 == 15 => [255, 256, 257, 1 << 31, u64::MAX][thread / 16 % 5],
        ("shift", _) => random.next() % 67,
        ("lane", _) => random.next() % 32,
        _ if thread < EDGES * EDGES => match slot {
            0 => edges[thread % EDGES],
            1 => edges[thread / EDGES],
            _ => edges[random.next() as usize % EDGES],
        },
        (_, Some(layout)) => random_float(layout, thread / 32, &mut random),
        _ if thread >= THREADS - 32 => 0x1234_5678_9abc_def1 << slot,
        _ if (thread / 32).is_multiple_of(2) => random.next(),
        _ => (random.next() as i64 >> (64 - bits) >> (random.next() % u64::from(bits))) as u64,
    };
    (0..THREADS).map(value).map(|value| value & u64::MAX >> (64 - bits)).collect()
}
