//! Integer arithmetic, carries, dot products and the video instructions.

use super::Lowering;
use crate::ir::{Class, Op, Source, Type, Width};

fn high_half(width: Width, bits: u32, a: u64, b: u64) -> u64 {
    (width.value(a).wrapping_mul(width.value(b)) >> bits) as u64
}

/// Part number `index` of a register that holds several of `bits` bits.
fn part(ty: Type, bits: u32, value: u64, index: u32) -> i128 {
    Type { bits, ..ty }.width().value(value >> (bits * index))
}

impl Lowering<'_> {
    pub(super) fn integer(&mut self, name: &str, ty: Type) -> Option<()> {
        let (w, bits) = (ty.width(), ty.bits);
        let half = self.word(&["lo", "hi", "wide"]).unwrap_or_default();
        let saturates = ty == Type::S32 && self.flag("sat");
        let sets_carry = self.flag("cc");
        if sets_carry || name.ends_with('c') {
            return self.with_carry(name, half, ty, sets_carry).filter(|()| !saturates);
        }
        let product_24 = move |a, b| part(ty, 24, a, 0) * part(ty, 24, b, 0);
        let sum = move |a: i128, c: u64| match saturates {
            true => w.saturate(a + w.value(c)),
            false => (a as u64).wrapping_add(c),
        };
        let count = if name.starts_with("mad") { 3 } else { 2 };
        match (name, half) {
            ("add", "") if saturates => self.scalar(ty, 2, move |[a, b, ..]| sum(w.value(a), b)),
            ("sub", "") if saturates => self.scalar(ty, 2, move |[a, b, ..]| sum(-w.value(b), a)),
            ("mul" | "mad", "hi") => self
                .scalar(ty, count, move |[a, b, c, _]| sum(w.value(high_half(w, bits, a, b)), c)),
            ("mul24" | "mad24", "hi") => {
                self.scalar(ty, count, move |[a, b, c, _]| sum(product_24(a, b) >> 16, c))
            }
            _ if saturates => None,
            ("mul24" | "mad24", "lo") => {
                self.scalar(ty, count, move |[a, b, c, _]| sum(product_24(a, b), c))
            }
            ("add", "") => self.vector(ty, 2, |a, b, _| a.wrapping_add(b)),
            ("sub", "") => self.vector(ty, 2, |a, b, _| a.wrapping_sub(b)),
            ("mul" | "mad", "lo") if bits <= 32 => self.vector(ty, count, |a, b, c| {
                (u64::from(a as u32) * u64::from(b as u32)).wrapping_add(c)
            }),
            ("mul" | "mad", "lo") => {
                self.vector(ty, count, |a, b, c| a.wrapping_mul(b).wrapping_add(c))
            }
            ("mul" | "mad", "wide") if bits <= 32 => self.vector(ty, count, move |a, b, c| {
                w.extend(a).wrapping_mul(w.extend(b)).wrapping_add(c)
            }),
            // The ISA leaves division by zero open. The hardware gives all ones.
            ("div" | "rem", "") => {
                let wants_quotient = name == "div";
                self.scalar(ty, 2, move |[a, b, ..]| match (w.extend(a), w.extend(b), w.sign) {
                    (_, 0, _) => u64::MAX,
                    (a, b, 0) if wants_quotient => a / b,
                    (a, b, 0) => a % b,
                    (a, b, _) if wants_quotient => (a as i64).wrapping_div(b as i64) as u64,
                    (a, b, _) => (a as i64).wrapping_rem(b as i64) as u64,
                })
            }
            ("min", "") => {
                self.vector(ty, 2, move |a, b, _| if w.rank(a) < w.rank(b) { a } else { b })
            }
            ("max", "") => {
                self.vector(ty, 2, move |a, b, _| if w.rank(a) < w.rank(b) { b } else { a })
            }
            ("neg", "") => self.vector(ty, 1, |a, _, _| a.wrapping_neg()),
            ("abs", "") => self.scalar(ty, 1, move |[a, ..]| w.value(a).unsigned_abs() as u64),
            ("sad", "") => self
                .scalar(ty, 3, move |[a, b, c, _]| w.rank(a).abs_diff(w.rank(b)).wrapping_add(c)),
            _ => None,
        }
    }

    /// The flag is the adder's carry, so a subtraction that borrows clears it.
    fn with_carry(&mut self, name: &str, half: &str, ty: Type, sets_carry: bool) -> Option<()> {
        let (w, bits, uses_carry) = (ty.width(), ty.bits, name.ends_with('c'));
        let terms: fn(Width, u32, [u64; 4]) -> [u64; 2] = match (name.trim_end_matches('c'), half) {
            ("add", "") => |_, _, [a, b, ..]| [a, b],
            ("sub", "") => |_, _, [a, b, ..]| [a, !b],
            ("mad", "lo") => |_, _, [a, b, c, _]| [a.wrapping_mul(b), c],
            ("mad", "hi") => |w, bits, [a, b, c, _]| [high_half(w, bits, a, b), c],
            _ => return None,
        };
        let total = move |operands: [u64; 4]| {
            let [a, b] = terms(w, bits, operands);
            u128::from(a & w.mask) + u128::from(b & w.mask) + u128::from(operands[3] & 1)
        };
        let (to, mut from) = self.plain_operands(ty, if half.is_empty() { 2 } else { 3 })?;
        from[3] = if uses_carry {
            Source::Register(self.carry())
        } else {
            self.constant((name == "sub").into())
        };
        let result = self.temporary(1);
        self.emit(Op::Scalar { to: result, from, function: Box::new(move |it| total(it) as u64) });
        if sets_carry {
            let function = Box::new(move |it| (total(it) >> bits) as u64);
            self.emit(Op::Scalar { to: self.carry(), from, function });
        }
        self.emit_copy(to, Source::Register(result))
    }

    pub(super) fn dot_product(&mut self, has_two_terms: bool) -> Option<()> {
        let (terms, first) = match has_two_terms {
            true => (2, self.choice(&[("lo", 0), ("hi", 2)])?),
            false => (4, 0),
        };
        let a_width = Type { bits: 32 / terms, ..self.ty()? }.width();
        let b_width = Type { bits: 8, ..self.ty()? }.width();
        self.scalar(Type::B32, 3, move |[a, b, c, _]| {
            (0..terms).fold(c, |sum, n| {
                let (a, b) =
                    (a_width.extend(a >> (32 / terms * n)), b_width.extend(b >> (8 * (first + n))));
                sum.wrapping_add(a.wrapping_mul(b))
            })
        })
    }

    /// `vadd2`, `vadd4` and their kin, on whole registers.
    pub(super) fn video(&mut self, name: &str) -> Option<()> {
        let parts = name.chars().last()?.to_digit(10)?;
        let bits = 32 / parts;
        let (name, first) = (name.trim_end_matches(['2', '4']), self.ty()?);
        let (result, a_type, b_type) = match name {
            "vset" => (Type::B32, first, self.ty()?),
            _ => (first, self.ty()?, self.ty()?),
        };
        let operation: fn(i128, i128) -> i128 = match name {
            "vadd" => |a, b| a + b,
            "vsub" => |a, b| a - b,
            "vabsdiff" => |a, b| (a - b).abs(),
            "vmin" => i128::min,
            "vmax" => i128::max,
            "vavrg" => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
            "vset" => match self.word(&["eq", "ne", "lt", "le", "gt", "ge"])? {
                "eq" => |a, b| (a == b).into(),
                "ne" => |a, b| (a != b).into(),
                "lt" => |a, b| (a < b).into(),
                "le" => |a, b| (a <= b).into(),
                "gt" => |a, b| (a > b).into(),
                _ => |a, b| (a >= b).into(),
            },
            _ => return None,
        };
        let (saturates, sums) = (self.flag("sat"), self.flag("add"));
        if ![result, a_type, b_type].iter().all(|ty| ty.bits == 32 && ty.class != Class::Predicate)
        {
            return None;
        }
        let narrow = Type { bits, ..result }.width();
        self.scalar(Type::B32, 3, move |[a, b, c, _]| {
            let values =
                (0..parts).map(|n| operation(part(a_type, bits, a, n), part(b_type, bits, b, n)));
            let values =
                values.map(|it| if saturates { narrow.value(narrow.saturate(it)) } else { it });
            match sums {
                true => c.wrapping_add(values.sum::<i128>() as u64),
                false => values.rfold(0, |high, low| high << bits | low as u64 & narrow.mask),
            }
        })
    }
}
