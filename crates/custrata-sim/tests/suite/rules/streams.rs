//! Streams, events and host functions.

use std::ffi::c_void;

use super::*;

const NO_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

ask_both_drivers! {
    fn streams_check_flags_and_clamp_priorities(t) {
        let (mut stream, mut least, mut most, mut priority) = (null_mut(), 9, 9, 9);
        rules! { t;
            cuStreamCreate(null_mut(), 0) => INVALID_VALUE;
            cuStreamCreate(&mut stream, 8) => INVALID_VALUE;
            cuStreamDestroy(null_mut()) => INVALID_HANDLE;
            cuStreamDestroy(LEGACY) => INVALID_HANDLE;
            cuStreamDestroy(PER_THREAD) => INVALID_HANDLE;
            cuLaunchHostFunc(LEGACY, None, null_mut()) => INVALID_VALUE;
            cuCtxGetStreamPriorityRange(&mut least, &mut most);
        }
        for (asked, given) in [(-100, most), (100, least)] {
            rules! { t;
                cuStreamCreateWithPriority(&mut stream, 0, asked);
                cuStreamGetPriority(stream, &mut priority);
            }
            t.check("a clamped priority", priority, given);
        }
        let ids = [null_mut(), LEGACY, PER_THREAD, stream].map(|stream| {
            let (mut id, mut flags) = (0, 9);
            rules!(t; cuStreamGetId(stream, &mut id); cuStreamGetFlags(stream, &mut flags););
            t.check("a blocking stream's flags", flags, 0);
            id
        });
        t.check("null is the legacy stream", ids[0] == ids[1], true);
        t.check("the others differ", ids[1] != ids[2] && ids[2] != ids[3], true);
    }

    fn the_legacy_stream_and_blocking_streams_wait_for_each_other(t) {
        let (mut blocking, apart, event) = (null_mut(), t.stream(), t.event(NO_TIMING));
        let (buffer, other) = (t.zeros(8), t.zeros(8));
        rules!(t; cuStreamCreate(&mut blocking, 0););
        for (stalled, follower) in
            [(blocking, LEGACY), (LEGACY, blocking), (PER_THREAD, LEGACY), (LEGACY, PER_THREAD)]
        {
            let stall = t.stall(stalled);
            rules! { t;
                cuMemsetD8Async(buffer, 1, 8, follower);
                cuEventRecord(event, follower);
                cuMemsetD8Async(other, 1, 8, apart);
                cuStreamSynchronize(apart);
                cuEventQuery(event) => NOT_READY;
                cuStreamQuery(follower) => NOT_READY;
            }
            drop(stall);
            rules!(t; cuCtxSynchronize(););
        }
        let _stall = t.stall(blocking);
        rules! { t;
            cuStreamQuery(LEGACY) => NOT_READY;
            cuMemsetD8Async(buffer, 1, 8, PER_THREAD);
            cuStreamSynchronize(PER_THREAD);
            cuStreamQuery(blocking) => NOT_READY;
        }
    }

    fn events_check_their_flags_and_their_state(t) {
        let (stream, start, end, untimed) =
            (t.stream(), t.event(0), t.event(0), t.event(NO_TIMING));
        rules! { t;
            cuEventCreate(&mut null_mut(), 64) => INVALID_VALUE;
            cuEventCreate(&mut null_mut(), INTERPROCESS) => INVALID_VALUE;
            cuEventQuery(null_mut()) => INVALID_HANDLE;
            cuEventDestroy(null_mut()) => INVALID_HANDLE;
            cuStreamWaitEvent(stream, start, 8) => INVALID_VALUE;
            cuEventQuery(start);
            cuEventSynchronize(start);
            cuStreamWaitEvent(stream, start, 0);
            cuEventRecord(start, stream);
            cuEventRecord(untimed, stream);
            cuStreamSynchronize(stream);
            cuEventElapsedTime(&mut 0.0, start, end) => INVALID_HANDLE;
            cuEventElapsedTime(&mut 0.0, start, untimed) => INVALID_HANDLE;
        }
        let (stall, mut backwards) = (t.stall(stream), 1.0);
        rules! { t;
            cuEventRecord(end, stream);
            cuEventQuery(end) => NOT_READY;
            cuEventElapsedTime(&mut 0.0, start, end) => NOT_READY;
        }
        drop(stall);
        rules!(t; cuEventSynchronize(end); cuEventElapsedTime(&mut backwards, end, start););
        t.check("time backwards is negative", backwards < 0.0, true);
    }

    fn a_wait_binds_to_the_record_of_its_time_and_outlives_the_handles(t) {
        let ([first, second, idle], event) = ([(); 3].map(|()| t.stream()), t.event(NO_TIMING));
        let (buffer, copy, stall) = (t.zeros(4), t.zeros(4), t.stall(first));
        rules! { t;
            cuMemsetD32Async(buffer, 7, 1, first);
            cuEventRecord(event, first);
            cuStreamWaitEvent(second, event, 0);
            cuMemcpyDtoDAsync(copy, buffer, 4, second);
            cuEventRecord(event, idle);
            cuEventSynchronize(event);
            cuEventDestroy(event);
            cuStreamDestroy(first);
        }
        // Under the sanitizer, these calls would block until the stall ends.
        if !custrata_testkit::is_sanitized() {
            rules!(t; cuStreamQuery(second) => NOT_READY;);
        }
        drop(stall);
        t.check("the copy", t.word(copy), 7);
    }

    fn a_contexts_event_follows_all_its_streams_and_holds_up_none(t) {
        let (stream, event, buffer) = (t.stream(), t.event(NO_TIMING), t.zeros(4));
        let stall = t.stall(stream);
        rules! { t;
            cuCtxRecordEvent(t.primary, event);
            cuMemsetD8(buffer, 1, 4);
            cuStreamSynchronize(LEGACY);
            cuEventQuery(event) => NOT_READY;
        }
        drop(stall);
        rules!(t; cuEventSynchronize(event); cuStreamQuery(stream););
    }

    fn a_host_function_may_not_call_the_driver(t) {
        unsafe extern "C" fn ask(harness: *mut c_void) {
            let t = unsafe { &*harness.cast::<Harness>() };
            rules!(t; cuStreamQuery(LEGACY) => NOT_PERMITTED;);
        }
        // The harness is left to the host function meanwhile.
        let (stream, harness) = (t.stream(), (&raw const *t).cast_mut().cast());
        let statuses = [
            status!(t; cuLaunchHostFunc(stream, Some(ask), harness)),
            status!(t; cuStreamSynchronize(stream)),
        ];
        t.check("the stream goes on", statuses == [SUCCESS; 2], true);
    }

    fn a_process_cannot_open_its_own_events(t) {
        let (mut handle, shared) = (CUipcEventHandle::default(), t.event(INTERPROCESS | NO_TIMING));
        rules! { t;
            cuIpcGetEventHandle(&mut handle, t.event(NO_TIMING)) => INVALID_HANDLE;
            cuIpcGetEventHandle(&mut handle, shared);
            cuIpcOpenEventHandle(&mut null_mut(), handle) => INVALID_CONTEXT;
        }
    }
}
