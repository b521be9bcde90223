//! A matrix's parts as `f32`. They cross the link as the file has them, and the GPU converts them.

use custrata::storage::{DeviceGuard, ElementType};
use custrata::{DeviceBuffer, Error, ErrorKind, Function, LaunchConfig, Result, Slice, Stream};

use crate::matrix::Matrix;

const PTX: &str = include_str!("floats.ptx");

pub struct Floats<'a> {
    matrix: &'a Matrix,
    stream: &'a Stream,
    to_floats: Function,
    /// The converted values of one part. This buffer is outside the budget.
    values: DeviceBuffer<f32>,
    first_bad: DeviceBuffer<u64>,
}

/// NumPy's letter for a type that the kernel converts.
pub fn kind_of(element_type: ElementType) -> Option<u8> {
    use ElementType::*;
    match element_type {
        F16 | F32 | F64 => Some(b'f'),
        I8 | I16 | I32 | I64 => Some(b'i'),
        Bool | U8 | U16 | U32 | U64 => Some(b'u'),
        _ => None,
    }
}

impl<'a> Floats<'a> {
    pub fn new(matrix: &'a Matrix, stream: &'a Stream) -> Result<Self> {
        // SAFETY: it is PTX, which the driver checks.
        let to_floats = unsafe { stream.context().load_module(PTX) }?.function("to_floats")?;
        let len = if matrix.path.is_some() { matrix.part_rows * matrix.columns } else { 0 };
        let (values, first_bad) = (stream.alloc(len)?, stream.upload(&[u64::MAX])?);
        Ok(Self { matrix, stream, to_floats, values, first_bad })
    }

    /// The values of the part with this index.
    pub fn of<'b>(&'b mut self, index: usize, part: &'b DeviceGuard<u8>) -> Result<Slice<'b, f32>> {
        let Matrix { path, element_type, part_rows, columns, .. } = self.matrix;
        let Some(kind) = kind_of(*element_type).filter(|_| path.is_some()) else {
            return part.slice(..)?.cast();
        };
        let (kind, size) = (u32::from(kind), element_type.size());
        let (len, first) = (part.len() / size, index * part_rows * columns);
        let config = LaunchConfig::new(len.div_ceil(256) as u32, 256);
        let to = self.values.slice_mut(..len)?;
        let arguments = (part, kind, size as u32, len, first, to, &mut self.first_bad);
        // SAFETY: both buffers have `len` elements.
        unsafe { self.stream.launch(&self.to_floats, config, arguments) }?;
        self.values.slice(..len)
    }

    /// A copy of the first `count` rows.
    pub fn first_rows(&mut self, count: usize) -> Result<Vec<f32>> {
        let (Matrix { parts, part_rows, columns, .. }, stream) = (self.matrix, self.stream);
        let mut values = Vec::new();
        for (index, part) in parts[..count.div_ceil(*part_rows)].iter().enumerate() {
            let (part, rows) = (part.read(stream)?, (count - index * part_rows).min(*part_rows));
            values.extend(stream.download(&self.of(index, &part)?.slice(..rows * columns)?)?);
        }
        Ok(values)
    }

    /// Fails if any value so far was not finite.
    pub fn check(&self) -> Result<()> {
        let (place, columns) = (self.stream.download(&self.first_bad)?[0], self.matrix.columns);
        let Some(path) = self.matrix.path.as_ref().filter(|_| place < u64::MAX) else {
            return Ok(());
        };
        let (row, column) = (place as usize / columns, place as usize % columns);
        let message = format!(
            "{}: row {row}, column {column} is NaN, or too large for float32; drop or fill it",
            path.display()
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}
