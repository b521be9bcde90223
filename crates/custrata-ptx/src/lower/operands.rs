//! Registers, constants, addresses and `mov`.

use std::slice;

use super::{Lowering, vector};
use crate::ir::{
    Address, Class, Constant, FUNCTION_WINDOW, Op, PARAMETER_WINDOW, Predicate, Source, Space,
    Special, Type,
};
use crate::syntax::{Literal, Operand, Symbol};

/// The elements of a vector, or a scalar alone.
pub(super) fn elements(operand: &Operand) -> &[Operand] {
    if let Operand::List(all) = operand { all } else { slice::from_ref(operand) }
}

pub(super) fn integer(operand: &Operand) -> Option<u64> {
    if let Operand::Literal(Literal::Integer(value)) = operand { Some(*value) } else { None }
}

/// The base and the offset of `[base + offset]`.
pub(super) fn base_and_offset(operand: &Operand) -> Option<(&Operand, u64)> {
    let Operand::Address(parts) = operand else { return None };
    match &parts[..] {
        [Operand::Offset(base, offset)] => Some((base, *offset)),
        [base] => Some((base, 0)),
        _ => None,
    }
}

impl Lowering<'_> {
    pub(super) fn intern(&mut self, constant: Constant) -> u32 {
        let constants = &mut self.code.constants;
        *self.constants.entry(constant).or_insert_with(|| {
            constants.push(constant);
            constants.len() as u32 - 1
        })
    }

    pub(super) fn constant(&mut self, value: u64) -> Source {
        Source::Constant(self.intern(Constant::Value(value)))
    }

    fn new_register(&mut self) -> u32 {
        self.code.registers += 1;
        self.code.registers - 1
    }

    fn special(&mut self, special: Special) -> Source {
        let known = self.code.specials.iter().find(|it| it.1 == special).map(|it| it.0);
        Source::Register(known.unwrap_or_else(|| {
            let register = self.new_register();
            self.code.specials.push((register, special));
            register
        }))
    }

    fn special_named(&mut self, name: &str) -> Option<Source> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        let axis = ["x", "y", "z"].iter().position(|it| *it == axis);
        let special = match name {
            "%tid" => Special::Thread(axis?),
            "%ntid" => Special::Threads(axis?),
            "%ctaid" => Special::Block(axis?),
            "%nctaid" => Special::Blocks(axis?),
            "%cluster_nctaid" => Special::ClusterBlocks(axis?),
            "%laneid" => Special::Lane,
            "%lanemask_lt" => Special::LaneMask([true, false, false]),
            "%lanemask_le" => Special::LaneMask([true, true, false]),
            "%lanemask_eq" => Special::LaneMask([false, true, false]),
            "%lanemask_ge" => Special::LaneMask([false, true, true]),
            "%lanemask_gt" => Special::LaneMask([false, false, true]),
            "%warpid" => Special::Warp,
            "%smid" => Special::Multiprocessor,
            "%nsmid" => Special::Multiprocessors,
            "%dynamic_smem_size" => Special::DynamicSharedBytes,
            "%total_smem_size" => Special::TotalSharedBytes,
            "%envreg1" => Special::Workspace { shift: 32 },
            "%envreg2" => Special::Workspace { shift: 0 },
            "%nwarpid" => return Some(self.constant(64)),
            "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" | "%clock_hi"
            | "%globaltimer_hi" => {
                let to = self.new_register();
                self.emit(Op::Clock { to, shift: if name.ends_with("_hi") { 32 } else { 0 } });
                return Some(Source::Register(to));
            }
            _ => return None,
        };
        Some(self.special(special))
    }

    fn offset(&mut self, base: Source, offset: u64) -> Option<Source> {
        let (to, from) = (self.new_register(), [base, Source::ZERO, Source::ZERO]);
        self.emit(Op::Vector { to, from, function: vector(move |a, _, _| a.wrapping_add(offset)) });
        Some(Source::Register(to))
    }

    fn symbol(&self, symbol: usize) -> Symbol {
        self.module.symbols[self.function.first_symbol + symbol]
    }

    /// A name stands for its address in its own space.
    pub(super) fn source(&mut self, operand: &Operand, ty: Type) -> Option<Source> {
        match *operand {
            Operand::Register(index) => Some(Source::Register(index)),
            Operand::Literal(literal) => Some(self.constant(ty.bits_of(literal))),
            Operand::Special(ref name) => self.special_named(name),
            Operand::Parameter(offset) => Some(self.constant(PARAMETER_WINDOW + u64::from(offset))),
            Operand::Symbol(symbol) => Some(match self.symbol(symbol) {
                Symbol::Function(index) => self.constant(FUNCTION_WINDOW + index as u64),
                Symbol::Variable(index) => Source::Constant(self.intern(Constant::Variable(index))),
            }),
            Operand::Frame { offset, .. } => {
                let frame = self.special(Special::Frame);
                self.offset(frame, offset.into())
            }
            Operand::Offset(ref base, offset) => {
                let base = self.source(base, ty)?;
                self.offset(base, offset)
            }
            Operand::List(ref one) if one.len() == 1 => self.source(&one[0], ty),
            _ => None,
        }
    }

    pub(super) fn sources(&mut self, operand: &Operand, ty: Type) -> Option<Vec<Source>> {
        elements(operand).iter().map(|element| self.source(element, ty)).collect()
    }

    pub(super) fn target(&self, operand: &Operand) -> Option<u32> {
        match elements(operand) {
            [Operand::Register(index)] => Some(*index),
            [Operand::Sink] => Some(self.temporary(0)),
            _ => None,
        }
    }

    pub(super) fn targets(&self, operand: &Operand) -> Option<Vec<u32>> {
        elements(operand).iter().map(|element| self.target(element)).collect()
    }

    pub(super) fn predicate(&self, operand: &Operand) -> Option<Predicate> {
        match operand {
            Operand::Predicate(predicate) => Some(*predicate),
            _ if integer(operand)? == 0 => Some(!Predicate::TRUE),
            _ => Some(Predicate::TRUE),
        }
    }

    pub(super) fn predicate_target(&self, operand: &Operand) -> Option<u32> {
        match operand {
            Operand::Predicate(Predicate { index, flip: 0 }) => Some(*index),
            Operand::Sink => Some(self.temporary_predicate(0)),
            _ => None,
        }
    }

    pub(super) fn address(&mut self, operand: &Operand, mut space: Space) -> Option<Address> {
        let (base, mut offset) = base_and_offset(operand)?;
        let (mut mask, mut origins) = (u64::MAX, 0);
        let base = match *base {
            Operand::Frame { offset: start, .. } => {
                (space, offset) = (Space::Local, offset.wrapping_add(start.into()));
                self.special(Special::Frame)
            }
            Operand::Register(index) => {
                let bits = self.function.registers[index as usize].min(64);
                (mask, origins) = (u64::MAX >> (64 - bits), self.origins[index as usize]);
                Source::Register(index)
            }
            Operand::Symbol(symbol) if let Symbol::Variable(index) = self.symbol(symbol) => {
                space = self.module.variables[index].space;
                self.source(base, Type::B64)?
            }
            _ => self.source(base, Type::B64)?,
        };
        if space == Space::Shared {
            mask &= u64::from(u32::MAX);
        }
        Some(Address { space, base, offset, mask, origins })
    }

    /// `mov`, which also packs and unpacks vectors.
    pub(super) fn copy(&mut self) -> Option<()> {
        let is_vector = self.word(&["v2", "v4"]).is_some();
        let (ty, [to, from]) = (self.ty()?, self.operands) else { return None };
        if ty.class == Class::Predicate {
            let (to, from) = (self.predicate_target(to)?, [self.predicate(from)?; 2]);
            return self.emit(Op::Logic { to, from, function: |a, _| a });
        }
        let (to, from) = (self.targets(to)?, self.sources(from, ty)?);
        match (&to[..], &from[..]) {
            (&[to], &[from]) => self.emit_copy(to, from),
            _ if is_vector && to.len() == from.len() => {
                // All are read before any is written.
                let saved: Vec<_> = from.into_iter().map(|from| self.offset(from, 0)).collect();
                to.into_iter().zip(saved).try_for_each(|(to, from)| self.emit_copy(to, from?))
            }
            (&[to], &[low, high]) => {
                let (bits, from) = (ty.bits / 2, [low, high, Source::ZERO]);
                let function = vector(move |low, high, _| low & ((1 << bits) - 1) | high << bits);
                self.emit(Op::Vector { to, from, function })
            }
            (&[to], &[a, b, c, d]) => {
                let bits = ty.bits / 4;
                let pack = move |parts: [u64; 4]| {
                    parts.iter().rfold(0, |high, low| high << bits | low & ((1 << bits) - 1))
                };
                self.emit(Op::Scalar { to, from: [a, b, c, d], function: Box::new(pack) })
            }
            ([_, _] | [_, _, _, _], &[from]) => {
                let bits = ty.bits / to.len() as u32;
                (0..).zip(to).try_for_each(|(index, to): (u32, u32)| {
                    let function = vector(move |whole, _, _| whole >> (index * bits));
                    self.emit(Op::Vector { to, from: [from, Source::ZERO, Source::ZERO], function })
                })
            }
            _ => None,
        }
    }
}
