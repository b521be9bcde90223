//! Stream capture, and the calls that invalidate it.

use super::arrays::array;
use super::differences::{MEMORY_NODE, UNDEFINED_FLAG};
use super::graphs::{executable, filling_graph};
use super::virtual_memory::{READ_WRITE, physical, reserved};
use super::*;

type Mode = CUstreamCaptureMode;

const GLOBAL: Mode = Mode::CU_STREAM_CAPTURE_MODE_GLOBAL;
const LOCAL: Mode = Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
const RELAXED: Mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// Makes `call` during a capture. Unless it succeeds, the capture must be invalidated.
#[track_caller]
fn during(
    t: &Harness,
    (stream, mode): (CUstream, Mode),
    what: &str,
    call: impl FnOnce() -> CUresult,
    expected: impl Into<Answer>,
) {
    rules!(t; cuStreamBeginCapture(stream, mode););
    let (found, mut graph) = (call(), null_mut());
    t.check(what, found, expected);
    let ending = status!(t; cuStreamEndCapture(stream, &mut graph));
    let expected = if found == SUCCESS { SUCCESS } else { CAPTURE_INVALIDATED };
    t.check(&format!("the end after {what}"), ending, expected);
    t.check("there is a graph", !graph.is_null(), ending == SUCCESS);
}

/// As `rules!`, with a capture for each call.
macro_rules! each_during {
    ($t:ident, $capture:expr; $($function:ident $arguments:tt => $expected:expr;)*) => {$(
        let call = || status!($t; $function $arguments);
        during($t, $capture, stringify!($function), call, $expected);
    )*};
}

fn follow(t: &Harness, later: CUstream, earlier: CUstream, event: CUevent) -> CUresult {
    rules!(t; cuEventRecord(event, earlier););
    status!(t; cuStreamWaitEvent(later, event, 0))
}

fn state(t: &Harness, stream: CUstream) -> u32 {
    let mut state = CUstreamCaptureStatus(9);
    rules!(t; cuStreamIsCapturing(stream, &mut state););
    state.0
}

ask_both_drivers! {
    fn the_modes_of_thread_and_capture_govern_unsafe_calls(t) {
        let (stream, event) = (t.stream(), t.event(0));
        rules! { t;
            cuEventRecord(event, stream);
            cuEventSynchronize(event);
            cuStreamBeginCapture(stream, CUstreamCaptureMode_enum(9)) => INVALID_VALUE;
        }
        let query = |mut mode| {
            rules!(t; cuThreadExchangeStreamCaptureMode(&mut mode););
            let status = status!(t; cuEventQuery(event));
            rules!(t; cuThreadExchangeStreamCaptureMode(&mut mode););
            status
        };
        let answer = |barred| if barred { CAPTURE_UNSUPPORTED } else { SUCCESS };
        for capture in [GLOBAL, LOCAL, RELAXED] {
            for caller in [GLOBAL, LOCAL, RELAXED] {
                let what = format!("a query in mode {} during mode {}", caller.0, capture.0);
                let barred = capture != RELAXED && caller != RELAXED;
                during(t, (stream, capture), &what, || query(caller), answer(barred));
                let elsewhere = || {
                    let mut status = SUCCESS;
                    t.elsewhere(|| status = query(caller));
                    status
                };
                let barred = capture == GLOBAL && caller == GLOBAL;
                during(t, (stream, capture), &what, elsewhere, answer(barred));
            }
        }
        rules! { t;
            cuThreadExchangeStreamCaptureMode(&mut CUstreamCaptureMode_enum(9)) => UNDEFINED_FLAG;
        }
    }

    fn unsafe_calls_are_those_that_may_wait_or_change_memory(t) {
        for (mode, barred) in [(LOCAL, CAPTURE_UNSUPPORTED), (RELAXED, SUCCESS)] {
            let (capture, other, event, buffer) =
                ((t.stream(), mode), t.stream(), t.event(0), t.zeros(8));
            let (spare, pinned, pages, registered) =
                (t.zeros(8), t.pinned(8), t.pages(1), t.pages(1));
            let (base, handle, module, array) =
                (reserved(t, 1), physical(t, 1), t.module(), array(t, 0));
            let graph = filling_graph(t, buffer, 1).0;
            let (executable, text) =
                (executable(t, graph), c".version 8.0\n.target sm_70\n.address_size 64\n");
            let shape = CUDA_ARRAY3D_DESCRIPTOR {
                Width: 4, Format: CUarray_format(3), NumChannels: 1, ..Default::default()
            };
            let mut pooled = 0;
            rules! { t;
                cuMemAllocAsync(&mut pooled, 8, other);
                cuMemHostRegister(registered, PAGE, 0);
                cuEventRecord(event, other);
                cuCtxSynchronize();
            }
            each_during! { t, capture;
                cuMemAlloc(&mut 0, 8) => barred;
                cuMemAllocPitch(&mut 0, &mut 0, 8, 2, 4) => barred;
                cuMemAllocManaged(&mut 0, 8, 1) => barred;
                cuMemAllocAsync(&mut 0, 8, other) => barred;
                cuMemFreeAsync(pooled, other) => barred;
                cuMemFree(spare) => barred;
                cuMemHostAlloc(&mut null_mut(), 8, 0) => barred;
                cuMemFreeHost(pinned) => barred;
                cuMemHostRegister(pages, PAGE, 0) => barred;
                cuMemHostUnregister(registered) => barred;
                cuArray3DCreate(&mut null_mut(), &shape) => barred;
                cuArrayDestroy(array) => barred;
                cuEventQuery(event) => barred;
                cuEventSynchronize(event) => barred;
                cuStreamQuery(other) => barred;
                cuStreamSynchronize(other) => barred;
                cuMemcpyDtoH(t.pages(1), buffer, 8) => SUCCESS;
                cuMemcpyDtoHAsync(t.pages(1), buffer, 8, other) => SUCCESS;
                cuMemsetD8Async(buffer, 0, 8, other) => SUCCESS;
                cuMemGetInfo(&mut 0, &mut 0) => SUCCESS;
                cuMemMap(base, GRANULE, 0, handle, 0) => SUCCESS;
                cuMemSetAccess(base, GRANULE, &READ_WRITE, 1) => SUCCESS;
                cuMemUnmap(base, GRANULE) => SUCCESS;
                cuMemRelease(handle) => SUCCESS;
                cuMemAddressFree(base, GRANULE) => SUCCESS;
                cuModuleLoadData(&mut null_mut(), text.as_ptr().cast()) => SUCCESS;
                cuModuleGetFunction(&mut null_mut(), module, c"add".as_ptr()) => SUCCESS;
                cuGraphInstantiateWithFlags(&mut null_mut(), graph, 0) => barred;
                cuGraphLaunch(executable, other) => SUCCESS;
                cuGraphExecDestroy(executable) => barred;
                cuGraphDestroy(graph) => SUCCESS;
                cuEventCreate(&mut null_mut(), 0) => SUCCESS;
                cuEventDestroy(event) => SUCCESS;
                cuStreamCreate(&mut null_mut(), 1) => SUCCESS;
                cuStreamDestroy(other) => SUCCESS;
            }
            // The sanitizer synchronizes the context to unload a module.
            if !custrata_testkit::is_sanitized() {
                each_during!(t, capture; cuModuleUnload(module) => barred;);
            }
        }
    }

    fn some_calls_invalidate_a_capture_of_any_mode(t) {
        for mode in [LOCAL, RELAXED] {
            let (stream, other, outside, inside) = (t.stream(), t.stream(), t.event(0), t.event(0));
            let (capture, graph) =
                ((stream, mode), executable(t, filling_graph(t, t.zeros(4), 1).0));
            rules!(t; cuEventRecord(outside, other); cuCtxSynchronize(););
            each_during! { t, capture;
                cuStreamSynchronize(stream) => CAPTURE_UNSUPPORTED;
                cuStreamQuery(stream) => CAPTURE_UNSUPPORTED;
                cuCtxSynchronize() => CAPTURE_UNSUPPORTED;
                cuCtxRecordEvent(t.primary, inside) => CAPTURE_UNSUPPORTED;
                cuGraphLaunch(graph, stream) => CAPTURE_UNSUPPORTED;
                cuStreamWaitEvent(stream, outside, 0) => CAPTURE_ISOLATION;
                cuStreamWaitEvent(stream, t.event(0), 0) => SUCCESS;
            }
            let record = || {
                rules!(t; cuEventRecord(inside, stream););
                inside
            };
            each_during! { t, capture;
                cuEventQuery(record()) => CAPTURED_EVENT;
                cuEventSynchronize(record()) => CAPTURED_EVENT;
            }
            rules! { t;
                cuStreamBeginCapture(stream, mode);
                cuEventElapsedTime(&mut 0.0, outside, record()) => CAPTURED_EVENT;
                cuStreamEndCapture(stream, &mut null_mut());
            }
            let merge = || {
                rules!(t; cuStreamBeginCapture(other, mode););
                let status = follow(t, other, stream, inside);
                rules!(t; cuStreamEndCapture(other, &mut null_mut()) => CAPTURE_INVALIDATED;);
                status
            };
            during(t, capture, "a merge", merge, CAPTURE_MERGE);
            rules! { t;
                cuEventQuery(inside) => INVALID_VALUE;
                cuStreamWaitEvent(other, inside, 0) => INVALID_VALUE;
                cuEventRecord(inside, other);
                cuEventSynchronize(inside);
            }
        }
    }

    fn a_invalidated_capture_refuses_work_until_it_ends(t) {
        let (stream, event, buffer) = (t.stream(), t.event(0), t.zeros(4));
        rules!(t; cuStreamEndCapture(stream, &mut null_mut()) => ILLEGAL_STATE;);
        t.check("the state before", state(t, stream), 0);
        rules!(t; cuStreamBeginCapture(stream, RELAXED); cuMemsetD32Async(buffer, 7, 1, stream););
        t.check("the state during", state(t, stream), 1);
        rules!(t; cuStreamQuery(stream) => CAPTURE_UNSUPPORTED;);
        t.check("the state when invalidated", state(t, stream), 2);
        rules! { t;
            cuMemsetD32Async(buffer, 7, 1, stream) => CAPTURE_INVALIDATED;
            cuEventRecord(event, stream) => CAPTURE_INVALIDATED;
            cuStreamQuery(stream) => CAPTURE_UNSUPPORTED;
            cuCtxSynchronize() => CAPTURE_UNSUPPORTED;
            cuStreamEndCapture(stream, &mut null_mut()) => CAPTURE_INVALIDATED;
        }
        t.check("captured work does not run", t.word(buffer), 0);
    }

    fn a_capture_ends_where_it_began_with_its_forks_joined(t) {
        let (origin, side, event, buffer) = (t.stream(), t.stream(), t.event(0), t.zeros(4));
        let fork = || {
            rules!(t; cuStreamBeginCapture(origin, LOCAL););
            t.check("a fork", follow(t, side, origin, event), SUCCESS);
            rules!(t; cuMemsetD8Async(buffer, 0, 1, side););
        };
        fork();
        t.check("a join", follow(t, origin, side, event), SUCCESS);
        rules!(t; cuStreamEndCapture(origin, &mut null_mut()););
        fork();
        rules!(t; cuStreamEndCapture(origin, &mut null_mut()) => CAPTURE_UNJOINED;);
        t.check("the fork's state afterwards", state(t, side), 0);
        fork();
        rules! { t;
            cuStreamEndCapture(side, &mut null_mut()) => CAPTURE_UNMATCHED;
            cuStreamEndCapture(origin, &mut null_mut()) => CAPTURE_INVALIDATED;
            cuStreamBeginCapture(origin, LOCAL);
            cuStreamBeginCapture(origin, LOCAL) => ILLEGAL_STATE;
            cuStreamEndCapture(origin, &mut null_mut());
            cuStreamBeginCapture(LEGACY, LOCAL) => CAPTURE_UNSUPPORTED;
            cuStreamBeginCapture(PER_THREAD, LOCAL);
            cuStreamEndCapture(PER_THREAD, &mut null_mut());
        }
        for (mode, expected) in [(RELAXED, SUCCESS), (LOCAL, CAPTURE_WRONG_THREAD)] {
            rules!(t; cuStreamBeginCapture(origin, mode););
            t.elsewhere(|| rules! { t;
                cuCtxSetCurrent(t.primary);
                cuStreamEndCapture(origin, &mut null_mut()) => expected;
            });
            t.check("the state afterwards", state(t, origin), 0);
        }
    }

    fn the_legacy_stream_is_barred_while_a_blocking_stream_captures(t) {
        let (mut blocking, buffer, event) = (null_mut(), t.zeros(4), t.event(0));
        rules!(t; cuStreamCreate(&mut blocking, 0););
        for (stream, expected) in [(t.stream(), SUCCESS), (blocking, CAPTURE_IMPLICIT)] {
            each_during! { t, (stream, RELAXED);
                cuStreamSynchronize(LEGACY) => expected;
                cuMemsetD8(buffer, 0, 4) => expected;
                cuEventRecord(event, LEGACY) => expected;
            }
            rules! { t;
                cuStreamBeginCapture(stream, RELAXED);
                cuStreamIsCapturing(LEGACY, &mut CUstreamCaptureStatus(0)) => expected;
                cuStreamEndCapture(stream, &mut null_mut());
            }
            let fork = || follow(t, LEGACY, stream, event);
            during(t, (stream, RELAXED), "a fork to it", fork, CAPTURE_IMPLICIT);
        }
    }

    fn a_capture_holds_copies_of_any_memory(t) {
        let (stream, buffer, pinned, managed) =
            (t.stream(), t.zeros(8), t.pinned(8), t.managed(PAGE));
        each_during! { t, (stream, RELAXED);
            cuMemcpyHtoDAsync(buffer, pinned, 8, stream) => SUCCESS;
            cuMemcpyHtoDAsync(buffer, t.pages(1), 8, stream) => SUCCESS;
            cuMemcpyDtoHAsync(t.pages(1), buffer, 8, stream) => SUCCESS;
            cuMemPrefetchAsync(managed, PAGE, 0, stream) => CAPTURE_UNSUPPORTED;
            cuStreamAttachMemAsync(stream, managed, 0, 4) => CAPTURE_UNSUPPORTED;
        }
        rules! { t;
            cuStreamBeginCapture(stream, LOCAL);
            cuMemAllocAsync(&mut 0, 8, stream) => MEMORY_NODE;
            cuStreamEndCapture(stream, &mut null_mut());
        }
    }
}
