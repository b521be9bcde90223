//! The command line, and the report.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use custrata::sim::DriverChoice;
use custrata::{
    Device, Error, ErrorKind, GIB, MIB, MemoryLimit, Result, Runtime, format_size, parse_size,
};

use crate::clusters::{Clusters, Outcome};
use crate::matrix::Matrix;

/// Parts are small enough that several are in flight at once, and large enough for the link's full
/// speed.
const PARTS_IN_BUDGET: usize = 16;
const MAX_PART_BYTES: usize = 128 * MIB;

/// Lloyd's k-means over a matrix, taken as float32 and started from its first K rows. Ties go to
/// the lower index. The counts and the inertia are those of the last pass.
#[derive(Parser)]
#[command(name = "kmeans")]
struct Options {
    /// A matrix of floats or integers, saved by numpy.save [default: generated data, four times the budget]
    #[arg(value_name = "FILE.npy")]
    file: Option<PathBuf>,
    /// The number of clusters
    #[arg(long, default_value_t = 16)]
    k: usize,
    /// The most passes; it stops earlier once no centre moves
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    iterations: u64,
    /// GPU memory for the data, like 8GB or 80% [default: 1GiB; 256KiB on the simulator]
    #[arg(long, value_name = "SIZE")]
    device_budget: Option<MemoryLimit>,
    /// Generate this much data, in 64 columns
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "file")]
    generate: Option<usize>,
    /// `cuda`, `sim`, or `auto`, which is the simulator only when there is no GPU
    #[arg(long, default_value = "auto")]
    driver: DriverChoice,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

type Algorithm = fn(&Runtime, &Matrix, usize, u64) -> Result<Outcome>;

pub fn run(algorithm: Algorithm) -> ExitCode {
    match Options::parse().run(algorithm) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Refuses now what would otherwise fail only after filling the host's memory.
fn check_capacity(gpu: &Runtime, bytes: usize) -> Result<()> {
    let stats = gpu.storage().stats();
    let room =
        stats.pinned.budget.saturating_add(stats.host.budget).saturating_add(stats.disk.budget);
    if bytes <= room {
        return Ok(());
    }
    let message = format!(
        "the data needs {} on the host, which has room for {}; use less data, or set \
         CUSTRATA_CACHE_DIR to a folder for the rest",
        format_size(bytes),
        format_size(room)
    );
    Err(Error::new(ErrorKind::OutOfMemory, message))
}

impl Options {
    fn run(self, algorithm: Algorithm) -> Result<()> {
        let backend = self.driver.open()?;
        let default = if backend.simulator().is_some() { MIB / 4 } else { GIB };
        let budget = self.device_budget.unwrap_or(default.into());
        let budget = budget.on_device(&Device::new(backend.driver(), 0)?)?;
        let gpu = Runtime::builder().driver(backend.driver()).device_budget(budget).build()?;
        let part_size = (budget / PARTS_IN_BUDGET).min(MAX_PART_BYTES);
        let mut matrix = match &self.file {
            Some(path) => Matrix::open(gpu.storage(), path, part_size)?,
            None => Matrix::generated(self.generate.unwrap_or(budget.saturating_mul(4)), part_size),
        };
        let row = matrix.row_bytes();
        for (flag, bytes) in [("--device-budget", Some(budget)), ("--generate", self.generate)] {
            if bytes.is_some_and(|bytes| bytes < row) {
                let message = format!("{flag} must hold at least one row, of {row} bytes");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
        Clusters::check_count(&matrix, self.k)?;
        let data = matrix.rows * row;
        let generated = if self.file.is_some() { 0 } else { data };
        // A simulated device's memory is the host's too.
        let simulated = backend.simulator().map_or(0, |_| data.min(budget));
        check_capacity(&gpu, generated.saturating_add(simulated))?;
        if self.file.is_none() {
            matrix.generate_parts(gpu.storage())?;
        }
        let outcome = algorithm(&gpu, &matrix, self.k, self.iterations)?;
        matrix.parts.clear();
        let (stored, pool) = (gpu.storage().stats(), gpu.device_pool().stats());
        gpu.shutdown()?;

        let (seconds, counts) = (outcome.time.as_secs_f64(), &outcome.counts);
        let report = if self.json {
            serde_json::json!({
                "driver": backend.name(),
                "inertia": outcome.inertia,
                "counts": counts,
                "iterations": outcome.passes,
                "converged": outcome.converged,
                "uploaded_bytes": stored.uploaded_bytes,
                "peak_device_bytes": stored.device.peak_bytes,
                "peak_reserved_bytes": pool.peak_reserved_bytes,
                "seconds": seconds,
            })
            .to_string()
        } else {
            let rate = format!(", {:.1} GB/s", stored.uploaded_bytes as f64 / seconds / 1e9);
            let rate = if backend.simulator().is_some() { "" } else { &rate };
            let ending = if outcome.converged { "converged" } else { "not yet converged" };
            let data = format_size(data);
            [
                format!("driver    {}", backend.name()),
                format!("data      {} x {}, {data}", matrix.rows, matrix.columns),
                format!(
                    "on GPU    {} of a budget of {}",
                    format_size(stored.device.peak_bytes),
                    format_size(budget)
                ),
                format!("passes    {} in {seconds:.2} s, {ending}", outcome.passes),
                format!("uploaded  {}{rate}", format_size(stored.uploaded_bytes as usize)),
                format!("inertia   {}", outcome.inertia),
                format!("counts    {counts:?}"),
            ]
            .join("\n")
        };
        Ok(writeln!(io::stdout(), "{report}")?)
    }
}
