//! The iterator of `Runtime.scan`.

use std::sync::Arc;

use custrata::Result;
use custrata::plumbing::Access;
use custrata::plumbing::sync::Mutex;
use custrata::storage::{self, DeviceGuard, DeviceGuardMut};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::invalid;
use crate::gpu::Gpu;
use crate::stored::Stored;

enum Guards {
    Shared(storage::Scan<'static, DeviceGuard<u8>>),
    Unique(storage::Scan<'static, DeviceGuardMut<u8>>),
}

struct Progress {
    guards: Guards,
    /// The views given so far.
    given: usize,
    /// `guards` has moved past the step that failed, so that one is tried again without it.
    has_failed: bool,
}

/// Gives a view of each part in turn. After an exception, it goes on with the part that failed.
#[pyclass(frozen, module = "custrata._native")]
pub(crate) struct Scan {
    gpu: Arc<Gpu>,
    /// It borrows from `parts`, so it is dropped first.
    progress: Mutex<Progress>,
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
            Ok(match write {
                true => Guards::Unique(
                    storage.scan_mut(objects, stream).passes(passes).with_spare_room(2),
                ),
                false => {
                    Guards::Shared(storage.scan(objects, stream).passes(passes).with_spare_room(1))
                }
            })
        })?;
        let progress = Mutex::new(Progress { guards, given: 0, has_failed: false });
        Ok(Self { gpu: gpu.clone(), progress, steps: parts.len().saturating_mul(passes), parts })
    }

    fn step(&self) -> Result<Option<Buffer>> {
        let Progress { guards, given, has_failed } = &mut *self.progress.lock();
        if *given == self.steps {
            return Ok(None);
        }
        let (part, left) = (self.parts[*given % self.parts.len()].get(), "a step is left");
        let view = match (guards, *has_failed) {
            (Guards::Shared(all), false) => part.view(Access::Read, || all.next().expect(left)),
            (Guards::Unique(all), false) => part.view(Access::Write, || all.next().expect(left)),
            (Guards::Shared(_), true) => part.reader(),
            (Guards::Unique(_), true) => part.writer(),
        };
        *has_failed = view.is_err();
        *given += usize::from(view.is_ok());
        view.map(Some)
    }
}

#[pymethods]
impl Scan {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Buffer>> {
        self.gpu.run(py, || self.step())
    }
}
