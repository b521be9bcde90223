//! Sizes and limits as people write them.

use std::path::Path;
use std::str::FromStr;

use custrata_driver::plumbing::{disk_total_and_free, total_memory};
use custrata_driver::sys::setting::{self, Amount};

use crate::{Device, Error, ErrorKind, Result};

/// 1,024 bytes.
pub const KIB: usize = 1 << 10;
/// 1,024 KiB.
pub const MIB: usize = 1 << 20;
/// 1,024 MiB.
pub const GIB: usize = 1 << 30;

/// Reads a size such as `512MiB`, `8GB`, `1.5 gib`, `8e9` or `4096`.
///
/// `KB` to `PB` are powers of 1,000. `KiB` to `PiB`, and a bare `K` to `P`, are powers of 1,024.
/// Letter case and surrounding spaces do not matter, and a fraction of a byte is dropped. A small
/// decimal with no unit, such as `0.8`, is refused; [`MemoryLimit`] takes shares.
///
/// ```
/// assert_eq!(custrata::parse_size("1.5 KiB")?, 1536);
/// assert_eq!(custrata::parse_size("8GB")?, 8_000_000_000);
/// # Ok::<(), custrata::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    Ok(setting::size(text)?)
}

/// Writes a size to two decimals at most, such as `1.5 GiB`.
pub fn format_size(bytes: usize) -> String {
    custrata_pool::format_size(bytes)
}

/// A budget or a limit, for a program's own flags. It parses from a [size](parse_size), or from a
/// share of the tier such as `80%`, `0.8` or `1.0`.
///
/// ```
/// # let driver = custrata_sim::Simulator::builder().device_memory(1 << 30).build().driver();
/// let device = custrata::Device::new(&driver, 0)?;
/// let limit: custrata::MemoryLimit = "25%".parse()?;
/// assert_eq!(limit.on_device(&device)?, device.info()?.total_memory_bytes / 4);
/// # Ok::<(), custrata::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryLimit(pub(crate) Amount);

impl FromStr for MemoryLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(setting::amount(text)?))
    }
}

impl From<usize> for MemoryLimit {
    fn from(bytes: usize) -> Self {
        Self(Amount::Bytes(bytes))
    }
}

impl MemoryLimit {
    /// The limit in bytes, where a share is of all the device's memory.
    pub fn on_device(self, device: &Device) -> Result<usize> {
        self.resolve(|| Ok(device.info()?.total_memory_bytes))
    }

    /// The limit in bytes, where a share is of the machine's memory, or of its cgroup's limit if
    /// that is less.
    pub fn on_host(self) -> Result<usize> {
        self.resolve(|| total_memory().ok_or_else(|| unknown_size("the machine's memory")))
    }

    /// The limit in bytes, where a share is of the file system that holds `folder`, which need
    /// not exist yet.
    pub(crate) fn on_disk(self, folder: &Path) -> Result<usize> {
        self.resolve(|| {
            let folder = std::path::absolute(folder)?;
            let space = folder.ancestors().find(|it| it.exists()).and_then(disk_total_and_free);
            space.map(|(total, _)| total).ok_or_else(|| unknown_size("the folder's file system"))
        })
    }

    pub(crate) fn resolve(self, whole: impl FnOnce() -> Result<usize>) -> Result<usize> {
        Ok(match self.0 {
            Amount::Bytes(bytes) => bytes,
            Amount::Share(share) => (whole()? as f64 * share) as usize,
        })
    }
}

fn unknown_size(whole: &str) -> Error {
    let message = format!("the system does not say how large {whole} is; give a size, not a share");
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_sizes_read_back() {
        for (bytes, text) in [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (8 * GIB, "8 GiB")] {
            assert_eq!((format_size(bytes).as_str(), parse_size(text).unwrap()), (text, bytes));
        }
        assert_eq!(parse_size("0.8").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
