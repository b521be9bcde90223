//! Exact nearest neighbours among embeddings that fit neither the GPU nor the host's memory.
//!
//! The first run saves the embeddings in a cache folder; later runs start warm from it.
//!
//! `cargo run --release --example knn -- --help`

mod kernel;
#[path = "../kmeans/matrix.rs"]
mod matrix;
#[path = "../kmeans/npy.rs"]
mod npy;
mod options;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use custrata::storage::Stored;
use custrata::{Error, ErrorKind, LaunchConfig, Result, Runtime, format_size};

use crate::matrix::Matrix;

/// The embeddings as persistent objects.
struct Index {
    parts: Vec<Stored<f32>>,
    columns: usize,
    /// The parts that no earlier run had left.
    built: usize,
}

impl Index {
    /// `name` changes whenever the matrix does. A run that was killed has left whole parts only.
    fn open(
        gpu: &Runtime,
        folder: &Path,
        name: &str,
        matrix: &Matrix,
        part_rows: usize,
        reuse: bool,
    ) -> Result<Self> {
        let (storage, columns) = (gpu.storage(), matrix.columns());
        let mut index = Self { parts: Vec::new(), columns, built: 0 };
        for rows in matrix.parts(part_rows) {
            let key = format!("{name}, rows {rows:?}");
            if reuse && let Some(part) = storage.open(&key)? {
                index.parts.push(part);
                continue;
            }
            // A rebuilt part takes the place of the old one.
            if reuse && index.built == 0 {
                require_disk_space(folder, (matrix.rows() - rows.start) * matrix.row_bytes())?;
            }
            let part =
                storage.insert_with(rows.len() * columns, |it| matrix.read(rows.start, it))?;
            part.persist(&key)?;
            index.parts.push(part);
            index.built += 1;
        }
        Ok(index)
    }

    /// The `k` nearest of each query, nearest first. The disk, the link and the kernels overlap.
    fn search(&self, gpu: &Runtime, queries: &[f32], k: usize) -> Result<Vec<u64>> {
        let (stream, columns, count) = (gpu.stream(), self.columns, queries.len() / self.columns);
        // SAFETY: it is PTX, which the driver checks.
        let nearest = unsafe { gpu.context().load_module(kernel::PTX) }?.function("nearest")?;
        let queries = stream.upload(queries)?;
        let mut lists = stream.upload(&vec![u64::MAX; count * k])?;
        let mut first_row = 0;
        for part in gpu.storage().scan(&self.parts, &stream) {
            let part = part?;
            let rows = part.len() / columns;
            let config = LaunchConfig::new(rows.div_ceil(256) as u32, 256);
            let arguments = (&part, rows, first_row, columns, &queries, count, k, &mut lists);
            // SAFETY: the kernel reads `rows` rows and `count` queries, and writes only `lists`.
            unsafe { stream.launch(&nearest, config, arguments) }?;
            first_row += rows;
        }
        stream.download(&lists)
    }
}

/// Refuses at the start what would otherwise fail only once it had filled the disk.
fn require_disk_space(folder: &Path, bytes: usize) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).map_err(io::Error::from)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize) as usize;
    // Some file systems keep no count.
    if disk.f_blocks > 0 && bytes > free {
        let [bytes, free] = [bytes, free].map(format_size);
        let message = format!(
            "the data needs {bytes} in {folder:?}, which has {free} free; use less data or \
             another --cache-dir"
        );
        return Err(Error::new(ErrorKind::OutOfMemory, message));
    }
    Ok(())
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
