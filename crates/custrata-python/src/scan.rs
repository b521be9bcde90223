//! The iterator of `Runtime.scan`.

use std::sync::Arc;

use custrata::plumbing::sync::Mutex;
use custrata::{Result, storage};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::gpu::Gpu;
use crate::sets::{Guards, Set, Writes};

struct Progress {
    guards: storage::Scan<'static, Guards>,
    /// The steps given so far.
    given: usize,
    /// `guards` has moved past the step that failed, so that step is acquired directly.
    has_failed: bool,
}

/// Gives the views of each step in turn. After an exception, it goes on with the step that failed.
#[pyclass(frozen, module = "custrata._native")]
pub(crate) struct Scan {
    gpu: Arc<Gpu>,
    progress: Mutex<Progress>,
    steps: Vec<Set>,
}

impl Scan {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        steps: &Bound<'_, PyAny>,
        writes: &Writes,
        passes: usize,
    ) -> PyResult<Self> {
        let py = steps.py();
        let steps = steps.try_iter()?.map(|step| Set::new(gpu, &step?, writes));
        let steps = steps.collect::<PyResult<Vec<_>>>()?;
        let guards = gpu.run(py, || {
            // A loop's variable holds one more step. And a view's release follows the uploads
            // queued by then, so only the write-back of a still older step can overlap them.
            let spare = 1 + usize::from(steps.iter().any(Set::is_written));
            let scan = gpu.runtime.storage().scan_sets(steps.iter().map(Set::request), &gpu.work);
            Ok(scan.passes(passes).held_steps(spare))
        })?;
        let progress = Mutex::new(Progress { guards, given: 0, has_failed: false });
        Ok(Self { gpu: gpu.clone(), progress, steps })
    }

    fn step(&self) -> Result<Option<(&Set, Vec<Buffer>)>> {
        let Progress { guards, given, has_failed } = &mut *self.progress.lock();
        if guards.len() == 0 && !*has_failed {
            return Ok(None);
        }
        let step = &self.steps[*given % self.steps.len()];
        let views = match *has_failed {
            true => step.acquire(&self.gpu),
            false => step.views(|| guards.next().expect("a step is left")),
        };
        *has_failed = views.is_err();
        *given += usize::from(views.is_ok());
        Ok(Some((step, views?)))
    }
}

#[pymethods]
impl Scan {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let step = self.gpu.run(py, || self.step())?;
        step.map(|(set, views)| set.arrange(py, views)).transpose()
    }
}
