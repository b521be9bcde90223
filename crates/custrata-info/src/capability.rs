//! Compute capabilities.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

const LONGEST_TEXT: usize = 32;
/// A bare number below this is a major version, as in `12`. Larger numbers are read as in `sm_86`.
const FIRST_JOINED: u32 = 30;

/// A GPU's feature level, such as 9.0. Newer ones compare greater.
///
/// It parses from `9.0`, `9`, `90`, `sm_90`, `sm_90a` and `compute_90`, in either letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ComputeCapability {
    major: u32,
    minor: u32,
}

impl ComputeCapability {
    /// The capability `major.minor`, which need not exist yet.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// The 8 of 8.6.
    pub const fn major(self) -> u32 {
        self.major
    }

    /// The 6 of 8.6.
    pub const fn minor(self) -> u32 {
        self.minor
    }

    /// The name that compilers take, such as `sm_86` or `sm_120`.
    pub fn sm_name(self) -> String {
        format!("sm_{}{}", self.major, self.minor)
    }

    /// The 32-bit floating-point cores of one SM. No driver reports this, so it is known only for
    /// 5.0 to 12.x.
    pub const fn cores_per_sm(self) -> Option<u32> {
        match (self.major, self.minor) {
            (6 | 8, 0) | (7, _) => Some(64),
            (5..=12, _) => Some(128),
            _ => None,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |digits: &str| digits.parse::<u32>().ok().filter(|_| !digits.starts_with('+'));
        let joined = |both: u32| Self::new(both / 10, both % 10);
        let target = ["sm_", "sm", "compute_"].iter().find_map(|prefix| text.strip_prefix(prefix));
        if let Some(target) = target {
            return number(target.strip_suffix(['a', 'f']).unwrap_or(target)).map(joined);
        }
        match text.split_once('.') {
            Some((major, minor)) => Some(Self::new(number(major)?, number(minor)?)),
            None => {
                number(text).map(|n| if n < FIRST_JOINED { Self::new(n, 0) } else { joined(n) })
            }
        }
    }
}

impl FromStr for ComputeCapability {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let short = Some(text.trim()).filter(|text| text.len() <= LONGEST_TEXT);
        short
            .and_then(|text| Self::parse(&text.to_ascii_lowercase()))
            .ok_or_else(|| Error::MalformedCapability(text.chars().take(LONGEST_TEXT).collect()))
    }
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}", self.major, self.minor))
    }
}
