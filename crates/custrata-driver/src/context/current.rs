//! The calling thread's current context and capture mode.
//!
//! Contexts are pushed and popped, never saved and set again: a saved handle could be destroyed
//! by the time that it is restored.

use std::marker::PhantomData;
use std::ptr;

use custrata_sys::{CUcontext, CUstreamCaptureMode, CallError};

use super::persist;
use crate::cleanup::in_host_function;
use crate::{Context, Driver, Error, ErrorKind, Result};

/// Keeps a context current on this thread; dropping it restores the one before.
///
/// Our own calls need none. It is for raw driver calls and other libraries. Drop guards in the
/// reverse order of their making.
#[derive(Debug)]
#[must_use = "the context is current only while the guard lives"]
pub struct CurrentContext<'a> {
    _entered: Entered<'a>,
}

impl Context {
    /// Makes this context current on the calling thread.
    pub fn make_current(&self) -> Result<CurrentContext<'_>> {
        forbid_in_host_function()?;
        let pushed = Entered::push(self.driver(), self.as_raw());
        Ok(CurrentContext { _entered: pushed.map_err(|error| self.failure(error))? })
    }
}

#[derive(Debug)]
pub(crate) struct Entered<'a> {
    /// `None` if the context was current already.
    pushed_on: Option<&'a Driver>,
    _this_thread: PhantomData<*const ()>,
}

impl<'a> Entered<'a> {
    /// `context` must be alive.
    #[inline]
    pub(crate) fn new(driver: &'a Driver, context: CUcontext) -> Result<Self, CallError> {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { driver.cuCtxGetCurrent(&raw mut current) }?;
        if current == context {
            return Ok(Self { pushed_on: None, _this_thread: PhantomData });
        }
        Self::push(driver, context)
    }

    fn push(driver: &'a Driver, context: CUcontext) -> Result<Self, CallError> {
        // SAFETY: every caller holds the context alive.
        unsafe { driver.cuCtxPushCurrent(context) }?;
        Ok(Self { pushed_on: Some(driver), _this_thread: PhantomData })
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(driver) = self.pushed_on else { return };
        // SAFETY: the output is optional.
        let pop = || unsafe { driver.cuCtxPopCurrent(ptr::null_mut()) };
        if pop().is_err() {
            persist(|| Ok(pop()?));
        }
    }
}

#[inline]
pub(crate) fn forbid_in_host_function() -> Result<()> {
    if in_host_function() {
        let message = "a host function may not call CUDA; send the work to another thread";
        return Err(Error::new(ErrorKind::NotAllowed, message));
    }
    Ok(())
}

/// Runs `calls` in relaxed capture mode.
pub(crate) fn relaxed<R>(
    driver: &Driver,
    calls: impl FnOnce() -> Result<R, CallError>,
) -> Result<R, CallError> {
    let exchange = |mut mode| {
        // SAFETY: the pointer is to a live local.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&raw mut mode) }.map(|()| mode)
    };
    let before = exchange(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let outcome = calls();
    if exchange(before).is_err() {
        persist(|| Ok(exchange(before).map(drop)?));
    }
    outcome
}
