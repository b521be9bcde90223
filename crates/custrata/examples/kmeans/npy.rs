//! Reads rows of a `float32` matrix from NumPy's `.npy` format, without loading the file.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use custrata::{Error, ErrorKind, Result};

const MAGIC: &[u8] = b"\x93NUMPY";
const LONGEST_HEADER: u64 = 1 << 16;

pub struct NpyFile {
    pub rows: usize,
    pub columns: usize,
    path: PathBuf,
    file: File,
    data_start: u64,
    by_columns: bool,
    big_endian: bool,
}

fn refusal(path: &Path, problem: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("{}: {problem}", path.display()))
}

/// The header's text, and where the data starts.
fn header(start: &[u8]) -> Option<(&str, usize)> {
    let (len, at) = match *start.strip_prefix(MAGIC)? {
        [1, _, a, b, ..] => (u16::from_le_bytes([a, b]).into(), 10),
        [2 | 3, _, a, b, c, d, ..] => (u32::from_le_bytes([a, b, c, d]) as usize, 12),
        _ => return None,
    };
    Some((str::from_utf8(start.get(at..at + len)?).ok()?, at + len))
}

/// What follows a key of the header, which is a Python dictionary.
fn field<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    Some(header.split_once(key)?.1.split_once(':')?.1.trim_start())
}

fn shape(header: &str) -> Option<Vec<usize>> {
    let (extents, _) = field(header, "shape")?.strip_prefix('(')?.split_once(')')?;
    let extents = extents.split(',').map(str::trim).filter(|extent| !extent.is_empty());
    extents.map(|extent| extent.trim_end_matches('L').parse().ok()).collect()
}

impl NpyFile {
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |problem: &dyn Display| refusal(path, problem);
        let file = File::open(path).map_err(|error| refuse(&error))?;
        let mut start = Vec::new();
        (&file).take(LONGEST_HEADER).read_to_end(&mut start).map_err(|error| refuse(&error))?;
        let not_npy = || refuse(&"not a .npy file; write it with numpy.save");
        let (header, data_start) = header(&start).ok_or_else(not_npy)?;

        let element = field(header, "descr").and_then(|text| text.split(['\'', '"']).nth(1));
        let element = element.ok_or_else(not_npy)?;
        if !["<f4", ">f4"].contains(&element) {
            return Err(refuse(&format!(
                "its type is {element:?}; save it with .astype('float32')"
            )));
        }
        let shape = shape(header).ok_or_else(not_npy)?;
        let [rows @ (1..), columns @ (1..)] = shape[..] else {
            return Err(refuse(&format!("its shape is {shape:?}; it needs rows and columns")));
        };
        let values = file.metadata()?.len().saturating_sub(data_start as u64) / 4;
        if rows.checked_mul(columns).is_none_or(|needed| needed as u64 > values) {
            return Err(refuse(&format!(
                "it is cut short: {values} of {rows} x {columns} values; save it again"
            )));
        }
        let by_columns = field(header, "fortran_order").ok_or_else(not_npy)?.starts_with("True");
        let (path, big_endian) = (path.to_owned(), element == ">f4");
        Ok(Self {
            rows,
            columns,
            path,
            file,
            data_start: data_start as u64,
            by_columns,
            big_endian,
        })
    }

    /// Fills `values` with whole rows, from row `first` on.
    pub fn read(&self, first: usize, values: &mut [f32]) -> Result<()> {
        if self.by_columns {
            let mut strip = vec![0.0; values.len() / self.columns];
            for column in 0..self.columns {
                self.read_run(column * self.rows + first, &mut strip)?;
                values[column..]
                    .iter_mut()
                    .step_by(self.columns)
                    .zip(&strip)
                    .for_each(|(v, s)| *v = *s);
            }
        } else {
            self.read_run(first * self.columns, values)?;
        }
        let Some(bad) = values.iter().position(|value| !value.is_finite()) else { return Ok(()) };
        let (row, column) = (first + bad / self.columns, bad % self.columns);
        Err(refusal(
            &self.path,
            format!("row {row}, column {column} is {}; drop or fill it", values[bad]),
        ))
    }

    fn read_run(&self, index: usize, values: &mut [f32]) -> Result<()> {
        let read = self
            .file
            .read_exact_at(bytemuck::cast_slice_mut(values), self.data_start + 4 * index as u64);
        if self.big_endian {
            values
                .iter_mut()
                .for_each(|value| *value = f32::from_bits(value.to_bits().swap_bytes()));
        }
        read.map_err(|error| refusal(&self.path, error))
    }
}
