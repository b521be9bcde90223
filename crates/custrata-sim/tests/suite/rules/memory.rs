//! Plain, pinned, managed and pooled memory, and copies.

use std::ffi::c_void;

use super::differences::{ATTACHING_TO_LEGACY, HANDLE_OF_AN_INTERIOR};
use super::*;

/// An attribute of an address, of up to eight bytes, or the refusal.
pub fn attribute(t: &Harness, address: u64, attribute: CUpointer_attribute) -> Answer {
    let mut value = 0_u64;
    match status!(t; cuPointerGetAttribute((&raw mut value).cast(), attribute, address)) {
        SUCCESS => value.into(),
        refusal => refusal.into(),
    }
}

fn pooled(t: &Harness, bytes: usize, stream: CUstream) -> u64 {
    let mut address = 0;
    rules!(t; cuMemAllocAsync(&mut address, bytes, stream); cuStreamSynchronize(stream););
    address
}

fn page(start: *mut c_void, number: usize) -> *mut c_void {
    start.wrapping_byte_add(number * PAGE)
}

ask_both_drivers! {
    fn plain_memory_is_freed_by_its_base(t) {
        let (buffer, pinned, mut base, mut len, mut pitch) = (t.zeros(1000), t.pinned(8), 0, 0, 0);
        rules! { t;
            cuMemAlloc(&mut 0, 0) => INVALID_VALUE;
            cuMemAlloc(null_mut(), 8) => INVALID_VALUE;
            cuMemAlloc(&mut 0, 1 << 46) => OUT_OF_MEMORY;
            cuMemAlloc(&mut 0, usize::MAX) => OUT_OF_MEMORY;
            cuMemAllocPitch(&mut 0, &mut pitch, 100, 2, 2) => INVALID_VALUE;
            cuMemAllocPitch(&mut 0, &mut pitch, 0, 2, 4) => INVALID_VALUE;
            cuMemAllocPitch(&mut 0, &mut pitch, 100, 2, 4);
            cuMemGetAddressRange(&mut base, &mut len, buffer + 999);
            cuMemGetAddressRange(&mut 0, &mut 0, t.pages(1) as u64) => NOT_FOUND;
            cuMemFree(0);
            cuMemFree(buffer + 256) => INVALID_VALUE;
            cuMemFree(pinned as u64) => INVALID_VALUE;
            cuMemFreeHost(buffer as *mut c_void) => INVALID_VALUE;
            cuMemFree(buffer);
            cuMemFree(buffer) => INVALID_VALUE;
        }
        t.check("the alignment", buffer % 512, 0);
        t.check("the base", base, buffer);
        t.check("the length", len, 1000);
        t.check("the pitch", pitch, 512);
    }

    fn freeing_and_loading_wait_for_running_kernels(t) {
        let (stream, spin, pages) = (t.stream(), t.function(t.module(), c"spin"), t.pages(1));
        let (buffer, pinned, module) = (t.zeros(GRANULE), t.pinned(GRANULE), t.module());
        rules!(t; cuMemHostRegister(pages, PAGE, 0););
        let calls: [(_, &dyn Fn()); _] = [
            ("cuMemFree", &|| rules!(t; cuMemFree(buffer);)),
            ("cuMemFreeHost", &|| rules!(t; cuMemFreeHost(pinned);)),
            ("cuMemHostUnregister", &|| rules!(t; cuMemHostUnregister(pages);)),
            ("cuModuleUnload", &|| rules!(t; cuModuleUnload(module);)),
            ("cuModuleLoadData", &|| _ = t.module()),
        ];
        for (name, call) in calls {
            t.check("a launch", t.launch(spin, stream, &[50_000_000]), SUCCESS);
            call();
            t.check(&format!("a query after {name}"), status!(t; cuStreamQuery(stream)), SUCCESS);
        }
    }

    fn copies_and_fills_stay_within_one_allocation(t) {
        let (a, b, pinned, pageable) = (t.zeros(1000), t.zeros(1000), t.pinned(1000), t.pages(1));
        let stream = t.stream();
        rules! { t;
            cuMemcpyAsync(0, 0, 0, stream);
            cuMemsetD8Async(0, 0, 0, stream);
            cuMemcpyDtoDAsync(0, a, 8, stream) => INVALID_VALUE;
            cuMemcpyHtoDAsync(a, null(), 8, stream) => INVALID_VALUE;
            cuMemcpyDtoDAsync(a, b, 1001, stream) => INVALID_VALUE;
            cuMemcpyHtoDAsync(a + 1, pageable, 1000, stream) => INVALID_VALUE;
            cuMemcpyDtoHAsync(pinned.wrapping_byte_add(1), a, 1000, stream) => INVALID_VALUE;
            cuMemcpyHtoDAsync(pageable as u64, pinned, 8, stream) => INVALID_VALUE;
            cuMemcpyDtoHAsync(pinned, pageable as u64, 8, stream) => INVALID_VALUE;
            cuMemcpyDtoDAsync(pinned as u64, a, 8, stream);
            cuMemcpyAsync(pageable as u64, pinned as u64, 8, stream);
            cuMemsetD8Async(a, 0, 1001, stream) => INVALID_VALUE;
            cuMemsetD16Async(a + 1, 0, 1, stream) => INVALID_VALUE;
            cuMemsetD32Async(a + 2, 0, 1, stream) => INVALID_VALUE;
            cuMemsetD32Async(a, 0, 251, stream) => INVALID_VALUE;
            cuMemsetD32Async(a, 0, 250, stream);
            cuMemsetD8Async(pageable as u64, 0, 8, stream) => INVALID_VALUE;
            cuMemsetD8Async(pinned as u64, 0, 8, stream);
            cuMemsetD2D8Async(a, 8, 0, 16, 2, stream) => INVALID_VALUE;
            cuMemsetD2D32Async(a, 18, 0, 4, 2, stream) => INVALID_VALUE;
            cuMemsetD2D8Async(a, 500, 0, 16, 3, stream) => INVALID_VALUE;
            cuCtxSynchronize();
        }
    }

    fn a_batch_checks_its_attributes(t) {
        let (a, b, stream) = (t.zeros(16), t.zeros(16), t.stream());
        let batch = |mut sizes: [usize; 2], orders: &[u32], firsts: &[usize], stream| {
            let (mut to, mut from, mut firsts) = ([a, a + 8], [b, b + 8], firsts.to_vec());
            let attributes = orders.iter().map(|&order| CUmemcpyAttributes {
                srcAccessOrder: CUmemcpySrcAccessOrder(order),
                ..Default::default()
            });
            let mut attributes: Vec<_> = attributes.collect();
            status!(t; cuMemcpyBatchAsync(
                to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr(), 2, attributes.as_mut_ptr(),
                firsts.as_mut_ptr(), orders.len(), &mut 0, stream
            ))
        };
        t.check("a good batch", batch([8, 8], &[1, 1], &[0, 1], stream), SUCCESS);
        t.check("the legacy stream", batch([8, 8], &[1], &[0], null_mut()), INVALID_VALUE);
        t.check("no order", batch([8, 8], &[0], &[0], stream), INVALID_VALUE);
        t.check("a late start", batch([8, 8], &[1], &[1], stream), INVALID_VALUE);
        t.check("no rise", batch([8, 8], &[1, 1], &[0, 0], stream), INVALID_VALUE);
        t.check("past the count", batch([8, 8], &[1, 1], &[0, 2], stream), INVALID_VALUE);
        t.check("an empty entry", batch([8, 0], &[1], &[0], stream), INVALID_VALUE);
        t.check("an overrun", batch([8, 9], &[1], &[0], stream), INVALID_VALUE);
    }

    fn registrations_neither_overlap_nor_join(t) {
        let (start, buffer, stream, mut address) = (t.pages(6), t.zeros(2 * PAGE), t.stream(), 0);
        rules! { t;
            cuMemHostRegister(null_mut(), PAGE, 0) => INVALID_VALUE;
            cuMemHostRegister(start, 0, 0) => INVALID_VALUE;
            cuMemHostRegister(start, PAGE, 64) => INVALID_VALUE;
            cuMemHostRegister(t.pinned(PAGE), PAGE, 0) => INVALID_VALUE;
            cuMemHostRegister(page(start, 1), 2 * PAGE, 0);
            cuMemHostRegister(page(start, 1), 2 * PAGE, 0) => ALREADY_REGISTERED;
            cuMemHostRegister(page(start, 2), 2 * PAGE, 0) => ALREADY_REGISTERED;
            cuMemHostRegister(start, 4 * PAGE, 0) => ALREADY_REGISTERED;
            cuMemHostRegister(page(start, 3), PAGE, 0);
            cuMemcpyHtoDAsync(buffer, page(start, 2), 2 * PAGE, stream) => INVALID_VALUE;
            cuMemcpyHtoDAsync(buffer, page(start, 3), 2 * PAGE, stream) => INVALID_VALUE;
            cuMemcpyHtoDAsync(buffer, start, 2 * PAGE, stream);
            cuMemHostGetDevicePointer(&mut 0, start, 0) => INVALID_VALUE;
            cuMemHostGetDevicePointer(&mut 0, page(start, 1), 1) => INVALID_VALUE;
            cuMemHostGetDevicePointer(&mut address, page(start, 2), 0);
            cuMemHostGetFlags(&mut 0, page(start, 1));
            cuMemFreeHost(page(start, 1)) => INVALID_VALUE;
            cuMemHostUnregister(start) => NOT_REGISTERED;
            cuMemHostUnregister(page(start, 2)) => INVALID_VALUE;
            cuMemHostUnregister(t.pinned(PAGE)) => INVALID_VALUE;
            cuMemHostUnregister(page(start, 1));
            cuMemHostUnregister(page(start, 1)) => NOT_REGISTERED;
            cuMemHostRegister(page(start, 5), 100, 0);
            cuMemHostRegister(page(start, 5).wrapping_byte_add(200), 100, 0);
        }
        t.check("the device's address", address, page(start, 2) as u64);
    }

    fn pinned_memory_keeps_its_flags(t) {
        let (mut start, mut flags) = (null_mut(), 0);
        rules! { t;
            cuMemHostAlloc(&mut start, 8, 64) => INVALID_VALUE;
            cuMemHostAlloc(&mut start, 0, 0);
            cuMemFreeHost(null_mut());
            cuMemFreeHost(t.pages(1)) => INVALID_VALUE;
            cuMemHostGetFlags(&mut flags, t.pages(1)) => INVALID_VALUE;
        }
        // A small allocation may share a block, and its flags, with an earlier one.
        for asked in [0, 1, 2, 4] {
            rules! { t;
                cuMemHostAlloc(&mut start, 2 * GRANULE, asked);
                cuMemHostGetFlags(&mut flags, start);
            }
            t.check("the flags, which always say mapped", flags, asked | 2);
        }
    }

    fn an_address_tells_its_kind(t) {
        use CUpointer_attribute as A;
        let (plain, pinned, managed) = (t.zeros(1000), t.pinned(1000) as u64, t.managed(1000));
        let (pooled, pageable) = (pooled(t, 1000, t.stream()), t.pages(1) as u64);
        for (name, base, kind, has_host_side, is_shareable) in [
            ("plain", plain, 2, false, true),
            ("pinned", pinned, 1, true, false),
            ("managed", managed, 2, true, false),
            ("pooled", pooled, 2, false, false),
        ] {
            let context = if base == pooled { 0 } else { t.primary as u64 };
            let on_host = if has_host_side { (base + 8).into() } else { INVALID_VALUE.into() };
            let answers: [(_, Answer); _] = [
                (A::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, kind.into()),
                (A::CU_POINTER_ATTRIBUTE_CONTEXT, context.into()),
                (A::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (base + 8).into()),
                (A::CU_POINTER_ATTRIBUTE_HOST_POINTER, on_host),
                (A::CU_POINTER_ATTRIBUTE_IS_MANAGED, (base == managed).into()),
                (A::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 0.into()),
                (A::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, is_shareable.into()),
                (A::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, base.into()),
                (A::CU_POINTER_ATTRIBUTE_RANGE_SIZE, 1000.into()),
            ];
            for (which, expected) in answers {
                t.check(&format!("{name}: {which:?}"), attribute(t, base + 8, which), expected);
            }
        }
        let (mut which, mut kind) = (A::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 9_u32);
        t.check("pageable memory", attribute(t, pageable, which), INVALID_VALUE);
        t.check("attribute 99", attribute(t, plain, CUpointer_attribute(99)), INVALID_VALUE);
        rules!(t; cuPointerGetAttributes(1, &mut which, &mut (&raw mut kind).cast(), pageable););
        t.check("its kind among several attributes", kind, 0);
    }

    fn managed_memory_takes_hints_by_the_page(t) {
        use CUmem_advise as Advice;
        let (start, plain, stream) = (t.managed(2 * PAGE), t.zeros(PAGE), t.stream());
        let (mostly_read, mut answers) = (CUmem_range_attribute(1), [9; 2]);
        let [first, both] = answers.each_mut().map(|answer| (&raw mut *answer).cast());
        rules! { t;
            cuMemAllocManaged(&mut 0, 0, 1) => INVALID_VALUE;
            cuMemAllocManaged(&mut 0, 8, 0) => INVALID_VALUE;
            cuMemAllocManaged(&mut 0, 8, 4) => INVALID_VALUE;
            cuMemAdvise(plain, PAGE, Advice::CU_MEM_ADVISE_SET_READ_MOSTLY, 0) => INVALID_VALUE;
            cuMemAdvise(start, 0, Advice::CU_MEM_ADVISE_SET_READ_MOSTLY, 0) => INVALID_VALUE;
            cuMemAdvise(start, 3 * PAGE, Advice::CU_MEM_ADVISE_SET_READ_MOSTLY, 0) => INVALID_VALUE;
            cuMemAdvise(start, PAGE, CUmem_advise(99), 0) => INVALID_VALUE;
            cuMemAdvise(start, PAGE, Advice::CU_MEM_ADVISE_SET_ACCESSED_BY, 99) => INVALID_DEVICE;
            cuMemAdvise(start + 8, 1, Advice::CU_MEM_ADVISE_SET_READ_MOSTLY, 0);
            cuMemRangeGetAttribute(first, 4, mostly_read, start, PAGE);
            cuMemRangeGetAttribute(both, 4, mostly_read, start, 2 * PAGE);
            cuMemRangeGetAttribute(first, 2, mostly_read, start, PAGE) => INVALID_VALUE;
            cuMemPrefetchAsync(plain, PAGE, 0, stream) => INVALID_VALUE;
            cuMemPrefetchAsync(start, PAGE, 99, stream) => INVALID_DEVICE;
            cuMemPrefetchAsync(start, PAGE, -1, stream);
            cuStreamAttachMemAsync(stream, start, PAGE, 4) => INVALID_VALUE;
            cuStreamAttachMemAsync(stream, start + 8, 0, 4) => INVALID_VALUE;
            cuStreamAttachMemAsync(stream, plain, 0, 4) => INVALID_VALUE;
            cuStreamAttachMemAsync(LEGACY, start, 0, 4) => ATTACHING_TO_LEGACY;
            cuStreamAttachMemAsync(stream, start, 0, 4);
            cuStreamSynchronize(stream);
        }
        t.check("only the first page has the hint", answers == [1, 0], true);
    }

    fn the_default_pool_allocates_in_stream_order(t) {
        use CUmemPool_attribute as A;
        let (stream, mut pool, mut nothing, mut value) = (t.stream(), null_mut(), 9, 1_u64);
        let (first, second, figure) =
            (pooled(t, 1000, stream), pooled(t, 24, stream), &raw mut value);
        rules! { t;
            cuDeviceGetDefaultMemPool(&mut pool, 0);
            cuMemPoolSetAttribute(pool, A::CU_MEMPOOL_ATTR_USED_MEM_HIGH, figure.cast())
                => INVALID_VALUE;
            cuMemPoolSetAttribute(pool, A::CU_MEMPOOL_ATTR_USED_MEM_CURRENT, figure.cast())
                => INVALID_VALUE;
            cuMemPoolGetAttribute(pool, A::CU_MEMPOOL_ATTR_USED_MEM_CURRENT, figure.cast());
            cuMemAllocAsync(&mut nothing, 0, stream);
            cuMemAllocAsync(&mut 0, 1 << 46, stream) => OUT_OF_MEMORY;
            cuMemFreeAsync(0, stream);
            cuMemFreeAsync(first + 8, stream) => INVALID_VALUE;
            cuMemFreeAsync(first, stream);
            cuMemFree(second);
            cuMemFreeAsync(t.zeros(8), stream);
            cuStreamSynchronize(stream);
        }
        t.check("the address of no bytes", nothing, 0);
        t.check("the bytes in use", value, 1024);
        rules! { t;
            cuMemPoolGetAttribute(pool, A::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, figure.cast());
        }
        t.check("the bytes kept after a wait", value, 0);
    }

    fn only_plain_memory_has_a_legacy_handle(t) {
        let (plain, mut handle) = (t.zeros(GRANULE), CUipcMemHandle::default());
        rules! { t;
            cuIpcGetMemHandle(&mut handle, t.managed(8)) => INVALID_VALUE;
            cuIpcGetMemHandle(&mut handle, t.pinned(8) as u64) => INVALID_VALUE;
            cuIpcGetMemHandle(&mut handle, pooled(t, 8, t.stream())) => INVALID_VALUE;
            cuIpcGetMemHandle(&mut handle, plain + 512) => HANDLE_OF_AN_INTERIOR;
            cuIpcGetMemHandle(&mut handle, plain);
            cuIpcOpenMemHandle(&mut 0, handle, 2) => INVALID_VALUE;
            cuIpcOpenMemHandle(&mut 0, handle, 1) => INVALID_CONTEXT;
            cuIpcCloseMemHandle(plain) => INVALID_VALUE;
        }
    }
}
