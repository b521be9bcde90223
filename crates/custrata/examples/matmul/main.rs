//! A matrix product larger than the GPU's budget: custrata moves the tiles, and cuBLAS, through
//! cudarc, multiplies them.
//!
//! `cargo run --release --features cudarc --example matmul -- --help`

mod blas;
mod check;
mod options;

use std::io::{self, Write};
use std::ops::Range;
use std::process::ExitCode;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use custrata::interop::cudarc::{SharedStream, export_context};
use custrata::storage::Stored;
use custrata::{Result, Runtime};

/// A square matrix as stored tiles, each row by row. Those at the far edges may be smaller.
struct Tiled {
    /// The rows, and the columns, of each band of tiles.
    bands: Vec<Range<usize>>,
    tiles: Vec<Stored<f32>>,
}

impl Tiled {
    fn new(
        bands: &[Range<usize>],
        tile: impl Fn(Range<usize>, Range<usize>) -> Result<Stored<f32>>,
    ) -> Result<Self> {
        let places = bands.iter().flat_map(|rows| bands.iter().map(move |columns| (rows, columns)));
        let tiles = places.map(|(rows, columns)| tile(rows.clone(), columns.clone()));
        Ok(Self { bands: bands.to_vec(), tiles: tiles.collect::<Result<_>>()? })
    }

    fn tile(&self, i: usize, j: usize) -> &Stored<f32> {
        &self.tiles[i * self.bands.len() + j]
    }
}

/// cuBLAS on one of the runtime's streams.
struct Multiplier {
    blas: CudaBlas,
    shared: SharedStream,
}

impl Multiplier {
    fn new(gpu: &Runtime) -> Result<Self> {
        // SAFETY: nothing is captured, and loans go to this stream only.
        let shared =
            unsafe { SharedStream::export(&gpu.stream(), &export_context(gpu.context())?) }?;
        Ok(Self { blas: blas::open(shared.cudarc())?, shared })
    }

    /// The host only queues work: uploads, products and write-backs overlap.
    fn multiply(&self, gpu: &Runtime, a: &Tiled, b: &Tiled) -> Result<Tiled> {
        let (storage, stream, count) = (gpu.storage(), self.shared.stream(), a.bands.len());
        let c = Tiled::new(&a.bands, |rows, columns| storage.zeros(rows.len() * columns.len()))?;
        let steps = (0..count.pow(3)).map(|n| [n / count / count, n / count % count, n % count]);
        let mut steps = steps.peekable();
        while let Some([i, j, k]) = steps.next() {
            let wanted = (a.tile(i, k).shared(), b.tile(k, j).shared(), c.tile(i, j).unique());
            let (left, right, mut sum) = storage.acquire(wanted, stream).wait()?;
            if let Some(&[i, j, k]) = steps.peek() {
                a.tile(i, k).prefetch(stream)?;
                b.tile(k, j).prefetch(stream)?;
            }
            let config = adding([i, j, k].map(|band| a.bands[band].len() as i32));
            self.shared.lend((&left, &right, &mut sum), |(left, right, mut sum)| {
                // SAFETY: the tiles have the extents in `config`.
                unsafe { self.blas.gemm(config, &right, &left, &mut sum) }.map_err(blas::failed)
            })??;
        }
        stream.synchronize()?;
        Ok(c)
    }
}

/// cuBLAS goes column by column, so it sees each tile transposed and computes Cᵀ += Bᵀ Aᵀ.
fn adding([rows, columns, depth]: [i32; 3]) -> GemmConfig<f32> {
    GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: columns,
        n: rows,
        k: depth,
        alpha: 1.0,
        lda: columns,
        ldb: depth,
        beta: 1.0,
        ldc: columns,
    }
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
