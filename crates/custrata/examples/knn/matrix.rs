//! The embeddings as stored parts of whole rows: a `.npy` file, or generated data in a cache.

use std::io;
use std::path::Path;

use custrata::storage::{ElementType, Storage, Stored};
use custrata::{Error, ErrorKind, Result, format_size};

const GENERATED_COLUMNS: usize = 64;
/// The key of each generated part starts with this.
const KEY_PREFIX: &str = "knn: generated rows ";

pub struct Matrix {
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
        let &[part_rows @ (1..), columns @ (1..)] = parts[0].shape() else {
            let message = format!("{} is not a matrix of rows and columns", path.display());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        Ok(Self {
            rows: parts.iter().map(|part| part.shape()[0]).sum(),
            columns,
            element_type: parts[0].element_type(),
            part_rows,
            parts: parts.iter().map(|part| part.as_bytes().clone()).collect(),
        })
    }

    /// The shape of generated data. [`Self::open_generated`] gives it its parts.
    pub fn generated(bytes: usize, part_size: usize) -> Self {
        let (columns, element_type) = (GENERATED_COLUMNS, ElementType::F32);
        let [rows, part_rows] = [bytes, part_size].map(|it| it / (columns * element_type.size()));
        Self { rows, columns, element_type, part_rows: part_rows.max(1), parts: Vec::new() }
    }

    /// Opens the parts that an earlier run persisted, unless `rebuild` is set, and generates the
    /// rest. Returns how many were generated. A run that was killed has left whole parts only.
    pub fn open_generated(
        &mut self,
        storage: &Storage,
        folder: &Path,
        rebuild: bool,
    ) -> Result<usize> {
        // Other budgets cut the data into other parts. Removing those keeps one data set in the folder.
        let prefix = format!("{KEY_PREFIX}in parts of {} of {}: ", self.part_rows, self.rows);
        for key in storage.keys()? {
            if key.starts_with(KEY_PREFIX) && !key.starts_with(&prefix) {
                storage.remove(&key)?;
            }
        }

        self.parts.clear();
        let mut built = 0;
        for start in (0..self.rows).step_by(self.part_rows) {
            let rows = start..self.rows.min(start + self.part_rows);
            let key = format!("{prefix}{rows:?}");
            if !rebuild && let Some(part) = storage.open(&key)? {
                self.parts.push(part);
                continue;
            }
            // A rebuilt part replaces its old file, and needs no more space.
            if !rebuild && built == 0 {
                require_disk_space(folder, (self.rows - start) * self.row_bytes())?;
            }
            let part =
                storage.insert_with(rows.len() * self.row_bytes(), |bytes: &mut [u8]| {
                    let values = bytemuck::cast_slice_mut::<_, f32>(bytes);
                    for (row, number) in values.chunks_mut(self.columns).zip(rows) {
                        // A row depends only on its number, so the answer does not depend on the budgets.
                        let mut random = fastrand::Rng::with_seed(number as u64);
                        row.fill_with(|| random.f32());
                    }
                    Ok(())
                })?;
            part.persist(&key)?;
            self.parts.push(part);
            built += 1;
        }
        Ok(built)
    }

    pub fn row_bytes(&self) -> usize {
        self.columns * self.element_type.size()
    }

    /// The kernel's `Format` of the elements.
    pub fn format(&self) -> Result<[u32; 2]> {
        use ElementType::*;
        let kind = match self.element_type {
            F16 | F32 | F64 => b'f',
            I8 | I16 | I32 | I64 => b'i',
            Bool | U8 | U16 | U32 | U64 => b'u',
            other => {
                let message = format!("the matrix holds {other}; save floats or integers");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        };
        Ok([kind.into(), self.element_type.size() as u32])
    }

    /// The bytes of these rows, one after another.
    pub fn read_rows(&self, rows: &[usize]) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for row in rows {
            let part = self.parts[row / self.part_rows].read_host()?;
            bytes.extend(&part[row % self.part_rows * self.row_bytes()..][..self.row_bytes()]);
        }
        Ok(bytes)
    }
}

/// Refuses at the start what would otherwise fail only once it had filled the disk.
fn require_disk_space(folder: &Path, bytes: usize) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).map_err(io::Error::from)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize) as usize;
    // Some file systems keep no count.
    if disk.f_blocks > 0 && bytes > free {
        let [bytes, free] = [bytes, free].map(format_size);
        let message = format!(
            "the data needs {bytes} in {folder:?}, which has {free} free; use less data or \
             another --cache-dir"
        );
        return Err(Error::new(ErrorKind::OutOfMemory, message));
    }
    Ok(())
}
