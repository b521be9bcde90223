//! Settings as people type them. Arguments, flags and environment variables all go through these
//! parsers, in every language, so that one text has one meaning.

mod path;
mod size;
mod variable;

use std::ffi::OsStr;

pub use self::path::path;
pub use self::size::{Amount, amount, size};
pub use self::variable::{VARIABLES, Variable, warn_of_unknown_variables};

/// An error quotes at most this many characters.
const LONGEST_QUOTE: usize = 200;

/// A value that cannot be used. The message quotes it, and says what to write.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

type Result<T> = std::result::Result<T, Invalid>;

impl Invalid {
    fn new(text: impl AsRef<OsStr>, problem: &str) -> Self {
        let quote: String = text.as_ref().to_string_lossy().chars().take(LONGEST_QUOTE).collect();
        Self(format!("{quote:?} {problem}"))
    }

    /// Adds the name of the setting.
    pub fn of(self, name: &str) -> Self {
        Self(format!("{name}: {self}"))
    }
}

/// Reads on or off.
pub fn switch(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "0" | "off" | "false" | "no" => Ok(false),
        _ => Err(Invalid::new(text, "is neither on nor off; write 1 or 0")),
    }
}

/// Reads a whole number from `least` to `most`.
pub fn number(text: &str, least: u64, most: u64) -> Result<u64> {
    let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    number
        .ok_or_else(|| Invalid::new(text, &format!("is not a whole number from {least} to {most}")))
}

/// Reads a device's number, alone or as in `cuda:1`.
pub fn device(text: &str) -> Result<usize> {
    let lower = text.trim().to_ascii_lowercase();
    let number = lower.strip_prefix("cuda:").unwrap_or(&lower).parse();
    number.map_err(|_| Invalid::new(text, "names no device; write it like 0 or cuda:0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_and_devices_read_as_people_write_them() {
        assert_eq!(["1", " On\r", "TRUE", "yes"].map(switch), [const { Ok(true) }; 4]);
        assert_eq!(["0", "off", "False", "no"].map(switch), [const { Ok(false) }; 4]);
        assert_eq!(["3", "cuda:3", " CUDA:3\n"].map(device), [const { Ok(3) }; 3]);
        assert!(["ture", "2", ""].map(switch).iter().all(Result::is_err));
        assert!(["cpu", "cuda:", "cuda:-1", "0,1", "1.0"].map(device).iter().all(Result::is_err));
    }
}
