//! Inputs whose product is exact in `f32`, and the CPU's check of it.

use std::hash::{BuildHasher, RandomState};
use std::num::Wrapping;
use std::ops::Range;

use custrata::storage::Storage;
use custrata::{Error, ErrorKind, Result};

use crate::Tiled;

type Vector = Vec<Wrapping<i64>>;

/// Whole numbers from -4 to 3, which follow from the seed and the place.
pub fn generate(storage: &Storage, bands: &[Range<usize>], seed: u64) -> Result<Tiled> {
    Tiled::new(bands, |rows, columns| {
        storage.insert_with(rows.len() * columns.len(), |tile| {
            for (values, row) in tile.chunks_mut(columns.len()).zip(rows.clone()) {
                for (value, column) in values.iter_mut().zip(columns.clone()) {
                    let place = seed << 48 | (row as u64) << 24 | column as u64;
                    let mixed = place.wrapping_mul(0x9e37_79b9_7f4a_7c15);
                    *value = ((mixed ^ mixed >> 32).wrapping_mul(mixed) as i64 >> 61) as f32;
                }
            }
            Ok(())
        })
    })
}

/// Compares C x with A (B x) for a random x, in integers. That covers every element of C at the
/// cost of reading each matrix once.
pub fn verify(a: &Tiled, b: &Tiled, c: &Tiled) -> Result<()> {
    let (random, size) = (RandomState::new(), a.bands.last().map_or(0, |band| band.end));
    let x = (0..size).map(|index| Wrapping(random.hash_one(index) as i64)).collect();
    if apply(c, &x)? == apply(a, &apply(b, &x)?)? { Ok(()) } else { Err(wrong()) }
}

fn apply(matrix: &Tiled, x: &Vector) -> Result<Vector> {
    let mut y = vec![Wrapping(0); x.len()];
    for (i, rows) in matrix.bands.iter().enumerate() {
        for (j, columns) in matrix.bands.iter().enumerate() {
            let tile = matrix.tile(i, j).read_host()?;
            for (values, total) in tile.chunks(columns.len()).zip(&mut y[rows.clone()]) {
                for (&value, x) in values.iter().zip(&x[columns.clone()]) {
                    if value as i64 as f32 != value {
                        return Err(wrong());
                    }
                    *total += Wrapping(value as i64) * x;
                }
            }
        }
    }
    Ok(y)
}

fn wrong() -> Error {
    Error::new(ErrorKind::Corrupt, "the GPU's product differs from the CPU's")
}
