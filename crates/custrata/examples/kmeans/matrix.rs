//! The rows to cluster: from a file, or made up.

use std::num::NonZero;
use std::ops::Range;
use std::thread;

use custrata::Result;

use crate::npy::NpyFile;

const GENERATED_COLUMNS: usize = 64;
const GENERATED_CLUSTERS: u64 = 16;
/// Below this, starting a thread takes longer than the work.
const LEAST_ROWS_A_THREAD: usize = 4096;

pub enum Matrix {
    File(NpyFile),
    Generated { rows: usize },
}

impl Matrix {
    pub fn generated(bytes: usize) -> Self {
        Self::Generated { rows: bytes / (GENERATED_COLUMNS * size_of::<f32>()) }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::File(file) => file.rows,
            Self::Generated { rows } => *rows,
        }
    }

    pub fn columns(&self) -> usize {
        match self {
            Self::File(file) => file.columns,
            Self::Generated { .. } => GENERATED_COLUMNS,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.columns() * size_of::<f32>()
    }

    /// Ranges of at most `len` rows.
    pub fn parts(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows()).step_by(len).map(move |start| start..self.rows().min(start + len))
    }

    /// Fills `values` with whole rows, from row `first` on.
    pub fn read(&self, first: usize, values: &mut [f32]) -> Result<()> {
        if let Self::File(file) = self {
            return file.read(first, values);
        }
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let share = (values.len() / GENERATED_COLUMNS).div_ceil(threads).max(LEAST_ROWS_A_THREAD);
        thread::scope(|scope| {
            for (values, first) in
                values.chunks_mut(share * GENERATED_COLUMNS).zip((first..).step_by(share))
            {
                scope.spawn(move || generate(first, values));
            }
        });
        Ok(())
    }
}

/// Noisy points round a few centres. A row depends only on its number, so the answer does not
/// depend on the budget.
fn generate(first: usize, values: &mut [f32]) {
    for (row, number) in values.chunks_mut(GENERATED_COLUMNS).zip(first as u64..) {
        let centre = scramble(scramble(!number) % GENERATED_CLUSTERS + 1);
        for (eight, group) in row.chunks_mut(8).zip(0..) {
            let noise = scramble(number * 8 + group).to_le_bytes();
            for ((value, noise), bit) in eight.iter_mut().zip(noise).zip(group * 8..) {
                *value = (centre >> bit & 1) as f32 + f32::from(noise) / 128.0;
            }
        }
    }
}

fn scramble(bits: u64) -> u64 {
    let round = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let bits = round(round(bits));
    bits ^ (bits >> 32)
}
