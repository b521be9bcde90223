//! Floating-point arithmetic.

use super::Lowering;
use crate::float::{Format, Number, Rounding};
use crate::ir::Type;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    Divide,
    Reciprocal,
    SquareRoot,
}

/// How an instruction reads and writes its numbers.
#[derive(Clone, Copy)]
pub(super) struct Mode {
    pub(super) format: Format,
    pub(super) rounding: Rounding,
    pub(super) flushes: bool,
    pub(super) saturates: bool,
    pub(super) rectifies: bool,
}

impl Mode {
    pub(super) fn nearest(format: Format) -> Self {
        Self {
            format,
            rounding: Rounding::NearestEven,
            flushes: false,
            saturates: false,
            rectifies: false,
        }
    }

    pub(super) fn read(self, bits: u64) -> u64 {
        if self.flushes {
            self.format.flush(bits)
        } else {
            bits & (u64::MAX >> (64 - self.format.bits()))
        }
    }

    pub(super) fn finish(self, bits: u64) -> u64 {
        let (format, bits) = (self.format, self.read(bits));
        match () {
            () if self.saturates => format.saturate(bits),
            () if self.rectifies && format.is_negative(bits) => 0,
            () => bits,
        }
    }

    /// Rounds a result. With `.ftz`, it is flushed if it would be subnormal when rounded to the
    /// format's full precision.
    pub(super) fn round(self, exact: Number) -> u64 {
        let Self { format, rounding, .. } = self;
        let (bits, least_normal) = (format.round(exact, rounding), 1 << format.fraction);
        let is_below =
            || format.magnitude(format.round(exact.scaled(1), rounding)) < 2 * least_normal;
        if self.flushes && format.magnitude(bits) == least_normal && is_below() {
            bits & format.sign()
        } else {
            bits
        }
    }

    pub(super) fn compute(self, arithmetic: Arithmetic, operands: [u64; 3]) -> u64 {
        let Self { format, rounding, .. } = self;
        let [a, b, c] = operands.map(|bits| format.number(self.read(bits)));
        let exact = match arithmetic {
            Arithmetic::Add => a.plus(b, rounding),
            Arithmetic::Subtract => a.plus(b.negated(), rounding),
            Arithmetic::Multiply => a.times(b),
            Arithmetic::MultiplyAdd => a.times(b).plus(c, rounding),
            Arithmetic::Divide => a.over(b),
            Arithmetic::Reciprocal => Number::ONE.over(a),
            Arithmetic::SquareRoot => a.square_root(),
        };
        self.finish(match exact {
            Number::Nan if arithmetic == Arithmetic::Divide => {
                nan_from(format, [operands[1], operands[0], 0])
            }
            Number::Nan => nan_from(format, operands),
            _ => self.round(exact),
        })
    }

    /// Applies a function of single numbers to each half, if the type is a pair.
    pub(super) fn for_type(
        ty: Type,
        function: impl Fn([u64; 3]) -> u64,
    ) -> impl Fn([u64; 4]) -> u64 {
        let is_pair = ty.is_pair();
        move |[a, b, c, _]| match is_pair {
            true => function([a, b, c]) & 0xffff | function([a >> 16, b >> 16, c >> 16]) << 16,
            false => function([a, b, c]),
        }
    }
}

/// The NaN that an operation gives. Only `f64` keeps an operand's payload.
#[cold]
fn nan_from(format: Format, [a, b, c]: [u64; 3]) -> u64 {
    let operand = [b, c, a].into_iter().find(|&bits| format == Format::F64 && format.is_nan(bits));
    operand.map_or(format.nan(), |bits| bits | format.quiet_bit())
}

#[inline(always)]
fn single(function: impl Fn(f32, f32, f32) -> f32) -> impl Fn(u64, u64, u64) -> u64 {
    move |a, b, c| {
        let result =
            function(f32::from_bits(a as u32), f32::from_bits(b as u32), f32::from_bits(c as u32));
        u64::from(if result.is_nan() { 0x7fff_ffff } else { result.to_bits() })
    }
}

#[inline(always)]
fn double(function: impl Fn(f64, f64, f64) -> f64) -> impl Fn(u64, u64, u64) -> u64 {
    move |a, b, c| {
        let result = function(f64::from_bits(a), f64::from_bits(b), f64::from_bits(c));
        if result.is_nan() { nan_from(Format::F64, [a, b, c]) } else { result.to_bits() }
    }
}

impl Lowering<'_> {
    pub(super) fn float(&mut self, name: &str, ty: Type) -> Option<()> {
        let format = ty.format().filter(|format| matches!(format.bits(), 16 | 32 | 64))?;
        let mode = Mode { flushes: self.flag("ftz"), ..Mode::nearest(format) };
        if self.flag("approx") {
            return self.approximate(name, ty, mode);
        }
        let (arithmetic, count) = match name {
            "add" => (Arithmetic::Add, 2),
            "sub" => (Arithmetic::Subtract, 2),
            "mul" => (Arithmetic::Multiply, 2),
            "fma" | "mad" => (Arithmetic::MultiplyAdd, 3),
            "div" => (Arithmetic::Divide, 2),
            "rcp" => (Arithmetic::Reciprocal, 1),
            "sqrt" => (Arithmetic::SquareRoot, 1),
            "min" | "max" => return self.extreme(name == "max", ty, mode),
            "abs" | "neg" => {
                let (kept, flipped) =
                    if name == "abs" { (!format.sign(), 0) } else { (!0, format.sign()) };
                let change = move |[a, ..]: [u64; 3]| match format.is_nan(a) {
                    true => nan_from(format, [a, 0, 0]),
                    false => mode.read(a) & kept ^ flipped,
                };
                return self.scalar(ty, 1, Mode::for_type(ty, change));
            }
            "copysign" => {
                return self
                    .scalar(ty, 2, move |[a, b, ..]| a & format.sign() | format.magnitude(b));
            }
            _ => return None,
        };
        // `div.full` may be 2 units off, so the exact quotient will do.
        let rounding = self.rounding().or_else(|| self.flag("full").then_some(mode.rounding));
        let rounding = rounding.unwrap_or(mode.rounding);
        let mode =
            Mode { rounding, saturates: self.flag("sat"), rectifies: self.flag("relu"), ..mode };
        let is_native = rounding == Rounding::NearestEven
            && !(mode.flushes || mode.saturates || mode.rectifies);
        macro_rules! native {
            ($wrap:ident) => {
                match arithmetic {
                    Arithmetic::Add => self.vector(ty, 2, $wrap(|a, b, _| a + b)),
                    Arithmetic::Subtract => self.vector(ty, 2, $wrap(|a, b, _| a - b)),
                    Arithmetic::Multiply => self.vector(ty, 2, $wrap(|a, b, _| a * b)),
                    Arithmetic::MultiplyAdd => self.vector(ty, 3, $wrap(|a, b, c| a.mul_add(b, c))),
                    Arithmetic::Divide => {
                        // Of two NaNs, a division keeps the first.
                        let swapped = $wrap(|b, a, _| a / b);
                        self.vector(ty, 2, move |a, b, c| swapped(b, a, c))
                    }
                    Arithmetic::Reciprocal => self.vector(ty, 1, $wrap(|a, _, _| 1.0 / a)),
                    Arithmetic::SquareRoot => self.vector(ty, 1, $wrap(|a, _, _| a.sqrt())),
                }
            };
        }
        match format {
            Format::F32 if is_native => native!(single),
            Format::F64 if is_native => native!(double),
            _ => self.scalar(ty, count, Mode::for_type(ty, move |it| mode.compute(arithmetic, it))),
        }
    }

    fn extreme(&mut self, wants_larger: bool, ty: Type, mode: Mode) -> Option<()> {
        let (format, keeps_nan, xors_sign) = (mode.format, self.flag("NaN"), self.flag("xorsign"));
        if xors_sign {
            self.require("abs")?;
        }
        let choose = move |[a, b, _]: [u64; 3]| {
            let sign = if xors_sign { (a ^ b) & format.sign() } else { 0 };
            let [a, b] =
                [a, b].map(|it| mode.read(if xors_sign { format.magnitude(it) } else { it }));
            sign | match (format.is_nan(a), format.is_nan(b)) {
                (false, false) if (format.rank(a) > format.rank(b)) == wants_larger => a,
                (false, false) => b,
                (true, false) if !keeps_nan => b,
                (false, true) if !keeps_nan => a,
                _ => return nan_from(format, [a, b, 0]),
            }
        };
        self.scalar(ty, 2, Mode::for_type(ty, choose))
    }

    /// The `.approx` forms. The ISA only bounds their error, so this gives the nearest number.
    fn approximate(&mut self, name: &str, ty: Type, mode: Mode) -> Option<()> {
        let function: fn(f64, f64) -> f64 = match name {
            // The hardware multiplies by the reciprocal, which is 0 for the largest divisors.
            "div" => |a, b| if b.abs() > 2_f64.powi(126) { a * 0_f64.copysign(b) } else { a / b },
            "rcp" => |a, _| 1.0 / a,
            "sqrt" => |a, _| a.sqrt(),
            "rsqrt" => |a, _| 1.0 / a.sqrt(),
            "sin" => |a, _| a.sin(),
            "cos" => |a, _| a.cos(),
            "lg2" => |a, _| a.log2(),
            "ex2" => |a, _| a.exp2(),
            "tanh" => |a, _| a.tanh(),
            _ => return None,
        };
        let format = mode.format;
        // With `.ftz`, an `f64` is read and written by its upper word alone.
        let kept = if format == Format::F64 && mode.flushes { u64::MAX << 32 } else { u64::MAX };
        let compute = move |[a, b, _]: [u64; 3]| {
            let result = function(format.to_f64(mode.read(a & kept)), format.to_f64(mode.read(b)));
            match result.is_nan() {
                true if kept != u64::MAX => 0x7fff_ffff << 32,
                true => nan_from(format, [a, 0, 0]),
                false => mode.finish(format.nearest(result) & kept),
            }
        };
        self.scalar(ty, if name == "div" { 2 } else { 1 }, Mode::for_type(ty, compute))
    }
}
