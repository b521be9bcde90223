//! A matrix as stored parts of whole rows: from a file, or made up.

use std::num::NonZero;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;

use custrata::storage::{ElementType, Storage, Stored};
use custrata::{Error, ErrorKind, Result};

use crate::floats::kind_of;

const GENERATED_COLUMNS: usize = 64;
const GENERATED_CLUSTERS: u64 = 16;
/// Below this, starting a thread takes longer than the work.
const MIN_ROWS_PER_THREAD: usize = 4096;

pub struct Matrix {
    /// `None` for generated data.
    pub path: Option<PathBuf>,
    pub rows: usize,
    pub columns: usize,
    pub element_type: ElementType,
    /// The rows of each part but the last.
    pub part_rows: usize,
    pub parts: Vec<Stored<u8>>,
}

impl Matrix {
    /// Reads only the header. A part is read when it is acquired, and dropped when it is evicted.
    pub fn open(storage: &Storage, path: &Path, part_size: usize) -> Result<Self> {
        let parts = storage.open_npy(path, part_size)?;
        let (element_type, shape) = (parts[0].element_type(), parts[0].shape());
        let refuse =
            |flaw| Error::new(ErrorKind::InvalidInput, format!("{} {flaw}", path.display()));
        let &[part_rows @ (1..), columns @ (1..)] = shape else {
            return Err(refuse("is not a matrix; it needs rows and columns, and no more".into()));
        };
        kind_of(element_type).ok_or_else(|| refuse(format!("holds {element_type}, not reals")))?;
        let rows = parts.iter().map(|part| part.shape()[0]).sum();
        let parts = parts.iter().map(|part| part.as_bytes().clone()).collect();
        Ok(Self { path: Some(path.into()), rows, columns, element_type, part_rows, parts })
    }

    /// The shape of generated data. It has no parts until [`Self::generate_parts`] is called, so that
    /// the caller can check the size first.
    pub fn generated(bytes: usize, part_size: usize) -> Self {
        let (columns, element_type) = (GENERATED_COLUMNS, ElementType::F32);
        let [rows, part_rows] = [bytes, part_size].map(|it| it / (columns * element_type.size()));
        Self { path: None, rows, columns, element_type, part_rows: part_rows.max(1), parts: vec![] }
    }

    pub fn row_bytes(&self) -> usize {
        self.columns * self.element_type.size()
    }

    pub fn generate_parts(&mut self, storage: &Storage) -> Result<()> {
        for start in (0..self.rows).step_by(self.part_rows) {
            let part = self.generate_part(storage, start..self.rows.min(start + self.part_rows))?;
            self.parts.push(part);
        }
        Ok(())
    }

    fn generate_part(&self, storage: &Storage, rows: Range<usize>) -> Result<Stored<u8>> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let share = rows.len().div_ceil(threads).max(MIN_ROWS_PER_THREAD);
        storage.insert_with(rows.len() * self.row_bytes(), |bytes| {
            let shares = bytemuck::cast_slice_mut(bytes).chunks_mut(share * GENERATED_COLUMNS);
            thread::scope(|scope| {
                for (values, first) in shares.zip(rows.step_by(share)) {
                    scope.spawn(move || generate(first, values));
                }
            });
            Ok(())
        })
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
