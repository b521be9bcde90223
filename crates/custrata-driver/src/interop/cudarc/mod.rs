//! Shares contexts, streams and memory with `cudarc` 0.19.
//!
//! A [`SharedStream`] is one stream with a handle in each crate. It [lends](SharedStream::lend)
//! our buffers to cuBLAS and cudarc's other wrappers, and [borrows](SharedStream::borrow) cudarc's
//! slices for our copies and launches. cudarc's `DriverError` converts into [`Error`].

mod borrow;
mod lend;
mod slice;
mod stream;

use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError};

pub use self::lend::{Lent, LentMut, Loan};
pub use self::slice::LentSlice;
pub use self::stream::SharedStream;
use crate::base::thread_role::forbid_in_host_function;
use crate::{Context, Driver, Error, ErrorKind, Result};

/// cudarc panics if it finds no driver. These are the names that an installed one has.
const LIBRARIES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        super::failure("a call of cudarc's", error.0 as u32)
    }
}

/// Our handle to a context of cudarc's, which it keeps alive. Like cudarc's own calls, this leaves
/// the context current.
///
/// # Errors
/// [`ErrorKind::ContextMismatch`] if cudarc runs on another driver than `driver`.
pub fn import_context(driver: &Driver, theirs: &Arc<CudaContext>) -> Result<Context> {
    require_driver(driver, theirs)?;
    // SAFETY: that was just checked.
    unsafe { borrow_context(driver, theirs) }
}

/// # Safety
/// cudarc runs on `driver`.
unsafe fn borrow_context(driver: &Driver, theirs: &Arc<CudaContext>) -> Result<Context> {
    // SAFETY: by the caller's promise, and as `owner` keeps it until our last resource is gone.
    let context = unsafe { Context::borrow_raw(driver, theirs.cu_ctx().cast()) }?;
    if !context.is_primary() {
        context.0.owner.get_or_init(|| Box::new(theirs.clone()));
    }
    Ok(context)
}

/// A handle of cudarc's to a primary context, which it keeps alive.
///
/// # Errors
/// [`ErrorKind::Unsupported`] for any other context, which cudarc would destroy.
/// [`ErrorKind::NoDriver`] or [`ErrorKind::ContextMismatch`] if cudarc finds no driver, or another.
pub fn export_context(context: &Context) -> Result<Arc<CudaContext>> {
    if !context.is_primary() {
        let message = "cudarc cannot borrow a context that is not primary; let cudarc create it, \
                       and use `import_context`";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    // SAFETY: whoever set up the machine vouches for the libraries on the loader's path.
    let find = |name: &&str| unsafe { libloading::Library::new(name) }.ok();
    // A driver is never unloaded.
    let Some(()) = LIBRARIES.iter().find_map(find).map(std::mem::forget) else {
        let message = "cudarc needs libcuda.so.1 on the library path; install NVIDIA's driver, or \
                       put the simulator's library there under that name";
        return Err(Error::new(ErrorKind::NoDriver, message));
    };
    forbid_in_host_function()?;
    let theirs = CudaContext::new(context.device().ordinal())?;
    require_context(context, &theirs).map(|()| theirs)
}

/// Only one driver can see the context that another library makes current.
fn require_driver(driver: &Driver, theirs: &CudaContext) -> Result<()> {
    forbid_in_host_function()?;
    theirs.bind_to_thread()?;
    if Context::current_raw(driver)? == Some(theirs.cu_ctx().cast()) {
        return Ok(());
    }
    let message = format!(
        "cudarc runs on another driver than {}; give both crates the same libcuda",
        driver.origin()
    );
    Err(Error::new(ErrorKind::ContextMismatch, message))
}

fn require_context(ours: &Context, theirs: &CudaContext) -> Result<()> {
    require_driver(ours.driver(), theirs)?;
    if ours.as_raw() == theirs.cu_ctx().cast() {
        return Ok(());
    }
    let message = format!(
        "cudarc's context {:p} is not {ours:?}; get one from the other with `import_context` or \
         `export_context`",
        theirs.cu_ctx()
    );
    Err(Error::new(ErrorKind::ContextMismatch, message))
}

/// An object of cudarc's that our background thread drops. cudarc makes its context current for
/// good, which must not outlast the drop there.
struct DropInContext<T>(Context, Option<T>);

impl<T> Drop for DropInContext<T> {
    fn drop(&mut self) {
        let _current = self.0.make_current();
        self.1 = None;
    }
}
