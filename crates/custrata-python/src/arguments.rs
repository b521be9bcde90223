//! Arguments that several functions take.

use custrata::storage::{Priority, Tier};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{invalid, raise};
use crate::layout::MOST_DIMENSIONS;

const TIERS: [Tier; 4] = [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk];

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

/// An integer, or a sequence of them.
#[derive(Clone, Debug)]
pub(crate) struct Shape(pub(crate) Vec<usize>);

impl FromPyObject<'_, '_> for Shape {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let length = |value: &Bound<'_, PyAny>| value.extract().map(|Count(len)| len);
        let Ok(lengths) = value.try_iter() else { return Ok(Self(vec![length(&value)?])) };
        // One more than the most is enough to be refused.
        lengths
            .take(MOST_DIMENSIONS + 1)
            .map(|len| length(&len?))
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

pub(crate) fn tier_named(name: &str) -> PyResult<Tier> {
    TIERS.into_iter().find(|tier| tier.to_string() == name).ok_or_else(|| {
        invalid(format!("there is no tier {name:?}; choose device, pinned, host or disk"))
    })
}

pub(crate) fn priority_named(name: &str) -> PyResult<Priority> {
    match name {
        "low" => Ok(Priority::Low),
        "normal" => Ok(Priority::Normal),
        "high" => Ok(Priority::High),
        _ => Err(invalid(format!("there is no priority {name:?}; choose low, normal or high"))),
    }
}
