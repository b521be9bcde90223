//! The simulated driver, and the choice between it and the installed one.

use std::io::{self, Write};
use std::str::FromStr;

pub use custrata_sim::*;

use crate::{Error, ErrorKind, Result};

const FALLBACK_NOTE: &str = "note: no usable GPU, so this runs on the simulator, whose timings are \
                             not a GPU's; choose the `cuda` driver to see why";

/// A program's choice of driver. It parses from `auto`, `cuda` and `sim`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverChoice {
    /// The installed driver if it works, and otherwise the simulator.
    #[default]
    Auto,
    /// Only the installed driver.
    Cuda,
    /// Only the simulator.
    Sim,
}

impl FromStr for DriverChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "sim" => Ok(Self::Sim),
            _ => {
                let message = format!("there is no driver {text:?}; choose auto, cuda or sim");
                Err(Error::new(ErrorKind::InvalidInput, message))
            }
        }
    }
}

impl DriverChoice {
    /// Opens the driver. If `Auto` falls back to the simulator, it says so on standard error.
    /// The simulator is configured by [`Builder::with_environment`].
    pub fn open(self) -> Result<Backend> {
        crate::sys::setting::warn_of_unknown_variables();
        if self != Self::Sim {
            match Driver::load() {
                Ok(driver) => return Ok(Backend { driver, simulator: None }),
                Err(error) if self == Self::Cuda => return Err(error.into()),
                // Unlike `eprintln!`, this does not panic if standard error is closed or full.
                Err(_) => _ = writeln!(io::stderr(), "{FALLBACK_NOTE}"),
            }
        }
        let settings = Simulator::builder().with_environment();
        let simulator = settings.map_err(|e| Error::new(ErrorKind::InvalidInput, e))?.build();
        Ok(Backend { driver: simulator.driver(), simulator: Some(simulator) })
    }
}

/// The driver that [`DriverChoice::open`] chose.
#[derive(Clone, Debug)]
pub struct Backend {
    driver: Driver,
    simulator: Option<Simulator>,
}

impl Backend {
    /// The driver.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The simulator, or `None` for the installed driver.
    pub fn simulator(&self) -> Option<&Simulator> {
        self.simulator.as_ref()
    }

    /// `cuda` or `sim`.
    pub fn name(&self) -> &'static str {
        if self.simulator.is_some() { "sim" } else { "cuda" }
    }
}
