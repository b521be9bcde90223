//! Host functions. A queue that holds any gets a thread, which runs the work before each host
//! function and then calls the function.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use custrata_sys::{CUhostFn, CUresult, CUstream};
use parking_lot::MutexGuard;

use crate::entry::IN_HOST_FUNCTION;
use crate::schedule::Work;
use crate::state::{Call, Status};

/// Gives the program time to get ahead, so that work before a host function also runs late.
const HEAD_START: Duration = Duration::from_millis(1);

impl Call<'_> {
    pub(crate) unsafe fn cuLaunchHostFunc(
        &mut self,
        stream: CUstream,
        function: CUhostFn,
        data: *mut c_void,
    ) -> Status {
        let stream = self.current_stream(stream)?;
        let function = function.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        let data = data.expose_provenance();
        // SAFETY: the caller asked for exactly this call, on another thread.
        let call = move || unsafe { function(ptr::with_exposed_provenance_mut(data)) };
        self.submit(stream, Work::Host(Arc::new(call))).map(drop)
    }

    pub(crate) fn start_host_thread(&mut self, id: u64) -> Status {
        let shared = self.shared.clone();
        let Some(queue) = self.schedule.queues.get_mut(&id).filter(|queue| !queue.has_host_thread)
        else {
            return Ok(());
        };
        let spawned = thread::Builder::new().name("custrata-sim".to_owned()).spawn(move || {
            thread::sleep(HEAD_START);
            let mut call = Call::new(&shared, "a host function");
            while call.run_next_host_function(id).is_some() {}
        });
        queue.has_host_thread = spawned.is_ok();
        if spawned.is_err() {
            let context = queue.context;
            queue
                .operations
                .iter_mut()
                .for_each(|operation| operation.work = Work::device(|_| Ok(())));
            self.fault_context(context, CUresult::CUDA_ERROR_LAUNCH_FAILED);
            return Err(CUresult::CUDA_ERROR_LAUNCH_FAILED);
        }
        Ok(())
    }

    fn run_next_host_function(&mut self, id: u64) -> Option<()> {
        let queue = self.schedule.queues.get_mut(&id)?;
        let next = queue.operations.iter().find_map(|operation| match &operation.work {
            Work::Host(function) => Some((function.clone(), operation.prerequisites())),
            Work::Device(_) => None,
        });
        queue.has_host_thread = next.is_some();
        let ((function, before), context) = (next?, queue.context);
        self.wait_for(&before);
        // After a fault the real driver never calls a host function either.
        if self.check_fault(context).is_ok() {
            MutexGuard::unlocked(&mut self.state, || {
                IN_HOST_FUNCTION.set(true);
                function();
                IN_HOST_FUNCTION.set(false);
            });
        }
        self.retire_head(id);
        self.shared.progress.notify_all();
        Some(())
    }
}
