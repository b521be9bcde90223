//! Programs that are not custrata: they look up exported names, of any version of the header.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the simulator checks every raw call")]

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, mpsc};
use std::thread;

use custrata_sys::*;
use libloading::Library;

use crate::{simulator_library, with_environment};

const NULL: *mut c_void = null_mut();
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new(simulator_library()) }.unwrap());

/// Calls an export, whose parameters have the types of the arguments, and gives the status.
macro_rules! call {
    ($symbol:ident($($argument:expr),*)) => {{
        type Name<F> = libloading::Symbol<'static, F>;
        let function: Name<unsafe extern "C" fn($(call!(@any $argument)),*) -> u32> =
            unsafe { LIBRARY.get(stringify!($symbol).as_bytes()) }.unwrap();
        unsafe { function($($argument),*) }
    }};
    (@any $argument:expr) => { _ };
}

/// Makes calls that must succeed.
macro_rules! run {
    ($($symbol:ident $arguments:tt;)*) => {
        $(assert_eq!(call!($symbol $arguments), 0, stringify!($symbol));)*
    };
}

fn enter_primary() -> usize {
    let mut context = 0_usize;
    run! {
        cuInit(0_u32);
        cuDevicePrimaryCtxRetain(&raw mut context, 0_i32);
        cuCtxSetCurrent(context);
    }
    context
}

fn program(body: impl FnOnce(usize)) {
    with_environment(&[("CUSTRATA_SIM_DEVICES", "2")], || body(enter_primary()));
}

fn alloc(bytes: usize) -> u64 {
    let mut address = 0_u64;
    run!(cuMemAlloc_v2(&raw mut address, bytes););
    address
}

fn words(address: u64) -> [u32; 2] {
    let mut words = [0_u32; 2];
    run!(cuMemcpyDtoH_v2(&raw mut words, address, 8_usize););
    words
}

fn new_stream() -> usize {
    let mut stream = 0_usize;
    run!(cuStreamCreate(&raw mut stream, 0_u32););
    stream
}

/// The address, and the reason if there is none.
fn look_up(name: &str, version: u32, flags: u64) -> (usize, u32) {
    let (name, mut address, mut why) = (CString::new(name).unwrap(), 0_usize, 0_u32);
    run!(cuGetProcAddress_v2(name.as_ptr(), &raw mut address, version, flags, &raw mut why););
    (address, why)
}

#[test]
fn a_name_means_the_newest_prototype_of_the_version_asked_for() {
    with_environment(&[], || {
        for function in Function::ALL {
            let at = |version: u32| look_up(function.name(), version, 0).0;
            let (ours, next) = (at(function.version().to_raw()), function.superseded());
            let next = next.map(Version::to_raw);
            assert!(ours != 0 && at(next.map_or(13000, |next| next - 10)) == ours, "{function:?}");
            assert!(next.is_none_or(|next| ![0, ours].contains(&at(next))), "{function:?}");
        }
        assert_eq!(look_up("cuMemCreate", 10010, 0), (0, 2));
        assert_eq!(look_up("cuNothing", 13000, 0), (0, 1));
        let differs = |name| look_up(name, 13000, 1) != look_up(name, 13000, 2);
        assert_eq!(["cuMemcpy", "cuStreamQuery", "cuMemAlloc"].map(differs), [true, true, false]);

        let (name, mut address) = (c"cuInit".as_ptr(), 0_usize);
        run!(cuGetProcAddress(name, &raw mut address, 11030_i32, 0_u64););
        assert_eq!(address, look_up("cuInit", 13000, 0).0);
        assert_eq!(call!(cuGetProcAddress(name, &raw mut address, 13010_i32, 0_u64)), 1);
        assert_eq!(call!(cuCtxSynchronize_v2(NULL)), 3, "nothing has called cuInit");
    });
}

#[test]
fn contexts_are_made_and_asked_about_in_each_versions_way() {
    program(|primary| {
        let (mut old, mut new, mut device, mut current) = (0_usize, 0_usize, -1_i32, 0_usize);
        let affinity = CUexecAffinityParam::default();
        assert_eq!(
            call!(cuCtxCreate_v3(&raw mut old, &raw const affinity, 1_i32, 0_u32, 0_i32)),
            224
        );
        run! {
            cuCtxCreate_v3(&raw mut old, NULL, 0_i32, 0_u32, 1_i32);
            cuCtxCreate_v4(&raw mut new, NULL, 0_u32, 0_i32);
            cuCtxGetDevice_v2(&raw mut device, old);
            cuCtxSynchronize_v2(old);
            cuStreamGetCtx_v2(NULL, &raw mut current, NULL);
            cuCtxDestroy_v2(new);
            cuCtxDestroy_v2(old);
        }
        assert_eq!((device, current), (1, new));
        run!(cuCtxGetCurrent(&raw mut current););
        assert_eq!(current, primary);

        assert_eq!(call!(cuDevicePrimaryCtxSetFlags(0_i32, 4_u32)), 708);
        run! {
            cuDevicePrimaryCtxSetFlags_v2(0_i32, 4_u32);
            cuDevicePrimaryCtxRelease(0_i32);
            cuDevicePrimaryCtxSetFlags(0_i32, 4_u32);
            cuDevicePrimaryCtxReset(0_i32);
        }
        assert_eq!(call!(cuDevicePrimaryCtxRelease(0_i32)), 201);
    });
}

#[test]
fn a_device_answers_to_the_older_names() {
    program(|_| {
        let (mut capability, mut uuids, mut pools) = ([0_i32; 2], [[0_u8; 16]; 2], [0_usize; 2]);
        run! {
            cuDeviceComputeCapability(&raw mut capability[0], &raw mut capability[1], 0_i32);
            cuDeviceGetUuid(&raw mut uuids[0], 1_i32);
            cuDeviceGetUuid_v2(&raw mut uuids[1], 1_i32);
            cuDeviceGetMemPool(&raw mut pools[0], 1_i32);
            cuDeviceGetDefaultMemPool(&raw mut pools[1], 1_i32);
        }
        assert_eq!((capability, uuids[0], pools[0]), ([9, 0], uuids[1], pools[1]));
    });
}

#[test]
fn managed_memory_takes_locations() {
    program(|_| {
        let (mut start, len) = (0_u64, 4096_usize);
        run!(cuMemAllocManaged(&raw mut start, len, 1_u32););
        let hint = |attribute: u32| {
            let mut device = 7_i32;
            run!(cuMemRangeGetAttribute(&raw mut device, 4_usize, attribute, start, len););
            device
        };
        let at = |kind, id| CUmemLocation { type_: CUmemLocationType(kind), id };
        for (location, device) in [(at(1, 1), 1), (at(2, 0), -1)] {
            run! {
                cuMemAdvise_v2(start, len, 3_u32, location);
                cuMemPrefetchAsync_v2(start, len, location, 0_u32, NULL);
            }
            assert_eq!([hint(2), hint(4)], [device; 2]);
        }
        run!(cuMemAdvise_v2(start, len, 1_u32, at(0, 0)););
        assert_eq!(call!(cuMemAdvise_v2(start, len, 3_u32, at(0, 0))), 1);
        assert_eq!(call!(cuMemPrefetchAsync_v2(start, len, at(1, 0), 1_u32, NULL)), 1);
    });
}

#[test]
fn blocking_fills_and_copies_move_their_bytes() {
    program(|context| {
        let (mut first, mut second, mut pinned) = (alloc(8), alloc(8), null_mut::<[u32; 2]>());
        run! {
            cuMemsetD32_v2(first, 7_u32, 2_usize);
            cuMemsetD16_v2(first, 1_u16, 2_usize);
            cuMemcpyPeer(second, context, first, context, 8_usize);
            cuMemAllocHost_v2(&raw mut pinned, 8_usize);
        }
        assert_eq!(words(second), [0x10001, 7]);

        let shape = CUDA_ARRAY_DESCRIPTOR {
            Width: 2,
            Height: 1,
            Format: CUarray_format(3),
            NumChannels: 1,
        };
        let mut array = null_mut();
        run!(cuArrayCreate_v2(&raw mut array, &raw const shape););
        let into = CUDA_MEMCPY2D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcDevice: second,
            srcPitch: 8,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            dstArray: array,
            WidthInBytes: 8,
            Height: 1,
            ..Default::default()
        };
        let out = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            srcArray: array,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            dstHost: pinned.cast(),
            dstPitch: 8,
            dstHeight: 1,
            WidthInBytes: 8,
            Height: 1,
            Depth: 1,
            ..Default::default()
        };
        run! {
            cuMemcpy2D_v2(&raw const into);
            cuMemcpy3D_v2(&raw const out);
        }
        assert_eq!(unsafe { *pinned }, [0x10001, 7]);

        let order = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        let mut how = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
        let (mut len, mut from_entry) = (4_usize, 0_usize);
        run! {
            cuMemsetD32_v2(first, 9_u32, 2_usize);
            cuMemcpyBatchAsync_v2(
                &raw mut second, &raw mut first, &raw mut len, 1_usize, &raw mut how,
                &raw mut from_entry, 1_usize, new_stream()
            );
        }
        assert_eq!(words(second), [9, 7]);
    });
}

#[test]
fn each_thread_has_a_default_stream_that_only_the_legacy_one_waits_for() {
    unsafe extern "C" fn wait(released: *mut c_void) {
        _ = unsafe { Box::<mpsc::Receiver<()>>::from_raw(released.cast()) }.recv();
    }
    program(|_| {
        let (release, released) = mpsc::channel::<()>();
        let (wait, released) = (wait as *const (), Box::into_raw(Box::new(released)));
        run!(cuLaunchHostFunc_ptsz(NULL, wait, released););
        let queries = || {
            let named = [0, LEGACY, PER_THREAD].map(|stream| call!(cuStreamQuery(stream)));
            (named, call!(cuStreamQuery_ptsz(NULL)))
        };
        assert_eq!(queries(), ([600; 3], 600));
        let elsewhere = thread::spawn(move || {
            enter_primary();
            let (address, mut byte) = (alloc(1), 0_u8);
            run! {
                cuMemsetD8_v2_ptds(address, 5_u8, 1_usize);
                cuMemcpyDtoH_v2_ptds(&raw mut byte, address, 1_usize);
            }
            (byte, queries())
        });
        assert_eq!(elsewhere.join().unwrap(), (5, ([600, 600, 0], 0)));
        drop(release);
        run!(cuStreamSynchronize(LEGACY););
        assert_eq!(queries(), ([0; 3], 0));
    });
}

#[test]
fn graphs_are_built_and_updated_in_each_versions_way() {
    program(|_| {
        let (stream, address, mut events) = (new_stream(), alloc(8), [0_usize; 2]);
        let (mut status, mut id, mut graph, mut len) = (0_u32, 0_u64, 0_usize, 0_usize);
        let (mut nodes, mut edges) = (null::<usize>(), null::<[u8; 8]>());
        run! {
            cuStreamBeginCapture_v2(stream, 1_u32);
            cuMemsetD32Async(address, 3_u32, 2_usize, stream);
            cuStreamGetCaptureInfo(stream, &raw mut status, &raw mut id);
            cuStreamGetCaptureInfo_v3(
                stream, &raw mut status, NULL, NULL, &raw mut nodes, &raw mut edges, &raw mut len
            );
        }
        let (fill, mut empty) = (unsafe { *nodes }, 0_usize);
        assert_eq!((status, id != 0, len, unsafe { *edges }), (1, true, 1, [0; 8]));
        let (programmatic, pair) = ([0_u8, 0, 1, 0, 0, 0, 0, 0], (&raw const fill, &raw mut empty));
        run! {
            cuStreamUpdateCaptureDependencies_v2(stream, &raw const fill, NULL, 1_usize, 1_u32);
            cuStreamEndCapture(stream, &raw mut graph);
            cuGraphAddEmptyNode(pair.1, graph, NULL, 0_usize);
        }
        let link = |edge| call!(cuGraphAddDependencies_v2(graph, pair.0, pair.1, edge, 1_usize));
        assert_eq!([link(&raw const programmatic), link(null()), link(null())], [801, 0, 1]);

        let (mut executable, mut result, mut log, mut time) = (0_usize, 9_u32, 1 as c_char, -1_f32);
        run! {
            cuGraphInstantiate(&raw mut executable, graph, NULL, &raw mut log, 1_usize);
            cuGraphExecUpdate(executable, graph, NULL, &raw mut result);
            cuEventCreate(&raw mut events[0], 0_u32);
            cuEventCreate(&raw mut events[1], 0_u32);
            cuEventRecord(events[0], stream);
            cuGraphLaunch(executable, stream);
            cuEventRecord(events[1], stream);
            cuEventSynchronize(events[1]);
            cuEventElapsedTime_v2(&raw mut time, events[0], events[1]);
        }
        assert_eq!((words(address), result, log, time >= 0.0), ([3; 2], 0, 0, true));
    });
}
