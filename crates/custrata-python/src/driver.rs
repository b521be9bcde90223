//! The choice of driver, and the process's simulator.

use custrata::plumbing::sync::Mutex;
use custrata::sim::{DriverChoice, Simulator};
use custrata::sys::{Function, Version};
use custrata::{Device, Driver, Result};
use pyo3::prelude::*;

use crate::error::{detached, invalid};
use crate::runtime::Runtime;

/// The process has one simulator, so that runtimes share its devices as they share real ones.
static SIMULATOR: Mutex<Option<Simulator>> = Mutex::new(None);

/// Opens `cuda`, `sim` or `auto`, and says whether the result is `cuda` or `sim`.
pub(crate) fn open(name: &str) -> Result<(Driver, &'static str)> {
    let choice: DriverChoice = name.parse()?;
    let known = SIMULATOR.lock().clone().filter(|_| choice == DriverChoice::Sim);
    let simulator = match known {
        Some(known) => known,
        None => {
            let backend = choice.open()?;
            let Some(new) = backend.simulator() else {
                return Ok((backend.driver().clone(), backend.name()));
            };
            SIMULATOR.lock().get_or_insert_with(|| new.clone()).clone()
        }
    };
    Ok((simulator.driver(), "sim"))
}

/// The number of devices. It makes no context.
#[pyfunction]
#[pyo3(signature = (driver = "cuda"))]
pub(crate) fn device_count(py: Python<'_>, driver: &str) -> PyResult<usize> {
    detached(py, || Device::count(&open(driver)?.0))
}

/// For tests: starts a new simulator, and returns the last one's violations and leaks.
#[pyfunction]
#[pyo3(signature = (seed, devices = 1, version = 13000))]
pub(crate) fn _restart_simulator(
    py: Python<'_>,
    seed: u64,
    devices: usize,
    version: u32,
) -> Vec<String> {
    py.detach(|| {
        let new = Simulator::builder().seed(seed).devices(devices);
        let old = SIMULATOR.lock().replace(new.version(Version::from_raw(version)).build());
        old.iter().flat_map(Simulator::finish).map(|found| found.to_string()).collect()
    })
}

/// For tests that play another library: the address of a driver function, which this thread may
/// call until it next uses another driver.
#[pyfunction]
pub(crate) fn _driver_function(runtime: &Runtime, name: &str) -> PyResult<usize> {
    let gpu = runtime.gpu()?;
    let driver = gpu.runtime.driver();
    let function = Function::ALL.iter().find(|function| function.name() == name);
    let function = function.ok_or_else(|| invalid(format!("there is no function {name:?}")))?;
    // Any call selects the simulator for this thread.
    _ = Device::count(driver);
    Ok(driver.prototypes().address(*function).addr())
}
