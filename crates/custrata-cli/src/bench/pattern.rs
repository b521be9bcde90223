//! The order in which parts are accessed.

/// Of the parts, this many sixteenths are hot under [`Pattern::Shift`].
const HOT_SIXTEENTHS: usize = 3;
const ACCESSES_A_SHIFT: usize = 5000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Pattern {
    /// Each part in order
    Loop,
    /// The nth part with a probability in proportion to 1/n
    Zipf,
    /// At random among 3/16 of the parts, which change every 5,000 accesses
    Shift,
    /// At random
    Random,
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    fn below(&mut self, end: usize) -> usize {
        (self.bits() % end as u64) as usize
    }
}

impl Pattern {
    /// Without end. There is at least one part.
    pub fn accesses(self, parts: usize, mut random: Random) -> impl Iterator<Item = usize> {
        let add_rank = |sum: &mut f64, rank: usize| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        };
        let sums: Vec<f64> = (1..=parts).scan(0.0, add_rank).collect();
        let hot = (parts * HOT_SIXTEENTHS).div_ceil(16);
        (0..).map(move |step| match self {
            Self::Loop => step % parts,
            Self::Zipf => {
                let draw = random.bits() as f64 / u64::MAX as f64 * sums[parts - 1];
                sums.partition_point(|&sum| sum < draw)
            }
            Self::Shift => (step / ACCESSES_A_SHIFT * hot + random.below(hot)) % parts,
            Self::Random => random.below(parts),
        })
    }
}
