//! The calling thread's current context and capture mode.
//!
//! Contexts are pushed and popped, never saved and set again: a saved handle could be destroyed
//! by the time that it is restored.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ptr;

use custrata_sys::{CUcontext, CUstreamCaptureMode, CallError};

use crate::base::handle::fresh_id;
use crate::base::retry::retry;
use crate::base::thread_role::forbid_in_host_function;
use crate::{Context, Device, Driver, Error, ErrorKind, Result};

thread_local! {
    /// The contexts that guards have pushed, oldest first. Each context is alive while it is
    /// listed.
    static PUSHED: RefCell<Vec<PushedContext>> = const { RefCell::new(Vec::new()) };
}

struct PushedContext {
    guard: u64,
    driver: Driver,
    context: CUcontext,
}

/// Keeps a context current on this thread; dropping it restores the one before.
///
/// Our own calls need no guard. Guards are for raw driver calls and other libraries. Guards may be
/// dropped in any order: the current context is that of the latest one that lives.
#[derive(Debug)]
#[must_use = "the context is current only while the guard lives"]
pub struct CurrentContext<'a> {
    _entered: Entered<'a>,
    /// Owned, so that a forgotten guard cannot leave a destroyed context on the thread.
    context: Context,
    id: u64,
}

impl Drop for CurrentContext<'_> {
    /// Brings this guard's context to the top of the thread's stack, for `_entered` to pop.
    fn drop(&mut self) {
        let driver = self.context.driver();
        let later = PUSHED.try_with(|guarded| {
            let mut guarded = guarded.borrow_mut();
            let place = guarded.iter().rposition(|it| it.guard == self.id)?;
            guarded.remove(place);
            let later = guarded[place..].iter().filter(|it| it.driver == *driver);
            Some(later.map(|it| it.context).collect::<Vec<_>>())
        });
        let Some(later) = later.ok().flatten().filter(|later| !later.is_empty()) else { return };
        (0..=later.len()).for_each(|_| drop(Entered::pushed_by(driver)));
        for context in later.into_iter().chain([self.context.as_raw()]) {
            // SAFETY: each context's guard keeps it alive.
            retry(|| Ok(unsafe { driver.cuCtxPushCurrent(context) }?));
        }
    }
}

impl Context {
    /// Makes this context current on the calling thread.
    pub fn make_current(&self) -> Result<CurrentContext<'_>> {
        forbid_in_host_function()?;
        let (driver, context, id) = (self.driver(), self.as_raw(), fresh_id());
        let _entered = Entered::push(driver, context).map_err(|error| self.failure(error))?;
        let guarded = PushedContext { guard: id, driver: driver.clone(), context };
        _ = PUSHED.try_with(|all| all.borrow_mut().push(guarded));
        Ok(CurrentContext { _entered, context: self.clone(), id })
    }

    /// As [`Context::enter`], around a user's code, which may make or drop guards.
    pub(crate) fn enter_for_user(&self) -> Result<Option<CurrentContext<'_>>> {
        let is_current = Self::current_raw(self.driver())? == Some(self.as_raw());
        (!is_current).then(|| self.make_current()).transpose()
    }

    /// The driver's handle of the calling thread's current context, whoever made it.
    pub fn current_raw(driver: &Driver) -> Result<Option<CUcontext>> {
        forbid_in_host_function()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { driver.cuCtxGetCurrent(&raw mut raw) }?;
        Ok((!raw.is_null()).then_some(raw))
    }

    /// The calling thread's current context.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`] if another library created it, as nothing would keep it alive. Give
    /// [`Context::current_raw`] to [`Context::borrow_raw`] then. A primary context is always found.
    pub fn current(driver: &Driver) -> Result<Option<Self>> {
        let Some((raw, device)) = Self::current_raw(driver)?.zip(Device::current(driver)?) else {
            return Ok(None);
        };
        device.find_context(raw)?.map(Some).ok_or_else(|| {
            let message = "the current context is another library's; use `Context::borrow_raw`";
            Error::new(ErrorKind::NotFound, message)
        })
    }
}

impl Device {
    /// The device of the calling thread's current context.
    pub fn current(driver: &Driver) -> Result<Option<Self>> {
        Context::current_raw(driver)?.map(|_| Self::of_current_context(driver)).transpose()
    }

    pub(super) fn of_current_context(driver: &Driver) -> Result<Self> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { driver.cuCtxGetDevice(&raw mut raw) }?;
        Self::new(driver, raw as usize)
    }
}

/// Keeps a context current for the length of our own driver calls.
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
        Ok(Self::pushed_by(driver))
    }

    /// A guard that pops the context that a driver call has just pushed.
    pub(super) fn pushed_by(driver: &'a Driver) -> Self {
        Self { pushed_on: Some(driver), _this_thread: PhantomData }
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(driver) = self.pushed_on else { return };
        // SAFETY: the output is optional.
        let pop = || unsafe { driver.cuCtxPopCurrent(ptr::null_mut()) };
        if pop().is_err() {
            retry(|| Ok(pop()?));
        }
    }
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
        retry(|| Ok(exchange(before).map(drop)?));
    }
    outcome
}
