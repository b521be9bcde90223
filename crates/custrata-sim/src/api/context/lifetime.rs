//! How primary and created contexts begin and end.

use std::ffi::{c_int, c_uint};

use custrata_sys::{CUcomputemode, CUcontext, CUdevice, CUdevice_attribute, CUresult};

use super::Context;
use super::settings::checked_flags;
use crate::ViolationKind;
use crate::entry::Out;
use crate::handles::{RawHandle, opaque};
use crate::state::{Call, Status, require};

impl Call<'_> {
    /// The ordinal of a device whose compute mode allows contexts.
    fn usable_ordinal(&self, device: CUdevice) -> Status<usize> {
        let ordinal = self.ordinal(device)?;
        let mode =
            self.devices[ordinal].attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
        let prohibited = mode == CUcomputemode::CU_COMPUTEMODE_PROHIBITED.0 as usize;
        if prohibited { Err(CUresult::CUDA_ERROR_UNKNOWN) } else { Ok(ordinal) }
    }

    fn primary(&mut self, device: CUdevice) -> Status<&mut Context> {
        let handle = self.devices[self.ordinal(device)?].primary;
        self.contexts.get_mut(handle).ok_or(CUresult::CUDA_ERROR_INVALID_DEVICE)
    }

    fn end_context(&mut self, handle: RawHandle) {
        for resource in self.deactivate(handle) {
            self.report(ViolationKind::Leak, format!("{resource} outlived its context"));
        }
    }

    /// Frees a context's handle for reuse, unless it is still on some thread's stack, where a new
    /// context with the same handle would become current by accident.
    pub(super) fn retire_context(&mut self, handle: RawHandle) {
        self.thread().contexts.pop_if(|top| *top == handle);
        if !self.threads.values().any(|thread| thread.contexts.contains(&handle)) {
            self.contexts.remove(handle);
        } else if let Some(context) = self.contexts.get_mut(handle) {
            context.green_of = None;
        }
    }

    fn activate(&mut self, handle: RawHandle) {
        let id = self.next_id();
        let default_queue = self.open_queue(id);
        if let Some(context) = self.contexts.get_mut(handle) {
            let (device, flags) = (context.device, context.flags);
            *context = Context { id, device, default_queue, flags, ..Context::default() };
        }
    }

    /// Ends a context, and describes the resources that the program should have destroyed first.
    fn deactivate(&mut self, handle: RawHandle) -> Vec<String> {
        let Some(id) = self.contexts.get(handle).map(|context| context.id) else { return vec![] };
        // After a fault the program cannot destroy resources, so they do not count as leaks.
        let faulted = self.drain_context(id).is_err();
        let destroyed = self.destroy_resources(id);
        self.schedule.queues_of(id).into_iter().for_each(|queue| self.schedule.close(queue));
        if let Some(context) = self.contexts.get_mut(handle) {
            context.id = 0;
        }
        if faulted { Vec::new() } else { destroyed }
    }

    pub(crate) fn cuDevicePrimaryCtxRetain(
        &mut self,
        out: Out<CUcontext>,
        device: CUdevice,
    ) -> Status {
        let ordinal = self.usable_ordinal(device)?;
        out.set(opaque(self.devices[ordinal].primary))?;
        self.retain_primary(ordinal)
    }

    pub(super) fn retain_primary(&mut self, ordinal: usize) -> Status {
        let handle = self.devices[ordinal].primary;
        if !self.contexts.get(handle).is_some_and(Context::is_active) {
            self.devices[ordinal].fault.map_or(Ok(()), Err)?;
            self.activate(handle);
        }
        self.devices[ordinal].retains += 1;
        Ok(())
    }

    pub(crate) fn cuDevicePrimaryCtxRelease(&mut self, device: CUdevice) -> Status {
        let ordinal = self.ordinal(device)?;
        let handle = self.devices[ordinal].primary;
        if self.devices[ordinal].retains == 1 {
            // Waiting releases the lock, so the count is read again afterwards.
            let id = self.contexts.get(handle).map_or(0, |context| context.id);
            _ = self.drain_context(id);
        }
        let retains = self.devices[ordinal].retains.checked_sub(1);
        self.devices[ordinal].retains = retains.ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)?;
        if retains == Some(0) {
            self.end_context(handle);
        }
        Ok(())
    }

    pub(crate) fn cuDevicePrimaryCtxReset(&mut self, device: CUdevice) -> Status {
        // A reset is meant to destroy what is left, so that is no leak. The retain count stays.
        self.deactivate(self.devices[self.ordinal(device)?].primary);
        Ok(())
    }

    pub(crate) fn cuDevicePrimaryCtxSetFlags(&mut self, device: CUdevice, flags: c_uint) -> Status {
        self.primary(device)?.flags = checked_flags(flags)?;
        Ok(())
    }

    pub(crate) fn cuDevicePrimaryCtxGetState(
        &mut self,
        device: CUdevice,
        flags: Out<c_uint>,
        active: Out<c_int>,
    ) -> Status {
        let primary = self.primary(device)?;
        flags.set(primary.flags)?;
        active.set(primary.is_active().into())
    }

    pub(crate) fn cuCtxCreate(
        &mut self,
        out: Out<CUcontext>,
        flags: c_uint,
        device: CUdevice,
    ) -> Status {
        let (device, flags) = (self.usable_ordinal(device)?, checked_flags(flags)?);
        self.devices[device].fault.map_or(Ok(()), Err)?;
        out.set(opaque(0))?;
        let handle = self.contexts.insert(Context { flags, ..Context::inactive(device) });
        self.activate(handle);
        self.thread().contexts.push(handle);
        out.set(opaque(handle))
    }

    pub(crate) fn cuCtxDestroy(&mut self, context: CUcontext) -> Status {
        require(!context.is_null())?;
        let handle = self.known_context(context)?;
        if self.devices.iter().any(|device| device.primary == handle)
            || !self.contexts.get(handle).is_some_and(Context::is_active)
        {
            let (why, status) =
                ("was given no created context", CUresult::CUDA_ERROR_INVALID_CONTEXT);
            return Err(self.refuse(ViolationKind::WrongContext, why, status));
        }
        self.end_context(handle);
        self.retire_context(handle);
        Ok(())
    }
}
