//! Loads, stores, atomics, fences, asynchronous copies, textures and surfaces.

use std::collections::HashSet;

use super::Lowering;
use super::compare::test;
use super::float::{Arithmetic, Mode};
use super::operands::{base_and_offset, elements, integer};
use crate::float::Format;
use crate::ir::{
    Address, Boundary, LOCAL_WINDOW, Op, PARAMETER_WINDOW, Predicate, SHARED_WINDOW, Scalar, Scope,
    Semantics, Source, Space, Surface, Texture, Type, WINDOW_MASK,
};
use crate::syntax::{Function, Operand};

fn register_and_offset(address: &Operand) -> Option<(u32, u64)> {
    match base_and_offset(address)? {
        (Operand::Register(base), offset) => Some((*base, offset)),
        _ => None,
    }
}

/// A loop around `atomicCAS` starts from a plain load of the same address, as in NVIDIA's own guide.
/// The swap checks that value, so the load counts as atomic.
pub(super) fn swapped_addresses(function: &Function) -> HashSet<(u32, u64)> {
    let swaps = function
        .statements
        .iter()
        .filter(|it| it.mnemonic() == "atom" && it.opcode.contains(".cas"));
    swaps.filter_map(|swap| register_and_offset(swap.operands.get(1)?)).collect()
}

impl<'a> Lowering<'a> {
    pub(super) fn space(&mut self) -> Space {
        let space = self.take(|name| match name {
            "global" => Some(Space::Global),
            "const" => Some(Space::Constant),
            "shared" | "shared::cta" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Parameter),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    fn scope(&mut self) -> Option<Scope> {
        let scope = self.word(&["cta", "cluster", "gpu", "gl", "sys"])?;
        Some(if scope == "cta" { Scope::Block } else { Scope::Device })
    }

    fn semantics(&mut self, is_atomic: bool) -> Semantics {
        let order = self.word(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"]);
        let is_strong = is_atomic || !matches!(order, None | Some("weak"));
        Semantics {
            scope: is_strong.then(|| self.scope().unwrap_or(Scope::Device)),
            acquires: matches!(order, Some("acquire" | "acq_rel")),
            releases: matches!(order, Some("release" | "acq_rel")),
            is_update: is_atomic,
        }
    }

    /// Drops the cache hints, and returns the operands without the policy that `.L2::cache_hint`
    /// adds.
    fn without_hints(&mut self) -> &'a [Operand] {
        let has_policy = self.flag("L2::cache_hint");
        self.modifiers.retain(|name| {
            let is_hint = name.starts_with("L1::") || name.starts_with("L2::");
            !is_hint
                && !matches!(*name, "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt" | "nc" | "mmio")
        });
        &self.operands[..self.operands.len().saturating_sub(has_policy.into())]
    }

    /// The type of each element of `values`.
    fn element_type(&mut self, values: &Operand) -> Option<Type> {
        let (count, ty) =
            (self.choice(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1), self.ty()?);
        (count == elements(values).len() && ty.bits >= 8 && count * ty.bytes() <= 32).then_some(ty)
    }

    pub(super) fn load(&mut self) -> Option<()> {
        let [to, from] = self.without_hints() else { return None };
        let (ty, space, mut semantics) =
            (self.element_type(to)?, self.space(), self.semantics(false));
        if register_and_offset(from).is_some_and(|address| self.swapped.contains(&address)) {
            semantics.scope.get_or_insert(Scope::Device);
        }
        let address = self.address(from, space)?;
        self.emit(Op::Load { to: self.targets(to)?.into(), ty, address, semantics })
    }

    pub(super) fn store(&mut self) -> Option<()> {
        let [to, from] = self.without_hints() else { return None };
        let (ty, space, semantics) =
            (self.element_type(from)?, self.space(), self.semantics(false));
        let (from, address) = (self.sources(from, ty)?.into(), self.address(to, space)?);
        self.emit(Op::Store { from, ty, address, semantics })
    }

    pub(super) fn atomic(&mut self, has_result: bool) -> Option<()> {
        let (to, operands) = self.without_hints().split_at_checked(has_result.into())?;
        let (space, semantics, ty) =
            (self.space(), self.semantics(true), self.ty().filter(|ty| ty.bits >= 16)?);
        let name =
            self.word(&["add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"])?;
        let w = ty.width();
        let function: Scalar = match (name, ty.format()) {
            ("add", Some(format)) => {
                self.flag("noftz");
                Box::new(move |[old, value, _, is_shared]| {
                    let mode = Mode {
                        flushes: format == Format::F32 && is_shared == 0,
                        ..Mode::nearest(format)
                    };
                    match format {
                        Format::F64
                            if let sum = f64::from_bits(old) + f64::from_bits(value)
                                && !sum.is_nan() =>
                        {
                            sum.to_bits()
                        }
                        // Global memory passes a NaN on as it is.
                        Format::F64
                            if is_shared == 0 && (format.is_nan(value) || format.is_nan(old)) =>
                        {
                            if format.is_nan(value) {
                                value
                            } else {
                                old
                            }
                        }
                        _ => Mode::for_type(ty, |it| mode.compute(Arithmetic::Add, it))([
                            value, old, 0, 0,
                        ]),
                    }
                })
            }
            (_, Some(_)) => return None,
            ("add", _) => Box::new(|[old, b, ..]| old.wrapping_add(b)),
            ("min", _) => {
                Box::new(move |[old, b, ..]| if w.rank(b) < w.rank(old) { b } else { old })
            }
            ("max", _) => {
                Box::new(move |[old, b, ..]| if w.rank(b) > w.rank(old) { b } else { old })
            }
            ("inc", _) => Box::new(move |[old, b, ..]| if old >= b & w.mask { 0 } else { old + 1 }),
            ("dec", _) => {
                Box::new(move |[old, b, ..]| if old == 0 || old > b & w.mask { b } else { old - 1 })
            }
            ("and", _) => Box::new(|[old, b, ..]| old & b),
            ("or", _) => Box::new(|[old, b, ..]| old | b),
            ("xor", _) => Box::new(|[old, b, ..]| old ^ b),
            ("exch", _) => Box::new(|[_, b, ..]| b),
            _ => Box::new(move |[old, b, c, _]| if old == b & w.mask { c } else { old }),
        };
        let (address, from) = match (name == "cas", operands) {
            (false, [address, b]) => (address, [self.source(b, ty)?, Source::ZERO]),
            (true, [address, b, c]) => (address, [self.source(b, ty)?, self.source(c, ty)?]),
            _ => return None,
        };
        let to = if has_result { Some(self.target(&to[0])?) } else { None };
        let address = self.address(address, space)?;
        self.emit(Op::Atomic { to, from, ty, address, semantics, function })
    }

    pub(super) fn fence(&mut self) -> Option<()> {
        self.word(&["sc", "acq_rel", "acquire", "release"]);
        let scope = self.scope()?;
        self.emit(Op::Fence(scope))
    }

    /// `cvta` or `isspacep`.
    pub(super) fn address_space(&mut self, converts: bool) -> Option<()> {
        let window = match self.space() {
            Space::Global => 0,
            // Constants lie in global memory here, so `isspacep.const` cannot be answered.
            Space::Constant if converts => 0,
            Space::Shared => SHARED_WINDOW,
            Space::Local => LOCAL_WINDOW,
            Space::Parameter => PARAMETER_WINDOW,
            Space::Constant | Space::Generic => return None,
        };
        if !converts {
            let [to, address] = self.operands else { return None };
            let from = [self.source(address, Type::B64)?, Source::ZERO];
            let function = test(move |address, _| address & WINDOW_MASK == window);
            return self.emit(Op::Test { to: self.predicate_target(to)?, from, function });
        }
        let ty = self.ty().filter(|ty| ty.bits == 64)?;
        match (self.flag("to"), window) {
            (_, 0 | PARAMETER_WINDOW) => self.vector(ty, 1, |a, _, _| a),
            (true, _) => self.vector(ty, 1, move |a, _, _| a.wrapping_sub(window)),
            (false, _) => self.vector(ty, 1, move |a, _, _| window | u64::from(a as u32)),
        }
    }

    pub(super) fn copy_async(&mut self) -> Option<()> {
        self.require("async")?;
        match (self.word(&["commit_group", "wait_group", "wait_all"]), self.without_hints()) {
            (Some("commit_group"), []) => self.emit(Op::CommitCopies),
            (Some("wait_group"), [pending]) => {
                self.emit(Op::WaitForCopies(integer(pending)? as u32))
            }
            (Some("wait_all"), []) => {
                self.emit(Op::CommitCopies).and(self.emit(Op::WaitForCopies(0)))
            }
            (None, [to, from, size, rest @ ..]) => {
                let spaces = (self.space(), self.space());
                let bytes = integer(size).filter(|bytes| matches!(bytes, 4 | 8 | 16));
                let bytes = bytes.filter(|_| spaces == (Space::Shared, Space::Global))?;
                let source_bytes = match rest {
                    [] => self.constant(bytes),
                    [Operand::Predicate(ignores)] => {
                        let (to, from) = (self.temporary(1), [Source::ZERO, self.constant(bytes)]);
                        self.emit(Op::Select { to, from, first_if: *ignores });
                        Source::Register(to)
                    }
                    [size] => self.source(size, Type::B32)?,
                    _ => return None,
                };
                let addresses = Box::new([
                    self.address(to, Space::Shared)?,
                    self.address(from, Space::Global)?,
                ]);
                self.emit(Op::CopyAsync { addresses, bytes: bytes as usize, source_bytes })
            }
            _ => None,
        }
    }

    /// Reads `[handle, {coordinates}]`. The layer, which PTX puts first, goes last.
    fn coordinates(
        &mut self,
        operand: &Operand,
        ty: Type,
    ) -> Option<(Source, Vec<(Source, Type)>)> {
        let geometries =
            [("1d", (1, 0)), ("2d", (2, 0)), ("3d", (3, 0)), ("a1d", (1, 1)), ("a2d", (2, 1))];
        let (axes, layers) = self.choice(&geometries)?;
        let Operand::Address(parts) = operand else { return None };
        let [handle @ Operand::Register(_), at] = &parts[..] else { return None };
        let (layer, at) = elements(at).get(..layers + axes)?.split_at(layers);
        let typed = at.iter().map(|it| (it, ty)).chain(layer.iter().map(|it| (it, Type::B32)));
        let at = typed.map(|(it, ty)| Some((self.source(it, ty)?, ty))).collect::<Option<_>>()?;
        Some((self.source(handle, Type::B64)?, at))
    }

    pub(super) fn texture(&mut self) -> Option<()> {
        self.flag("base");
        let (to, texture, level) = match (self.flag("level"), self.operands) {
            (false, [to, texture]) => (to, texture, Source::ZERO),
            (true, [to, texture, level]) => (to, texture, self.source(level, Type::F32)?),
            _ => return None,
        };
        self.element_type(to).filter(|ty| ty.bits == 32 && !ty.is_pair())?;
        let ty = self.ty()?;
        let (handle, at) = self.coordinates(texture, ty)?;
        self.emit(Op::Texture(Box::new(Texture { to: self.targets(to)?, handle, at, level })))
    }

    pub(super) fn surface(&mut self, loads: bool) -> Option<()> {
        self.require("b")?;
        let [first, second] = self.without_hints() else { return None };
        let (values, surface) = if loads { (first, second) } else { (second, first) };
        let ty = self.element_type(values)?;
        let boundaries =
            [("trap", Boundary::Trap), ("clamp", Boundary::Clamp), ("zero", Boundary::Zero)];
        let (boundary, (handle, at)) =
            (self.choice(&boundaries)?, self.coordinates(surface, Type::S32)?);
        let (to, is_inside) = (self.temporary(1), self.temporary_predicate(1));
        let (at, bytes) =
            (at.into_iter().map(|it| it.0).collect(), ty.bytes() * elements(values).len());
        self.emit(Op::Surface(Box::new(Surface { to, is_inside, handle, at, bytes, boundary })));
        let address = Address {
            space: Space::Global,
            base: Source::Register(to),
            offset: 0,
            mask: !0,
            origins: 0,
        };
        let semantics = Semantics::default();
        let access = if loads {
            let to = self.targets(values)?;
            to.iter().try_for_each(|&to| self.emit_copy(to, Source::ZERO));
            Op::Load { to: to.into(), ty, address, semantics }
        } else {
            Op::Store { from: self.sources(values, ty)?.into(), ty, address, semantics }
        };
        self.guard = Predicate::new(is_inside);
        self.emit(access)
    }
}
