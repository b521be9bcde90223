//! `custrata.Stored`.
//!
//! Views on the device share one pin and hold no guard, so any number may live at once and none
//! can deadlock with another. The storage does not see their writes. While a write view lives, the
//! object has no copy in a lower tier. While a read view is lent, such copies are not used, and
//! afterwards the [`Watch`] tells the storage whether they still hold.

use std::ptr;
use std::sync::{Arc, Weak};

use custrata::plumbing::sync::{Mutex, MutexGuard};
use custrata::plumbing::{Access, copy_in_parallel, fresh_id};
use custrata::storage::{self, DeviceGuard, DeviceGuardMut, ElementType, PinGuard, Tier, TypeTag};
use custrata::{Error, ErrorKind, Result, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::arguments::{Count, priority_named, tier_named};
use crate::borrower::SoleBorrower;
use crate::buffer::Buffer;
use crate::dlpack::Request;
use crate::gpu::{Caller, Gpu};
use crate::layout::{Dtype, Layout};
use crate::memory::{Keeper, Memory};
use crate::source::{Place, Source};
use crate::stream::Order;
use crate::watch::Watch;

/// An array that lives in whichever tier has room: device, pinned, host or disk.
///
/// `read()`, `write()` and DLPack bring it to the device, and keep it there until the last view
/// goes. Exporting the object itself, by DLPack or `cupy.asarray`, exports `write()`.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Stored {
    gpu: Caller,
    /// Rises with the time of its making.
    pub(crate) number: u64,
    pub(crate) bytes: storage::Stored<u8>,
    pub(crate) layout: Layout,
    /// What its file said of the elements, which `persist` keeps whatever it was opened as.
    tag: Option<TypeTag>,
    /// The memory that the living views share.
    views: Mutex<Weak<Memory>>,
    watch: Arc<Watch>,
    borrower: Arc<SoleBorrower>,
}

/// An object's views, locked.
pub(crate) struct Views<'a> {
    stored: &'a Stored,
    shared: MutexGuard<'a, Weak<Memory>>,
    /// Taken before the guard, so that it is of the same replica.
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
        let Stored { gpu, layout, watch, borrower, .. } = self.stored;
        let is_read_only = matches!(guard, Guard::Read(_));
        if !is_read_only {
            watch.allow_writes();
        } else if self.known.is_none() {
            watch.forget_views();
        }
        let pin = || -> Result<_> {
            let (whole, pin) = match guard {
                Guard::Read(guard) => (guard.as_slice(), guard.pin()?),
                Guard::Write(guard) => (guard.as_slice(), guard.pin()?),
            };
            let watch = watch.clone();
            Ok(Memory::new(gpu, whole, Keeper::Storage { pin, watch, borrower: borrower.clone() }))
        };
        let memory = self.known.take().map_or_else(pin, Ok)?;
        *self.shared = Arc::downgrade(&memory);
        Ok(Buffer::new(memory, layout.clone(), is_read_only))
    }
}

/// Keeps a stored object on the device until `release()`, the end of a `with`, or its own end.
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
        let watch = Watch::new(&bytes, &gpu.hasher);
        let (views, borrower) = Default::default();
        Self {
            gpu: Caller::new(gpu),
            number: fresh_id(),
            bytes,
            layout,
            tag: None,
            views,
            watch,
            borrower,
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
        // The order in which a set locks its members' views, too.
        entries.sort_by_key(|(_, stored)| ptr::from_ref(*stored));
        let mut objects = Vec::from_iter(entries.iter().map(|(_, stored)| *stored));
        // The storage refuses an object that is named twice.
        objects.dedup_by_key(|stored| stored.number);
        let views = Vec::from_iter(objects.into_iter().map(Self::lock_views));
        let viewed = || views.iter().filter_map(|it| Some((it.stored, it.known.as_ref()?)));
        // So that neither a lower copy nor the file stands in for what a view may write.
        let drop_lower_copies = || {
            viewed().filter(|(it, _)| it.watch.may_be_written()).try_for_each(|(it, _)| {
                it.bytes.write(&it.gpu.work).map(|_guard| it.watch.allow_writes())
            })
        };
        drop_lower_copies()?;
        viewed().try_for_each(|(_, memory)| memory.catch_up(Access::Read).map(drop))?;
        let tag = |it: &Self| it.tag.clone().unwrap_or_else(|| it.layout.to_tag());
        let entries = entries.iter().map(|&(key, it)| (key, &it.bytes, tag(it)));
        let persisted = gpu.runtime.storage().persist_all_bytes(entries);
        drop_lower_copies().and(persisted)
    }

    pub(crate) fn copy_of(py: Python<'_>, source: &Source, order: &Order) -> PyResult<Self> {
        let (storage, len) = (order.gpu.runtime.storage(), source.layout.nbytes);
        let new = |bytes| Self::new(&order.gpu, bytes, source.layout.clone());
        let stored = order.gpu.run(py, || match &source.place {
            Place::Host(from) => storage.insert(from.as_slice()).map(new),
            Place::Device(_) => {
                // Unlike adopting a copy, this evicts before it allocates.
                let bytes = storage.zeros(len)?;
                source.copy_to(bytes.write(order.stream())?.as_slice_mut(), order)?;
                Ok(new(bytes))
            }
        })?;
        source.finish(py, None, order)?;
        Ok(stored)
    }

    /// Call it before acquiring the guard that [`Views::add`] is given.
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
        request: &Request,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if request.wants_copy { self.read(py) } else { self.write(py) }?.export(py, request)
    }

    /// Copies it to the host from wherever it is.
    pub(crate) fn download(&self, py: Python<'_>, to: &mut [u8]) -> PyResult<()> {
        let is_done = self.gpu.run(py, || {
            let views = self.views.lock();
            let [device, pinned, host] =
                [Tier::Device, Tier::Pinned, Tier::Host].map(|tier| self.bytes.is_in(tier));
            if device && (!(pinned || host) || self.watch.is_in_doubt()) {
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
    /// The fastest tier that has it; None for zeros that take no room.
    #[getter]
    fn tier(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.gpu.peek(py, || Ok(self.bytes.tier().map(|tier| tier.to_string())))
    }

    /// Whether `tier` has a copy of it.
    fn is_in(&self, py: Python<'_>, tier: &str) -> PyResult<bool> {
        let tier = tier_named(tier)?;
        self.gpu.peek(py, || Ok(self.bytes.is_in(tier)))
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

    /// Starts to bring it to the device, and returns at once. It is only advice.
    fn prefetch(&self, py: Python<'_>) -> PyResult<()> {
        self.gpu.run(py, || self.bytes.prefetch(&self.gpu.work))
    }

    /// Brings it to the device, and keeps it there while the result lives.
    fn pin(&self, py: Python<'_>) -> PyResult<Pin> {
        self.gpu.run(py, || Ok(Pin(Mutex::new(Some(self.bytes.pin(&self.gpu.work)?)))))
    }

    /// Each tier evicts all its "low" objects before any "normal" one, and "high" ones last.
    fn set_priority(&self, py: Python<'_>, priority: &str) -> PyResult<()> {
        let priority = priority_named(priority)?;
        self.gpu.peek(py, || {
            self.bytes.set_priority(priority);
            Ok(())
        })
    }

    /// Says that it is next needed after about this many uses of other objects; None for never.
    fn set_next_use(&self, py: Python<'_>, in_uses: Option<Count>) -> PyResult<()> {
        self.gpu.peek(py, || {
            self.bytes.set_next_use(in_uses.map_or(u64::MAX, |Count(uses)| uses as u64));
            Ok(())
        })
    }

    /// Takes it off the device, or out of all tiers above `to`. A view there makes it a BusyError.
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

    /// Writes it to the cache folder under `key`, atomically and durably, with its shape and type.
    /// Call it again to save later changes.
    fn persist(&self, py: Python<'_>, key: &str) -> PyResult<()> {
        self.gpu.run(py, || Self::persist_all(&self.gpu, vec![(key, self)]))
    }
}
