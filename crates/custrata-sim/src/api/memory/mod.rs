//! Allocating and freeing. Plain device memory is here, and each other kind has a module.

mod host;
mod interprocess;
mod managed;
mod pointer;
mod pool;
mod virtual_memory;

use std::ffi::c_uint;
use std::sync::Arc;

use custrata_sys::{CUdevice_attribute, CUdeviceptr, CUresult};

pub(crate) use self::interprocess::Import;
pub(crate) use self::managed::{Attachment, Hints};
pub(crate) use self::pool::Pool;
use crate::ViolationKind;
use crate::entry::Out;
use crate::memory::RegionKind;
use crate::state::{Call, Status, require};

const ALIGNMENT: usize = 512;

impl Call<'_> {
    /// `CUDA_ERROR_NOT_SUPPORTED`, unless the device has the attribute.
    pub(crate) fn require_feature(&self, device: usize, feature: CUdevice_attribute) -> Status {
        match self.devices[device].attribute(feature) {
            0 => Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
            _ => Ok(()),
        }
    }

    pub(crate) fn cuMemGetInfo(&mut self, free: Out<usize>, total: Out<usize>) -> Status {
        let ordinal = self.current()?.device;
        free.set_if_wanted(self.devices[ordinal].free_memory());
        total.set_if_wanted(self.devices[ordinal].total_memory);
        Ok(())
    }

    pub(crate) fn cuMemAlloc(&mut self, out: Out<CUdeviceptr>, len: usize) -> Status {
        let (context, device) = self.current().map(|context| (context.id, context.device))?;
        require(len > 0)?;
        let physical = Arc::new(self.device_memory(device, len)?);
        let base = self.memory.take_addresses(len, ALIGNMENT)?;
        out.set(base)?;
        self.add_region(base, RegionKind::Plain, physical, Some(context));
        Ok(())
    }

    pub(crate) fn cuMemAllocPitch(
        &mut self,
        out: Out<CUdeviceptr>,
        pitch_out: Out<usize>,
        width: usize,
        height: usize,
        element: c_uint,
    ) -> Status {
        require(matches!(element, 4 | 8 | 16))?;
        let too_large = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        let pitch = width.checked_next_multiple_of(ALIGNMENT).ok_or(too_large)?;
        pitch_out.set(pitch)?;
        self.cuMemAlloc(out, pitch.checked_mul(height).ok_or(too_large)?)
    }

    /// Frees the region at `base`, if it is of the right kind. Like the real driver, this waits
    /// for the context's work, but for no other context's.
    pub(crate) fn free_region(
        &mut self,
        base: u64,
        is_kind: fn(RegionKind) -> bool,
    ) -> Status<bool> {
        let context = self.current()?.id;
        self.drain_context(context)?;
        let found = self.memory.regions.get(&base).is_some_and(|region| is_kind(region.kind));
        if found {
            self.remove_region(base);
        }
        Ok(found)
    }

    /// Removes a region, and reports work on it that the host does not know to be done.
    pub(crate) fn remove_region(&mut self, base: u64) {
        let region = self.memory.remove(base);
        let in_use = region.and_then(|region| region.unobserved());
        // A faulted context's work is dead, though no wait for it can succeed.
        let queues = &self.schedule.queues;
        let alive = |queue| queues.get(&queue).is_some_and(|l| self.check_fault(l.context).is_ok());
        if let Some(info) = in_use.filter(|info| alive(info.queue)) {
            let message = format!(
                "{} frees {base:#x} with no proof that {} on stream {} is done",
                self.name, info.label, info.queue
            );
            self.report(ViolationKind::UseAfterFree, message);
        }
    }

    fn free_or_refuse(&mut self, base: u64, is_kind: fn(RegionKind) -> bool) -> Status {
        if base == 0 || self.free_region(base, is_kind)? {
            return Ok(());
        }
        let why = format!("was given {base:#x}, which is not such an allocation");
        Err(self.refuse(ViolationKind::StaleHandle, &why, CUresult::CUDA_ERROR_INVALID_VALUE))
    }

    pub(crate) fn cuMemFree(&mut self, base: CUdeviceptr) -> Status {
        self.current()?;
        if self.free_pooled(base) {
            return Ok(());
        }
        self.check_not_imported(base);
        self.free_or_refuse(base, |kind| {
            matches!(kind, RegionKind::Plain | RegionKind::Managed { .. })
        })
    }
}
