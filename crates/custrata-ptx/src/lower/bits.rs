//! Logic, shifts and bit fields.

use super::Lowering;
use crate::ir::{Class, Op, Type};

/// The lowest `count` bits.
fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count.min(64) as u32)
}

fn low_word(value: u64) -> u64 {
    value & 0xffff_ffff
}

/// The position of set bit number `offset`, counted from `base` upwards, or downwards if negative.
fn find_nth_set(mask: u64, base: u64, offset: i32) -> Option<u64> {
    let is_set = |position: &u64| mask >> position & 1 == 1;
    let skipped = (offset.unsigned_abs() as usize).saturating_sub(1);
    match offset {
        _ if base > 31 => None,
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped),
        _ => (0..=base).rev().filter(is_set).nth(skipped),
    }
}

impl Lowering<'_> {
    pub(super) fn bits(&mut self, name: &str) -> Option<()> {
        let ty = self.ty()?;
        if ty.class == Class::Predicate {
            return self.logic(name);
        }
        let (w, bits) = (ty.width(), u64::from(ty.bits));
        // The ISA has a field's start and length below 256. Only the 32-bit forms drop the other bits.
        let position = if bits == 64 { u64::from(u32::MAX) } else { 0xff };
        match name {
            "and" => self.vector(ty, 2, |a, b, _| a & b),
            "or" => self.vector(ty, 2, |a, b, _| a | b),
            "xor" => self.vector(ty, 2, |a, b, _| a ^ b),
            "not" => self.vector(ty, 1, |a, _, _| !a),
            "cnot" => self.scalar(ty, 1, move |[a, ..]| (a & w.mask == 0).into()),
            "shl" => self.vector(ty, 2, |a, b, _| a.unbounded_shl(b as u32)),
            "shr" if w.sign == 0 => {
                self.vector(ty, 2, move |a, b, _| (a & w.mask).unbounded_shr(b as u32))
            }
            "shr" => {
                self.vector(ty, 2, move |a, b, _| (w.extend(a) as i64 >> (b as u32).min(63)) as u64)
            }
            "shf" => {
                let (is_left, amount) = (self.word(&["l", "r"])? == "l", self.shift_amount()?);
                self.scalar(ty, 3, move |[a, b, c, _]| {
                    (b << 32 | low_word(a)) >> if is_left { 32 - amount(c) } else { amount(c) }
                })
            }
            "popc" => self.scalar(ty, 1, move |[a, ..]| (a & w.mask).count_ones().into()),
            "clz" => self
                .scalar(ty, 1, move |[a, ..]| u64::from((a & w.mask).leading_zeros()) + bits - 64),
            "brev" => self.scalar(ty, 1, move |[a, ..]| a.reverse_bits() >> (64 - bits)),
            "bfind" => {
                let wants_shift = self.flag("shiftamt");
                self.scalar(ty, 1, move |[a, ..]| {
                    let highest = ((if a & w.sign == 0 { a } else { !a }) & w.mask).checked_ilog2();
                    highest.map_or(u64::MAX, |n| {
                        if wants_shift { bits - 1 - u64::from(n) } else { n.into() }
                    })
                })
            }
            "bfe" => self.scalar(ty, 3, move |[a, start, len, _]| {
                let (start, len) = (start & position, len & position);
                let is_negative =
                    w.sign != 0 && len > 0 && a >> (start + len - 1).min(bits - 1) & 1 == 1;
                let kept = ones(len.min(bits.saturating_sub(start)));
                a.unbounded_shr(start as u32) & kept | if is_negative { !kept } else { 0 }
            }),
            "bfi" => self.scalar(ty, 4, move |[field, base, start, len]| {
                let start = (start & position) as u32;
                let mask = ones(len & position).unbounded_shl(start);
                base & !mask | field.unbounded_shl(start) & mask
            }),
            "bmsk" => {
                let amount = self.shift_amount()?;
                self.scalar(ty, 2, move |[start, len, ..]| ones(amount(len)) << amount(start))
            }
            "szext" => {
                let amount = self.shift_amount()?;
                self.scalar(ty, 2, move |[a, len, ..]| match amount(len) as u32 {
                    0 => 0,
                    bits => Type { bits, ..ty }.width().extend(a),
                })
            }
            "fns" => self.scalar(ty, 3, |[mask, base, offset, _]| {
                find_nth_set(mask, low_word(base), offset as i32).unwrap_or(u64::MAX)
            }),
            "lop3" => self.scalar(ty, 4, |[a, b, c, table]| {
                let term = |value: u64, is_set: u64| if is_set != 0 { value } else { !value };
                let rows = (0..8).filter(|row| table >> row & 1 == 1);
                rows.fold(0, |any, row| {
                    any | term(a, row & 4) & term(b, row & 2) & term(c, row & 1)
                })
            }),
            _ => self.permute(),
        }
    }

    fn shift_amount(&mut self) -> Option<fn(u64) -> u64> {
        Some(match self.word(&["clamp", "wrap"])? {
            "clamp" => |amount| low_word(amount).min(32),
            _ => |amount| amount & 31,
        })
    }

    fn permute(&mut self) -> Option<()> {
        let selectors = self.choice(&[
            ("f4e", [0x3210, 0x4321, 0x5432, 0x6543]),
            ("b4e", [0x5670, 0x6701, 0x7012, 0x0123]),
            ("rc8", [0x0000, 0x1111, 0x2222, 0x3333]),
            ("ecl", [0x3210, 0x3211, 0x3222, 0x3333]),
            ("ecr", [0x0000, 0x1110, 0x2210, 0x3210]),
            ("rc16", [0x1010, 0x3232, 0x1010, 0x3232]),
        ]);
        self.scalar(Type::B32, 3, move |[a, b, c, _]| {
            let selector = selectors.map_or(c, |selectors| selectors[c as usize & 3]);
            (0..4).rfold(0, |high, n| {
                let choice = selector >> (4 * n);
                let byte = ((b << 32 | low_word(a)) >> (8 * (choice & 7))) as u8;
                high << 8 | u64::from(if choice & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 })
            })
        })
    }

    fn logic(&mut self, name: &str) -> Option<()> {
        let (to, from, function) = match (name, self.operands) {
            ("not", [to, a]) => (to, [!self.predicate(a)?; 2], logic_named("and")?),
            (_, [to, a, b]) => (to, [self.predicate(a)?, self.predicate(b)?], logic_named(name)?),
            _ => return None,
        };
        self.emit(Op::Logic { to: self.predicate_target(to)?, from, function })
    }
}

pub(super) fn logic_named(name: &str) -> Option<fn(u32, u32) -> u32> {
    match name {
        "and" => Some(|a, b| a & b),
        "or" => Some(|a, b| a | b),
        "xor" => Some(|a, b| a ^ b),
        _ => None,
    }
}
