//! The kernel of `kernel.cu`, and its twin for the simulator.

use custrata::sim::{Fault, Launch};

pub const PTX: &str = include_str!("kernel.ptx");

/// A neighbour's row, and its squared distance.
pub fn unpack(neighbour: u64) -> (u32, f32) {
    (neighbour as u32, f32::from_bits((neighbour >> 32) as u32))
}

pub fn nearest(launch: &mut Launch<'_>) -> Result<(), Fault> {
    let (data, rows, first_row) = (launch.arg(0)?, launch.arg::<usize>(1)?, launch.arg::<u64>(2)?);
    let (columns, queries) = (launch.arg::<usize>(3)?, launch.arg(4)?);
    let (count, k, lists) = (launch.arg::<usize>(5)?, launch.arg::<usize>(6)?, launch.arg(7)?);
    let data = launch.read::<f32>(data, rows * columns)?;
    let queries = launch.read::<f32>(queries, count * columns)?;
    launch.update::<u64>(lists, count * k, |lists| {
        for (list, query) in lists.chunks_mut(k).zip(queries.chunks(columns)) {
            let neighbour = |(row, number): (&[f32], u64)| {
                let gaps = row.iter().zip(query).map(|(a, b)| a - b);
                u64::from(gaps.fold(0.0, |sum, gap| gap.mul_add(gap, sum)).to_bits()) << 32 | number
            };
            let offered = data.chunks(columns).zip(first_row..).map(neighbour);
            let mut all: Vec<u64> = offered.chain(list.iter().copied()).collect();
            all.sort_unstable();
            list.copy_from_slice(&all[..k]);
        }
    })
}
