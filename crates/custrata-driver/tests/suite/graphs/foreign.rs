//! Another library's capture. A ruined one would fail other tests' calls, so on a GPU this has a
//! process of its own.

use std::ptr;

use custrata_driver::Result;
use custrata_driver::sys::CUstreamCaptureMode;
use custrata_testkit::{Gpu, on_both_drivers};

on_both_drivers!(isolated our_calls_do_not_harm_another_librarys_global_capture);
fn our_calls_do_not_harm_another_librarys_global_capture(gpu: &Gpu) -> Result<()> {
    let (driver, stream, _current) = (gpu.driver(), gpu.stream()?, gpu.context.make_current()?);
    let (mut foreign, mut graph) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the pointer is to a live local, and the stream is new.
    unsafe {
        driver.cuStreamCreate(&raw mut foreign, 1)?;
        driver.cuStreamBeginCapture(foreign, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    }
    let (mut values, mut pinned) = (stream.upload(&[1_u32])?, gpu.context.alloc_pinned(1)?);
    stream.replay(&stream.capture(|stream| stream.fill(&mut values, 2))?)?;
    stream.copy(&values, &mut pinned)?;
    assert_eq!(*pinned.read()?, [2]);
    drop((values, pinned));
    gpu.device().wait_for_cleanup();
    // SAFETY: the stream and the graph are the test's own.
    unsafe {
        driver.cuStreamEndCapture(foreign, &raw mut graph)?;
        driver.cuGraphDestroy(graph)?;
        Ok(driver.cuStreamDestroy(foreign)?)
    }
}

on_both_drivers!(isolated a_download_on_a_stream_that_another_library_captures_fails);
fn a_download_on_a_stream_that_another_library_captures_fails(gpu: &Gpu) -> Result<()> {
    let (driver, stream, _current) = (gpu.driver(), gpu.stream()?, gpu.context.make_current()?);
    let (values, raw) = (stream.upload(&[1_u32])?, stream.share_raw()?);
    stream.synchronize()?;
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the stream is alive.
    unsafe { driver.cuStreamBeginCapture(raw, mode) }?;
    // No wait can succeed until this thread ends the capture.
    let error = stream.download(&values).unwrap_err();
    assert!(error.to_string().contains("STREAM_CAPTURE"), "{error}");
    // SAFETY: the stream is alive, and the output is a live temporary.
    assert!(unsafe { driver.cuStreamEndCapture(raw, &mut ptr::null_mut()) }.is_err());
    assert_eq!(stream.download(&values)?, [1]);
    Ok(())
}
