//! Lloyd's k-means over a matrix that need not fit on the GPU.
//!
//! `cargo run --release --example kmeans -- --help`

mod clusters;
mod matrix;
mod npy;
mod options;

use std::process::ExitCode;
use std::time::Instant;

use custrata::{LaunchConfig, Result, Runtime};

use crate::clusters::{Clusters, Outcome};
use crate::matrix::Matrix;

const PTX: &str = include_str!("kernel.ptx");

/// There are no events, copy streams or pinned buffers here: `scan` keeps the link busy, and the
/// budget holds however large the matrix is.
fn kmeans(
    gpu: &Runtime,
    matrix: &Matrix,
    mut clusters: Clusters,
    part_rows: usize,
) -> Result<Outcome> {
    let stream = gpu.stream();
    // SAFETY: it is PTX, which the driver checks.
    let assign = unsafe { gpu.context().load_module(PTX) }?.function("assign")?;
    let (k, columns) = (clusters.count(), matrix.columns());
    let parts = matrix
        .parts(part_rows)
        .map(|rows| {
            gpu.storage().insert_with(rows.len() * columns, |part| matrix.read(rows.start, part))
        })
        .collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    while !clusters.is_finished() {
        let centres = stream.upload(clusters.centres())?;
        let mut totals = stream.zeros::<f64>(clusters.totals_len())?;
        for part in gpu.storage().scan(&parts, &stream) {
            let part = part?;
            let rows = part.len() / columns;
            let config = LaunchConfig::new(rows.div_ceil(256) as u32, 256);
            // SAFETY: the kernel reads `rows` rows and `k` centres, and writes only `totals`.
            unsafe {
                stream.launch(&assign, config, (&part, rows, columns, &centres, k, &mut totals))
            }?;
        }
        clusters.update(&stream.download(&totals)?);
    }
    Ok(clusters.outcome(start.elapsed()))
}

fn main() -> ExitCode {
    options::run(kmeans)
}
