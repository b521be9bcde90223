//! File names. Each carries a check value, which tells our files from any that look like them.

use std::ffi::OsStr;

/// A name is `prefix`, a number in 32 hex digits, `-`, a check value in 8, and `suffix`.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    prefix: &'static str,
    suffix: &'static str,
}

pub(super) const OBJECT: Pattern = Pattern { prefix: "", suffix: ".object" };
pub(super) const SESSION: Pattern = Pattern { prefix: "session-", suffix: "" };
pub(super) const SPILL: Pattern = Pattern { prefix: "", suffix: ".spill" };
pub(super) const LOCK: Pattern = Pattern { prefix: "", suffix: ".lock" };

impl Pattern {
    pub(super) fn name(self, number: u128) -> String {
        let Self { prefix, suffix } = self;
        let check = crc32fast::hash(format!("custrata/{prefix}{number:032x}{suffix}").as_bytes());
        format!("{prefix}{number:032x}-{check:08x}{suffix}")
    }

    /// The number in `name`, if [`name`](Self::name) made it.
    pub(super) fn number(self, name: &OsStr) -> Option<u128> {
        let name = name.to_str()?;
        let number = u128::from_str_radix(name.strip_prefix(self.prefix)?.get(..32)?, 16).ok()?;
        (self.name(number) == name).then_some(number)
    }
}

/// The number that names `key`'s file: its 128-bit FNV-1a hash.
pub(super) fn key_number(key: &str) -> u128 {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    key.bytes().fold(BASIS, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}
