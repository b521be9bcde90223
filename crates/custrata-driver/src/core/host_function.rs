//! Closures that run in stream order on the driver's thread.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use crate::base::handle::fresh_id;
use crate::base::panics::contain_panic;
use crate::base::sync::Mutex;
use crate::base::thread_role::IN_HOST_FUNCTION;
use crate::{Result, Stream};

type Closure = Box<dyn FnOnce() + Send>;

/// The closures that have not run yet. The driver gets only their keys: after a fault it may or may
/// not call back, so a pointer given to it could never be freed.
static WAITING: Mutex<BTreeMap<u64, Closure>> = Mutex::new(BTreeMap::new());

fn claim(key: u64) -> Option<Closure> {
    WAITING.lock().remove(&key)
}

extern "C" fn run(key: *mut c_void) {
    if let Some(closure) = claim(key.addr() as u64) {
        IN_HOST_FUNCTION.set(true);
        contain_panic(closure);
        IN_HOST_FUNCTION.set(false);
    }
}

impl Stream {
    /// Runs `function` on a driver thread after the work so far. Later work waits for it.
    ///
    /// The function may drop handles, but calls that need the driver fail with
    /// [`NotAllowed`](crate::ErrorKind::NotAllowed). A panic is logged and goes no further;
    /// [`then`](Self::then) returns one as an error. After a device fault the function is dropped
    /// without being called.
    pub fn host_function(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        self.forbid_in_capture("a host function", "queue it after each replay")?;
        // Record an event first, so that waiters for earlier work do not also wait for `function`.
        self.timeline().last_point().record_event()?;
        let key = fresh_id();
        WAITING.lock().insert(key, Box::new(function));
        // SAFETY: the stream is alive, and `run` takes any key.
        let queued = self.submit(&[], |driver, stream| unsafe {
            driver.cuLaunchHostFunc(stream, Some(run), ptr::without_provenance_mut(key as usize))
        });
        queued.inspect_err(|_| drop(claim(key)))?;

        let (device, end) = (self.context().device().clone(), self.timeline().last_point());
        // A failure here is left to the poller, which records the event itself.
        _ = end.record_event();
        self.context().device().cleanup().when_done(end.into(), move |outcome| {
            if outcome.is_err_and(|error| error.ends_all_work()) {
                device.cleanup().spawn(move || drop(claim(key)));
            }
        });
        Ok(())
    }
}
