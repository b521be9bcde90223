//! Exact nearest neighbours among embeddings that fit neither the GPU nor the host's memory.
//!
//! A file is searched where it is. Generated embeddings are saved in a cache folder by the first
//! run, and later runs start warm from it.
//!
//! `cargo run --release --example knn -- --help`

mod matrix;
mod options;

use std::io::{self, Write};
use std::process::ExitCode;

use custrata::{Error, ErrorKind, LaunchConfig, Result, Runtime};

use crate::matrix::Matrix;

/// A neighbour's row, and its squared distance.
type Neighbour = (u32, f32);

/// The `k` nearest neighbours of each of `rows`, nearest first. Disk reads, uploads and kernels
/// overlap.
fn search(gpu: &Runtime, matrix: &Matrix, rows: &[usize], k: usize) -> Result<Vec<Neighbour>> {
    let (stream, columns, count) = (gpu.stream(), matrix.columns, rows.len());
    // SAFETY: it is PTX, which the driver checks.
    let module = unsafe { gpu.context().load_module(include_str!("kernel.ptx")) }?;
    let nearest = module.function("nearest")?;
    let format = matrix.format()?;
    let queries = stream.upload(&matrix.read_rows(rows)?)?;
    let mut lists = stream.upload(&vec![u64::MAX; count * k])?;
    let mut first_bad = stream.upload(&[u64::MAX])?;

    for (index, part) in gpu.storage().scan(&matrix.parts, &stream).enumerate() {
        let part = part?;
        let (rows, first_row) = (part.len() / matrix.row_bytes(), index * matrix.part_rows);
        let config = LaunchConfig::new(rows.div_ceil(256) as u32, 256);
        let inputs = (&part, format, rows, first_row, columns, &queries, count, k);
        // SAFETY: the kernel reads `rows` rows and `count` queries, both in `format`, and writes
        // only `lists` and `first_bad`.
        unsafe { stream.launch(&nearest, config, (inputs, &mut lists, &mut first_bad)) }?;
    }

    let index = stream.download(&first_bad)?[0];
    if index != u64::MAX {
        let (row, column) = (index as usize / columns, index as usize % columns);
        let message =
            format!("row {row}, column {column} is NaN, or too large for float32; drop or fill it");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    // `kernel.cu` describes the packing.
    let unpack = |packed: u64| (packed as u32, f32::from_bits((packed >> 32) as u32));
    Ok(stream.download(&lists)?.into_iter().map(unpack).collect())
}

fn main() -> ExitCode {
    options::run().map_or_else(
        |error| {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
