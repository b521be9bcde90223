//! The kernel of `kernel.cu`.

pub const PTX: &str = include_str!("kernel.ptx");

/// A neighbour's row, and its squared distance.
pub fn unpack(neighbour: u64) -> (u32, f32) {
    (neighbour as u32, f32::from_bits((neighbour >> 32) as u32))
}
