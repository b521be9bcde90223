//! The command line, and the report.

use std::io::{self, Write};
use std::time::Instant;

use clap::{Parser, value_parser};
use custrata::{Device, Driver, Error, ErrorKind, MemoryLimit, Result, Runtime, format_size};

use crate::{Multiplier, check};

/// Three tiles are multiplied while two arrive and others leave.
const TILES_IN_BUDGET: usize = 8;
const MAX_BANDS: usize = 64;

/// Multiplies two generated square matrices of float32 with cuBLAS, and checks the product on the
/// CPU. It needs a GPU and cuBLAS.
#[derive(Parser)]
#[command(name = "matmul")]
struct Options {
    /// The rows, and the columns, of each matrix
    #[arg(long, default_value_t = 8192, value_parser = value_parser!(u32).range(1..=1 << 18))]
    size: u32,
    /// GPU memory for the tiles, like 512MiB, 8GB or 80%
    #[arg(long, value_name = "SIZE", default_value = "128MiB")]
    device_budget: MemoryLimit,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

fn invalid_input(message: String) -> Result<()> {
    Err(Error::new(ErrorKind::InvalidInput, message))
}

pub fn run() -> Result<()> {
    let Options { size, device_budget, json } = Options::parse();
    let device_budget = device_budget.on_device(&Device::new(&Driver::load()?, 0)?)?;
    let (size, budget) = (size as usize, format_size(device_budget));
    let side = (device_budget / TILES_IN_BUDGET / size_of::<f32>()).isqrt().min(size);
    if side * MAX_BANDS < size {
        return invalid_input(format!(
            "{budget} is too little for this size; raise --device-budget"
        ));
    }
    let gpu = Runtime::builder().device_budget(device_budget).build()?;
    let (data_bytes, tiers) = (3 * size * size * size_of::<f32>(), gpu.storage().stats());
    let data = format_size(data_bytes);
    if data_bytes > tiers.pinned.budget + tiers.host.budget {
        return invalid_input(format!(
            "the matrices take {data}, more than the host has; lower --size"
        ));
    }
    let multiplier = Multiplier::new(&gpu)?;

    let bands: Vec<_> = (0..size).step_by(side).map(|at| at..size.min(at + side)).collect();
    let [a, b] = [1, 2].map(|seed| check::generate(gpu.storage(), &bands, seed));
    let (a, b, start) = (a?, b?, Instant::now());
    let c = multiplier.multiply(&gpu, &a, &b)?;
    let (seconds, device) = (start.elapsed().as_secs_f64(), gpu.storage().stats().device);
    check::verify(&a, &b, &c)?;

    let tflops = 2.0 * (size as f64).powi(3) / seconds / 1e12;
    let report = if json {
        let report = serde_json::json!({
            "size": size,
            "tile": side,
            "data_bytes": data_bytes,
            "peak_device_bytes": device.peak_bytes,
            "uploaded_bytes": device.bytes_in,
            "seconds": seconds,
            "tflops": tflops,
        });
        report.to_string()
    } else {
        format!(
            "multiplied {size} x {size} in tiles of {side}: {data} through {budget} of GPU memory\n\
             {seconds:.3} s, {tflops:.1} TFLOP/s; the CPU agrees"
        )
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}
