//! The kernel of `kernel.cu`, and its twin for the simulator.

use custrata::sim::{Fault, Launch};

pub const PTX: &str = include_str!("kernel.ptx");

pub fn assign(launch: &mut Launch<'_>) -> Result<(), Fault> {
    let (data, rows, columns) = (launch.arg(0)?, launch.arg::<usize>(1)?, launch.arg::<usize>(2)?);
    let (centres, k, totals) = (launch.arg(3)?, launch.arg::<usize>(4)?, launch.arg(5)?);
    let data = launch.read::<f32>(data, rows * columns)?;
    let centres = launch.read::<f64>(centres, k * columns)?;
    launch.update::<f64>(totals, k * (columns + 1) + 1, |totals| {
        for row in data.chunks(columns) {
            let values = || row.iter().map(|&value| f64::from(value));
            let distance =
                |centre: &[f64]| values().zip(centre).map(|(a, b)| (a - b) * (a - b)).sum();
            let distances = centres.chunks(columns).map(distance).enumerate();
            // Of equal distances, `min_by` keeps the first.
            let (nearest, least) =
                distances.min_by(|a, b| f64::total_cmp(&a.1, &b.1)).unwrap_or_default();
            let sums = totals[nearest * (columns + 1)..].iter_mut();
            sums.zip(values().chain([1.0])).for_each(|(sum, value)| *sum += value);
            totals[k * (columns + 1)] += least;
        }
    })
}
