//! `Runtime`'s methods for many objects in files: a user's own, and the cache folder's.

use std::path::PathBuf;
use std::sync::Arc;

use custrata::MIB;
use custrata::storage::StoredTensor;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};

use crate::error::{invalid, raise};
use crate::gpu::Gpu;
use crate::layout::{Dtype, Layout};
use crate::runtime::Runtime;
use crate::stored::Stored;

/// Bytes, or text like `8GiB`.
struct Size(usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        custrata::parse_size(value.str()?.to_str()?).map(Self).map_err(raise)
    }
}

fn wrap<'a>(
    py: Python<'_>,
    gpu: &Arc<Gpu>,
    tensors: impl Iterator<Item = &'a StoredTensor>,
) -> PyResult<Vec<Stored>> {
    let describe = |tensor: &StoredTensor| {
        let name = tensor.element_type().name();
        let dtype = Dtype::find(|dtype| dtype.name == name)
            .ok_or_else(|| invalid(format!("Python has no type for elements of {name}")))?;
        Ok((tensor.as_bytes().clone(), Layout::new(dtype, tensor.shape().to_vec())?))
    };
    let described = tensors.map(describe).collect::<PyResult<Vec<_>>>()?;
    let new = |(bytes, layout)| Stored::new(gpu, bytes, layout);
    gpu.run(py, || Ok(described.into_iter().map(new).collect()))
}

#[pymethods]
impl Runtime {
    /// The tensors of a .safetensors file, of the .json index of its shards, or of a folder with
    /// either, by name. They take no room until they are used, and the files are never written.
    fn open_safetensors<'py>(
        &self,
        py: Python<'py>,
        path: PathBuf,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (gpu, named) = (self.gpu()?, PyDict::new(py));
        let tensors = gpu.run(py, || gpu.runtime.storage().open_safetensors(path))?;
        let mut pairs = tensors.keys().zip(wrap(py, &gpu, tensors.values())?);
        pairs.try_for_each(|(name, stored)| named.set_item(name, stored)).map(|()| named)
    }

    /// A file from `numpy.save`, as parts of whole rows, each of at most `part_size` or else of one
    /// row. They take no room until they are used, and the file is never written.
    #[pyo3(signature = (path, *, part_size = Size(64 * MIB)))]
    #[pyo3(text_signature = "($self, path, *, part_size='64MiB')")]
    fn open_npy(&self, py: Python<'_>, path: PathBuf, part_size: Size) -> PyResult<Vec<Stored>> {
        let gpu = self.gpu()?;
        let parts = gpu.run(py, || gpu.runtime.storage().open_npy(path, part_size.0))?;
        wrap(py, &gpu, parts.iter())
    }

    /// As `open` for each key, in order, reading many headers at once.
    #[pyo3(signature = (keys, *, dtype = None))]
    fn open_all(
        &self,
        keys: &Bound<'_, PyAny>,
        dtype: Option<Dtype>,
    ) -> PyResult<Vec<Option<Stored>>> {
        if keys.is_instance_of::<PyString>() {
            return Err(PyTypeError::new_err("`keys` is a list of keys; for one, use `open`"));
        }
        let (py, gpu) = (keys.py(), self.gpu()?);
        let keys = keys.try_iter()?.map(|key| key?.extract()).collect::<PyResult<Vec<String>>>()?;
        gpu.run(py, || {
            let opened = keys.iter().zip(gpu.runtime.storage().open_all_bytes(&keys)?);
            let stored = |(key, opened): (&String, Option<_>)| {
                opened.map(|opened| Stored::opened(&gpu, key, opened, dtype)).transpose()
            };
            opened.map(stored).collect()
        })
    }

    /// As `Stored.persist` for each key and object of a dict. Small objects are written and synced
    /// together. Each key changes atomically, but not all at once.
    fn persist_all(&self, objects: &Bound<'_, PyMapping>) -> PyResult<()> {
        let gpu = self.gpu()?;
        let items: Vec<(String, Py<Stored>)> = objects.items()?.extract()?;
        let entries = items.iter().map(|(key, stored)| (key.as_str(), stored.get())).collect();
        gpu.run(objects.py(), || Stored::persist_all(&gpu, entries))
    }
}
