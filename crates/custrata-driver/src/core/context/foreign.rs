//! Borrowing other libraries' contexts.

use custrata_sys::CUcontext;

use super::ContextOrigin;
use super::current::Entered;
use crate::base::thread_role::forbid_in_host_function;
use crate::{Context, Device, Driver, Error, ErrorKind, Result};

impl Device {
    /// The context with this handle, if we have a handle to it or it is the primary context.
    pub(super) fn find_context(&self, raw: CUcontext) -> Result<Option<Context>> {
        let is_it = |context: &Context| context.as_raw() == raw;
        let known = self.contexts().known.lock().find(is_it);
        if known.is_some() || !self.primary_state()?.active {
            return Ok(known);
        }
        Ok(Some(self.primary_context()?).filter(is_it))
    }
}

impl Context {
    /// Works in another library's context, and never destroys it. The handle of a primary context,
    /// or of one of ours, gives that very context, which is then kept alive as usual.
    ///
    /// # Safety
    /// `raw` is null or a context of `driver`, and not a green one. A context that another library
    /// created stays alive until everything made from the result has been dropped and
    /// [`Device::wait_for_cleanup`] has returned.
    pub unsafe fn borrow_raw(driver: &Driver, raw: CUcontext) -> Result<Self> {
        forbid_in_host_function()?;
        if raw.is_null() {
            let message = "a null context cannot be borrowed; use `Device::primary_context`";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let entered = Entered::new(driver, raw)?;
        let device = Device::of_current_context(driver)?;
        drop(entered);
        Ok(device.find_context(raw)?.unwrap_or_else(|| {
            // Another thread may have borrowed it meanwhile.
            let mut known = device.contexts().known.lock();
            let found = known.find(|context| context.as_raw() == raw);
            found.unwrap_or_else(|| known.add(&device, raw, ContextOrigin::Borrowed))
        }))
    }
}
