//! Binary floating point of any width, in any rounding mode.
//!
//! An operation finds its exact result as a [`Number`], and [`Format::round`] rounds it once. A
//! result that needs more than 128 bits keeps a 1 in its last place for what was lost, which is far
//! below any format's last place.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    exponent: u32,
    pub(crate) fraction: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Nan,
    Infinite {
        is_negative: bool,
    },
    /// `digits * 2^power`
    Finite {
        is_negative: bool,
        digits: u128,
        power: i32,
    },
}

use Number::{Finite, Infinite, Nan};

impl Rounding {
    /// Divides a magnitude by `2^shift`.
    fn shift(self, digits: u128, shift: u32, is_negative: bool) -> u128 {
        let kept = digits.unbounded_shr(shift);
        let lost = digits - kept.unbounded_shl(shift);
        let half = if (1..=128).contains(&shift) { 1 << (shift - 1) } else { u128::MAX };
        let goes_up = match self {
            Self::NearestEven => lost > half || (lost == half && kept & 1 == 1),
            Self::NearestAway => lost >= half,
            Self::Zero => false,
            Self::Down => lost != 0 && is_negative,
            Self::Up => lost != 0 && !is_negative,
        };
        kept + u128::from(goes_up)
    }
}

impl Format {
    /// This format has no infinity, so its largest exponent holds numbers too.
    pub(crate) const E4M3: Self = Self { exponent: 4, fraction: 3 };
    pub(crate) const E5M2: Self = Self { exponent: 5, fraction: 2 };
    pub(crate) const F16: Self = Self { exponent: 5, fraction: 10 };
    pub(crate) const BF16: Self = Self { exponent: 8, fraction: 7 };
    pub(crate) const TF32: Self = Self { exponent: 8, fraction: 10 };
    pub(crate) const F32: Self = Self { exponent: 8, fraction: 23 };
    pub(crate) const F64: Self = Self { exponent: 11, fraction: 52 };

    pub(crate) fn bits(self) -> u32 {
        1 + self.exponent + self.fraction
    }

    pub(crate) fn sign(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    pub(crate) fn magnitude(self, bits: u64) -> u64 {
        bits & (self.sign() - 1)
    }

    pub(crate) fn is_negative(self, bits: u64) -> bool {
        bits & self.sign() != 0
    }

    /// The magnitude after the largest finite one.
    pub(crate) fn infinity(self) -> u64 {
        self.sign() - if self == Self::E4M3 { 1 } else { 1 << self.fraction }
    }

    pub(crate) fn one(self) -> u64 {
        (self.bias() as u64) << self.fraction
    }

    /// The NaN that the hardware makes.
    pub(crate) fn nan(self) -> u64 {
        if self == Self::F64 { 0xfff8 << 48 } else { self.sign() - 1 }
    }

    pub(crate) fn quiet_bit(self) -> u64 {
        1 << (self.fraction - 1)
    }

    pub(crate) fn is_nan(self, bits: u64) -> bool {
        self.magnitude(bits) > self.infinity() - u64::from(self == Self::E4M3)
    }

    /// Whether it is subnormal or zero.
    pub(crate) fn is_tiny(self, bits: u64) -> bool {
        self.magnitude(bits) >> self.fraction == 0
    }

    pub(crate) fn flush(self, bits: u64) -> u64 {
        bits & if self.is_tiny(bits) { self.sign() } else { self.sign() | (self.sign() - 1) }
    }

    /// Clamps to `[0, 1]`, with NaN as 0.
    pub(crate) fn saturate(self, bits: u64) -> u64 {
        if self.is_nan(bits) || self.is_negative(bits) { 0 } else { bits.min(self.one()) }
    }

    /// A key that sorts as the numbers do, with -0 before +0.
    pub(crate) fn rank(self, bits: u64) -> i64 {
        let magnitude = self.magnitude(bits) as i64;
        if self.is_negative(bits) { !magnitude } else { magnitude }
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The power of the last place of a subnormal number.
    fn least_power(self) -> i32 {
        1 - self.bias() - self.fraction as i32
    }

    pub(crate) fn number(self, bits: u64) -> Number {
        let (is_negative, magnitude) = (self.is_negative(bits), self.magnitude(bits));
        if self.is_nan(bits) {
            return Nan;
        } else if magnitude == self.infinity() {
            return Infinite { is_negative };
        }
        let steps = (magnitude >> self.fraction).saturating_sub(1);
        let digits = u128::from(magnitude - (steps << self.fraction));
        Finite { is_negative, digits, power: self.least_power() + steps as i32 }
    }

    pub(crate) fn round(self, number: Number, rounding: Rounding) -> u64 {
        let signed =
            |is_negative, magnitude| if is_negative { self.sign() | magnitude } else { magnitude };
        let (is_negative, digits, power) = match number {
            Nan => return self.nan(),
            Infinite { is_negative } => return signed(is_negative, self.infinity()),
            Finite { is_negative, digits: 0, .. } => return signed(is_negative, 0),
            Finite { is_negative, digits, power } => (is_negative, digits, power),
        };
        let last_place =
            (power + digits.ilog2() as i32 - self.fraction as i32).max(self.least_power());
        let kept = match u32::try_from(last_place - power) {
            Ok(shift) => rounding.shift(digits, shift, is_negative),
            Err(_) => digits << (power - last_place),
        };
        // The leading digit, and a carry out of it, add themselves to the exponent.
        let magnitude = (((last_place - self.least_power()) as u128) << self.fraction) + kept;
        let overflows = match rounding {
            Rounding::Zero => false,
            Rounding::Down => is_negative,
            Rounding::Up => !is_negative,
            Rounding::NearestEven | Rounding::NearestAway => true,
        };
        signed(
            is_negative,
            magnitude.min(u128::from(self.infinity() - u64::from(!overflows))) as u64,
        )
    }

    /// Exact, but for the payload of a NaN.
    pub(crate) fn to_f64(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(Self::F64.round(self.number(bits), Rounding::Zero)),
        }
    }

    pub(crate) fn nearest(self, value: f64) -> u64 {
        self.round(Self::F64.number(value.to_bits()), Rounding::NearestEven)
    }
}

impl Number {
    pub(crate) const ONE: Self = Finite { is_negative: false, digits: 1, power: 0 };

    pub(crate) fn from_integer(value: i128) -> Self {
        Finite { is_negative: value < 0, digits: value.unsigned_abs(), power: 0 }
    }

    fn is_negative(self) -> bool {
        matches!(self, Infinite { is_negative: true } | Finite { is_negative: true, .. })
    }

    pub(crate) fn negated(self) -> Self {
        self.times(Self::from_integer(-1))
    }

    /// Times `2^by`.
    pub(crate) fn scaled(self, by: i32) -> Self {
        self.times(Finite { is_negative: false, digits: 1, power: by })
    }

    /// Rounds to a whole number.
    pub(crate) fn whole(self, rounding: Rounding) -> Self {
        match self {
            Finite { is_negative, digits, power: power @ ..0 } => {
                let digits = rounding.shift(digits, power.unsigned_abs(), is_negative);
                Finite { is_negative, digits, power: 0 }
            }
            _ => self,
        }
    }

    /// Rounds to an integer, which is only sure to be right up to 2^64. `None` for NaN.
    pub(crate) fn to_integer(self, rounding: Rounding) -> Option<i128> {
        let magnitude = match self.whole(rounding) {
            Nan => return None,
            Infinite { .. } => i128::MAX,
            Finite { digits, power, .. } => (digits << power.min(65)) as i128,
        };
        Some(if self.is_negative() { -magnitude } else { magnitude })
    }

    /// The product. The two factors together must have at most 128 binary digits.
    pub(crate) fn times(self, other: Self) -> Self {
        let is_negative = self.is_negative() != other.is_negative();
        match (self, other) {
            (Finite { digits: a, power: p, .. }, Finite { digits: b, power: q, .. }) => {
                Finite { is_negative, digits: a * b, power: p + q }
            }
            (Nan | Finite { digits: 0, .. }, _) | (_, Nan | Finite { digits: 0, .. }) => Nan,
            _ => Infinite { is_negative },
        }
    }

    /// The sum of two numbers of at most 106 binary digits. `rounding` only gives the sign of a sum
    /// that cancels.
    pub(crate) fn plus(self, other: Self, rounding: Rounding) -> Self {
        let agree = self.is_negative() == other.is_negative();
        let zero = Finite { is_negative: rounding == Rounding::Down, digits: 0, power: 0 };
        let (a, p, b, q) = match (self, other) {
            (Nan, _) | (_, Nan) => return Nan,
            (Infinite { .. }, Infinite { .. }) if !agree => return Nan,
            (Finite { digits: 0, .. }, Finite { digits: 0, .. }) if !agree => return zero,
            (Infinite { .. }, _) | (_, Finite { digits: 0, .. }) => return self,
            (_, Infinite { .. }) | (Finite { digits: 0, .. }, _) => return other,
            (Finite { digits: a, power: p, .. }, Finite { digits: b, power: q, .. }) => {
                (a, p, b, q)
            }
        };
        let power = (p + a.ilog2() as i32).max(q + b.ilog2() as i32) - 125;
        let aligned = |digits: u128, own: i32, is_negative: bool| {
            let magnitude = match u32::try_from(own - power) {
                Ok(shift) => digits << shift,
                Err(_) => {
                    let shift = (power - own) as u32;
                    digits.unbounded_shr(shift) | u128::from(digits.trailing_zeros() < shift)
                }
            };
            if is_negative { -(magnitude as i128) } else { magnitude as i128 }
        };
        match aligned(a, p, self.is_negative()) + aligned(b, q, other.is_negative()) {
            0 => zero,
            sum => Finite { is_negative: sum < 0, digits: sum.unsigned_abs(), power },
        }
    }

    /// The quotient of two numbers of at most 64 binary digits.
    pub(crate) fn over(self, other: Self) -> Self {
        let is_negative = self.is_negative() != other.is_negative();
        match (self, other) {
            (Nan, _) | (_, Nan) | (Infinite { .. }, Infinite { .. }) => Nan,
            (Finite { digits: 0, .. }, Finite { digits: 0, .. }) => Nan,
            (Infinite { .. }, _) | (_, Finite { digits: 0, .. }) => Infinite { is_negative },
            (Finite { digits: 0, .. }, _) | (_, Infinite { .. }) => {
                Finite { is_negative, digits: 0, power: 0 }
            }
            (Finite { digits: a, power: p, .. }, Finite { digits: b, power: q, .. }) => {
                let shift = a.leading_zeros() - 1;
                let a = a << shift;
                let digits = (a / b) | u128::from(a % b != 0);
                Finite { is_negative, digits, power: p - q - shift as i32 }
            }
        }
    }

    pub(crate) fn square_root(self) -> Self {
        match self {
            Finite { digits: 0, .. } | Infinite { is_negative: false } => self,
            Finite { is_negative: false, digits, power } => {
                let room = digits.leading_zeros() as i32 - 1;
                let shift = room - ((power - room) & 1);
                let (square, root) = (digits << shift, (digits << shift).isqrt());
                let digits = root | u128::from(root * root != square);
                Finite { is_negative: false, digits, power: (power - shift) / 2 }
            }
            _ => Nan,
        }
    }
}
