//! Contexts, and each thread's stack of them.

pub(crate) mod green;
mod lifetime;
mod peer;
mod settings;

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_ulonglong;
use std::sync::atomic::{AtomicU64, Ordering};

use custrata_sys::{CUcontext, CUdevice, CUresult, CUstreamCaptureMode};

use self::settings::Settings;
use crate::ViolationKind;
use crate::entry::Out;
use crate::handles::{RawHandle, opaque};
use crate::state::{Call, State, Status, require};

#[derive(Debug, Default)]
pub(crate) struct Context {
    /// 0 while a primary context is inactive; new at each activation.
    pub(crate) id: u64,
    pub(crate) device: usize,
    pub(crate) fault: Option<CUresult>,
    /// The queue of the legacy default stream.
    pub(crate) default_queue: u64,
    /// The queue of each thread's own default stream, by thread id.
    pub(crate) thread_queues: HashMap<u64, u64>,
    /// The ids of the contexts whose plain memory its kernels may touch.
    pub(crate) peers: Vec<u64>,
    /// For a context from `cuCtxFromGreenCtx`, the primary context that does its work.
    green_of: Option<RawHandle>,
    flags: u32,
    settings: Settings,
}

impl Context {
    pub(crate) fn inactive(device: usize) -> Self {
        Self { device, ..Self::default() }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.id != 0
    }
}

#[derive(Debug, Default)]
pub(crate) struct Thread {
    pub(crate) contexts: Vec<RawHandle>,
    /// 0 is global, the default.
    pub(crate) capture_mode: u32,
}

/// A number for the calling thread. Unlike `ThreadId`, it can be had in a thread-local's
/// destructor.
pub(crate) fn thread_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(LAST.fetch_add(1, Ordering::Relaxed) + 1);
    }
    ID.get()
}

impl State {
    pub(crate) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_id()).or_default()
    }

    pub(crate) fn context_by_id(&self, id: u64) -> Option<&Context> {
        self.contexts.iter().map(|(_, context)| context).find(|context| context.id == id)
    }

    /// Fails with the context's fault, if it has one.
    pub(crate) fn check_fault(&self, id: u64) -> Status {
        let context = self.context_by_id(id).ok_or(CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED)?;
        context.fault.map_or(Ok(()), Err)
    }

    pub(crate) fn fault_context(&mut self, id: u64, status: CUresult) {
        let handle = self.contexts.iter().find(|(_, context)| context.id == id).map(|(h, _)| h);
        if let Some(context) = handle.and_then(|handle| self.contexts.get_mut(handle)) {
            context.fault.get_or_insert(status);
            self.devices[context.device].fault.get_or_insert(status);
        }
    }

    pub(crate) fn fault_every_context(&mut self, status: CUresult) {
        let active = self.contexts.iter().filter(|(_, context)| context.is_active());
        for id in active.map(|(_, context)| context.id).collect::<Vec<_>>() {
            self.fault_context(id, status);
        }
    }
}

impl Call<'_> {
    /// The thread's current context, which must be alive and free of faults.
    pub(crate) fn current(&mut self) -> Status<&mut Context> {
        let Some(&handle) = self.thread().contexts.last() else {
            let status = CUresult::CUDA_ERROR_INVALID_CONTEXT;
            return Err(self.refuse(ViolationKind::WrongContext, "has no current context", status));
        };
        self.active_context(handle)
    }

    /// The context that does a handle's work, which must be alive and free of faults.
    fn active_context(&mut self, handle: RawHandle) -> Status<&mut Context> {
        let handle = self.contexts.get(handle).and_then(|c| c.green_of).unwrap_or(handle);
        let context = self.contexts.get_mut(handle).filter(|context| context.is_active());
        let context = context.ok_or(CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED)?;
        context.fault.map_or(Ok(context), Err)
    }

    /// The id and the device of an active context.
    pub(crate) fn named_context(&mut self, context: CUcontext) -> Status<(u64, usize)> {
        let handle = self.known_context(context)?;
        self.active_context(handle).map(|context| (context.id, context.device))
    }

    /// Requires the context with this id to be current.
    pub(crate) fn require_current(&mut self, id: u64, what: &str) -> Status {
        if self.current()?.id == id {
            return Ok(());
        }
        let why = format!("was given {what} of another context than the current one");
        Err(self.refuse(ViolationKind::WrongContext, &why, CUresult::CUDA_ERROR_INVALID_HANDLE))
    }

    /// Blocks until all work of a context is done.
    pub(crate) fn drain_context(&mut self, id: u64) -> Status {
        let end = self.schedule.end_of_context(id);
        self.wait_for(&end);
        self.check_fault(id)
    }

    fn known_context(&mut self, context: CUcontext) -> Status<RawHandle> {
        if self.contexts.get(context.addr()).is_none() {
            self.stale("a context");
            return Err(CUresult::CUDA_ERROR_INVALID_CONTEXT);
        }
        Ok(context.addr())
    }

    /// As [`Call::known_context`], for a context about to become current.
    fn context_to_enter(&mut self, context: CUcontext) -> Status<RawHandle> {
        let handle = self.known_context(context)?;
        let elsewhere = |(id, thread): (&u64, &Thread)| {
            *id != thread_id() && thread.contexts.last() == Some(&handle)
        };
        if self.contexts.get(handle).is_some_and(|context| context.green_of.is_some())
            && self.threads.iter().any(elsewhere)
        {
            let message = "a green context was made current on two threads at once";
            self.report(ViolationKind::WrongContext, message.to_owned());
        }
        Ok(handle)
    }

    pub(crate) fn cuCtxGetCurrent(&mut self, out: Out<CUcontext>) -> Status {
        out.set(opaque(self.thread().contexts.last().copied().unwrap_or(0)))
    }

    pub(crate) fn cuCtxSetCurrent(&mut self, context: CUcontext) -> Status {
        let handle = (!context.is_null()).then(|| self.context_to_enter(context)).transpose()?;
        let stack = &mut self.thread().contexts;
        stack.pop();
        stack.extend(handle);
        Ok(())
    }

    pub(crate) fn cuCtxPushCurrent(&mut self, context: CUcontext) -> Status {
        require(!context.is_null())?;
        let handle = self.context_to_enter(context)?;
        self.thread().contexts.push(handle);
        Ok(())
    }

    pub(crate) fn cuCtxPopCurrent(&mut self, out: Out<CUcontext>) -> Status {
        let handle = self.thread().contexts.pop().ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)?;
        out.set_if_wanted(opaque(handle));
        Ok(())
    }

    pub(crate) fn cuCtxGetDevice(&mut self, device: Out<CUdevice>) -> Status {
        let handle = self.thread().contexts.last().copied();
        let context = handle.and_then(|handle| self.contexts.get(handle));
        device.set(context.ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)?.device as CUdevice)
    }

    pub(crate) fn cuCtxGetId(&mut self, context: CUcontext, id: Out<c_ulonglong>) -> Status {
        let handle = if context.is_null() {
            self.current()?;
            self.thread().contexts.last().copied().unwrap_or(0)
        } else {
            self.known_context(context)?
        };
        let active = self.contexts.get(handle).filter(|context| context.is_active());
        let found = self.green.id_of(handle).or(active.map(|context| context.id));
        id.set(found.ok_or(CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED)?)
    }

    pub(crate) fn cuCtxSynchronize(&mut self) -> Status {
        let id = self.current()?.id;
        self.drain_context(id)
    }

    pub(crate) unsafe fn cuThreadExchangeStreamCaptureMode(
        &mut self,
        mode: *mut CUstreamCaptureMode,
    ) -> Status {
        // SAFETY: the caller gives null or a live value.
        let mode = unsafe { mode.as_mut() }.filter(|mode| mode.0 <= 2);
        let mode = mode.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        std::mem::swap(&mut mode.0, &mut self.thread().capture_mode);
        Ok(())
    }
}
