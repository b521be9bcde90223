//! The driver's own rules of capture, which the simulator has to share. These ruin captures, or
//! would ruin other tests' calls, so on a GPU each has a process of its own.

use std::{ptr, thread};

use custrata_driver::sys::{CUresult, CUstream, CUstreamCaptureMode as Mode, CallError};
use custrata_driver::{Event, EventFlags, Result, Stream};
use custrata_testkit::{Gpu, on_both_drivers};

const GLOBAL: Mode = Mode::CU_STREAM_CAPTURE_MODE_GLOBAL;
const LOCAL: Mode = Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
const RELAXED: Mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
const FINE: CUresult = CUresult::CUDA_SUCCESS;
const UNSUPPORTED: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
const INVALIDATED: CUresult = CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;

/// Makes one driver call with the context current, and gives its status.
macro_rules! status {
    ($gpu:expr, $function:ident($($argument:expr),*)) => {{
        let _current = $gpu.context.make_current().unwrap();
        // SAFETY: each test's handles and locals outlive its calls.
        let outcome: Result<(), CallError> = unsafe { $gpu.driver().$function($($argument),*) };
        outcome.err().map_or(FINE, |error| error.status())
    }};
}

/// A stream that the test alone submits to.
struct Bare(Stream, usize);

impl Bare {
    fn new(gpu: &Gpu) -> Result<Self> {
        let stream = gpu.stream()?;
        let raw = stream.with_raw(0_u32, |raw| raw.expose_provenance())?;
        Ok(Self(stream, raw))
    }

    fn raw(&self) -> CUstream {
        ptr::with_exposed_provenance_mut(self.1)
    }

    fn end(&self, gpu: &Gpu) -> CUresult {
        let mut graph = ptr::null_mut();
        let ending = status!(gpu, cuStreamEndCapture(self.raw(), &raw mut graph));
        assert_eq!(graph.is_null(), ending != FINE);
        assert!(graph.is_null() || status!(gpu, cuGraphDestroy(graph)) == FINE);
        ending
    }

    /// The status of `call` during a capture, and that of the capture's end.
    fn during(&self, gpu: &Gpu, mode: Mode, call: impl FnOnce() -> CUresult) -> [CUresult; 2] {
        assert_eq!(status!(gpu, cuStreamBeginCapture(self.raw(), mode)), FINE);
        [call(), self.end(gpu)]
    }
}

fn finished_event(gpu: &Gpu, stream: &Bare) -> Result<Event> {
    let event = gpu.context.new_event(EventFlags::DISABLE_TIMING)?;
    stream.0.record(&event)?;
    event.synchronize().map(|()| event)
}

on_both_drivers!(isolated the_modes_of_thread_and_capture_govern_unsafe_calls);
fn the_modes_of_thread_and_capture_govern_unsafe_calls(gpu: &Gpu) -> Result<()> {
    let stream = Bare::new(gpu)?;
    let event = finished_event(gpu, &stream)?;
    let query = |mut mode| {
        assert_eq!(status!(gpu, cuThreadExchangeStreamCaptureMode(&raw mut mode)), FINE);
        let outcome = status!(gpu, cuEventQuery(event.as_raw()));
        assert_eq!(status!(gpu, cuThreadExchangeStreamCaptureMode(&raw mut mode)), FINE);
        outcome
    };
    let expected = |barred| if barred { [UNSUPPORTED, INVALIDATED] } else { [FINE; 2] };
    for capture in [GLOBAL, LOCAL, RELAXED] {
        for caller in [GLOBAL, LOCAL, RELAXED] {
            let here = stream.during(gpu, capture, || query(caller));
            assert_eq!(
                here,
                expected(capture != RELAXED && caller != RELAXED),
                "{capture:?} {caller:?}"
            );
            let elsewhere = stream.during(gpu, capture, || {
                thread::scope(|scope| scope.spawn(|| query(caller)).join().unwrap())
            });
            assert_eq!(
                elsewhere,
                expected(capture == GLOBAL && caller == GLOBAL),
                "{capture:?} {caller:?}"
            );
        }
    }
    Ok(())
}

on_both_drivers!(isolated some_calls_ruin_even_a_relaxed_capture);
fn some_calls_ruin_even_a_relaxed_capture(gpu: &Gpu) -> Result<()> {
    let (stream, other) = (Bare::new(gpu)?, Bare::new(gpu)?);
    let (outside, inside) = (finished_event(gpu, &other)?, finished_event(gpu, &other)?);
    let (raw, outside, inside) = (stream.raw(), outside.as_raw(), inside.as_raw());
    let calls: [&dyn Fn() -> CUresult; _] = [
        &|| status!(gpu, cuStreamSynchronize(raw)),
        &|| status!(gpu, cuStreamQuery(raw)),
        &|| status!(gpu, cuCtxSynchronize()),
        &|| status!(gpu, cuStreamWaitEvent(raw, outside, 0)),
        &|| {
            assert_eq!(status!(gpu, cuEventRecord(inside, raw)), FINE);
            status!(gpu, cuEventQuery(inside))
        },
        &|| {
            assert_eq!(status!(gpu, cuEventRecord(inside, raw)), FINE);
            other.during(gpu, RELAXED, || status!(gpu, cuStreamWaitEvent(other.raw(), inside, 0)))
                [0]
        },
    ];
    let expected = [
        UNSUPPORTED,
        UNSUPPORTED,
        UNSUPPORTED,
        CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        CUresult::CUDA_ERROR_CAPTURED_EVENT,
        CUresult::CUDA_ERROR_STREAM_CAPTURE_MERGE,
    ];
    let outcomes = calls.map(|call| stream.during(gpu, RELAXED, call));
    assert_eq!(outcomes, expected.map(|status| [status, INVALIDATED]));
    Ok(())
}

on_both_drivers!(isolated a_capture_ends_where_it_began_with_its_forks_joined);
fn a_capture_ends_where_it_began_with_its_forks_joined(gpu: &Gpu) -> Result<()> {
    let (origin, side) = (Bare::new(gpu)?, Bare::new(gpu)?);
    let (event, bytes) = (finished_event(gpu, &side)?, origin.0.alloc::<u8>(1)?);
    let follow = |later: &Bare, earlier: &Bare| {
        assert_eq!(status!(gpu, cuEventRecord(event.as_raw(), earlier.raw())), FINE);
        status!(gpu, cuStreamWaitEvent(later.raw(), event.as_raw(), 0))
    };
    let fork = || {
        assert_eq!(follow(&side, &origin), FINE);
        status!(gpu, cuMemsetD8Async(bytes.address(), 0, 1, side.raw()))
    };
    let joined = origin.during(gpu, LOCAL, || [fork(), follow(&origin, &side)][1]);
    assert_eq!(joined, [FINE; 2]);
    let unjoined = origin.during(gpu, LOCAL, fork);
    assert_eq!(unjoined, [FINE, CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED]);
    let on_the_fork = origin.during(gpu, LOCAL, || [fork(), side.end(gpu)][1]);
    assert_eq!(on_the_fork[0], CUresult::CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    let twice =
        origin.during(gpu, LOCAL, || status!(gpu, cuStreamBeginCapture(origin.raw(), LOCAL)));
    assert_eq!(twice[0], CUresult::CUDA_ERROR_ILLEGAL_STATE);
    assert_eq!(status!(gpu, cuStreamBeginCapture(ptr::null_mut(), LOCAL)), UNSUPPORTED);

    assert_eq!(status!(gpu, cuStreamBeginCapture(origin.raw(), LOCAL)), FINE);
    let elsewhere = thread::scope(|scope| scope.spawn(|| origin.end(gpu)).join().unwrap());
    assert_eq!(elsewhere, CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    Ok(())
}

on_both_drivers!(isolated the_default_stream_is_barred_while_a_blocking_stream_captures);
fn the_default_stream_is_barred_while_a_blocking_stream_captures(gpu: &Gpu) -> Result<()> {
    let (mut raw, stream) = (ptr::null_mut(), Bare::new(gpu)?);
    assert_eq!(status!(gpu, cuStreamCreate(&raw mut raw, 0)), FINE);
    let blocking = Bare(stream.0.clone(), raw.expose_provenance());
    let use_default = || status!(gpu, cuStreamSynchronize(ptr::null_mut()));
    assert_eq!(stream.during(gpu, RELAXED, use_default), [FINE; 2]);
    let implicit = CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    assert_eq!(blocking.during(gpu, RELAXED, use_default), [implicit, INVALIDATED]);
    assert_eq!(status!(gpu, cuStreamDestroy(raw)), FINE);
    Ok(())
}

on_both_drivers!(isolated our_calls_do_not_harm_another_librarys_global_capture);
fn our_calls_do_not_harm_another_librarys_global_capture(gpu: &Gpu) -> Result<()> {
    let (foreign, stream) = (Bare::new(gpu)?, gpu.stream()?);
    let ours = || -> Result<()> {
        let (mut values, mut pinned) = (stream.upload(&[1_u32])?, gpu.context.alloc_pinned(1)?);
        stream.replay(&stream.capture(|stream| stream.fill(&mut values, 2))?)?;
        stream.copy(&values, &mut pinned)?;
        assert_eq!(*pinned.read()?, [2]);
        drop((values, pinned));
        gpu.device().wait_for_cleanup();
        Ok(())
    };
    assert_eq!(foreign.during(gpu, GLOBAL, || ours().map(|()| FINE).unwrap()), [FINE; 2]);
    Ok(())
}
