//! The command line, and the report.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Instant, UNIX_EPOCH};

use clap::{Parser, value_parser};
use custrata::sim::DriverChoice;
use custrata::sys::setting;
use custrata::{
    Device, Error, ErrorKind, MIB, MemoryLimit, Result, Runtime, format_size, parse_size,
};

use crate::matrix::Matrix;
use crate::npy::NpyFile;
use crate::{Index, kernel};

const PARTS_IN_BUDGET: usize = 8;
const LARGEST_PART: usize = 64 * MIB;

/// Finds the exact nearest rows of a float32 matrix to some of its own, by squared Euclidean
/// distance. Ties go to the lower row.
#[derive(Parser)]
#[command(name = "knn")]
struct Options {
    /// A matrix saved by numpy.save [default: generated data, four times both budgets]
    #[arg(value_name = "FILE.npy")]
    file: Option<PathBuf>,
    /// The rows to find neighbours of
    #[arg(long, value_name = "ROW,...", value_delimiter = ',', default_value = "0")]
    rows: Vec<usize>,
    /// Neighbours for each, counting the row itself
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..=1024))]
    k: u16,
    /// Where the embeddings are kept between runs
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

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// A name that changes when the file does.
fn name_of(path: &Path) -> Result<String> {
    let facts = fs::metadata(path)?;
    let changed = facts.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(format!("{:?}, {} bytes, changed at {changed:?}", fs::canonicalize(path)?, facts.len()))
}

impl Options {
    fn queries(&self, matrix: &Matrix) -> Result<Vec<f32>> {
        let (rows, k) = (matrix.rows(), self.k);
        if rows > u32::MAX as usize {
            return Err(refusal(format!("{rows} rows are more than {}; use less data", u32::MAX)));
        }
        if rows < k.into() {
            return Err(refusal(format!("--k {k} needs at least {k} rows, not {rows}")));
        }
        let mut queries = vec![0.0; self.rows.len() * matrix.columns()];
        for (&row, query) in self.rows.iter().zip(queries.chunks_mut(matrix.columns())) {
            if row >= rows {
                return Err(refusal(format!("--rows names {row}, and the last is {}", rows - 1)));
            }
            matrix.read(row, query)?;
        }
        Ok(queries)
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
    let (matrix, name) = match &options.file {
        Some(path) => (Matrix::File(NpyFile::open(path)?), name_of(path)?),
        None => (Matrix::generated(options.generate.unwrap_or(four_times)), "generated".into()),
    };
    let row_bytes = matrix.row_bytes();
    if device.min(host / 2) < row_bytes {
        let message =
            format!("--device-budget must hold a row of {row_bytes} bytes, --host-budget two");
        return Err(refusal(message));
    }
    let (queries, k) = (options.queries(&matrix)?, options.k.into());
    let part_rows = ((device.min(host) / PARTS_IN_BUDGET).min(LARGEST_PART) / row_bytes).max(1);
    let folder = setting::path(&options.cache_dir)?;

    let builder = Runtime::builder().driver(backend.driver()).cache_dir(&folder);
    let gpu =
        builder.device_budget(device).pinned_budget(host / 2).host_budget(host / 2).build()?;
    let attempt = |reuse| -> Result<_> {
        let start = Instant::now();
        let index = Index::open(&gpu, &folder, &name, &matrix, part_rows, reuse)?;
        let opening = start.elapsed().as_secs_f64();
        let found = index.search(&gpu, &queries, k)?;
        let searching = start.elapsed().as_secs_f64() - opening;
        Ok((found, index.parts.len(), index.built, opening, searching))
    };
    let (found, parts, built, opening, searching) = match attempt(true) {
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            _ = writeln!(io::stderr(), "note: rebuilding the damaged cache ({error})");
            attempt(false)?
        }
        outcome => outcome?,
    };
    let stats = gpu.storage().stats();
    gpu.shutdown()?;

    let unpack = |list: &[u64]| list.iter().copied().map(kernel::unpack).unzip();
    let (neighbours, distances): (Vec<Vec<_>>, Vec<Vec<_>>) = found.chunks(k).map(unpack).unzip();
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
    let data = format_size(matrix.rows() * row_bytes);
    writeln!(out, "driver    {}", backend.name())?;
    writeln!(
        out,
        "data      {} x {}, {data}, kept in {folder:?}",
        matrix.rows(),
        matrix.columns()
    )?;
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
