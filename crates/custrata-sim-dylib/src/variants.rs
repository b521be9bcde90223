//! The older and newer prototypes of the table's functions, from CUDA 10.2 to 13.0.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{self, null_mut};

use custrata_sys::*;

use crate::library::{Failure, INVALID, Outcome, require};
use crate::lookup::Export;

pub(crate) static EXPORTS: &[Export] = adapters! { |cu|
    cuDeviceGetUuid 9020 [cuDeviceGetUuid] (out: *mut CUuuid, device: CUdevice) {
        cu.cuDeviceGetUuid(out, device)?
    }

    cuDevicePrimaryCtxRelease 7000 [cuDevicePrimaryCtxRelease] (device: CUdevice) {
        cu.cuDevicePrimaryCtxRelease(device)?
    }
    cuDevicePrimaryCtxReset 7000 [cuDevicePrimaryCtxReset] (device: CUdevice) {
        cu.cuDevicePrimaryCtxReset(device)?
    }
    cuDevicePrimaryCtxSetFlags 7000 [cuDevicePrimaryCtxSetFlags] (device: CUdevice, flags: c_uint) {
        let mut active = 0;
        cu.cuDevicePrimaryCtxGetState(device, &mut 0, &mut active)?;
        if active != 0 {
            return Err(Failure(CUresult::CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE));
        }
        cu.cuDevicePrimaryCtxSetFlags(device, flags)?
    }
    cuCtxCreate 11040 [cuCtxCreate_v3]
    (out: *mut CUcontext, _affinities: *mut CUexecAffinityParam, len: c_int, flags: c_uint,
     device: CUdevice) {
        refuse_affinities(len)?;
        cu.cuCtxCreate(out, flags, device)?
    }
    cuCtxCreate 12050 [cuCtxCreate_v4]
    (out: *mut CUcontext, more: *mut CUctxCreateParams, flags: c_uint, device: CUdevice) {
        let more = more.as_ref().copied().unwrap_or_default();
        refuse_affinities(more.numExecAffinityParams)?;
        supported(more.cigParams.is_null())?;
        cu.cuCtxCreate(out, flags, device)?
    }
    cuCtxGetDevice 13000 [cuCtxGetDevice_v2] (out: *mut CUdevice, context: CUcontext) {
        within(cu, context, || cu.cuCtxGetDevice(out))?
    }
    cuCtxSynchronize 13000 [cuCtxSynchronize_v2] (context: CUcontext) {
        within(cu, context, || cu.cuCtxSynchronize())?
    }

    // A green context is only given in its converted form.
    cuStreamGetCtx 12050 [cuStreamGetCtx_v2 cuStreamGetCtx_v2_ptsz]
    (stream: CUstream, out: *mut CUcontext, green: *mut CUgreenCtx) {
        cu.cuStreamGetCtx(stream, out)?;
        set_if_wanted(green, null_mut())
    }
    cuEventElapsedTime 12080 [cuEventElapsedTime_v2] (out: *mut f32, start: CUevent, end: CUevent) {
        cu.cuEventElapsedTime(out, start, end)?
    }

    cuIpcOpenMemHandle 4010 [cuIpcOpenMemHandle]
    (out: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint) {
        cu.cuIpcOpenMemHandle(out, handle, flags)?
    }
    cuMemAdvise 12020 [cuMemAdvise_v2]
    (start: CUdeviceptr, len: usize, advice: CUmem_advise, location: CUmemLocation) {
        let needs_location = matches!(
            advice,
            CUmem_advise::CU_MEM_ADVISE_SET_PREFERRED_LOCATION
                | CUmem_advise::CU_MEM_ADVISE_SET_ACCESSED_BY
                | CUmem_advise::CU_MEM_ADVISE_UNSET_ACCESSED_BY
        );
        cu.cuMemAdvise(start, len, advice, if needs_location { device_at(location)? } else { CPU })?
    }
    cuMemPrefetchAsync 12020 [cuMemPrefetchAsync_v2 cuMemPrefetchAsync_v2_ptsz]
    (start: CUdeviceptr, len: usize, location: CUmemLocation, flags: c_uint, stream: CUstream) {
        require(flags == 0)?;
        cu.cuMemPrefetchAsync(start, len, device_at(location)?, stream)?
    }
    cuMemcpyBatchAsync 13000 [cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz]
    (to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, len: usize,
     attributes: *mut CUmemcpyAttributes, firsts: *mut usize, kinds: usize, stream: CUstream) {
        cu.cuMemcpyBatchAsync(to, from, sizes, len, attributes, firsts, kinds, &mut 0, stream)?
    }

    cuStreamGetCaptureInfo 10010 [cuStreamGetCaptureInfo cuStreamGetCaptureInfo_ptsz]
    (stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut u64) {
        cu.cuStreamGetCaptureInfo(stream, status, id, null_mut(), null_mut(), null_mut())?
    }
    cuStreamGetCaptureInfo 12030 [cuStreamGetCaptureInfo_v3 cuStreamGetCaptureInfo_v3_ptsz]
    (stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut u64, graph: *mut CUgraph,
     nodes: *mut *const CUgraphNode, edges: *mut *const CUgraphEdgeData, len: *mut usize) {
        require(edges.is_null() || !nodes.is_null())?;
        let mut count = 0;
        cu.cuStreamGetCaptureInfo(stream, status, id, graph, nodes, &mut count)?;
        supported(edges.is_null() || count <= PLAIN_EDGES.len())?;
        set_if_wanted(edges, PLAIN_EDGES.as_ptr().cast());
        set_if_wanted(len, count)
    }
    cuStreamUpdateCaptureDependencies 12030
    [cuStreamUpdateCaptureDependencies_v2 cuStreamUpdateCaptureDependencies_v2_ptsz]
    (stream: CUstream, nodes: *mut CUgraphNode, edges: *const CUgraphEdgeData, len: usize,
     flags: c_uint) {
        refuse_edge_data(edges, len)?;
        cu.cuStreamUpdateCaptureDependencies(stream, nodes, len, flags)?
    }
    cuGraphAddDependencies 12030 [cuGraphAddDependencies_v2]
    (graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode,
     edges: *const CUgraphEdgeData, len: usize) {
        refuse_edge_data(edges, len)?;
        cu.cuGraphAddDependencies(graph, from, to, len)?
    }
    cuGraphAddKernelNode 10000 [cuGraphAddKernelNode]
    (out: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, len: usize,
     launch: *const CUDA_KERNEL_NODE_PARAMS_v1) {
        cu.cuGraphAddKernelNode(out, graph, after, len, &widened(launch.as_ref().ok_or(INVALID)?))?
    }
    cuGraphExecKernelNodeSetParams 10010 [cuGraphExecKernelNodeSetParams]
    (executable: CUgraphExec, node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS_v1) {
        let launch = widened(launch.as_ref().ok_or(INVALID)?);
        cu.cuGraphExecKernelNodeSetParams(executable, node, &launch)?
    }
    cuGraphInstantiate 10000 [cuGraphInstantiate cuGraphInstantiate_v2]
    (out: *mut CUgraphExec, graph: CUgraph, culprit: *mut CUgraphNode, log: *mut c_char,
     log_len: usize) {
        set_if_wanted(culprit, null_mut());
        if log_len > 0 {
            set_if_wanted(log, 0);
        }
        cu.cuGraphInstantiateWithFlags(out, graph, 0)?
    }
    cuGraphExecUpdate 10020 [cuGraphExecUpdate]
    (executable: CUgraphExec, graph: CUgraph, culprit: *mut CUgraphNode,
     result: *mut CUgraphExecUpdateResult) {
        let mut report = CUgraphExecUpdateResultInfo::default();
        let outcome = cu.cuGraphExecUpdate(executable, graph, &mut report);
        set_if_wanted(culprit, report.errorNode);
        set_if_wanted(result, report.result);
        outcome?
    }
};

const CPU: CUdevice = -1;

/// The data of every simulated edge: all zeros, which means a full dependency.
static PLAIN_EDGES: [[u8; size_of::<CUgraphEdgeData>()]; 4096] = [[0; _]; _];

fn supported(condition: bool) -> Outcome {
    if condition { Ok(()) } else { Err(Failure(CUresult::CUDA_ERROR_NOT_SUPPORTED)) }
}

/// Execution affinities need MPS, which is not simulated.
fn refuse_affinities(len: c_int) -> Outcome {
    if len == 0 { Ok(()) } else { Err(Failure(CUresult::CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY)) }
}

/// # Safety
/// `edges` is null, or points to `len` values.
unsafe fn refuse_edge_data(edges: *const CUgraphEdgeData, len: usize) -> Outcome {
    // SAFETY: by the caller's promise.
    let edges = unsafe { ptr::slice_from_raw_parts(edges, len).as_ref() }.unwrap_or_default();
    supported(edges.iter().all(|edge| [edge.from_port, edge.to_port, edge.type_] == [0; 3]))
}

/// # Safety
/// `out` is null or writable.
unsafe fn set_if_wanted<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: by the caller's promise.
        unsafe { out.write(value) };
    }
}

/// Makes a call with `context` current, unless that is null.
///
/// # Safety
/// As for `cuCtxPushCurrent`.
unsafe fn within(
    cu: &Driver,
    context: CUcontext,
    call: impl FnOnce() -> Result<(), CallError>,
) -> Result<(), CallError> {
    if context.is_null() {
        return call();
    }
    // SAFETY: by the caller's promise; the pop undoes the push.
    unsafe {
        cu.cuCtxPushCurrent(context)?;
        call().and(cu.cuCtxPopCurrent(null_mut()))
    }
}

fn device_at(location: CUmemLocation) -> Outcome<CUdevice> {
    match location.type_ {
        CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE if location.id >= 0 => Ok(location.id),
        CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST
        | CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA
        | CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok(CPU),
        _ => Err(INVALID),
    }
}

fn widened(old: &CUDA_KERNEL_NODE_PARAMS_v1) -> CUDA_KERNEL_NODE_PARAMS_v2 {
    CUDA_KERNEL_NODE_PARAMS_v2 {
        func: old.func,
        gridDimX: old.gridDimX,
        gridDimY: old.gridDimY,
        gridDimZ: old.gridDimZ,
        blockDimX: old.blockDimX,
        blockDimY: old.blockDimY,
        blockDimZ: old.blockDimZ,
        sharedMemBytes: old.sharedMemBytes,
        kernelParams: old.kernelParams,
        extra: old.extra,
        ..Default::default()
    }
}
