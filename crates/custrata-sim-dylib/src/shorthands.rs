//! Common functions that custrata has no use for, as they are special cases of the table's.

use std::ffi::{c_int, c_uint, c_ushort, c_void};
use std::ptr::null_mut;

use custrata_sys::*;

use crate::library::INVALID;
use crate::lookup::Export;

pub(crate) static EXPORTS: &[Export] = adapters! { |cu|
    cuDeviceComputeCapability 2000 [cuDeviceComputeCapability]
    (major: *mut c_int, minor: *mut c_int, device: CUdevice) {
        use CUdevice_attribute as A;
        cu.cuDeviceGetAttribute(major, A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)?;
        cu.cuDeviceGetAttribute(minor, A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)?
    }
    // No other pool can be made.
    cuDeviceGetMemPool 11020 [cuDeviceGetMemPool] (out: *mut CUmemoryPool, device: CUdevice) {
        cu.cuDeviceGetDefaultMemPool(out, device)?
    }
    cuMemAllocHost 3020 [cuMemAllocHost_v2] (out: *mut *mut c_void, len: usize) {
        cu.cuMemHostAlloc(out, len, 0)?
    }
    cuArrayCreate 3020 [cuArrayCreate_v2] (out: *mut CUarray, flat: *const CUDA_ARRAY_DESCRIPTOR) {
        let CUDA_ARRAY_DESCRIPTOR { Width, Height, Format, NumChannels } =
            *flat.as_ref().ok_or(INVALID)?;
        let shape = CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth: 0, Format, NumChannels, Flags: 0 };
        cu.cuArray3DCreate(out, &shape)?
    }

    cuMemsetD16 3020 [cuMemsetD16_v2 cuMemsetD16_v2_ptds]
    (to: CUdeviceptr, value: c_ushort, len: usize) {
        cu.cuMemsetD16Async(to, value, len, null_mut())?
    }
    cuMemsetD32 3020 [cuMemsetD32_v2 cuMemsetD32_v2_ptds]
    (to: CUdeviceptr, value: c_uint, len: usize) {
        cu.cuMemsetD32Async(to, value, len, null_mut())?
    }
    cuMemcpyPeer 4000 [cuMemcpyPeer cuMemcpyPeer_ptds]
    (to: CUdeviceptr, target: CUcontext, from: CUdeviceptr, source: CUcontext, len: usize) {
        cu.cuMemcpyPeerAsync(to, target, from, source, len, null_mut())?
    }
    cuMemcpy2D 3020 [cuMemcpy2D_v2 cuMemcpy2D_v2_ptds] (copy: *const CUDA_MEMCPY2D) {
        cu.cuMemcpy2DAsync(copy, null_mut())?;
        cu.cuStreamSynchronize(null_mut())?
    }
    cuMemcpy3D 3020 [cuMemcpy3D_v2 cuMemcpy3D_v2_ptds] (copy: *const CUDA_MEMCPY3D) {
        cu.cuMemcpy3DAsync(copy, null_mut())?;
        cu.cuStreamSynchronize(null_mut())?
    }
};
