//! Reserved addresses, physical handles and mappings.

use super::differences::UNMAPPING_NOTHING;
use super::memory::attribute;
use super::*;

const DEVICE: CUmemLocation =
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
pub const READ_WRITE: CUmemAccessDesc = CUmemAccessDesc {
    location: DEVICE,
    flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
};
const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const STEP: u64 = GRANULE as u64;

pub fn on_device() -> CUmemAllocationProp {
    let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    CUmemAllocationProp { type_, location: DEVICE, ..Default::default() }
}

pub fn reserved(t: &Harness, granules: usize) -> u64 {
    let mut base = 0;
    rules!(t; cuMemAddressReserve(&mut base, granules * GRANULE, 0, 0, 0););
    base
}

pub fn physical(t: &Harness, granules: usize) -> u64 {
    let mut handle = 0;
    rules!(t; cuMemCreate(&mut handle, granules * GRANULE, &on_device(), 0););
    handle
}

ask_both_drivers! {
    fn addresses_and_handles_come_in_granules(t) {
        let (base, mut granule) = (reserved(t, 2), 0);
        let elsewhere =
            CUmemAllocationProp { location: CUmemLocation { id: 99, ..DEVICE }, ..on_device() };
        let untyped = CUmemAllocationProp { location: DEVICE, ..Default::default() };
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        rules! { t;
            cuMemGetAllocationGranularity(&mut granule, &on_device(), minimum);
            cuMemAddressReserve(&mut 0, 0, 0, 0, 0) => INVALID_VALUE;
            cuMemAddressReserve(&mut 0, PAGE, 0, 0, 0) => INVALID_VALUE;
            cuMemAddressReserve(&mut 0, GRANULE, 3, 0, 0) => INVALID_VALUE;
            cuMemAddressReserve(&mut 0, GRANULE, 0, 0, 1) => INVALID_VALUE;
            cuMemAddressReserve(&mut 0, GRANULE, 0, base, 0);
            cuMemAddressReserve(&mut 0, 1 << 60, 0, 0, 0) => OUT_OF_MEMORY;
            cuMemAddressFree(base, GRANULE) => INVALID_VALUE;
            cuMemAddressFree(base + STEP, GRANULE) => INVALID_VALUE;
            cuMemAddressFree(base, 2 * GRANULE);
            cuMemCreate(&mut 0, 0, &on_device(), 0) => INVALID_VALUE;
            cuMemCreate(&mut 0, PAGE, &on_device(), 0) => INVALID_VALUE;
            cuMemCreate(&mut 0, GRANULE, &on_device(), 1) => INVALID_VALUE;
            cuMemCreate(&mut 0, GRANULE, &untyped, 0) => INVALID_VALUE;
            cuMemCreate(&mut 0, GRANULE, &elsewhere, 0) => INVALID_DEVICE;
            cuMemCreate(&mut 0, 1 << 40, &on_device(), 0) => OUT_OF_MEMORY;
        }
        t.check("the granule", granule, GRANULE);
    }

    fn mappings_are_made_and_removed_whole(t) {
        let (base, small, large) = (reserved(t, 4), physical(t, 1), physical(t, 2));
        let stream = t.stream();
        rules! { t;
            cuMemMap(base + PAGE as u64, GRANULE, 0, small, 0) => INVALID_VALUE;
            cuMemMap(base, GRANULE, 0, small, 1) => INVALID_VALUE;
            cuMemMap(base, GRANULE, GRANULE, large, 0) => NOT_SUPPORTED;
            cuMemMap(base, GRANULE, 0, large, 0) => NOT_SUPPORTED;
            cuMemMap(base, 2 * GRANULE, 0, small, 0) => NOT_SUPPORTED;
            cuMemSetAccess(base, GRANULE, &READ_WRITE, 1) => INVALID_VALUE;
            cuMemMap(base, 2 * GRANULE, 0, large, 0);
            cuMemMap(base + STEP, GRANULE, 0, small, 0) => INVALID_VALUE;
            cuMemMap(base + 2 * STEP, GRANULE, 0, small, 0);
            cuMemSetAccess(base, GRANULE, &READ_WRITE, 1) => INVALID_VALUE;
            cuMemSetAccess(base, 4 * GRANULE, &READ_WRITE, 1) => INVALID_VALUE;
            cuMemSetAccess(base, 3 * GRANULE, &READ_WRITE, 0) => INVALID_VALUE;
            cuMemSetAccess(base, 3 * GRANULE, &READ_WRITE, 1);
            cuMemsetD8Async(base, 0, 3 * GRANULE, stream);
            cuMemsetD8Async(base, 0, 3 * GRANULE + 1, stream) => INVALID_VALUE;
            cuStreamSynchronize(stream);
            cuIpcGetMemHandle(&mut CUipcMemHandle::default(), base) => INVALID_VALUE;
            cuMemAddressFree(base, 4 * GRANULE) => INVALID_VALUE;
            cuMemUnmap(base, GRANULE) => INVALID_VALUE;
            cuMemUnmap(base + STEP, 2 * GRANULE) => INVALID_VALUE;
            cuMemUnmap(base, 3 * GRANULE);
            cuMemUnmap(base, 2 * GRANULE) => UNMAPPING_NOTHING;
            cuMemAddressFree(base, 4 * GRANULE);
        }
    }

    fn a_mapping_needs_access_before_a_copy(t) {
        let base = reserved(t, 1);
        rules! { t;
            cuMemMap(base, GRANULE, 0, physical(t, 1), 0);
            cuMemsetD8(base, 0, 8) => INVALID_VALUE;
            cuMemcpyDtoH(t.pinned(8), base, 8) => INVALID_VALUE;
            cuCtxSynchronize();
        }
    }

    fn mapped_memory_outlives_its_handle_and_its_context(t) {
        use CUpointer_attribute as A;
        let (mut context, mut start, mut len) = (null_mut(), 0, 0);
        rules!(t; cuCtxCreate(&mut context, 0, 0););
        let (base, handle) = (reserved(t, 3), physical(t, 1));
        rules! { t;
            cuMemMap(base, GRANULE, 0, handle, 0);
            cuMemMap(base + STEP, GRANULE, 0, handle, 0);
            cuMemSetAccess(base, 2 * GRANULE, &READ_WRITE, 1);
            cuMemRelease(handle);
            cuMemsetD32Async(base, 7, 1, LEGACY);
            cuCtxSynchronize();
            cuCtxDestroy(context);
            cuMemGetAddressRange(&mut start, &mut len, base + STEP + 8);
        }
        t.check("the word at the second address", t.word(base + STEP), 7);
        t.check("the address range is the mapping", (start, len) == (base + STEP, GRANULE), true);
        let of = |which| attribute(t, base + STEP, which);
        t.check("the reserved range", of(A::CU_POINTER_ATTRIBUTE_RANGE_SIZE), 3 * GRANULE);
        t.check("its context", of(A::CU_POINTER_ATTRIBUTE_CONTEXT), 0);
        rules!(t; cuMemFree(base) => INVALID_VALUE;);
    }

    fn only_a_handle_made_for_it_is_exported(t) {
        let shareable = CUmemAllocationProp { requestedHandleTypes: DESCRIPTOR, ..on_device() };
        let (mut handle, mut descriptor) = (0, -1_i32);
        let out = (&raw mut descriptor).cast();
        rules! { t;
            cuMemExportToShareableHandle(out, physical(t, 1), DESCRIPTOR, 0) => INVALID_VALUE;
            cuMemCreate(&mut handle, GRANULE, &shareable, 0);
            cuMemExportToShareableHandle(out, handle, DESCRIPTOR, 1) => INVALID_VALUE;
            cuMemExportToShareableHandle(out, handle, DESCRIPTOR, 0);
            cuMemImportFromShareableHandle(&mut 0, descriptor as _, DESCRIPTOR);
        }
    }
}
