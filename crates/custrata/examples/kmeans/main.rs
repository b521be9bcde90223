//! Lloyd's k-means over a matrix that need not fit on the GPU.
//!
//! `cargo run --release --example kmeans -- --help`

mod clusters;
mod floats;
mod matrix;
mod options;

use std::process::ExitCode;
use std::time::Instant;

use custrata::{LaunchConfig, Result, Runtime};

use crate::clusters::{Clusters, Outcome};
use crate::floats::Floats;
use crate::matrix::Matrix;

const PTX: &str = include_str!("kernel.ptx");

/// There are no events, copy streams or pinned buffers here: `scan` keeps the link busy, and the
/// budget holds however large the matrix is.
fn kmeans(gpu: &Runtime, matrix: &Matrix, k: usize, max_passes: u64) -> Result<Outcome> {
    let (stream, columns) = (gpu.stream(), matrix.columns);
    // SAFETY: it is PTX, which the driver checks.
    let assign = unsafe { gpu.context().load_module(PTX) }?.function("assign")?;
    let mut floats = Floats::new(matrix, &stream)?;
    let mut clusters = Clusters::new(&floats.first_rows(k)?, columns, max_passes);

    let start = Instant::now();
    while !clusters.is_finished() {
        let centres = stream.upload(clusters.centres())?;
        let mut totals = stream.zeros::<f64>(clusters.totals_len())?;
        for (index, part) in gpu.storage().scan(&matrix.parts, &stream).enumerate() {
            let part = part?;
            let part = floats.of(index, &part)?;
            let rows = part.len() / columns;
            let config = LaunchConfig::new(rows.div_ceil(256) as u32, 256);
            // SAFETY: the kernel reads `rows` rows and `k` centres, and writes only `totals`.
            unsafe {
                stream.launch(&assign, config, (part, rows, columns, &centres, k, &mut totals))
            }?;
        }
        floats.check()?;
        clusters.update(&stream.download(&totals)?);
    }
    Ok(clusters.outcome(start.elapsed()))
}

fn main() -> ExitCode {
    options::run(kmeans)
}
