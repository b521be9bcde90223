//! `custrata.Stored`.
//!
//! Views on the device share one pin and hold no guard, so any number may live at once and none
//! can deadlock with another. The storage does not see their writes. While a write view lives, the
//! object has no copy in a lower tier. While a read view is lent, such copies are not used, and
//! afterwards the [`WriteDetector`] tells the storage whether they still hold.

use std::ptr;
use std::sync::{Arc, Weak};

use custrata::plumbing::sync::{Mutex, MutexGuard};
use custrata::plumbing::{Access, copy_in_parallel, fresh_id};
use custrata::storage::{self, DeviceGuard, DeviceGuardMut, ElementType, PinGuard, Tier, TypeTag};
use custrata::{Error, ErrorKind, Result, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::arguments::{Count, priority_named, tier_named};
use crate::buffer::Buffer;
use crate::consumer_stream::ConsumerStream;
use crate::dlpack::ExportRequest;
use crate::gpu::{Gpu, GpuHandle};
use crate::layout::{Dtype, Layout};
use crate::memory::{Backing, Memory};
use crate::source::{Place, Source};
use crate::stream::CallStream;
use crate::write_detection::WriteDetector;

/// An array that lives in whichever tier has room: device, pinned, host or disk.
///
/// `read()`, `write()` and DLPack bring it to the device, and keep it there until the last view
/// goes. Exporting the object itself, by DLPack or `cupy.asarray`, exports `write()`.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Stored {
    gpu: GpuHandle,
    /// A sequence number, in the order in which objects were created.
    pub(crate) number: u64,
    pub(crate) bytes: storage::Stored<u8>,
    pub(crate) layout: Layout,
    /// The element type in the object's file. `persist` keeps it, whatever `dtype` was asked for.
    tag: Option<TypeTag>,
    /// The memory that the living views share.
    views: Mutex<Weak<Memory>>,
    detector: Arc<WriteDetector>,
    consumer: Arc<ConsumerStream>,
}

/// An object's views, locked.
pub(crate) struct Views<'a> {
    stored: &'a Stored,
    shared: MutexGuard<'a, Weak<Memory>>,
    /// The living views' memory. It is upgraded before the guard is acquired, which keeps its pin
    /// alive and so makes the guard be of the same replica.
    known: Option<Arc<Memory>>,
}

/// The guard that a new view is made from.
#[derive(Clone, Copy)]
pub(crate) enum Guard<'a> {
    Read(&'a DeviceGuard<u8>),
    Write(&'a DeviceGuardMut<u8>),
}

impl Views<'_> {
    pub(crate) fn add(&mut self, guard: Guard<'_>) -> Result<Buffer> {
        let Stored { gpu, layout, detector, consumer, .. } = self.stored;
        let is_read_only = matches!(guard, Guard::Read(_));
        if !is_read_only {
            detector.allow_writes();
        } else if self.known.is_none() {
            detector.resume_hashing();
        }
        let pin = || -> Result<_> {
            let (whole, pin) = match guard {
                Guard::Read(guard) => (guard.as_slice(), guard.pin()?),
                Guard::Write(guard) => (guard.as_slice(), guard.pin()?),
            };
            let detector = detector.clone();
            Ok(Memory::new(
                gpu,
                whole,
                Backing::Storage { pin, detector, consumer: consumer.clone() },
            ))
        };
        let memory = self.known.take().map_or_else(pin, Ok)?;
        *self.shared = Arc::downgrade(&memory);
        Ok(Buffer::new(memory, layout.clone(), is_read_only))
    }
}

/// Keeps a stored object on the device until `release()`, the end of a `with`, or this object's end.
#[pyclass(frozen, module = "custrata")]
pub(crate) struct Pin(Mutex<Option<PinGuard>>);

#[pymethods]
impl Pin {
    /// Lets the object be evicted again.
    fn release(&self) {
        let _pin = self.0.lock().take();
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_arguments))]
    fn __exit__(&self, _arguments: Bound<'_, PyTuple>) {
        self.release();
    }
}

impl Stored {
    pub(crate) fn new(gpu: &Arc<Gpu>, bytes: storage::Stored<u8>, layout: Layout) -> Self {
        if matches!(bytes.element_type(), None | Some(ElementType::U8)) {
            bytes.set_element_type(ElementType::from_name(layout.dtype.name));
        }
        let detector = WriteDetector::new(&bytes, &gpu.hasher);
        let (views, consumer) = Default::default();
        Self {
            gpu: GpuHandle::new(gpu),
            number: fresh_id(),
            bytes,
            layout,
            tag: None,
            views,
            detector,
            consumer,
        }
    }

    pub(crate) fn open(gpu: &Arc<Gpu>, key: &str, dtype: Option<Dtype>) -> Result<Option<Self>> {
        let opened = gpu.runtime.storage().open_bytes(key)?;
        opened.map(|opened| Self::opened(gpu, key, opened, dtype)).transpose()
    }

    pub(crate) fn opened(
        gpu: &Arc<Gpu>,
        key: &str,
        (bytes, tag): (storage::Stored<u8>, TypeTag),
        dtype: Option<Dtype>,
    ) -> Result<Self> {
        let layout = Layout::of_file(&tag, bytes.len(), dtype).map_err(|problem| {
            Error::new(ErrorKind::InvalidInput, format!("{key:?} holds {problem}"))
        })?;
        Ok(Self { tag: Some(tag), ..Self::new(gpu, bytes, layout) })
    }

    pub(crate) fn persist_all(gpu: &Gpu, mut entries: Vec<(&str, &Self)>) -> Result<()> {
        // Lock the views in the order of their addresses, as a working set does.
        entries.sort_by_key(|(_, stored)| ptr::from_ref(*stored));
        let mut objects = Vec::from_iter(entries.iter().map(|(_, stored)| *stored));
        // The storage refuses an object that is named twice.
        objects.dedup_by_key(|stored| stored.number);
        let views = Vec::from_iter(objects.into_iter().map(Self::lock_views));
        let viewed = || views.iter().filter_map(|it| Some((it.stored, it.known.as_ref()?)));
        // A living view may write at any time, so drop the lower replicas both before and after
        // persisting. Otherwise an outdated replica or file could be taken as current.
        let drop_lower_copies = || {
            viewed().filter(|(it, _)| it.detector.may_be_written()).try_for_each(|(it, _)| {
                it.bytes.write(&it.gpu.work).map(|_guard| it.detector.allow_writes())
            })
        };
        drop_lower_copies()?;
        viewed().try_for_each(|(_, memory)| memory.wait_for_consumers(Access::Read).map(drop))?;
        let tag = |it: &Self| it.tag.clone().unwrap_or_else(|| it.layout.to_tag());
        let entries = entries.iter().map(|&(key, it)| (key, &it.bytes, tag(it)));
        let persisted = gpu.runtime.storage().persist_all_bytes(entries);
        drop_lower_copies().and(persisted)
    }

    pub(crate) fn copy_of(py: Python<'_>, source: &Source, call: &CallStream) -> PyResult<Self> {
        let (storage, len) = (call.gpu.runtime.storage(), source.layout.nbytes);
        let new = |bytes| Self::new(&call.gpu, bytes, source.layout.clone());
        let stored = call.gpu.run(py, || match &source.place {
            Place::Host(from) => storage.insert(from.as_slice()).map(new),
            Place::Device(_) => {
                // Unlike adopting a copy, this evicts before it allocates.
                let bytes = storage.zeros(len)?;
                source.copy_to(bytes.write(call.stream())?.as_slice_mut(), call)?;
                Ok(new(bytes))
            }
        })?;
        source.finish(py, None, call)?;
        Ok(stored)
    }

    /// Call this before acquiring the guard that [`Views::add`] is given.
    pub(crate) fn lock_views(&self) -> Views<'_> {
        let shared = self.views.lock();
        Views { stored: self, known: shared.upgrade(), shared }
    }

    fn reader(&self) -> Result<Buffer> {
        self.lock_views().add(Guard::Read(&self.bytes.read(&self.gpu.work)?))
    }

    fn writer(&self) -> Result<Buffer> {
        self.lock_views().add(Guard::Write(&self.bytes.write(&self.gpu.work)?))
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    pub(crate) fn export<'py>(
        &self,
        py: Python<'py>,
        request: &ExportRequest,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if request.wants_copy { self.read(py) } else { self.write(py) }?.export(py, request)
    }

    /// Copies the object to the host from wherever it is.
    pub(crate) fn download(&self, py: Python<'_>, to: &mut [u8]) -> PyResult<()> {
        let is_done = self.gpu.run(py, || {
            let views = self.views.lock();
            let [device, pinned, host] =
                [Tier::Device, Tier::Pinned, Tier::Host].map(|tier| self.bytes.is_in(tier));
            if device && (!(pinned || host) || self.detector.has_unchecked_writes()) {
                return Ok(false);
            }
            let guard = self.bytes.read_host();
            drop(views);
            match guard {
                // The device may have room where the host tiers have none.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
                guard => copy_in_parallel(&guard?, to).map(|()| true),
            }
        })?;
        if is_done { Ok(()) } else { self.read(py)?.download(py, to) }
    }
}

#[pymethods]
impl Stored {
    /// The fastest tier that has the object; None for zeros that take no room.
    #[getter]
    fn tier(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.gpu.run_without_fencing(py, || Ok(self.bytes.tier().map(|tier| tier.to_string())))
    }

    /// Whether `tier` has a copy of the object.
    fn is_in(&self, py: Python<'_>, tier: &str) -> PyResult<bool> {
        let tier = tier_named(tier)?;
        self.gpu.run_without_fencing(py, || Ok(self.bytes.is_in(tier)))
    }

    /// A read-only view on the device. Copies in lower tiers stay valid, so evicting it is free.
    /// If another library writes to it all the same, the write is kept.
    pub(crate) fn read(&self, py: Python<'_>) -> PyResult<Buffer> {
        self.gpu.run(py, || self.reader())
    }

    /// A writable view on the device.
    pub(crate) fn write(&self, py: Python<'_>) -> PyResult<Buffer> {
        self.gpu.run(py, || self.writer())
    }

    /// Starts to bring the object to the device, and returns at once. This is only a hint.
    fn prefetch(&self, py: Python<'_>) -> PyResult<()> {
        self.gpu.run(py, || self.bytes.prefetch(&self.gpu.work))
    }

    /// Brings the object to the device, and keeps it there while the result lives.
    fn pin(&self, py: Python<'_>) -> PyResult<Pin> {
        self.gpu.run(py, || Ok(Pin(Mutex::new(Some(self.bytes.pin(&self.gpu.work)?)))))
    }

    /// Each tier evicts all its "low" objects before any "normal" one, and "high" ones last.
    fn set_priority(&self, py: Python<'_>, priority: &str) -> PyResult<()> {
        let priority = priority_named(priority)?;
        self.gpu.run_without_fencing(py, || {
            self.bytes.set_priority(priority);
            Ok(())
        })
    }

    /// Says that the object is next needed after about this many uses of others; None for never.
    fn set_next_use(&self, py: Python<'_>, in_uses: Option<Count>) -> PyResult<()> {
        self.gpu.run_without_fencing(py, || {
            self.bytes.set_next_use(in_uses.map_or(u64::MAX, |Count(uses)| uses as u64));
            Ok(())
        })
    }

    /// Evicts the object from the device, or from all tiers above `to`. Raises BusyError if a view
    /// or a pin holds it.
    #[pyo3(signature = (to = None))]
    fn evict(&self, py: Python<'_>, to: Option<&str>) -> PyResult<()> {
        let tier = to.map(tier_named).transpose()?;
        self.gpu.run(py, || {
            let evicted = tier.map_or_else(|| self.bytes.evict(), |tier| self.bytes.evict_to(tier));
            evicted.map_err(|error| match error.kind() {
                ErrorKind::Busy => Error::new(
                    ErrorKind::Busy,
                    "a view or a pin holds the object; release it first",
                ),
                _ => error,
            })
        })
    }

    /// Writes the object, its shape and its type to the cache folder under `key`, atomically and
    /// durably. Call this again to save later changes.
    fn persist(&self, py: Python<'_>, key: &str) -> PyResult<()> {
        self.gpu.run(py, || Self::persist_all(&self.gpu, vec![(key, self)]))
    }
}
