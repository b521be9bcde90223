//! Arguments that several functions take.

use custrata::storage::Tier;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{invalid, raise};

pub(crate) const TIERS: [Tier; 4] = [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk];

/// An integer from 0 to `isize::MAX`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Count(pub(crate) usize);

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.extract::<isize>() {
            Ok(count) if count >= 0 => Ok(Self(count.cast_unsigned())),
            Err(error) if !error.is_instance_of::<PyOverflowError>(value.py()) => Err(error),
            _ => Err(invalid(format!("{} is not between 0 and {}", *value, isize::MAX))),
        }
    }
}

/// A number of bytes, as an integer or as text like `8GiB`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size(pub(crate) usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.cast::<PyString>() {
            Ok(text) => custrata::parse_size(text.to_str()?).map(Self).map_err(raise),
            Err(_) => value.extract().map(|Count(bytes)| Self(bytes)),
        }
    }
}
