//! `cvt`.

use super::Lowering;
use super::float::Mode;
use crate::float::{Format, Number, Rounding};
use crate::ir::{Class, Type};

/// To or from `f64`, a NaN keeps its sign and as much of its payload as fits.
fn convert_nan(bits: u64, from: Format, to: Format) -> u64 {
    if (from, to) == (Format::BF16, Format::F32) {
        return bits << 16;
    } else if from != Format::F64 && to != Format::F64 {
        return to.nan();
    }
    let payload = bits << (64 - from.fraction) >> (64 - to.fraction);
    let sign = if from.is_negative(bits) { to.sign() } else { 0 };
    sign | to.infinity() | to.quiet_bit() | payload
}

impl Lowering<'_> {
    pub(super) fn convert(&mut self) -> Option<()> {
        use Rounding::{Down, NearestAway, NearestEven, Up, Zero};
        if self.flag("pack") {
            return self.pack();
        }
        let (to, from) = (self.ty()?, self.ty()?);
        let (to_width, from_width) = (to.width(), from.width());
        let whole = self.choice(&[("rni", NearestEven), ("rzi", Zero), ("rmi", Down), ("rpi", Up)]);
        let rounding = self.rounding().or_else(|| self.flag("rna").then_some(NearestAway));
        let (flushes, saturates) = (self.flag("ftz"), self.flag("sat"));
        let mode = |format| Mode {
            rounding: rounding.unwrap_or(NearestEven),
            flushes: flushes && format == Format::F32,
            saturates,
            ..Mode::nearest(format)
        };
        let is_plain = matches!(rounding, None | Some(NearestEven))
            && whole.is_none()
            && !flushes
            && !saturates;
        match (to.format(), from.format()) {
            (None, None) if saturates => {
                self.scalar(from, 1, move |[a, ..]| to_width.saturate(from_width.value(a)))
            }
            (None, None) => {
                self.vector(from, 1, move |a, _, _| to_width.extend(from_width.extend(a)))
            }
            (Some(Format::F32), None) if is_plain && from.bits <= 32 => {
                self.vector(from, 1, move |a, _, _| {
                    (from_width.extend(a) as i64 as f32).to_bits().into()
                })
            }
            (Some(format), None) => {
                let mode = mode(format);
                self.scalar(from, 1, move |[a, ..]| {
                    mode.finish(
                        format.round(Number::from_integer(from_width.value(a)), mode.rounding),
                    )
                })
            }
            (None, Some(format)) => {
                let (mode, whole) = (mode(format), whole?);
                let for_nan =
                    if format == Format::F64 || to.bits == 64 { 1 << (to.bits - 1) } else { 0 };
                self.scalar(from, 1, move |[a, ..]| {
                    let value = format.number(mode.read(a)).to_integer(whole);
                    value.map_or(to_width.extend(for_nan), |value| to_width.saturate(value))
                })
            }
            (Some(Format::F64), Some(Format::F32)) if is_plain => {
                self.vector(from, 1, |a, _, _| {
                    let value = f32::from_bits(a as u32);
                    if value.is_nan() {
                        convert_nan(a, Format::F32, Format::F64)
                    } else {
                        f64::from(value).to_bits()
                    }
                })
            }
            (Some(output), Some(input)) => {
                let writing = Mode { rectifies: self.flag("relu"), ..mode(output) };
                // On the way to a narrower type, the H100 does not flush.
                let reading =
                    Mode { flushes: mode(input).flushes && output.bits() >= 32, ..mode(input) };
                let stays_finite = self.flag("satfinite");
                let convert = move |bits: u64| {
                    let number = input.number(reading.read(bits));
                    let result = match whole.map_or(number, |whole| number.whole(whole)) {
                        Number::Nan if rounding == Some(NearestAway) => {
                            return (bits >> 13).wrapping_sub(stays_finite.into());
                        }
                        Number::Nan if reading.flushes => {
                            return writing.finish(convert_nan(input.nan(), input, output));
                        }
                        Number::Nan => return writing.finish(convert_nan(bits, input, output)),
                        number => writing.round(number),
                    };
                    writing.finish(
                        result
                            - u64::from(
                                stays_finite && output.magnitude(result) == output.infinity(),
                            ),
                    )
                };
                let (to_half, from_half) = (to.bits / 2, from.bits / 2);
                match (to.is_pair(), from.is_pair()) {
                    (true, true) => self.scalar(from, 1, move |[a, ..]| {
                        convert(a) | convert(a >> from_half) << to_half
                    }),
                    (true, false) => {
                        self.scalar(from, 2, move |[a, b, ..]| convert(b) | convert(a) << to_half)
                    }
                    // A `tf32` lies where an `f32` would.
                    (false, false) => {
                        self.scalar(from, 1, move |[a, ..]| convert(a) << (to.bits - output.bits()))
                    }
                    (false, true) => None,
                }
            }
        }
    }

    fn pack(&mut self) -> Option<()> {
        self.require("sat")?;
        let name = self.word(&["u2", "s2", "u4", "s4", "u8", "s8", "u16", "s16"])?;
        let class = if name.starts_with('s') { Class::Signed } else { Class::Unsigned };
        let bits = name[1..].parse().ok()?;
        let (narrow, wide) = (Type { class, bits }.width(), Type::S32.width());
        self.require("s32")?;
        let count = 2 + usize::from(self.flag("b32"));
        self.scalar(Type::S32, count, move |[a, b, c, _]| {
            [a, b]
                .iter()
                .fold(c, |high, &low| high << bits | narrow.saturate(wide.value(low)) & narrow.mask)
        })
    }
}
