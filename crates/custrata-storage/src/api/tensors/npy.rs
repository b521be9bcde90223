//! Arrays in NumPy's `.npy` format.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use custrata_driver::{ErrorKind, Result};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr};

use super::StoredTensor;
use crate::backing::UserFile;
use crate::{ElementType, Storage};

/// These two limits are NumPy's.
const LONGEST_HEADER: usize = 10_000;
const MOST_DIMENSIONS: usize = 64;

/// An array in a file.
struct NpyArray {
    file: Arc<UserFile>,
    data_start: u64,
    element_type: ElementType,
    shape: Vec<usize>,
    is_big_endian: bool,
    /// The file is in Fortran order, and more than one dimension is longer than 1.
    is_column_major: bool,
}

impl Storage {
    /// Opens a file from `numpy.save` as parts of whole rows, each of at most `part_size` bytes or
    /// else of one row. There is always at least one part. Only the header is read now.
    ///
    /// Each part is a [range](crate::DataFile::range) of the file. If the file is big-endian or in
    /// Fortran order, the parts are [`lazy`](Self::lazy) objects, which the host rearranges.
    pub fn open_npy(&self, path: impl AsRef<Path>, part_size: usize) -> Result<Vec<StoredTensor>> {
        let file = self.open_file(path)?;
        let array = Arc::new(NpyArray::open(file.file.clone())?);
        let (rows, row_bytes) = (array.rows(), array.row_len() * array.element_type.size());
        let part_rows = part_size.checked_div(row_bytes).unwrap_or(rows).max(1);
        let part = |first: usize| {
            let part_range = first..rows.min(first.saturating_add(part_rows));
            let (mut shape, len) = (array.shape.clone(), part_range.len() * row_bytes);
            shape.iter_mut().take(1).for_each(|rows| *rows = part_range.len());
            let bytes = if array.is_big_endian || array.is_column_major {
                let array = array.clone();
                self.lazy(len, move |bytes| array.read_rearranged(part_range.clone(), bytes))
            } else {
                file.range(array.data_start + (first * row_bytes) as u64, len)
            };
            Ok(StoredTensor::new(bytes?, array.element_type, shape))
        };
        (0..rows.max(1)).step_by(part_rows).map(part).collect()
    }
}

impl NpyArray {
    fn open(file: Arc<UserFile>) -> Result<Self> {
        let refuse = |flaw| file.error(ErrorKind::InvalidInput, flaw);
        let mut start = file.read_up_to(0, LONGEST_HEADER as u64)?;
        let data_start = check_header(&mut start).map_err(|flaw| refuse(flaw.into()))?;
        let header = NpyHeader::from_reader(&start[..data_start])
            .map_err(|error| refuse(format!("has a bad header: {error}")))?;
        let DType::Plain(dtype) = header.dtype() else { return Err(refuse(RECORDS.into())) };
        let element_type = element_type(&dtype).ok_or_else(|| {
            refuse(format!(
                "holds elements of type '{dtype}'; convert them to numbers with `astype`"
            ))
        })?;
        let shape = Vec::from_iter(header.shape().iter().map(|&len| len as usize));
        let bytes = header.len().saturating_mul(element_type.size() as u64);
        file.require(bytes.saturating_add(data_start as u64))?;
        Ok(Self {
            is_big_endian: dtype.endianness() == Endianness::Big && element_type.size() > 1,
            is_column_major: header.order() == Order::Fortran
                && shape.iter().filter(|&&len| len > 1).count() > 1,
            file,
            data_start: data_start as u64,
            element_type,
            shape,
        })
    }

    fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    fn row_len(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// Gives the rows in C order and in the host's byte order.
    fn read_rearranged(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let (size, row_len) = (self.element_type.size(), self.row_len());
        let read =
            |index, to: &mut [u8]| self.file.read(self.data_start + (index * size) as u64, [to]);
        if self.is_column_major {
            let mut strip = vec![0; rows.len() * size];
            for column in 0..row_len {
                read(column * self.rows() + rows.start, &mut strip)?;
                let step = |(place, rest), len| (place * len + rest % len, rest / len);
                let (place, _) = self.shape[1..].iter().fold((0, column), step);
                let places = bytes.chunks_exact_mut(size).skip(place).step_by(row_len);
                places
                    .zip(strip.chunks_exact(size))
                    .for_each(|(to, from)| to.copy_from_slice(from));
            }
        } else {
            read(rows.start * row_len, bytes)?;
        }
        if self.is_big_endian {
            bytes.chunks_exact_mut(self.element_type.real().size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}

const RECORDS: &str = "holds records; save each field as an array of its own";

/// Gives the header's length, and refuses what `npyz` cannot be trusted with: it allocates whatever
/// length is claimed, takes exponential time over nested brackets, and overflows on a huge shape.
fn check_header(start: &mut [u8]) -> Result<usize, &'static str> {
    let (text_start, len) = match start.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
        Some(&[_, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ if start.starts_with(b"PK") => return Err("is an .npz archive; unzip it first"),
        _ => return Err("is not a .npy file; write it with `numpy.save`"),
    };
    let Some(text) = start.get_mut(text_start..text_start + len) else {
        return Err("has a header that is cut short or too long; save it again");
    };
    // Only records have a list for a value. Elsewhere, square brackets hold the unit of a time.
    if text.split(|&byte| byte == b':').any(|value| value.trim_ascii().starts_with(b"[")) {
        return Err(RECORDS);
    }
    const BAD_SHAPE: &str = "has a bad shape in its header; save it again";
    let places = |of: &[u8]| Vec::from_iter((0..len).filter(|&at| of.contains(&text[at])));
    let (&[open], &[close], ..=2) = (&places(b"(")[..], &places(b")")[..], places(b"[{").len())
    else {
        return Err(BAD_SHAPE);
    };
    let shape = text.get_mut(open + 1..close).ok_or(BAD_SHAPE)?;
    // Python 2 wrote `10L`.
    shape.iter_mut().filter(|byte| **byte == b'L').for_each(|byte| *byte = b' ');
    let lengths = shape.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    let mut lengths = lengths.filter(|len| !len.is_empty());
    let times = |bytes: isize, len| {
        bytes.checked_mul(str::from_utf8(len).ok()?.parse::<isize>().ok()?.max(1))
    };
    let widest = ElementType::Complex128.size() as isize;
    let fits = lengths.by_ref().take(MOST_DIMENSIONS).try_fold(widest, times).is_some();
    if fits && lengths.next().is_none() { Ok(text_start + len) } else { Err(BAD_SHAPE) }
}

fn element_type(dtype: &TypeStr) -> Option<ElementType> {
    let kind = match dtype.type_char() {
        TypeChar::Bool => return Some(ElementType::Bool),
        TypeChar::Int => "int",
        TypeChar::Uint => "uint",
        TypeChar::Float => "float",
        TypeChar::Complex => "complex",
        _ => return None,
    };
    ElementType::from_name(&format!("{kind}{}", dtype.size_field().checked_mul(8)?))
}
