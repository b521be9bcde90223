//! Arrays, pitched memory, copies of regions, textures and surfaces.

mod kernels;
mod lifetimes;
mod mistakes;
mod regions;
mod shapes;
mod textures;

use custrata_driver::{ErrorKind, Result};

fn numbers(len: usize) -> Vec<u32> {
    (0..len as u32).collect()
}

fn refusal<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}
