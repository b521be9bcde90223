//! Telling PyTorch's profiler, memory history and out-of-memory observers what the allocator does.

use std::ffi::c_int;
use std::sync::Arc;

use custrata::plumbing::sync::Mutex;
use custrata::{Error, ErrorKind};
use pyo3::prelude::*;

use super::device::DeviceAllocator;
use super::history::History;
use super::streams::StreamHandle;
use crate::gil::with_gil;

unsafe extern "C" {
    safe fn custrata_shim_is_profiling() -> bool;
    /// An address of 0 reports a refusal.
    safe fn custrata_shim_profile(at: u64, change: i64, used: usize, reserved: usize, on: c_int);
}

/// These methods may take the GIL, so the caller must hold no lock.
#[derive(Default)]
pub(super) struct Observers {
    pub(super) history: History,
    pub(super) of_refusals: Mutex<Vec<Arc<Py<PyAny>>>>,
}

/// Reports a change to the profiler. The device's statistics still include the `freed` bytes.
fn profile(device: &DeviceAllocator, address: u64, change: i64, freed: usize) {
    if custrata_shim_is_profiling() {
        let (used, reserved) = (device.used_bytes(), device.pool().reserved_bytes());
        let ordinal = device.ordinal() as c_int;
        custrata_shim_profile(address, change, used.saturating_sub(freed), reserved, ordinal);
    }
}

/// A size as PyTorch's messages give it, since scripts parse those.
fn as_torch_size(bytes: usize) -> String {
    let unit = [("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|(_, s)| bytes > 1 << s);
    unit.map_or_else(
        || format!("{bytes} bytes"),
        |(name, shift)| format!("{:.2} {name}", bytes as f64 / f64::from(1 << shift)),
    )
}

impl Observers {
    #[inline]
    fn any(&self) -> bool {
        self.history.is_on() || custrata_shim_is_profiling()
    }

    #[inline]
    pub(super) fn allocated(&self, device: &DeviceAllocator, address: u64) {
        if self.any()
            && let Some(block) = device.block_at(address)
        {
            profile(device, address, block.bytes as i64, 0);
            self.history.allocated(device, &block);
        }
    }

    #[inline]
    pub(super) fn freeing(&self, device: &DeviceAllocator, address: u64) {
        if self.any()
            && let Some(block) = device.block_at(address)
        {
            profile(device, address, -(block.bytes as i64), block.bytes);
            self.history.freeing(device, &block);
        }
    }

    /// Reports a failed allocation. A lack of memory gets the opening of PyTorch's own message.
    #[cold]
    pub(super) fn failed(
        &self,
        device: &DeviceAllocator,
        bytes: usize,
        on: StreamHandle,
        error: Error,
    ) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let info = device.context().memory_info();
        let (free, total) = info.map_or((0, 0), |info| (info.free_bytes, info.total_bytes));
        let (ordinal, allowed) = (device.ordinal(), device.pool().limit().unwrap_or(total));
        profile(device, 0, i64::try_from(bytes).unwrap_or(i64::MAX), 0);
        self.history.refused(device, bytes, on.number(), free);
        let observers = self.of_refusals.lock().clone();
        for observer in observers {
            with_gil(|py| {
                if let Err(raised) = observer.call1(py, (ordinal, bytes, allowed, free)) {
                    raised.write_unraisable(py, Some(observer.bind(py)));
                }
            });
        }
        let [bytes, total, free] = [bytes, total, free].map(as_torch_size);
        let message = format!(
            "CUDA out of memory. Tried to allocate {bytes}. GPU {ordinal} has a total capacity of \
             {total} of which {free} is free. custrata: {error}"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }
}
