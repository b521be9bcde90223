//! Plain device memory and pinned host memory.

mod virtual_memory;

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use custrata_sys::{CUdeviceptr, CUresult};

use crate::ViolationKind;
use crate::entry::Out;
use crate::memory::{Kind, Physical};
use crate::state::{Call, Status, require};

const ALIGNMENT: usize = 512;

impl Call<'_> {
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
        self.add_region(base, Kind::Plain, physical, Some(context));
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
    pub(crate) fn free_region(&mut self, base: u64, is_kind: fn(Kind) -> bool) -> Status<bool> {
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
        let in_use = region.and_then(|region| region.physical.shadow.lock().unobserved());
        // A faulted context's work is dead, though no wait for it can succeed.
        let lanes = &self.schedule.lanes;
        let alive = |lane| lanes.get(&lane).is_some_and(|l| self.check_fault(l.context).is_ok());
        if let Some(stamp) = in_use.filter(|stamp| alive(stamp.lane)) {
            let message = format!(
                "{} frees {base:#x} with no proof that {} on stream {} is done",
                self.name, stamp.label, stamp.lane
            );
            self.report(ViolationKind::UseAfterFree, message);
        }
    }

    fn free_or_refuse(&mut self, base: u64, is_kind: fn(Kind) -> bool) -> Status {
        if base == 0 || self.free_region(base, is_kind)? {
            return Ok(());
        }
        let why = format!("was given {base:#x}, which is not such an allocation");
        Err(self.refuse(ViolationKind::StaleHandle, &why, CUresult::CUDA_ERROR_INVALID_VALUE))
    }

    pub(crate) fn cuMemFree(&mut self, base: CUdeviceptr) -> Status {
        self.free_or_refuse(base, |kind| kind == Kind::Plain)
    }

    pub(crate) fn cuMemHostAlloc(
        &mut self,
        out: Out<*mut c_void>,
        len: usize,
        flags: c_uint,
    ) -> Status {
        let context = self.current()?.id;
        require(flags < 8)?;
        if len == 0 {
            return out.set(ptr::null_mut());
        }
        let physical = Arc::new(Physical::on_host(len)?);
        out.set(ptr::with_exposed_provenance_mut(physical.host_address))?;
        self.add_region(
            physical.host_address as u64,
            Kind::Pinned { flags },
            physical,
            Some(context),
        );
        Ok(())
    }

    pub(crate) fn cuMemFreeHost(&mut self, start: *mut c_void) -> Status {
        self.free_or_refuse(start.addr() as u64, |kind| matches!(kind, Kind::Pinned { .. }))
    }

    pub(crate) unsafe fn cuMemHostRegister(
        &mut self,
        start: *mut c_void,
        len: usize,
        flags: c_uint,
    ) -> Status {
        let context = self.current()?.id;
        require(!start.is_null() && len > 0 && flags < 16)?;
        let base = start.expose_provenance();
        if self.memory.overlapping(base as u64, len).next().is_some() {
            return Err(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        }
        let physical = Arc::new(Physical::borrowed(base, len));
        self.add_region(base as u64, Kind::Registered { flags }, physical, Some(context));
        Ok(())
    }

    pub(crate) fn cuMemHostUnregister(&mut self, start: *mut c_void) -> Status {
        let is_registered = |kind| matches!(kind, Kind::Registered { .. });
        let found = self.free_region(start.addr() as u64, is_registered)?;
        if found { Ok(()) } else { Err(CUresult::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED) }
    }

    pub(crate) fn cuMemHostGetDevicePointer(
        &mut self,
        out: Out<CUdeviceptr>,
        pointer: *mut c_void,
        flags: c_uint,
    ) -> Status {
        self.current()?;
        let region = self.memory.region_at(pointer.addr() as u64);
        require(flags == 0 && region.is_some_and(|region| region.physical.device.is_none()))?;
        out.set(pointer.addr() as u64)
    }
}
