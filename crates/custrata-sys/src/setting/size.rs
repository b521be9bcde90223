//! Sizes, and shares of a whole.

use super::{Invalid, Result};

const PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];
const LONGEST_TEXT: usize = 64;
/// A decimal with no unit, like `8e9`, is taken as bytes from this value up. A smaller decimal,
/// like `1.5`, has most likely lost its unit.
const MIN_BARE_DECIMAL: u128 = 1024;

/// The value of a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    /// So many bytes.
    Bytes(usize),
    /// A share of the whole, from 0 to 1.
    Share(f64),
}

/// Text that starts with a number, such as `1.5e3 MiB`.
struct Quantity<'a> {
    number: &'a str,
    value: f64,
    unit: &'a str,
}

impl<'a> Quantity<'a> {
    fn new(text: &'a str) -> Option<Self> {
        let text = Some(text.trim()).filter(|text| text.len() <= LONGEST_TEXT)?;
        let number = text.trim_end_matches(|c: char| !c.is_ascii_digit() && c != '.');
        let value = number.parse().ok().filter(|_| !number.starts_with(['+', '-']))?;
        Some(Self { number, value, unit: text[number.len()..].trim() })
    }

    fn is_bare_decimal(&self) -> bool {
        self.unit.is_empty() && self.number.contains(['.', 'e', 'E'])
    }

    /// The number times `unit`, rounded down. It works on the digits, as a float would lose bytes.
    fn times(&self, unit: u128) -> Option<u128> {
        let (mantissa, exponent) = self.number.split_once(['e', 'E']).unwrap_or((self.number, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let point = whole.len() as isize + isize::from(exponent.parse::<i16>().ok()?);
        let digits = [whole, fraction].concat().into_bytes();
        let digit = |at: isize| {
            let digit = usize::try_from(at).ok().and_then(|at| digits.get(at));
            digit.map_or(0, |digit| u128::from(digit - b'0'))
        };
        let whole =
            (0..point).try_fold(0, |sum: u128, at| sum.checked_mul(10)?.checked_add(digit(at)))?;
        let fraction = (point..digits.len() as isize).rev();
        let part = fraction.fold(0, |carry, at| (digit(at) * unit + carry) / 10);
        whole.checked_mul(unit)?.checked_add(part)
    }
}

fn unit_bytes(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_uppercase();
    PREFIXES.iter().zip(0..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
        "B" => Some(1000_u128.pow(power)),
        "" => Some(1024_u128.pow(power)),
        "I" | "IB" if power > 0 => Some(1024_u128.pow(power)),
        _ => None,
    })
}

/// Reads a number of bytes, such as `512MiB`, `8GB`, `8e9` or `4096`.
pub fn size(text: &str) -> Result<usize> {
    bytes(text, "write it like 512MiB, 8GB or 4096")
}

/// Reads a [`size()`], or a share such as `80%`, `0.8` or `1.0`.
pub fn amount(text: &str) -> Result<Amount> {
    match Quantity::new(text) {
        Some(Quantity { value: value @ ..=100.0, unit: "%", .. }) => {
            Ok(Amount::Share(value / 100.0))
        }
        Some(it) if it.is_bare_decimal() && it.value <= 1.0 => Ok(Amount::Share(it.value)),
        _ => bytes(text, "write it like 512MiB, 8GB or 4096, or as a share up to 100% or 1.0")
            .map(Amount::Bytes),
    }
}

fn bytes(text: &str, remedy: &str) -> Result<usize> {
    let refusal = |problem: &str| Invalid::new(text, &format!("{problem}; {remedy}"));
    let parts = Quantity::new(text).and_then(|it| Some((unit_bytes(it.unit)?, it)));
    let (unit, quantity) = parts.ok_or_else(|| refusal("is not a size"))?;
    let bytes = quantity.times(unit).filter(|&bytes| bytes <= isize::MAX as u128);
    match bytes.ok_or_else(|| Invalid::new(text, "is too large a size; the most is 8191PiB"))? {
        _ if quantity.value == 0.0 => Ok(0),
        ..MIN_BARE_DECIMAL if quantity.is_bare_decimal() => Err(refusal("needs a unit")),
        0 => Err(refusal("is less than a byte")),
        bytes => Ok(bytes as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        let cases = [
            ("0", 0),
            ("1", 1),
            ("80", 80),
            ("512MiB", 512 << 20),
            (" 512 mib\r\n", 512 << 20),
            ("8\u{a0}GB", 8_000_000_000),
            ("8g", 8 << 30),
            ("2Gi", 2 << 30),
            (".5KiB", 512),
            ("0.1kB", 100),
            ("1.999 B", 1),
            ("8e9", 8_000_000_000),
            ("1.05E+06", 1_050_000),
            ("25e-2 KiB", 256),
            ("8000000000.0", 8_000_000_000),
            ("68719476735.2", 68_719_476_735),
            ("9007199254740993", (1 << 53) + 1),
            ("8191PiB", 8191 << 50),
        ];
        for (text, bytes) in cases {
            assert_eq!((size(text), amount(text)), (Ok(bytes), Ok(Amount::Bytes(bytes))));
        }
    }

    #[test]
    fn a_share_is_a_limit_but_never_a_size() {
        let cases = [("0.8", 0.8), (".5", 0.5), ("1.0", 1.0), ("1e-05", 1e-5), ("80%", 0.8)];
        for (text, share) in cases.into_iter().chain([(" 100 %\r", 1.0), ("0.5%", 0.005)]) {
            assert_eq!(amount(text), Ok(Amount::Share(share)));
            assert!(size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        let long = "9".repeat(60);
        let malformed = ["", ".", "MiB", "-1", "-0.5", "1.2.3", "1e", "1iB", "5 XB", "1 2", "８"];
        let unclear = ["1.5", "80.0", "101%", "0,8", "1,024", "0.8B", "inf", "nan", "%"];
        for text in [&malformed[..], &unclear, &["8192PiB", "1e300", "1e99999", &long]].concat() {
            assert!(size(text).is_err(), "{text:?}");
            assert!(amount(text).unwrap_err().0.starts_with(&format!("{text:?}")));
        }
    }
}
