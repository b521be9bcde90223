//! The order in which parts are accessed.

use fastrand::Rng;

/// This many sixteenths of the parts are hot under [`Pattern::Shift`].
const HOT_SIXTEENTHS: usize = 3;
const ACCESSES_PER_SHIFT: usize = 5000;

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

impl Pattern {
    /// An endless sequence of indices below `parts`, which must be at least 1.
    pub fn accesses(self, parts: usize, mut random: Rng) -> impl Iterator<Item = usize> {
        let add_rank = |sum: &mut f64, rank: usize| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        };
        let sums: Vec<f64> = (1..=parts).scan(0.0, add_rank).collect();
        let hot = (parts * HOT_SIXTEENTHS).div_ceil(16);
        (0..).map(move |step| match self {
            Self::Loop => step % parts,
            Self::Zipf => {
                let draw = random.f64() * sums[parts - 1];
                sums.partition_point(|&sum| sum < draw)
            }
            Self::Shift => (step / ACCESSES_PER_SHIFT * hot + random.usize(..hot)) % parts,
            Self::Random => random.usize(..parts),
        })
    }
}
