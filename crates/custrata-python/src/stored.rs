//! `custrata.Stored`.
//!
//! Views on the device share one pin and hold no guard, so any number may live at once and none
//! can deadlock with another. The storage does not see their writes. While a write view lives, the
//! object has no copy in a lower tier. While a read view is lent, such copies are not used, and
//! afterwards the [`Watch`] tells the storage whether they still hold.

use std::sync::{Arc, Weak};

use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Access, copy_in_parallel};
use custrata::storage::disk::Meta;
use custrata::storage::{self, Tier};
use custrata::{Error, ErrorKind, Result, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arguments::tier_named;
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
    pub(crate) bytes: storage::Stored<u8>,
    pub(crate) layout: Layout,
    /// What its file said of the elements, which `persist` keeps whatever it was opened as.
    meta: Option<Meta>,
    /// The memory that the living views share.
    views: Mutex<Weak<Memory>>,
    watch: Arc<Watch>,
    borrower: Arc<SoleBorrower>,
}

impl Stored {
    pub(crate) fn new(gpu: &Arc<Gpu>, bytes: storage::Stored<u8>, layout: Layout) -> Self {
        let watch = Watch::new(&bytes, &gpu.hasher);
        let (views, borrower) = Default::default();
        Self { gpu: Caller::new(gpu), bytes, layout, meta: None, views, watch, borrower }
    }

    pub(crate) fn open(gpu: &Arc<Gpu>, key: &str, dtype: Option<Dtype>) -> Result<Option<Self>> {
        let Some((bytes, meta)) = gpu.runtime.storage().open_bytes(key)? else { return Ok(None) };
        let layout = Layout::of_file(&meta, bytes.len(), dtype).map_err(|problem| {
            Error::new(ErrorKind::InvalidInput, format!("{key:?} holds {problem}"))
        })?;
        Ok(Some(Self { meta: Some(meta), ..Self::new(gpu, bytes, layout) }))
    }

    pub(crate) fn copy_of(py: Python<'_>, source: &Source, order: &Order) -> PyResult<Self> {
        let (storage, len) = (order.gpu.runtime.storage(), source.layout.nbytes);
        let new = |bytes| Self::new(&order.gpu, bytes, source.layout.clone());
        let stored = order.gpu.run(py, || match &source.place {
            Place::Host(from) => {
                storage.insert_overwriting(len, |to| copy_in_parallel(from.as_slice(), to)).map(new)
            }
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

    /// A view on the device. `acquire` gives a guard of this object, a unique one for writing.
    pub(crate) fn view<G: View<Element = u8>>(
        &self,
        access: Access,
        acquire: impl FnOnce() -> Result<G>,
    ) -> Result<Buffer> {
        let (mut views, may_write) = (self.views.lock(), access == Access::Write);
        // Taken first, so that it is of the same copy as the guard.
        let known = views.upgrade();
        let guard = acquire()?;
        if may_write {
            self.watch.allow_writes();
        } else if known.is_none() {
            self.watch.forget_views();
        }
        let pin = || -> Result<_> {
            let (pin, watch) = (self.bytes.pin_held(&self.gpu.work)?, self.watch.clone());
            let keeper = Keeper::Storage { pin, watch, borrower: self.borrower.clone() };
            Ok(Memory::new(&self.gpu, guard.as_slice(), keeper))
        };
        let memory = known.map_or_else(pin, Ok)?;
        *views = Arc::downgrade(&memory);
        Ok(Buffer::new(memory, self.layout.clone(), !may_write))
    }

    pub(crate) fn reader(&self) -> Result<Buffer> {
        self.view(Access::Read, || self.bytes.read(&self.gpu.work))
    }

    pub(crate) fn writer(&self) -> Result<Buffer> {
        self.view(Access::Write, || self.bytes.write(&self.gpu.work))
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

    /// Takes it off the device, or out of all tiers above `to`. A view there makes it a BusyError.
    #[pyo3(signature = (to = None))]
    fn evict(&self, py: Python<'_>, to: Option<&str>) -> PyResult<()> {
        let tier = to.map(tier_named).transpose()?;
        self.gpu.run(py, || {
            let evicted = tier.map_or_else(|| self.bytes.evict(), |tier| self.bytes.evict_to(tier));
            evicted.map_err(|error| match error.kind() {
                ErrorKind::Busy => {
                    Error::new(ErrorKind::Busy, "a view holds the object; drop it first")
                }
                _ => error,
            })
        })
    }

    /// Writes it to the cache folder under `key`, atomically and durably, with its shape and type.
    /// Call it again to save later changes.
    fn persist(&self, py: Python<'_>, key: &str) -> PyResult<()> {
        self.gpu.run(py, || {
            let views = self.views.lock();
            let meta = self.meta.clone().unwrap_or_else(|| self.layout.to_meta());
            let persist = || self.bytes.persist_as(key, meta);
            let Some(memory) = views.upgrade() else { return persist() };
            // So that neither a lower copy nor the file stands in for what a view may write.
            let drop_lower_copies = || -> Result<()> {
                if self.watch.may_be_written() {
                    let _guard = self.bytes.write(&self.gpu.work)?;
                    self.watch.allow_writes();
                }
                Ok(())
            };
            drop_lower_copies()?;
            memory.catch_up(Access::Read)?;
            let persisted = persist();
            drop_lower_copies().and(persisted)
        })
    }
}
