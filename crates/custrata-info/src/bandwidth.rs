//! Bandwidth arithmetic.

use std::fmt;
use std::time::Duration;

use crate::{Error, Result};

/// One stack of HBM is this wide, which is twice the widest GDDR bus.
const NARROWEST_HBM_BITS: u32 = 1024;

/// A rate of bytes. It displays in GB/s, to one decimal unless the format gives a precision.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Bandwidth {
    bytes_per_second: f64,
}

impl Bandwidth {
    /// The peak of double-data-rate memory, from its clock in kHz and its bus width in bits.
    ///
    /// ```
    /// assert_eq!(custrata_info::Bandwidth::theoretical(877_000, 4096).gb_s(), 898.048);
    /// ```
    pub fn theoretical(clock_khz: u32, bus_bits: u32) -> Self {
        let bits_per_second = f64::from(clock_khz) * 1e3 * 2.0 * f64::from(bus_bits);
        Self { bytes_per_second: bits_per_second / 8.0 }
    }

    /// As [`Bandwidth::theoretical`], with ECC on. GDDR carries the check bits in line and loses a
    /// fifth. HBM, which is any bus of 1,024 bits or more, loses nothing.
    pub fn theoretical_with_ecc(clock_khz: u32, bus_bits: u32) -> Self {
        let peak = Self::theoretical(clock_khz, bus_bits);
        match bus_bits {
            NARROWEST_HBM_BITS.. => peak,
            _ => Self { bytes_per_second: peak.bytes_per_second * 4.0 / 5.0 },
        }
    }

    /// The bandwidth of work that read and wrote these numbers of bytes in `time`.
    ///
    /// # Errors
    /// [`Error::NoTime`] if `time` is zero.
    pub fn effective(bytes_read: u64, bytes_written: u64, time: Duration) -> Result<Self> {
        if time.is_zero() {
            return Err(Error::NoTime);
        }
        let bytes = bytes_read as f64 + bytes_written as f64;
        Ok(Self { bytes_per_second: bytes * 1e9 / time.as_nanos() as f64 })
    }

    /// In bytes a second.
    pub fn bytes_per_second(self) -> f64 {
        self.bytes_per_second
    }

    /// In units of 10<sup>9</sup> bytes a second.
    pub fn gb_s(self) -> f64 {
        self.bytes_per_second / 1e9
    }

    /// In units of 2<sup>30</sup> bytes a second.
    pub fn gib_s(self) -> f64 {
        self.bytes_per_second / f64::from(1 << 30)
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.*} GB/s", f.precision().unwrap_or(1), self.gb_s())
    }
}
