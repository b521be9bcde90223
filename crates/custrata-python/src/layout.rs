//! Element types and shapes.

use std::fmt;

use custrata::storage::TypeTag;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::invalid;

/// NumPy's limit.
pub(crate) const MAX_DIMENSIONS: usize = 64;

/// An element type that DLPack can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dtype {
    /// The name, as NumPy, `ml_dtypes` and PyTorch spell it.
    pub(crate) name: &'static str,
    /// DLPack's `DLDataTypeCode`.
    pub(crate) code: u8,
    pub(crate) size: usize,
    /// The type's letter in an array interface, if NumPy has the type.
    pub(crate) kind: Option<char>,
}

const fn dtype(name: &'static str, code: u8, size: usize, kind: Option<char>) -> Dtype {
    Dtype { name, code, size, kind }
}

pub(crate) const FLOAT32: Dtype = dtype("float32", 2, 4, Some('f'));
const UINT8: Dtype = dtype("uint8", 1, 1, Some('u'));

const DTYPES: &[Dtype] = &[
    dtype("int8", 0, 1, Some('i')),
    dtype("int16", 0, 2, Some('i')),
    dtype("int32", 0, 4, Some('i')),
    dtype("int64", 0, 8, Some('i')),
    UINT8,
    dtype("uint16", 1, 2, Some('u')),
    dtype("uint32", 1, 4, Some('u')),
    dtype("uint64", 1, 8, Some('u')),
    dtype("float16", 2, 2, Some('f')),
    FLOAT32,
    dtype("float64", 2, 8, Some('f')),
    dtype("bfloat16", 4, 2, None),
    dtype("complex32", 5, 4, None),
    dtype("complex64", 5, 8, Some('c')),
    dtype("complex128", 5, 16, Some('c')),
    dtype("bool", 6, 1, Some('b')),
    dtype("float8_e3m4", 7, 1, None),
    dtype("float8_e4m3", 8, 1, None),
    dtype("float8_e4m3b11fnuz", 9, 1, None),
    dtype("float8_e4m3fn", 10, 1, None),
    dtype("float8_e4m3fnuz", 11, 1, None),
    dtype("float8_e5m2", 12, 1, None),
    dtype("float8_e5m2fnuz", 13, 1, None),
    dtype("float8_e8m0fnu", 14, 1, None),
];

impl Dtype {
    pub(crate) fn find(matches: impl Fn(&Self) -> bool) -> Option<Self> {
        DTYPES.iter().copied().find(matches)
    }

    /// The `typestr` of the array interfaces. Every host that CUDA runs on is little-endian.
    pub(crate) fn typestr(&self) -> Option<String> {
        let order = if self.size == 1 { '|' } else { '<' };
        self.kind.map(|kind| format!("{order}{kind}{}", self.size))
    }

    /// The type's name in a stored file, which for integers and floats is Rust's.
    fn tag(&self) -> String {
        match self.kind {
            Some(kind @ ('i' | 'u' | 'f')) => format!("{kind}{}", 8 * self.size),
            _ => self.name.replace("bfloat", "bf"),
        }
    }
}

/// A name from the table, anything that `numpy.dtype` takes, or `None` for the default.
impl FromPyObject<'_, '_> for Dtype {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if value.is_none() {
            return Ok(FLOAT32);
        }
        let named = |name: &str| Self::find(|dtype| dtype.name == name);
        if let Some(dtype) = value.extract().ok().and_then(named) {
            return Ok(dtype);
        }
        let dtype = crate::host::numpy(value.py())?.call_method1("dtype", (value,))?;
        named(dtype.getattr("name")?.extract()?).ok_or_else(|| {
            PyTypeError::new_err(format!(
                "elements of type {dtype} are not supported; use numbers or bools, or view the \
                 array as uint8"
            ))
        })
    }
}

/// The type and shape of an array in C order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) nbytes: usize,
}

impl Layout {
    pub(crate) fn new(dtype: Dtype, shape: Vec<usize>) -> PyResult<Self> {
        if shape.len() > MAX_DIMENSIONS {
            return Err(invalid(format!("an array has at most {MAX_DIMENSIONS} dimensions")));
        }
        // Count a length of 0 as 1, so that the strides of an empty array fit too.
        let bytes = shape.iter().try_fold(dtype.size, |bytes, &len| bytes.checked_mul(len.max(1)));
        let Some(bytes) = bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) else {
            return Err(invalid(format!("the shape {shape:?} is too large for any array")));
        };
        Ok(Self { dtype, nbytes: if shape.contains(&0) { 0 } else { bytes }, shape })
    }

    /// The strides, in elements.
    pub(crate) fn strides(&self) -> Vec<i64> {
        let after = |axis: usize| self.shape[axis + 1..].iter().map(|&len| len.max(1) as i64);
        (0..self.shape.len()).map(|axis| after(axis).product()).collect()
    }

    pub(crate) fn shape_tuple<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The layout as a stored file records it: `f32` for one dimension, and otherwise like `f32[2,3]`.
    pub(crate) fn to_tag(&self) -> TypeTag {
        let mut name = self.dtype.tag();
        if self.shape.len() != 1 {
            name += &format!("{:?}", self.shape).replace(' ', "");
        }
        TypeTag { element_size: self.dtype.size as u32, name }
    }

    /// The array that a stored file describes, if its elements are of a known type.
    fn from_tag(tag: &TypeTag, nbytes: usize) -> Option<Self> {
        let (element, shape) = tag.name.split_at(tag.name.find('[').unwrap_or(tag.name.len()));
        // A name with any other path is a program's own type, whatever it is called.
        let name =
            element.strip_prefix("half::").map_or(Some(element), |p| p.rsplit("::").next())?;
        let dtype = Dtype::find(|d| d.tag() == name && d.size == tag.element_size as usize)?;
        let shape = match shape.strip_prefix('[') {
            None => vec![nbytes / dtype.size],
            Some(rest) => {
                let lens = rest.strip_suffix(']')?.split_terminator(',');
                lens.map(|len| len.parse().ok()).collect::<Option<_>>()?
            }
        };
        Self::new(dtype, shape).ok().filter(|layout| layout.nbytes == nbytes)
    }

    /// How a stored file opens when `wanted` is asked for. An error says what the file holds, and
    /// what to do.
    pub(crate) fn of_file(
        tag: &TypeTag,
        nbytes: usize,
        wanted: Option<Dtype>,
    ) -> Result<Self, String> {
        let TypeTag { element_size, name } = tag;
        let fits = |dtype: Dtype| {
            [nbytes, *element_size as usize].iter().all(|bytes| bytes.is_multiple_of(dtype.size))
        };
        match (Self::from_tag(tag, nbytes), wanted) {
            (Some(known), _) if wanted.is_none_or(|dtype| dtype == known.dtype) => Ok(known),
            (Some(known), Some(dtype)) if dtype != UINT8 => Err(format!(
                "{known}, not {}; leave `dtype` out, or pass \"uint8\" for its bytes",
                dtype.name
            )),
            (_, Some(dtype)) if fits(dtype) => {
                Ok(Self { dtype, shape: vec![nbytes / dtype.size], nbytes })
            }
            (_, wanted) => Err(format!(
                "elements of {element_size} bytes ({name:?}), which {}; pass the type of their \
                 fields as `dtype`, or \"uint8\" for their bytes",
                wanted.map_or("Python has no type for".into(), |dtype| {
                    format!("cannot be made of {}", dtype.name)
                })
            )),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype.name, self.shape)
    }
}
