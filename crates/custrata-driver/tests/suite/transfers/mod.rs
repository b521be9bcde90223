//! Copies of slices, and batches.

mod batches;
mod gather;
mod slices;

/// Bytes in which no two pieces of a copy are alike.
fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|i: u8| i.wrapping_mul(7) ^ seed).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
