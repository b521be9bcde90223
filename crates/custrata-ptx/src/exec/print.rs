//! The functions that the driver supplies: `printf` and `assert`.

use super::warp::Path;
use super::{Machine, Outcome};
use crate::FindingKind;
use crate::ir::{Argument, Call, Class, Type, lanes_in};

/// Bounds the memory that one conversion takes.
const WIDEST_FIELD: usize = 4096;

/// What lies between a `%` and its letter.
#[derive(Default)]
struct Specification {
    flags: String,
    width: usize,
    precision: Option<usize>,
}

fn scientific(value: f64, digits: usize) -> (String, i32) {
    let text = format!("{value:.digits$e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (mantissa.into(), exponent.parse().unwrap_or(0))
}

impl Specification {
    fn has(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    fn sign(&self, is_negative: bool) -> &'static str {
        [(is_negative, "-"), (self.has('+'), "+"), (self.has(' '), " ")]
            .iter()
            .find(|it| it.0)
            .map_or("", |it| it.1)
    }

    fn pad(&self, prefix: &str, body: &str, may_use_zeros: bool) -> String {
        let room = self.width.saturating_sub(prefix.len() + body.len());
        match () {
            () if self.has('-') => format!("{prefix}{body}{:room$}", ""),
            () if self.has('0') && may_use_zeros => format!("{prefix}{:0>room$}{body}", ""),
            () => format!("{:room$}{prefix}{body}", ""),
        }
    }

    fn integer(&self, letter: char, value: i128) -> String {
        let (magnitude, is_marked) = (value.unsigned_abs(), self.has('#') && value != 0);
        let (prefix, digits) = match letter {
            'x' => (if is_marked { "0x" } else { "" }, format!("{magnitude:x}")),
            'o' => (if is_marked { "0" } else { "" }, format!("{magnitude:o}")),
            'p' => ("0x", format!("{magnitude:x}")),
            'u' => ("", magnitude.to_string()),
            _ => (self.sign(value < 0), magnitude.to_string()),
        };
        let least = self.precision.unwrap_or(1);
        self.pad(
            prefix,
            &format!("{:0>least$}", digits.trim_start_matches('0')),
            self.precision.is_none(),
        )
    }

    fn float(&self, letter: char, value: f64) -> String {
        let (magnitude, digits) = (value.abs(), self.precision.unwrap_or(6));
        let trimmed = |text: String| match text.contains('.') && !self.has('#') {
            true => text.trim_end_matches('0').trim_end_matches('.').into(),
            false => text,
        };
        let body = match letter {
            _ if !value.is_finite() => magnitude.to_string().to_lowercase(),
            'f' => format!("{magnitude:.digits$}"),
            'e' => {
                let (mantissa, exponent) = scientific(magnitude, digits);
                format!("{mantissa}e{exponent:+03}")
            }
            'a' => {
                let (power, fraction) =
                    ((magnitude.to_bits() >> 52) as i32, magnitude.to_bits() & ((1 << 52) - 1));
                let exponent = if magnitude == 0.0 { 0 } else { power.max(1) - 1023 };
                format!("0x{}p{exponent:+}", trimmed(format!("{}.{fraction:013x}", power.min(1))))
            }
            _ => match scientific(magnitude, digits.max(1) - 1) {
                (_, exponent) if (-4..digits.max(1) as i32).contains(&exponent) => trimmed(
                    format!("{magnitude:.*}", (digits.max(1) as i32 - 1 - exponent) as usize),
                ),
                (mantissa, exponent) => format!("{}e{exponent:+03}", trimmed(mantissa)),
            },
        };
        self.pad(self.sign(value.is_sign_negative()), &body, value.is_finite())
    }
}

impl<'a> Machine<'_, 'a> {
    pub(super) fn call_driver(&mut self, path: &Path<'a>, name: &str, call: &Call) -> Outcome {
        for lane in lanes_in(path.lanes) {
            let arguments: Vec<_> = call
                .arguments
                .iter()
                .map(|&it| self.scalar_argument(lane, &path.frame, it))
                .collect();
            match (name, &arguments[..]) {
                ("vprintf", &[format, values]) => {
                    let (text, count) = self.format(path, lane, format, values)?;
                    self.grid.host.print(&text);
                    if let [Argument::Slot(result)] = call.results[..] {
                        self.assign(lane, (&path.frame, result), &count.to_le_bytes());
                    }
                }
                ("__assertfail", &[condition, file, line, ..]) => {
                    let (condition, file) =
                        (self.string(path, lane, condition)?, self.string(path, lane, file)?);
                    let what =
                        format!("fails the assertion `{condition}` of {file}:{}", line as u32);
                    return Err(self.finding(FindingKind::Assert, path, 1 << lane, &what));
                }
                _ => {
                    let what = format!("calls `{name}`, which is not implemented");
                    return Err(self.finding(FindingKind::Unsupported, path, 1 << lane, &what));
                }
            }
        }
        Ok(())
    }

    fn string(&mut self, path: &Path<'a>, lane: usize, address: u64) -> Outcome<String> {
        if address == 0 {
            return Ok("(null)".into());
        }
        let mut bytes = Vec::new();
        while let byte @ 1.. =
            self.read_generic(path, lane, address.wrapping_add(bytes.len() as u64), 1)?
        {
            bytes.push(byte as u8);
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// The text of a `printf`, and how many values it took.
    fn format(
        &mut self,
        path: &Path<'a>,
        lane: usize,
        format: u64,
        mut values: u64,
    ) -> Outcome<(String, u32)> {
        let (format, mut text, mut count) = (self.string(path, lane, format)?, String::new(), 0);
        let mut next = |machine: &mut Self, size: u64| {
            let address = values.wrapping_add(size - 1) & !(size - 1);
            (values, count) = (address.wrapping_add(size), count + 1);
            machine.read_generic(path, lane, address, size as usize)
        };
        let mut rest = format.chars().peekable();
        while let Some(character) = rest.next() {
            if character != '%' || rest.next_if_eq(&'%').is_some() {
                text.push(character);
                continue;
            }
            let mut it = Specification::default();
            it.flags.extend(std::iter::from_fn(|| rest.next_if(|flag| "-+ #0".contains(*flag))));
            for is_precision in [false, true] {
                if is_precision && rest.next_if_eq(&'.').is_none() {
                    break;
                }
                let number = match rest.next_if_eq(&'*') {
                    Some(_) => next(self, 4)? as i32,
                    None => std::iter::from_fn(|| rest.next_if(char::is_ascii_digit))
                        .collect::<String>()
                        .parse()
                        .unwrap_or(0),
                };
                let size = (number.unsigned_abs() as usize).min(WIDEST_FIELD);
                if is_precision {
                    it.precision = (number >= 0).then_some(size);
                } else {
                    it.width = size;
                    it.flags.extend((number < 0).then_some('-'));
                }
            }
            let mut bits = 32;
            while let Some(size) = rest.next_if(|size| "hlzjt".contains(*size)) {
                bits = if size == 'h' { (bits / 2).max(8) } else { 64 };
            }
            let Some(letter) = rest.next() else { break };
            let piece = match letter.to_ascii_lowercase() {
                lower @ ('d' | 'i' | 'u' | 'o' | 'x') => {
                    let class =
                        if matches!(lower, 'd' | 'i') { Class::Signed } else { Class::Unsigned };
                    it.integer(
                        lower,
                        Type { class, bits }
                            .width()
                            .value(next(self, if bits == 64 { 8 } else { 4 })?),
                    )
                }
                lower @ ('f' | 'e' | 'g' | 'a') => it.float(lower, f64::from_bits(next(self, 8)?)),
                'p' => it.integer('p', next(self, 8)?.into()),
                'c' => it.pad("", &char::from(next(self, 4)? as u8).to_string(), false),
                's' => {
                    let address = next(self, 8)?;
                    let whole = self.string(path, lane, address)?;
                    it.pad(
                        "",
                        &whole.chars().take(it.precision.unwrap_or(usize::MAX)).collect::<String>(),
                        false,
                    )
                }
                _ => format!("%{letter}"),
            };
            text += &if "XEFGA".contains(letter) { piece.to_uppercase() } else { piece };
        }
        Ok((text, count))
    }
}
