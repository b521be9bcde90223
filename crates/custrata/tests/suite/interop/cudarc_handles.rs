//! Contexts, streams and errors between cudarc and us.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use custrata::interop::cudarc::{SharedStream, export_context, import_context};
use custrata::sim::Simulator;
use custrata::sys::CUresult;
use custrata::{Context, ContextFlags, Device, Error, ErrorKind, GIB, Result, Runtime};
use custrata_testkit::Gpu;

use super::{delay, export, with_cudarc};

pub fn import(context: &Context, stream: &Arc<CudaStream>) -> Result<SharedStream> {
    // SAFETY: as in `export`.
    unsafe { SharedStream::import(context, stream) }
}

/// A context that cudarc destroys with its last handle.
pub fn own_context(gpu: &Gpu) -> Result<Arc<CudaContext>> {
    let (driver, device, mut raw) = (gpu.driver(), gpu.device().as_raw(), ptr::null_mut());
    // SAFETY: the pointer is to a live local, and nothing else has the new context.
    unsafe {
        driver.cuCtxCreate(&raw mut raw, 0, device)?;
        driver.cuCtxPopCurrent(ptr::null_mut())?;
        Ok(CudaContext::from_raw_context(0, device, raw.cast())?)
    }
}

with_cudarc!(a_primary_context_is_the_same_in_both_crates);
fn a_primary_context_is_the_same_in_both_crates(gpu: &Gpu) -> Result<()> {
    let theirs = CudaContext::new(0)?;
    assert_eq!(import_context(gpu.driver(), &theirs)?, gpu.context);
    assert_eq!(export_context(&gpu.context)?, theirs);
    Ok(())
}

with_cudarc!(their_context_and_stream_live_as_long_as_our_handles);
fn their_context_and_stream_live_as_long_as_our_handles(gpu: &Gpu) -> Result<()> {
    let theirs = own_context(gpu)?;
    let (context, their_stream) = (import_context(gpu.driver(), &theirs)?, theirs.new_stream()?);
    let watched = (Arc::downgrade(&theirs), Arc::downgrade(&their_stream));
    let runtime = Runtime::builder().context(&context).build()?;
    let stream = runtime.device_pool().attach(import(&context, &their_stream)?.stream())?;
    drop((theirs, their_stream, context));
    let values = stream.upload(&[1_u32, 2, 3])?;
    assert_eq!(runtime.device_pool().stats().live_blocks, 1);

    let alive = || {
        gpu.device().wait_for_cleanup();
        (watched.0.strong_count() > 0, watched.1.strong_count() > 0)
    };
    assert_eq!(alive(), (true, true));
    drop(stream);
    assert_eq!(alive(), (true, false));
    assert_eq!(runtime.stream().download(&values)?, [1, 2, 3]);
    drop((values, runtime));
    assert_eq!(alive(), (false, false));
    Ok(())
}

with_cudarc!(our_stream_lives_as_long_as_their_handle);
fn our_stream_lives_as_long_as_their_handle(gpu: &Gpu) -> Result<()> {
    let shared = export(&gpu.stream()?)?;
    let (theirs, watched) = (shared.cudarc().clone(), Arc::downgrade(shared.stream().timeline()));
    drop(shared);
    gpu.device().wait_for_cleanup();
    assert_eq!(theirs.clone_dtoh(&theirs.clone_htod(&[4_u8, 5])?)?, [4, 5]);
    theirs.synchronize()?;

    drop(theirs);
    assert!(watched.strong_count() > 0);
    drop(export(&gpu.stream()?)?);
    gpu.device().wait_for_cleanup();
    assert_eq!(watched.strong_count(), 0);
    Ok(())
}

with_cudarc!(their_stream_lives_as_long_as_a_handle_that_we_gave_back);
fn their_stream_lives_as_long_as_a_handle_that_we_gave_back(gpu: &Gpu) -> Result<()> {
    let original = CudaContext::new(0)?.new_stream()?;
    let watched = Arc::downgrade(&original);
    let given_back = export(import(&gpu.context, &original)?.stream())?.cudarc().clone();
    drop(original);
    gpu.device().wait_for_cleanup();
    assert!(watched.strong_count() > 0);
    given_back.synchronize()?;

    drop(given_back);
    drop(export(&gpu.stream()?)?);
    gpu.device().wait_for_cleanup();
    assert_eq!(watched.strong_count(), 0);
    Ok(())
}

with_cudarc!(cudarc_orders_its_own_slices_on_a_stream_of_ours);
fn cudarc_orders_its_own_slices_on_a_stream_of_ours(gpu: &Gpu) -> Result<()> {
    let shared = export(&gpu.stream()?)?;
    let default = shared.cudarc().context().default_stream();
    let mut slice = default.clone_htod(&[7_u32; 64])?;
    delay(shared.stream())?;
    shared.cudarc().memset_zeros(&mut slice)?;
    assert_eq!(default.clone_dtoh(&slice)?, [0; 64]);
    Ok(())
}

with_cudarc!(what_cannot_be_shared_is_refused);
fn what_cannot_be_shared_is_refused(gpu: &Gpu) -> Result<()> {
    let (theirs, created) =
        (CudaContext::new(0)?, gpu.device().new_context(ContextFlags::empty())?);
    let other_driver = Simulator::new().driver();
    let elsewhere = Device::new(&other_driver, 0)?.primary_context()?;
    // SAFETY: no stream is shared.
    let export_to_theirs = |stream: &_| unsafe { SharedStream::export(stream, &theirs) };
    let in_capture = gpu.stream()?.capture(|stream| export_to_theirs(stream).map(drop));
    let refusals = [
        (export_context(&created).err(), ErrorKind::Unsupported),
        (export_context(&elsewhere).err(), ErrorKind::ContextMismatch),
        (import_context(&other_driver, &theirs).err(), ErrorKind::ContextMismatch),
        (import(&created, &theirs.default_stream()).err(), ErrorKind::ContextMismatch),
        (import(&gpu.context, &theirs.per_thread_stream()).err(), ErrorKind::InvalidInput),
        (export_to_theirs(&created.new_stream()?).err(), ErrorKind::ContextMismatch),
        (in_capture.err(), ErrorKind::NotAllowed),
    ];
    for (case, (error, kind)) in refusals.into_iter().enumerate() {
        assert_eq!(error.map(|error| error.kind()), Some(kind), "case {case}");
    }
    Ok(())
}

#[test]
fn a_context_of_a_simulator_in_the_process_is_refused_without_a_panic() -> Result<()> {
    let context = Device::new(&Simulator::new().driver(), 0)?.primary_context()?;
    let error = export_context(&context).unwrap_err();
    // The kind of error depends on whether this machine has a driver and a GPU.
    let kinds = [ErrorKind::NoDriver, ErrorKind::ContextMismatch, ErrorKind::Driver];
    assert!(kinds.contains(&error.kind()) && error.to_string().contains("cudarc"), "{error:?}");
    Ok(())
}

with_cudarc!(their_errors_keep_their_status);
fn their_errors_keep_their_status(_: &Gpu) -> Result<()> {
    let refused = CudaContext::new(0)?.default_stream().alloc_zeros::<u8>(1024 * GIB);
    let error = Error::from(refused.unwrap_err());
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(error.status(), Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    Ok(())
}
