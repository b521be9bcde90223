//! Work that reads one cell and writes another: on a stream, and on the model.

use std::ops::Range;

use custrata::{Result, Slice, SliceMut, Stream};
use custrata_testkit::Kernels;
use fastrand::Rng;

use super::cell::Values;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Fill(u32),
    Increase(u32),
    /// Two streams each take a half.
    IncreaseHalves(u32),
    Copy,
    /// A copy through a buffer that is dropped while its work is pending.
    CopyThroughTemporary,
    Double,
}

#[derive(Clone, Debug)]
pub struct Effect {
    kind: Kind,
    from: Range<usize>,
    to: Range<usize>,
}

impl Effect {
    /// A random effect for a source and a target of these lengths.
    pub fn new(random: &mut Rng, source: usize, target: usize) -> Self {
        let (value, most) = (random.u32(..), source.min(target));
        let len = random.usize(1..=2 * most).min(most);
        let [from, to] =
            [source, target].map(|it| random.usize(..=it - len)).map(|at| at..at + len);
        let kind = match random.u8(..10) {
            0 => Kind::Fill(value),
            1..4 => Kind::Increase(value),
            4 => Kind::IncreaseHalves(value),
            5 | 6 => Kind::Copy,
            7 | 8 => Kind::CopyThroughTemporary,
            _ => Kind::Double,
        };
        Self { kind, from, to }
    }

    /// An effect that runs out of memory has written nothing.
    pub fn submit(
        &self,
        kernels: &Kernels,
        [stream, other]: [&Stream; 2],
        source: Slice<u32>,
        target: SliceMut<u32>,
    ) -> Result<()> {
        let (from, mut to) =
            (source.slice(self.from.clone())?, target.into_slice(self.to.clone())?);
        match self.kind {
            Kind::Fill(value) => stream.fill(&mut to, value),
            Kind::Increase(by) => kernels.increase(stream, &mut to, by),
            Kind::IncreaseHalves(by) => {
                let (mut first, mut second) = to.into_halves(self.to.len() / 2)?;
                kernels.increase(stream, &mut first, by)?;
                kernels.increase(other, &mut second, by)
            }
            Kind::Copy => stream.copy(&from, &mut to),
            Kind::CopyThroughTemporary => {
                let mut between = stream.alloc(from.len())?;
                stream.copy(&from, &mut between)?;
                other.copy(&between, &mut to)
            }
            Kind::Double => kernels.add(stream, &from, &from, &mut to),
        }
    }

    pub fn apply(&self, source: &Values, target: &Values) {
        let source = source.lock().unwrap()[self.from.clone()].to_vec();
        for (to, from) in target.lock().unwrap()[self.to.clone()].iter_mut().zip(source) {
            *to = match self.kind {
                Kind::Fill(value) => value,
                Kind::Increase(by) | Kind::IncreaseHalves(by) => to.wrapping_add(by),
                Kind::Copy | Kind::CopyThroughTemporary => from,
                Kind::Double => from.wrapping_mul(2),
            };
        }
    }
}
