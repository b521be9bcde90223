//! The command line, and the report.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use custrata::{Device, Driver, MemoryLimit, Runtime, format_size};

use crate::{Matrix, Result, row_sums};

/// Adds up each float16, bfloat16 and float32 matrix of a checkpoint with cuBLAS. It needs a GPU
/// and cuBLAS.
#[derive(Parser)]
#[command(name = "checkpoint")]
struct Options {
    /// A .safetensors file, the index of its shards, or a folder with either
    path: PathBuf,
    /// GPU memory for the matrices, like 512MiB, 8GB or 80%
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    device_budget: MemoryLimit,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn run() -> ExitCode {
    let Err(error) = Options::parse().run() else { return ExitCode::SUCCESS };
    _ = writeln!(io::stderr(), "error: {error}");
    ExitCode::FAILURE
}

impl Options {
    fn run(self) -> Result<()> {
        let budget = self.device_budget.on_device(&Device::new(&Driver::load()?, 0)?)?;
        let gpu = Runtime::builder().device_budget(budget).build()?;
        let (tensors, start) = (gpu.storage().open_safetensors(self.path)?, Instant::now());
        let (names, matrices): (Vec<_>, Vec<_>) =
            tensors.iter().filter_map(|(name, it)| Some((name, Matrix::new(it)?))).unzip();
        let total = |rows: Vec<f32>| rows.into_iter().map(f64::from).sum::<f64>();
        let totals = row_sums(&gpu, &matrices)?.into_iter().map(total);
        let sums = BTreeMap::from_iter(names.into_iter().zip(totals));
        let (seconds, device) = (start.elapsed().as_secs_f64(), gpu.storage().stats().device);

        let mut out = io::stdout();
        if self.json {
            let report = serde_json::json!({
                "sums": sums,
                "peak_device_bytes": device.peak_bytes,
                "uploaded_bytes": device.bytes_in,
                "seconds": seconds,
            });
            return Ok(writeln!(out, "{report}")?);
        }
        sums.iter()
            .try_for_each(|(name, sum)| writeln!(out, "{sum:14.4}  {}", name.escape_debug()))?;
        let [read, peak] = [device.bytes_in as usize, device.peak_bytes].map(format_size);
        let count = format!("{} of {} tensors", sums.len(), tensors.len());
        Ok(writeln!(out, "{count}: {read} through {peak} of GPU memory in {seconds:.2} s")?)
    }
}
