//! Devices and contexts.

use super::differences::{IN_ANOTHER_CONTEXT, WITH_NO_CONTEXT};
use super::*;

fn current(t: &Harness) -> CUcontext {
    let mut context = null_mut();
    rules!(t; cuCtxGetCurrent(&mut context););
    context
}

fn created(t: &Harness) -> CUcontext {
    let mut context = null_mut();
    rules!(t; cuCtxCreate(&mut context, 0, 0););
    context
}

fn is_active(t: &Harness) -> bool {
    let mut active = -1;
    rules!(t; cuDevicePrimaryCtxGetState(0, &mut 0, &mut active););
    active != 0
}

ask_both_drivers! {
    fn device_queries_check_their_arguments(t) {
        let (mut count, mut device, mut text, mut name) = (0, -1, [1; 32], null());
        let warp = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE;
        rules! { t;
            cuInit(1) => INVALID_VALUE;
            cuGetErrorName(CUresult(12345), &mut name) => INVALID_VALUE;
            cuDeviceGetCount(null_mut()) => INVALID_VALUE;
            cuDeviceGetCount(&mut count);
            cuDeviceGet(&mut device, -1) => INVALID_DEVICE;
            cuDeviceGet(&mut device, count) => INVALID_DEVICE;
            cuDeviceTotalMem(&mut 0, count) => INVALID_DEVICE;
            cuDeviceGetAttribute(&mut 0, warp, count) => INVALID_DEVICE;
            cuDeviceGetAttribute(&mut 0, CUdevice_attribute(0), 0) => INVALID_VALUE;
            cuDeviceGetAttribute(&mut 0, CUdevice_attribute(9999), 0) => INVALID_VALUE;
            cuDeviceGetName(text.as_mut_ptr(), 4, 0);
        }
        t.check("a cut name's end", text[3..5] == [0, 1], true);
        rules! { t;
            cuDeviceGetPCIBusId(text.as_mut_ptr(), 32, 0);
            cuDeviceGetByPCIBusId(&mut device, text.as_ptr());
            cuDeviceGetByPCIBusId(&mut 0, c"00ff:ff:1f.0".as_ptr()) => INVALID_DEVICE;
            cuDeviceGetByPCIBusId(&mut 0, c"nonsense".as_ptr()) => INVALID_VALUE;
            cuDevicePrimaryCtxRetain(&mut null_mut(), count) => INVALID_DEVICE;
            cuCtxCreate(&mut null_mut(), 0, count) => INVALID_DEVICE;
        }
        t.check("the device at its own address", device, 0);
    }

    fn a_device_is_not_its_own_peer(t) {
        let (mut can, other) = (1, created(t));
        let access = CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED;
        rules! { t;
            cuDeviceCanAccessPeer(&mut can, 0, 0);
            cuDeviceCanAccessPeer(&mut 0, 0, 99) => INVALID_DEVICE;
            cuDeviceGetP2PAttribute(&mut 0, access, 0, 0) => INVALID_DEVICE;
            cuCtxEnablePeerAccess(other, 0) => PEER_ACCESS_UNSUPPORTED;
            cuCtxEnablePeerAccess(t.primary, 0) => PEER_ACCESS_UNSUPPORTED;
            cuCtxEnablePeerAccess(t.primary, 1) => INVALID_VALUE;
            cuCtxDisablePeerAccess(t.primary) => PEER_ACCESS_NOT_ENABLED;
        }
        t.check("access to itself", can, 0);
    }

    fn each_thread_has_a_stack_of_contexts(t) {
        let (other, mut popped) = (created(t), null_mut());
        t.check("creating pushes", current(t) == other, true);
        t.elsewhere(|| rules! { t;
            cuDevicePrimaryCtxRetain(&mut null_mut(), 0);
            cuCtxPopCurrent(&mut popped) => INVALID_CONTEXT;
            cuCtxSetCurrent(null_mut());
            cuCtxPushCurrent(null_mut()) => INVALID_VALUE;
            cuCtxPushCurrent(other);
            cuCtxPushCurrent(other);
            cuCtxSetCurrent(t.primary);
            cuCtxSetCurrent(null_mut());
            cuCtxPopCurrent(&mut popped);
            cuCtxPopCurrent(null_mut()) => INVALID_CONTEXT;
        });
        t.check("setting replaces the top, and null pops", popped == other, true);
        rules!(t; cuCtxDestroy(other););
        t.check("destroying pops", current(t) == t.primary, true);
        rules! { t;
            cuCtxDestroy(null_mut()) => INVALID_VALUE;
            cuCtxDestroy(t.primary) => INVALID_CONTEXT;
        }
    }

    fn a_destroyed_context_stays_on_other_threads_stacks(t) {
        let other = created(t);
        t.elsewhere(|| rules!(t; cuCtxDestroy(other);));
        t.check("it is still current", current(t) == other, true);
        rules! { t;
            cuCtxSynchronize() => CONTEXT_IS_DESTROYED;
            cuMemAlloc(&mut 0, 1) => CONTEXT_IS_DESTROYED;
            cuCtxGetDevice(&mut 0);
            cuCtxSetCurrent(null_mut());
            cuCtxSynchronize();
        }
    }

    fn some_calls_need_a_current_context(t) {
        let (stream, event, buffer, pinned) = (t.stream(), t.event(0), t.zeros(8), t.pinned(8));
        let (spare, module, mut graph) = (t.zeros(8), t.module(), null_mut());
        let kernel = t.function(module, c"empty");
        let kind = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        t.elsewhere(|| {
            rules! { t;
                cuCtxSynchronize() => INVALID_CONTEXT;
                cuCtxGetDevice(&mut 0) => INVALID_CONTEXT;
                cuCtxGetId(null_mut(), &mut 0) => INVALID_CONTEXT;
                cuMemGetInfo(&mut 0, &mut 0) => INVALID_CONTEXT;
                cuMemAlloc(&mut 0, 8) => INVALID_CONTEXT;
                cuMemAllocManaged(&mut 0, 8, 1) => INVALID_CONTEXT;
                cuMemHostAlloc(&mut null_mut(), 8, 0) => INVALID_CONTEXT;
                cuMemHostRegister(t.pages(1), PAGE, 0) => INVALID_CONTEXT;
                cuStreamCreate(&mut null_mut(), 0) => INVALID_CONTEXT;
                cuEventCreate(&mut null_mut(), 0) => INVALID_CONTEXT;
                cuStreamQuery(null_mut()) => INVALID_CONTEXT;
                cuMemsetD8(buffer, 0, 8) => INVALID_CONTEXT;

                cuCtxGetId(t.primary, &mut 0);
                cuMemAddressReserve(&mut 0, GRANULE, 0, 0, 0);
                cuPointerGetAttribute(std::ptr::from_mut(&mut 0_u64).cast(), kind, buffer);
                cuGraphCreate(&mut graph, 0);
                cuGraphDestroy(graph);
                cuEventQuery(event);
                cuStreamWaitEvent(stream, event, 0);

                cuEventRecord(event, stream) => WITH_NO_CONTEXT;
                cuMemsetD8Async(buffer, 0, 8, stream) => WITH_NO_CONTEXT;
                cuMemcpyDtoHAsync(pinned, buffer, 8, stream) => WITH_NO_CONTEXT;
            }
            t.check("a launch", t.launch(kernel, stream, &[0; 3]), WITH_NO_CONTEXT);
            rules! { t;
                cuStreamSynchronize(stream);
                cuEventSynchronize(event);
                cuMemFree(spare) => WITH_NO_CONTEXT;
                cuMemFreeHost(pinned) => WITH_NO_CONTEXT;
                cuModuleUnload(module) => WITH_NO_CONTEXT;
                cuEventDestroy(event);
                cuStreamDestroy(stream);
            }
        });
    }

    fn handles_belong_to_their_context(t) {
        let (stream, event, buffer) = (t.stream(), t.event(0), t.zeros(8));
        let kernel = t.function(t.module(), c"empty");
        let other = created(t);
        let (own_stream, own_event, own_buffer) = (t.stream(), t.event(0), t.zeros(8));
        let mut owner = null_mut();
        rules! { t;
            cuEventRecord(event, own_stream) => INVALID_HANDLE;
            cuEventRecord(own_event, stream) => INVALID_HANDLE;
            cuCtxRecordEvent(other, event) => INVALID_HANDLE;
            cuEventRecord(event, stream) => IN_ANOTHER_CONTEXT;
            cuMemsetD8Async(buffer, 0, 8, stream) => IN_ANOTHER_CONTEXT;
            cuStreamSynchronize(stream);
            cuStreamWaitEvent(own_stream, event, 0);
            cuMemcpyDtoDAsync(own_buffer, buffer, 8, own_stream);
            cuMemcpyPeerAsync(own_buffer, other, buffer, t.primary, 8, own_stream);
            cuStreamSynchronize(own_stream);
            cuStreamGetCtx(stream, &mut owner);
        }
        t.check("a stream's context", owner == t.primary, true);
        t.check("another context's kernel", t.launch(kernel, own_stream, &[0; 3]), INVALID_HANDLE);
        t.check("a launch", t.launch(kernel, stream, &[0; 3]), IN_ANOTHER_CONTEXT);
        rules!(t; cuMemFree(buffer););
    }

    fn the_primary_context_is_counted_and_keeps_its_handle(t) {
        let (mut again, mut ids) = (null_mut(), [0; 2]);
        rules! { t;
            cuCtxGetId(t.primary, &mut ids[0]);
            cuDevicePrimaryCtxRetain(&mut again, 0);
            cuDevicePrimaryCtxRelease(0);
            cuCtxSynchronize();
            cuDevicePrimaryCtxRelease(0);
            cuCtxSynchronize() => CONTEXT_IS_DESTROYED;
            cuDevicePrimaryCtxRelease(0) => INVALID_CONTEXT;
        }
        t.check("releasing does not pop", current(t) == t.primary, true);
        t.check("active after the last release", is_active(t), false);
        rules! { t;
            cuDevicePrimaryCtxRetain(&mut again, 0);
            cuCtxGetId(t.primary, &mut ids[1]);
        }
        t.check("the same handle with a new id", again == t.primary && ids[0] != ids[1], true);

        let buffer = t.zeros(8);
        rules!(t; cuDevicePrimaryCtxReset(0););
        t.check("active after a reset", is_active(t), false);
        rules! { t;
            cuMemAlloc(&mut 0, 8) => CONTEXT_IS_DESTROYED;
            cuDevicePrimaryCtxRetain(&mut again, 0);
            cuMemGetAddressRange(&mut 0, &mut 0, buffer) => NOT_FOUND;
            cuDevicePrimaryCtxRelease(0);
            cuDevicePrimaryCtxRelease(0);
            cuDevicePrimaryCtxRelease(0) => INVALID_CONTEXT;
        }
    }

    fn flags_and_limits_are_checked(t) {
        let (mut flags, mut version, mut banks) = (0, 0, CUsharedconfig(0));
        rules! { t;
            cuDevicePrimaryCtxSetFlags(0, 3) => INVALID_VALUE;
            cuDevicePrimaryCtxSetFlags(0, 1 << 20) => INVALID_VALUE;
            cuDevicePrimaryCtxSetFlags(0, 4);
            cuCtxGetFlags(&mut flags);
            cuCtxSetFlags(3) => INVALID_VALUE;
            cuCtxCreate(&mut null_mut(), 1 << 20, 0) => INVALID_VALUE;
            cuCtxGetApiVersion(t.primary, &mut version);
            cuCtxSetCacheConfig(CUfunc_cache(9)) => INVALID_VALUE;
            cuCtxSetSharedMemConfig(CUsharedconfig(9)) => INVALID_VALUE;
            cuCtxSetSharedMemConfig(CUsharedconfig(2));
            cuCtxGetSharedMemConfig(&mut banks);
            cuCtxGetLimit(&mut 0, CUlimit(99)) => INVALID_VALUE;
            cuCtxGetLimit(&mut 0, CUlimit::CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH) => UNSUPPORTED_LIMIT;
            cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, 1 << 20) => INVALID_VALUE;
            cuCtxSetLimit(CUlimit::CU_LIMIT_MAX_L2_FETCH_GRANULARITY, 256) => INVALID_VALUE;
        }
        t.check("the way of waiting", flags & 7, 4);
        t.check("the API version", version, 3020);
        t.check("the banks", banks.0, 1);
        for (limit, default) in [(0, 1024), (2, 8 << 20), (4, 2048), (5, 64)] {
            let mut value = 0;
            rules!(t; cuCtxGetLimit(&mut value, CUlimit(limit)););
            t.check(&format!("limit {limit}"), value, default);
        }
    }
}
