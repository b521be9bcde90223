//! Sizes as people write them.

use crate::{Error, ErrorKind, Result};

/// 1,024 bytes.
pub const KIB: usize = 1 << 10;
/// 1,024 KiB.
pub const MIB: usize = 1 << 20;
/// 1,024 MiB.
pub const GIB: usize = 1 << 30;

const PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];
const LONGEST_TEXT: usize = 64;

/// Reads a size such as `512MiB`, `8GB`, `1.5 gib` or `4096`.
///
/// `KB` to `PB` are powers of 1,000. `KiB` to `PiB`, and a bare `K` to `P`, are powers of 1,024.
/// Letter case and surrounding spaces do not matter, and a fraction of a byte is dropped.
///
/// ```
/// assert_eq!(custrata::parse_size("1.5 KiB")?, 1536);
/// assert_eq!(custrata::parse_size("8GB")?, 8_000_000_000);
/// # Ok::<(), custrata::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    let refusal = |problem: &str| {
        let shown: String = text.chars().take(LONGEST_TEXT).collect();
        Error::new(ErrorKind::InvalidInput, format!("{shown:?} {problem}"))
    };
    let malformed = || refusal("is not a size; write it like 512MiB, 8GB or 4096");
    let too_large = || refusal("is too large a size; the most is 8191PiB");
    let trimmed = text.trim();
    if trimmed.len() > LONGEST_TEXT {
        return Err(malformed());
    }
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let unit = unit_bytes(&unit.trim().to_ascii_uppercase()).ok_or_else(malformed)?;
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return Err(malformed());
    }
    let value = |digit: u8| u128::from(digit - b'0');
    let whole =
        whole.bytes().try_fold(0, |sum: u128, d| sum.checked_mul(10)?.checked_add(value(d)));
    let part = fraction.bytes().rev().fold(0, |carry, digit| (value(digit) * unit + carry) / 10);
    let bytes = whole.and_then(|whole| whole.checked_mul(unit)?.checked_add(part));
    bytes
        .filter(|&bytes| bytes <= isize::MAX as u128)
        .map(|bytes| bytes as usize)
        .ok_or_else(too_large)
}

fn unit_bytes(unit: &str) -> Option<u128> {
    PREFIXES.iter().zip(0..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
        "B" => Some(1000_u128.pow(power)),
        "" => Some(1024_u128.pow(power)),
        "I" | "IB" if power > 0 => Some(1024_u128.pow(power)),
        _ => None,
    })
}

/// Writes a size to two decimals at most, such as `1.5 GiB`.
pub fn format_size(bytes: usize) -> String {
    custrata_pool::format_size(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        let cases = [
            ("0", 0),
            ("512MiB", 512 * MIB),
            (" 512 mib\r\n", 512 * MIB),
            ("8GB", 8_000_000_000),
            ("8g", 8 * GIB),
            ("2Gi", 2 * GIB),
            (".5KiB", 512),
            ("0.1kB", 100),
            ("1.999 B", 1),
            ("8191PiB", 8191 << 50),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text:?}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        let long = "9".repeat(60);
        for text in
            ["", ".", "MiB", "-1", "1.2.3", "1e3", "1iB", "5 XB", "1 2", "８", "8192PiB", &long]
        {
            assert_eq!(parse_size(text).unwrap_err().kind(), ErrorKind::InvalidInput, "{text:?}");
        }
    }

    #[test]
    fn written_sizes_read_back() {
        for (bytes, text) in [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (8 * GIB, "8 GiB")] {
            assert_eq!((format_size(bytes).as_str(), parse_size(text).unwrap()), (text, bytes));
        }
    }
}
