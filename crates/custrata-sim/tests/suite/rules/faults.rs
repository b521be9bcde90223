//! What is left of a context after a kernel has faulted.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use super::graphs::{executable, filling_graph};
use super::virtual_memory::{READ_WRITE, on_device, physical, reserved};
use super::*;

ask_both_drivers! {
    fn nearly_every_call_reports_a_kernel_faulting(t) {
        let (stream, other, event, buffer) = (t.stream(), t.stream(), t.event(0), t.zeros(8));
        let (pinned, pages, module) = (t.pinned(8), t.pages(1), t.module());
        let (base, handle, graph) = (reserved(t, 2), physical(t, 1), filling_graph(t, buffer, 1).0);
        let (executable, trap) = (executable(t, graph), t.function(module, c"trap"));
        let kind = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        rules!(t; cuMemHostRegister(pages, PAGE, 0); cuMemMap(base, GRANULE, 0, handle, 0););
        t.check("the launch", t.launch(trap, stream, &[]), SUCCESS);
        rules! { t;
            cuStreamSynchronize(stream) => LAUNCH_FAILED;
            cuCtxSynchronize() => LAUNCH_FAILED;
            cuStreamQuery(other) => LAUNCH_FAILED;
            cuEventQuery(event) => LAUNCH_FAILED;
            cuEventRecord(event, other) => LAUNCH_FAILED;
            cuMemsetD8Async(buffer, 0, 8, other) => LAUNCH_FAILED;
            cuMemGetInfo(&mut 0, &mut 0) => LAUNCH_FAILED;
            cuMemAlloc(&mut 0, 8) => LAUNCH_FAILED;
            cuMemHostAlloc(&mut null_mut(), 8, 0) => LAUNCH_FAILED;
            cuStreamCreate(&mut null_mut(), 0) => LAUNCH_FAILED;
            cuEventCreate(&mut null_mut(), 0) => LAUNCH_FAILED;

            cuDeviceGetCount(&mut 0);
            cuCtxGetCurrent(&mut null_mut());
            cuCtxSetCurrent(t.primary);
            cuCtxPushCurrent(t.primary);
            cuCtxPopCurrent(null_mut());
            cuCtxGetDevice(&mut 0);
            cuCtxGetId(t.primary, &mut 0);
            cuThreadExchangeStreamCaptureMode(&mut CUstreamCaptureMode_enum(0));
            cuPointerGetAttribute(std::ptr::from_mut(&mut 0_u64).cast(), kind, buffer);
            cuMemAddressReserve(&mut 0, GRANULE, 0, 0, 0);
            cuMemCreate(&mut 0, GRANULE, &on_device(), 0);
            cuMemMap(base + GRANULE as u64, GRANULE, 0, handle, 0);
            cuMemSetAccess(base, GRANULE, &READ_WRITE, 1);
            cuMemUnmap(base, GRANULE);
            cuMemRelease(handle);
            cuGraphDestroy(graph);
            cuGraphExecDestroy(executable);

            cuMemFree(buffer) => LAUNCH_FAILED;
            cuMemFreeHost(pinned) => LAUNCH_FAILED;
            cuMemHostUnregister(pages) => LAUNCH_FAILED;
            cuModuleUnload(module) => LAUNCH_FAILED;
            cuEventDestroy(event) => LAUNCH_FAILED;
            cuStreamDestroy(other) => LAUNCH_FAILED;
            cuDevicePrimaryCtxRetain(&mut null_mut(), 0);
            cuCtxCreate(&mut null_mut(), 0, 0) => LAUNCH_FAILED;
        }
    }

    fn a_host_function_is_not_called_after_a_kernel_faulting(t) {
        static CALLED: AtomicBool = AtomicBool::new(false);
        unsafe extern "C" fn note(_: *mut c_void) {
            CALLED.store(true, Ordering::SeqCst);
        }
        let (stream, base, handle) = (t.stream(), reserved(t, 1), physical(t, 1));
        let increase = t.function(t.module(), c"increase");
        rules!(t; cuMemMap(base, GRANULE, 0, handle, 0););
        let stall = t.stall(stream);
        t.check("a launch without access", t.launch(increase, stream, &[base, 1, 1]), SUCCESS);
        rules!(t; cuLaunchHostFunc(stream, Some(note), null_mut()););
        drop(stall);
        rules!(t; cuStreamSynchronize(stream) => ILLEGAL_ADDRESS;);
        t.check("the host function ran", CALLED.load(Ordering::SeqCst), false);
        rules! { t;
            cuDevicePrimaryCtxRelease(0);
            cuDevicePrimaryCtxRetain(&mut null_mut(), 0) => ILLEGAL_ADDRESS;
            cuMemAlloc(&mut 0, 8) => CONTEXT_IS_DESTROYED;
        }
    }
}
