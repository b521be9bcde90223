//! Options that several commands share.

use custrata::Result;
use custrata::sim::{Backend, DriverChoice};

#[derive(clap::Args)]
pub struct DriverOption {
    /// `cuda`, `sim`, or `auto`, which is the simulator only when there is no GPU
    #[arg(long, default_value = "auto")]
    driver: DriverChoice,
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
