//! Lends stored objects for one operation that only reads them, on one stream.
//!
//! An ordinary view costs two hashes and a fence on the whole context, as its consumer may write,
//! and on any stream. `custrata.torch.offload` sees every operation on its weights, and promises to
//! do neither. So a loan here costs one event, and an upload waits only for free memory.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Access, Resource, Use};
use custrata::storage::{self, DeviceGuard, Shared};
use custrata::{Error, ErrorKind, Result, Stream, View};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::dlpack::ExportRequest;
use crate::gpu::{Gpu, GpuHandle};
use crate::runtime::Runtime;
use crate::stored::Stored;
use crate::stream;

/// We are not told when a stream is destroyed, so the cache of streams is cleared at this size.
const MAX_STREAMS: usize = 256;

type Guards = Vec<DeviceGuard<u8>>;

fn request(objects: &[Py<Stored>]) -> Vec<Shared<storage::Stored<u8>>> {
    objects.iter().map(|object| object.get().bytes.shared()).collect()
}

#[pyclass(frozen, name = "_Lender", module = "custrata._native")]
pub(crate) struct Lender {
    gpu: GpuHandle,
    /// The streams seen so far, by the driver's id. A newly borrowed stream would not remember what
    /// it has waited for.
    streams: Mutex<HashMap<u64, Stream>>,
}

/// A scan that repeats its steps for ever.
#[pyclass(frozen, name = "_Steps", module = "custrata._native")]
pub(crate) struct Steps(Mutex<storage::Scan<'static, Guards>>);

impl Lender {
    fn borrow(&self, handle: usize) -> Result<Stream> {
        let stream = stream::borrow(&self.gpu, handle)?;
        Ok(match stream::id_of(&self.gpu, handle)? {
            Some(id) => {
                let mut streams = self.streams.lock();
                if streams.len() == MAX_STREAMS {
                    streams.clear();
                }
                streams.entry(id).or_insert(stream).clone()
            }
            None => stream,
        })
    }
}

#[pymethods]
impl Lender {
    #[new]
    fn new(runtime: &Runtime) -> PyResult<Self> {
        Ok(Self { gpu: GpuHandle::new(&runtime.gpu()?), streams: Mutex::default() })
    }

    /// Reads an object from its file into host memory.
    fn preload(&self, py: Python<'_>, object: &Stored) -> PyResult<()> {
        self.gpu.run(py, || object.bytes.read_host().map(drop))
    }

    /// Starts an endless scan, which prefetches up to `ahead` bytes. Other objects hold `held`
    /// bytes of the device budget.
    fn scan(
        &self,
        py: Python<'_>,
        steps: Vec<Vec<Py<Stored>>>,
        held: usize,
        ahead: usize,
    ) -> PyResult<Steps> {
        self.gpu.run(py, || {
            let sets = Vec::from_iter(steps.iter().map(|step| request(step)));
            let scan = self.gpu.runtime.storage().scan_sets(sets, &self.gpu.work);
            Ok(Steps(Mutex::new(
                scan.passes(usize::MAX).reserved_bytes(held).prefetch_bytes(ahead),
            )))
        })
    }

    /// Brings `objects` to the device, and makes the stream wait for them. With `steps`, the
    /// objects are that scan's next step. The stream must outlive the loan's `with`.
    fn lend(
        &self,
        py: Python<'_>,
        objects: Vec<Py<Stored>>,
        steps: Option<&Steps>,
        stream: usize,
    ) -> PyResult<ReadLoan> {
        let (stream, guards) = self.gpu.run(py, || {
            let guards = steps.and_then(|steps| steps.0.lock().next()).unwrap_or_else(|| {
                self.gpu.runtime.storage().acquire(request(&objects), &self.gpu.work).wait()
            })?;
            let sizes = objects.iter().map(|object| object.get().layout.nbytes);
            if !sizes.eq(guards.iter().map(|guard| guard.as_slice().len())) {
                let message = "the objects are not the scan's next step";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            let stream = self.borrow(stream)?;
            for guard in &guards {
                stream.wait_for_pending(
                    &guard.as_slice().as_use().resource.conflicts(Access::Read),
                )?;
            }
            Ok((stream, guards))
        })?;
        let (gpu, guards) = (Arc::clone(&self.gpu), Mutex::new(guards));
        Ok(ReadLoan { gpu, stream, objects, guards, borrowers: Arc::default() })
    }
}

/// Holds objects on the device until the end of its `with`.
#[pyclass(frozen, name = "_Loan", module = "custrata._native")]
pub(crate) struct ReadLoan {
    gpu: Arc<Gpu>,
    stream: Stream,
    objects: Vec<Py<Stored>>,
    guards: Mutex<Guards>,
    /// Counts the living capsules, each of which has a clone.
    borrowers: Arc<()>,
}

#[pymethods]
impl ReadLoan {
    /// A DLPack capsule of each object. A capsule that outlives the loan keeps the memory
    /// allocated, but its later work is not ordered.
    fn capsules<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyCapsule>>> {
        let locate = |guard: &DeviceGuard<u8>| -> (u64, Arc<Resource>) {
            (guard.as_slice().address(), guard.as_slice().as_use().resource.clone())
        };
        let places = Vec::from_iter(self.guards.lock().iter().map(locate));
        let request = ExportRequest::unordered(&self.gpu);
        let capsules = self.objects.iter().zip(places).map(|(object, (address, resource))| {
            let owner = (resource, self.borrowers.clone());
            request.capsule(py, &object.get().layout, address, 0, owner)
        });
        capsules.collect()
    }

    /// Whether a capsule, or an array made from one, still lives.
    fn is_borrowed(&self) -> bool {
        Arc::strong_count(&self.borrowers) > 1
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    /// Counts the stream's work so far as a read of the objects, and releases them.
    #[pyo3(signature = (*_arguments))]
    fn __exit__(&self, _arguments: Bound<'_, PyTuple>) -> PyResult<()> {
        let guards = mem::take(&mut *self.guards.lock());
        self.gpu.run_without_fencing(_arguments.py(), move || {
            let slices = Vec::from_iter(guards.iter().map(View::as_slice));
            let reads = slices.iter().map(|it| Use { access: Access::Read, ..it.as_use() });
            self.stream.submit(&Vec::from_iter(reads), |_, _| Ok(()))
        })
    }
}
