//! The command line, and the report.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, value_parser};
use custrata::sim::DriverChoice;
use custrata::sys::setting;
use custrata::{
    Device, Error, ErrorKind, MIB, MemoryLimit, Result, Runtime, format_size, parse_size,
};

use crate::matrix::Matrix;
use crate::search;

const PARTS_IN_BUDGET: usize = 8;
const MAX_PART_BYTES: usize = 64 * MIB;

/// Finds the exact nearest rows of a matrix to some of its own, by squared Euclidean distance in
/// float32. Ties go to the lower row.
#[derive(Parser)]
#[command(name = "knn")]
struct Options {
    /// A matrix of floats or integers, saved by numpy.save [default: generated data, four times both budgets]
    #[arg(value_name = "FILE.npy")]
    file: Option<PathBuf>,
    /// The rows to find neighbours of
    #[arg(long, value_name = "ROW,...", value_delimiter = ',', default_value = "0")]
    rows: Vec<usize>,
    /// Neighbours for each, counting the row itself
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..=1024))]
    k: u16,
    /// Where generated data is kept between runs
    #[arg(long, value_name = "DIR", default_value = "~/.cache/custrata-knn")]
    cache_dir: PathBuf,
    /// GPU memory for the data, like 8GB or 80% [default: 256MiB; 1MiB on the simulator]
    #[arg(long, value_name = "SIZE")]
    device_budget: Option<MemoryLimit>,
    /// Host memory for the data, half of it pinned [default: as on the GPU]
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<MemoryLimit>,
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

fn invalid_input(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Options {
    fn check(&self, matrix: &Matrix) -> Result<()> {
        let (rows, k) = (matrix.rows, self.k);
        if rows > u32::MAX as usize {
            return Err(invalid_input(format!(
                "{rows} rows are more than {}; use less data",
                u32::MAX
            )));
        }
        if rows < k.into() {
            return Err(invalid_input(format!("--k {k} needs at least {k} rows, not {rows}")));
        }
        match self.rows.iter().find(|&&row| row >= rows) {
            Some(row) => {
                Err(invalid_input(format!("--rows names {row}, and the last is {}", rows - 1)))
            }
            None => Ok(()),
        }
    }
}

pub fn run() -> Result<()> {
    let options = Options::parse();
    let backend = options.driver.open()?;
    let default = backend.simulator().map_or(256 * MIB, |_| MIB);
    let device = options.device_budget.unwrap_or(default.into());
    let device = device.on_device(&Device::new(backend.driver(), 0)?)?;
    let host = options.host_budget.map_or(Ok(device), MemoryLimit::on_host)?;
    let four_times = device.saturating_add(host).saturating_mul(4);
    let mut builder = Runtime::builder().driver(backend.driver()).device_budget(device);
    let place = setting::path(options.file.as_ref().unwrap_or(&options.cache_dir))?;
    if options.file.is_none() {
        builder = builder.cache_dir(&place);
    }
    let gpu = builder.pinned_budget(host / 2).host_budget(host / 2).build()?;
    let part_size = (device.min(host) / PARTS_IN_BUDGET).min(MAX_PART_BYTES);
    let mut matrix = match &options.file {
        Some(path) => Matrix::open(gpu.storage(), path, part_size)?,
        None => Matrix::generated(options.generate.unwrap_or(four_times), part_size),
    };
    let row_bytes = matrix.row_bytes();
    if device.min(host / 2) < row_bytes {
        let message =
            format!("--device-budget must hold a row of {row_bytes} bytes, --host-budget two");
        return Err(invalid_input(message));
    }
    options.check(&matrix)?;

    let k = options.k.into();
    let mut attempt = |rebuild| -> Result<_> {
        let (start, mut built) = (Instant::now(), 0);
        if options.file.is_none() {
            built = matrix.open_generated(gpu.storage(), &place, rebuild)?;
        }
        let opening = start.elapsed().as_secs_f64();
        let found = search(&gpu, &matrix, &options.rows, k)?;
        Ok((found, built, opening, start.elapsed().as_secs_f64() - opening))
    };
    let (found, built, opening, searching) = match attempt(false) {
        Err(error) if error.kind() == ErrorKind::Corrupt && options.file.is_none() => {
            _ = writeln!(io::stderr(), "note: rebuilding the damaged cache ({error})");
            attempt(true)?
        }
        outcome => outcome?,
    };
    let (stats, parts) = (gpu.storage().stats(), matrix.parts.len());
    matrix.parts.clear();
    gpu.shutdown()?;

    let unzip = |list: &[_]| list.iter().copied().unzip();
    let (neighbours, distances): (Vec<Vec<u32>>, Vec<Vec<f32>>) =
        found.chunks(k).map(unzip).unzip();
    let (on_device, on_host) =
        (stats.device.peak_bytes, stats.pinned.peak_bytes + stats.host.peak_bytes);
    let mut out = io::stdout();
    if options.json {
        let report = serde_json::json!({
            "driver": backend.name(),
            "neighbours": neighbours,
            "distances": distances,
            "parts": parts,
            "built_parts": built,
            "peak_device_bytes": on_device,
            "peak_host_bytes": on_host,
            "open_seconds": opening,
            "search_seconds": searching,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    let data = format_size(matrix.rows * row_bytes);
    writeln!(out, "driver    {}", backend.name())?;
    writeln!(out, "data      {} x {}, {data}, kept in {place:?}", matrix.rows, matrix.columns)?;
    writeln!(out, "opened    in {opening:.2} s; {} of {parts} parts were there", parts - built)?;
    writeln!(out, "searched  in {searching:.2} s")?;
    writeln!(
        out,
        "memory    {} on the GPU, {} on the host",
        format_size(on_device),
        format_size(on_host)
    )?;
    for ((row, neighbours), distances) in options.rows.iter().zip(neighbours).zip(distances) {
        writeln!(out, "row {row:<5} {neighbours:?} at {distances:.3?}")?;
    }
    Ok(())
}
