//! Options that several commands share.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use custrata::Result;
use custrata::sim::{Backend, DriverChoice};
use custrata::sys::setting;

/// Reads a path. Shells leave the `~` of `--flag=~/name` alone.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(setting::path)
}

#[derive(clap::Args)]
pub struct DriverOption {
    /// `auto` is the simulator only when there is no GPU
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = driver_choices())]
    driver: DriverChoice,
}

/// Naming the choices lets shells complete them.
fn driver_choices() -> impl TypedValueParser<Value = DriverChoice> {
    PossibleValuesParser::new(["auto", "cuda", "sim"]).try_map(|name| name.parse())
}

impl DriverOption {
    pub fn open(&self) -> Result<Backend> {
        self.driver.open()
    }
}

#[derive(clap::Args)]
pub struct Format {
    /// Print one JSON object instead of text
    #[arg(long)]
    pub json: bool,
}
