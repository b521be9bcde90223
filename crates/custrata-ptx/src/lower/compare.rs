//! Comparisons and selections.

use super::Lowering;
use super::bits::logic_named;
use crate::float::Format;
use crate::ir::{Lanes, Op, Predicate, Source, Test, Type, WARP};
use crate::syntax::Operand;

/// Relations between two numbers, as bits. A comparison is the set of relations that make it true.
const LESS: u32 = 1;
const EQUAL: u32 = 2;
const GREATER: u32 = 4;
const UNORDERED: u32 = 8;

#[rustfmt::skip]
const COMPARISONS: [(&str, u32); 18] = [
    ("lt", 1), ("eq", 2), ("le", 3), ("gt", 4), ("ne", 5), ("ge", 6), ("num", 7), ("nan", 8),
    ("ltu", 9), ("equ", 10), ("leu", 11), ("gtu", 12), ("neu", 13), ("geu", 14),
    ("lo", 1), ("ls", 3), ("hi", 4), ("hs", 6),
];

pub(super) fn test(holds: impl Fn(u64, u64) -> bool + Send + Sync + 'static) -> Test {
    Box::new(move |a: &Lanes, b: &Lanes| {
        (0..WARP).rfold(0, |high, lane| high << 1 | u32::from(holds(a[lane], b[lane])))
    })
}

fn relation<T: PartialOrd>(a: T, b: T) -> u32 {
    let ordered =
        (u32::from(a < b) * LESS) | (u32::from(a == b) * EQUAL) | (u32::from(a > b) * GREATER);
    if ordered == 0 { UNORDERED } else { ordered }
}

/// Compares the numbers that lie `shift` bits up in the registers.
fn comparison(ty: Type, wanted: u32, flushes: bool, shift: u32) -> Test {
    let w = ty.width();
    match ty.format() {
        None => match wanted {
            EQUAL => test(move |a, b| (a ^ b) & w.mask == 0),
            5 => test(move |a, b| (a ^ b) & w.mask != 0),
            LESS => test(move |a, b| w.rank(a) < w.rank(b)),
            6 => test(move |a, b| w.rank(a) >= w.rank(b)),
            _ => test(move |a, b| relation(w.rank(a), w.rank(b)) & wanted != 0),
        },
        Some(Format::F32) if !flushes => test(move |a, b| {
            relation(f32::from_bits(a as u32), f32::from_bits(b as u32)) & wanted != 0
        }),
        Some(format) => {
            let value = move |bits: u64| {
                format.to_f64(if flushes { format.flush(bits >> shift) } else { bits >> shift })
            };
            test(move |a, b| relation(value(a), value(b)) & wanted != 0)
        }
    }
}

impl Lowering<'_> {
    /// Compares operands 1 and 2, and combines that with operand 3. The first result goes to
    /// `to[0]`. Its opposite, or the result for the upper halves of pairs, goes to `to[1]`.
    fn compare(&mut self, ty: Type, to: &[u32]) -> Option<()> {
        let wanted = self.choice(&COMPARISONS)?;
        let flushes = ty.format().is_some() && self.flag("ftz");
        let (a, b, combination) = match (self.take(logic_named), self.operands) {
            (None, [_, a, b]) => (a, b, None),
            (Some(function), [_, a, b, c]) => (a, b, Some((function, self.predicate(c)?))),
            _ => return None,
        };
        let from = [self.source(a, ty)?, self.source(b, ty)?];
        if let (&[to], None) = (to, combination) {
            return self.emit(Op::Test { to, from, function: comparison(ty, wanted, flushes, 0) });
        }
        let (function, other) = combination.unwrap_or((|a, _| a, Predicate::TRUE));
        let results = [self.temporary_predicate(1), self.temporary_predicate(2)];
        for (index, &to) in results[..to.len()].iter().enumerate() {
            let is_opposite = index == 1 && !ty.is_pair();
            let shift = if index == 1 && ty.is_pair() { 16 } else { 0 };
            self.emit(Op::Test { to, from, function: comparison(ty, wanted, flushes, shift) });
            let result = if is_opposite { !Predicate::new(to) } else { Predicate::new(to) };
            self.emit(Op::Logic { to, from: [result, other], function });
        }
        // A result may overwrite the guard, so such a result is written last.
        let mut moves: Vec<_> = to.iter().zip(results).collect();
        moves.sort_by_key(|&(&to, _)| to == self.guard.index);
        moves.into_iter().try_for_each(|(&to, result)| {
            self.emit(Op::Logic { to, from: [Predicate::new(result); 2], function: |a, _| a })
        })
    }

    pub(super) fn set_predicate(&mut self) -> Option<()> {
        let ty = self.ty()?;
        match self.operands.first()? {
            Operand::Pair(pair) => self
                .compare(ty, &[self.predicate_target(&pair[0])?, self.predicate_target(&pair[1])?]),
            to => self.compare(ty, &[self.predicate_target(to)?]),
        }
    }

    pub(super) fn set(&mut self) -> Option<()> {
        let (result, ty, to) = (self.ty()?, self.ty()?, self.target(self.operands.first()?)?);
        let truth =
            result.format().map_or(if ty.is_pair() { 0xffff } else { u64::MAX }, Format::one);
        let [low, high] = [self.temporary_predicate(1), self.temporary_predicate(2)];
        self.compare(ty, &[low, high][..1 + usize::from(ty.is_pair())])?;
        let from = [self.constant(truth), Source::ZERO];
        self.emit(Op::Select { to, from, first_if: Predicate::new(low) });
        if ty.is_pair() {
            let upper = self.temporary(1);
            self.emit(Op::Select { to: upper, from, first_if: Predicate::new(high) });
            let from = [Source::Register(to), Source::Register(upper), Source::ZERO, Source::ZERO];
            self.emit(Op::Scalar {
                to,
                from,
                function: Box::new(|[low, high, ..]| low | high << 16),
            });
        }
        Some(())
    }

    /// `selp`, or `slct`, which goes by the sign of a number.
    pub(super) fn select(&mut self, by_sign: bool) -> Option<()> {
        let (ty, [to, a, b, c]) = (self.ty()?, self.operands) else { return None };
        let first_if = if by_sign {
            let (ty, to) = (self.ty()?, self.temporary_predicate(1));
            let function = comparison(ty, EQUAL | GREATER, self.flag("ftz"), 0);
            let from = [self.source(c, ty)?, Source::ZERO];
            self.emit(Op::Test { to, from, function });
            Predicate::new(to)
        } else {
            self.predicate(c)?
        };
        let from = [self.source(a, ty)?, self.source(b, ty)?];
        self.emit(Op::Select { to: self.target(to)?, from, first_if })
    }

    pub(super) fn classify(&mut self) -> Option<()> {
        let (ty, [to, a]) = (self.ty()?, self.operands) else { return None };
        let format = ty.format()?;
        let (infinity, least_normal) = (format.infinity(), 1 << format.fraction);
        let (least, most, takes_zero) = self.choice(&[
            ("finite", (0, infinity - 1, true)),
            ("infinite", (infinity, infinity, false)),
            ("number", (0, infinity, true)),
            ("notanumber", (infinity + 1, u64::MAX, false)),
            ("normal", (least_normal, infinity - 1, true)),
            ("subnormal", (1, least_normal - 1, false)),
        ])?;
        let function = test(move |a, _| match format.magnitude(a) {
            0 => takes_zero,
            magnitude => (least..=most).contains(&magnitude),
        });
        let from = [self.source(a, ty)?, Source::ZERO];
        self.emit(Op::Test { to: self.predicate_target(to)?, from, function })
    }
}
