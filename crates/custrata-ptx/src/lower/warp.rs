//! Barriers, and the instructions that several threads run together.

use super::Lowering;
use crate::float::Format;
use crate::ir::{
    Barrier, Collective, Exchange, Matrix, Multiply, Op, Predicate, Reduction, Source, Type,
};
use crate::syntax::Operand;

impl Lowering<'_> {
    pub(super) fn barrier(&mut self, is_aligned: bool) -> Option<()> {
        if self.flag("warp") {
            return self.collective("bar");
        }
        self.flag("cta");
        let is_aligned = self.flag("aligned") || is_aligned;
        let action = self.word(&["sync", "arrive", "red"])?;
        let (reduction, operands) = match (action, self.operands) {
            ("red", [to, operands @ .., vote]) => {
                self.ty()?;
                let reduction = match self.word(&["popc", "and", "or"])? {
                    "popc" => Reduction::Count(self.target(to)?),
                    "and" => Reduction::All(self.predicate_target(to)?),
                    _ => Reduction::Any(self.predicate_target(to)?),
                };
                (Some((reduction, self.predicate(vote)?)), operands)
            }
            (_, operands) => (None, operands),
        };
        let (id, threads) = match operands {
            [id] => (id, None),
            [id, threads] => (id, Some(self.source(threads, Type::B32)?)),
            _ => return None,
        };
        let id = self.source(id, Type::B32)?;
        self.emit(Op::Barrier(Barrier {
            id,
            threads,
            waits: action != "arrive",
            is_aligned,
            reduction,
        }))
    }

    pub(super) fn collective(&mut self, name: &str) -> Option<()> {
        use Exchange as E;
        self.require("sync")?;
        let ty = if name == "bar" { Type::B32 } else { self.ty()? };
        let (mask, sign) = (ty.width().mask, ty.width().sign);
        let (kind, sources) = match name {
            "bar" => (E::Barrier, 0),
            "shfl" => (
                self.choice(&[
                    ("up", E::Up),
                    ("down", E::Down),
                    ("bfly", E::Butterfly),
                    ("idx", E::Index),
                ])?,
                3,
            ),
            "vote" => (
                self.choice(&[
                    ("all", E::All),
                    ("any", E::Any),
                    ("uni", E::Uniform),
                    ("ballot", E::Ballot),
                ])?,
                1,
            ),
            "match" => (self.choice(&[("any", E::MatchAny(mask)), ("all", E::MatchAll(mask))])?, 1),
            _ if !ty.is_integer() => return None,
            _ => {
                let (min, max) = (E::Least { sign }, E::Most { sign });
                let kinds = [
                    ("add", E::Sum),
                    ("min", min),
                    ("max", max),
                    ("and", E::And),
                    ("or", E::Or),
                    ("xor", E::Xor),
                ];
                (self.choice(&kinds)?, 1)
            }
        };
        let (members, operands) = self.operands.split_last()?;
        let mut op = Collective {
            kind,
            to: self.temporary(0),
            to_predicate: self.temporary_predicate(0),
            from: [Source::ZERO; 3],
            vote: Predicate::TRUE,
            members: self.source(members, Type::B32)?,
        };
        if kind != E::Barrier {
            let (to, operands) =
                operands.split_first().filter(|(_, rest)| rest.len() == sources)?;
            match to {
                Operand::Pair(pair) => {
                    (op.to, op.to_predicate) =
                        (self.target(&pair[0])?, self.predicate_target(&pair[1])?)
                }
                Operand::Predicate(_) => op.to_predicate = self.predicate_target(to)?,
                _ => op.to = self.target(to)?,
            }
            for (index, operand) in operands.iter().enumerate() {
                match name {
                    "vote" => op.vote = self.predicate(operand)?,
                    _ => op.from[index] = self.source(operand, ty)?,
                }
            }
        }
        self.emit(Op::Collective(op))
    }

    /// `ldmatrix` or `movmatrix`.
    pub(super) fn move_matrix(&mut self, loads: bool) -> Option<()> {
        ["sync", "aligned", "m8n8", "b16"].into_iter().try_for_each(|word| self.require(word))?;
        let (transposes, [to, from]) = (self.flag("trans"), self.operands) else { return None };
        let matrix = if loads {
            let (count, space) = (self.choice(&[("x1", 1), ("x2", 2), ("x4", 4)])?, self.space());
            let to = self.targets(to).filter(|to| to.len() == count)?;
            Matrix::Load { to, address: self.address(from, space)?, transposes }
        } else {
            Matrix::Transpose { to: self.target(to)?, from: self.source(from, Type::B32)? }
        };
        self.emit(Op::Matrix(Box::new(matrix)))
    }

    pub(super) fn multiply_matrices(&mut self) -> Option<()> {
        self.require("sync").and(self.require("aligned"))?;
        let shapes = [("m16n8k4", 4), ("m16n8k8", 8), ("m16n8k16", 16), ("m16n8k32", 32)];
        let depth = if self.flag("m8n8k4") { None } else { Some(self.choice(&shapes)?) };
        let by_rows = [self.word(&["row", "col"])? == "row", self.word(&["row", "col"])? == "row"];
        let types @ [d_type, a_type, b_type, c_type] =
            [self.ty()?, self.ty()?, self.ty()?, self.ty()?];
        let is_known = match a_type.format() {
            Some(Format::F16 | Format::BF16 | Format::TF32) => {
                let is_sum = |ty: Type| {
                    matches!(ty.format(), Some(Format::F16 | Format::F32)) && !ty.is_pair()
                };
                a_type == b_type && !a_type.is_pair() && is_sum(c_type) && is_sum(d_type)
            }
            _ => {
                [a_type, b_type].iter().all(|ty| ty.bits == 8) && [c_type, d_type] == [Type::S32; 2]
            }
        };
        let [d, a, b, c] = self.operands else { return None };
        let (to, from) = (
            self.targets(d)?,
            [self.sources(a, a_type)?, self.sources(b, b_type)?, self.sources(c, c_type)?],
        );
        // The elements of D, A, B and C that each thread holds.
        let elements = depth.map_or([8, 4, 4, 8], |depth| [4, depth / 2, depth / 4, 4]);
        let registers = [to.len(), from[0].len(), from[1].len(), from[2].len()];
        let fits = (0..4).all(|n| 32 * registers[n] == elements[n] * types[n].bits as usize);
        if !is_known || !fits || (depth.is_some() && by_rows != [true, false]) {
            return None;
        }
        let saturates = d_type.is_integer() && self.flag("satfinite");
        let (by_rows, depth) = (depth.is_none().then_some(by_rows), depth.unwrap_or(4));
        self.emit(Op::Matrix(Box::new(Matrix::Multiply(Multiply {
            depth,
            by_rows,
            types,
            saturates,
            to,
            from,
        }))))
    }
}
