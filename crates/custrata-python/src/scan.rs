//! The iterator of `Runtime.scan`.

use std::sync::Arc;

use custrata::plumbing::Access;
use custrata::plumbing::sync::Mutex;
use custrata::storage::{self, DeviceGuard, DeviceGuardMut};
use custrata::{Result, View};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::invalid;
use crate::gpu::Gpu;
use crate::stored::Stored;

enum Guards {
    Shared(storage::Scan<'static, DeviceGuard<u8>>),
    Unique(storage::Scan<'static, DeviceGuardMut<u8>>),
}

/// Gives a view of each part in turn.
#[pyclass(frozen, module = "custrata._native")]
pub(crate) struct Scan {
    gpu: Arc<Gpu>,
    /// It borrows from `parts`, so it is dropped first.
    guards: Mutex<Guards>,
    parts: Vec<Py<Stored>>,
    steps: usize,
}

impl Scan {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        parts: &Bound<'_, PyAny>,
        write: bool,
        passes: usize,
    ) -> PyResult<Self> {
        let py = parts.py();
        let parts = parts.try_iter()?.map(|part| Ok(part?.cast_into::<Stored>()?.unbind()));
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        if !parts.iter().all(|part| Arc::ptr_eq(part.get().gpu(), gpu)) {
            return Err(invalid("a part belongs to another runtime; ask that one to scan it"));
        }
        let guards = gpu.run(py, || {
            // SAFETY: a Python object never moves, and `parts` keeps these alive for longer.
            let objects =
                parts.iter().map(|part| unsafe { &*std::ptr::from_ref(&part.get().bytes) });
            let (storage, stream) = (gpu.runtime.storage(), &gpu.work);
            // A loop's variable holds one more part. And a view's release follows the uploads
            // queued by then, so only the write-back of a still older part can overlap them.
            Ok(Mutex::new(match write {
                true => Guards::Unique(
                    storage.scan_mut(objects, stream).passes(passes).with_spare_room(2),
                ),
                false => {
                    Guards::Shared(storage.scan(objects, stream).passes(passes).with_spare_room(1))
                }
            }))
        })?;
        Ok(Self { gpu: gpu.clone(), guards, steps: parts.len().saturating_mul(passes), parts })
    }

    fn step<G: View<Element = u8>>(
        &self,
        guards: &mut impl ExactSizeIterator<Item = Result<G>>,
        access: Access,
    ) -> Result<Option<Buffer>> {
        if guards.len() == 0 {
            return Ok(None);
        }
        let part = self.parts[(self.steps - guards.len()) % self.parts.len()].get();
        part.view(access, || guards.next().expect("a step is left")).map(Some)
    }
}

#[pymethods]
impl Scan {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Buffer>> {
        self.gpu.run(py, || match &mut *self.guards.lock() {
            Guards::Shared(guards) => self.step(guards, Access::Read),
            Guards::Unique(guards) => self.step(guards, Access::Write),
        })
    }
}
