//! The context that all libraries in a process share.

use std::ptr;

use super::ContextOrigin;
use crate::base::sync::Ordering;
use crate::base::thread_role::forbid_in_host_function;
use crate::{Context, ContextFlags, Device, Error, ErrorKind, Result};

/// The state of a device's primary context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrimaryState {
    /// Whether anything in the process has set it up.
    pub active: bool,
    /// The flags that it has, or will have.
    pub flags: ContextFlags,
    /// The retains that custrata holds: one for all live handles together, which is released in the
    /// background. The driver does not report other libraries' retains.
    pub own_retains: usize,
}

impl Device {
    /// The context that the whole process shares, other libraries included. All our handles to
    /// it together hold one retain, which is released after the last resource is freed.
    pub fn primary_context(&self) -> Result<Context> {
        let contexts = self.contexts();
        let mut known = contexts.known.lock();
        if let Some(context) = known.find(Context::is_primary) {
            return Ok(context);
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe {
            driver.cuDevicePrimaryCtxRetain(&raw mut raw, self.as_raw())
        })?;
        contexts.primary_retains.fetch_add(1, Ordering::SeqCst);
        Ok(known.add(self, raw, ContextOrigin::Primary))
    }

    /// Queries the primary context's state without initialising it.
    pub fn primary_state(&self) -> Result<PrimaryState> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both pointers are to live locals.
        self.call(|driver| unsafe {
            driver.cuDevicePrimaryCtxGetState(self.as_raw(), &raw mut flags, &raw mut active)
        })?;
        Ok(PrimaryState {
            active: active != 0,
            flags: ContextFlags::from_driver(flags),
            own_retains: self.contexts().primary_retains.load(Ordering::SeqCst),
        })
    }

    /// Replaces all flags of the primary context, those that other libraries set included.
    pub fn set_primary_flags(&self, flags: ContextFlags) -> Result<()> {
        let flags = flags.checked_bits()?;
        // SAFETY: it takes no pointers.
        self.call(|driver| unsafe { driver.cuDevicePrimaryCtxSetFlags(self.as_raw(), flags) })
    }

    /// Destroys everything in the primary context. It first waits until what was dropped is freed.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] while any handle of ours to the context, or to anything in it, lives.
    ///
    /// # Safety
    /// No other library in the process uses anything that it has in the context again.
    pub unsafe fn reset_primary_context(&self) -> Result<()> {
        forbid_in_host_function()?;
        self.wait_for_cleanup();
        // Held throughout, so that no thread retains the context meanwhile.
        let _known = self.contexts().known.lock();
        if self.contexts().primary_retains.load(Ordering::SeqCst) > 0 {
            let message = format!(
                "the primary context of {self:?} is in use; drop its handles, streams, buffers, \
                 modules and pools before a reset"
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        // SAFETY: we have nothing in the context, and the caller vouches for the others.
        self.call(|driver| unsafe { driver.cuDevicePrimaryCtxReset(self.as_raw()) })
    }
}

impl Context {
    /// Whether this is its device's primary context.
    pub fn is_primary(&self) -> bool {
        self.0.origin == ContextOrigin::Primary
    }
}
