//! The bridge to `custrata-info`.

use custrata_info::{DeviceInfo, Error as InfoError};

use crate::context::forbid_in_host_function;
use crate::{Device, Error, ErrorKind, Result};

impl Device {
    /// Asks the driver for the device's name, sizes and attributes. It creates no context.
    pub fn info(&self) -> Result<DeviceInfo> {
        forbid_in_host_function()?;
        Ok(DeviceInfo::query(self.driver(), self.ordinal())?)
    }
}

impl From<InfoError> for Error {
    fn from(error: InfoError) -> Self {
        let kind = match error {
            InfoError::NoDriver(error) => return error.into(),
            InfoError::Driver(error) => return error.into(),
            InfoError::NoSuchDevice { .. } => ErrorKind::NotFound,
            InfoError::UnsupportedAttribute(_) | InfoError::UnknownArchitecture(_) => {
                ErrorKind::Unsupported
            }
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}
