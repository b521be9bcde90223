//! The model: one dense layer. Its numbers are small integers, so every sum is exact.

pub const PTX: &str = include_str!("kernel.ptx");
/// The length of an input, and of an output.
pub const WIDTH: usize = 32;

pub type Row = [f32; WIDTH];

pub fn weights() -> Vec<Row> {
    (0..WIDTH).map(|neuron| std::array::from_fn(|j| ((neuron + 3 * j) % 7) as f32 - 3.0)).collect()
}

pub fn input(seed: usize) -> Row {
    std::array::from_fn(|j| (seed.wrapping_mul(j + 1) % 1009) as f32)
}

/// What `kernel.cu` computes for one row.
pub fn on_cpu(weights: &[Row], input: &Row) -> Row {
    let sum = |neuron: &Row| neuron.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
    std::array::from_fn(|neuron| sum(&weights[neuron]).max(0.0))
}
