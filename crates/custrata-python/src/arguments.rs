//! Arguments that several functions take.

use custrata::storage::{Priority, Tier};
use custrata::sys::setting;
use custrata::{Device, Driver, MemoryLimit, Result, RuntimeBuilder};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::{detached, invalid, raise};
use crate::layout::MAX_DIMENSIONS;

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

/// A setting as text, so that the one parser of each kind also reads Python's numbers.
fn setting_text(value: &Bound<'_, PyAny>) -> PyResult<String> {
    if let Ok(text) = value.cast::<PyString>() {
        Ok(text.to_str()?.to_owned())
    } else if let Ok(is_on) = value.extract::<bool>() {
        Ok(if is_on { "True" } else { "False" }.to_owned())
    } else if let Ok(whole) = value.py().import("operator")?.call_method1("index", (value,)) {
        whole.str()?.extract()
    } else {
        // Unlike `Display`, this keeps the point that tells the share 1.0 from 1 byte.
        value.extract::<f64>().map(|number| format!("{number:?}"))
    }
}

/// Gives a builder the keyword arguments of `Runtime`.
pub(crate) fn with_settings(
    mut builder: RuntimeBuilder,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<RuntimeBuilder> {
    let names = RuntimeBuilder::setting_names();
    for (name, value) in settings.into_iter().flatten() {
        let name: String = name.extract()?;
        if !names.contains(&name) {
            let message = format!("Runtime() got an unexpected keyword argument '{name}'");
            return Err(PyTypeError::new_err(message));
        }
        if !value.is_none() {
            let text = setting_text(&value).map_err(|error| {
                PyTypeError::new_err(format!("argument '{name}': {}", error.value(value.py())))
            })?;
            builder = builder.set(&name, text).map_err(raise)?;
        }
    }
    Ok(builder)
}

/// Bytes, text like `8GiB`, or a share like 0.8.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit(pub(crate) MemoryLimit);

impl FromPyObject<'_, '_> for Limit {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        setting_text(&value)?.parse().map(Self).map_err(raise)
    }
}

/// A device as PyTorch names it: 1, "cuda:1", "cuda", or a `torch.device`.
#[derive(Clone, Debug)]
pub(crate) struct DeviceName(pub(crate) String);

impl FromPyObject<'_, '_> for DeviceName {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        setting_text(&value).or_else(|_| value.str()?.extract()).map(Self)
    }
}

impl DeviceName {
    pub(crate) fn ordinal(&self, driver: &Driver) -> Result<usize> {
        // Among several, PyTorch's "cuda" is its current device, which need not be the first.
        if self.0 == "cuda" && Device::count(driver)? <= 1 {
            return Ok(0);
        }
        Ok(setting::device(&self.0)?)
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
        // Stop one past the limit: that is enough for `Layout` to refuse the shape.
        lengths.take(MAX_DIMENSIONS + 1).map(|len| length(&len?)).collect::<PyResult<_>>().map(Self)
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

/// The bytes that a budget stands for, where a share is of `whole`.
#[pyfunction]
pub(crate) fn _budget_in_bytes(budget: &Bound<'_, PyAny>, whole: usize) -> PyResult<usize> {
    Ok(match setting::amount(&setting_text(budget)?).map_err(|error| raise(error.into()))? {
        setting::Amount::Bytes(bytes) => bytes,
        setting::Amount::Share(share) => (whole as f64 * share) as usize,
    })
}

/// Whether `CUSTRATA_CACHE_DIR` is set to a value such as `off`.
#[pyfunction]
pub(crate) fn _is_cache_dir_off() -> bool {
    const NAME: &str = "CUSTRATA_CACHE_DIR";
    let is_set = std::env::var(NAME).is_ok_and(|text| !text.trim().is_empty());
    is_set && matches!(setting::Variable::get(NAME).path(), Ok(None))
}

/// The number of a device that is named as for `Runtime`.
#[pyfunction]
pub(crate) fn _device_number(py: Python<'_>, device: DeviceName, driver: &str) -> PyResult<usize> {
    detached(py, || device.ordinal(&crate::driver::open(driver)?.0))
}
