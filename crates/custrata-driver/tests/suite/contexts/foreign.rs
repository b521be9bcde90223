//! Other libraries' contexts and streams, and ours in their hands.

use std::ptr;

use custrata_driver::sys::CUstream;
use custrata_driver::{Context, ContextFlags, Device, ErrorKind, Result};
use custrata_sim::{Simulator, ViolationKind};
use custrata_testkit::{Gpu, Kernels, LATE, on_both_drivers};

use super::{release_raw, retain_raw};

on_unused_devices!(a_borrowed_context_is_used_and_left_alive);
fn a_borrowed_context_is_used_and_left_alive(device: &Device, _: Option<&Simulator>) -> Result<()> {
    let (driver, mut theirs) = (device.driver(), ptr::null_mut());
    // SAFETY: the pointer is to a live local.
    unsafe { driver.cuCtxCreate(&raw mut theirs, 0, device.as_raw()) }?;
    assert_eq!(Context::current(driver).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(Context::current_raw(driver)?, Some(theirs));
    // SAFETY: the context is destroyed after our cleanup.
    let borrow = || unsafe { Context::borrow_raw(driver, theirs) };
    let stream = borrow()?.new_stream()?;
    let mut values = borrow()?.new_stream()?.zeros::<u32>(4)?;
    Kernels::load(&borrow()?)?.increase(&stream, &mut values, 8)?;
    assert_eq!(stream.download(&values)?, [8; 4]);
    assert!(!device.primary_state()?.active);
    drop((stream, values));
    device.wait_for_cleanup();
    // SAFETY: the context is current, and nothing of ours is left in it.
    Ok(unsafe { driver.cuCtxSynchronize().and_then(|()| driver.cuCtxDestroy(theirs)) }?)
}

on_unused_devices!(a_borrowed_primary_context_is_retained);
fn a_borrowed_primary_context_is_retained(device: &Device, _: Option<&Simulator>) -> Result<()> {
    // SAFETY: the context is retained.
    let context = unsafe { Context::borrow_raw(device.driver(), retain_raw(device)?) }?;
    release_raw(device)?;
    assert!(device.primary_state()?.active && context == device.primary_context()?);
    // SAFETY: null is allowed.
    let refusal = unsafe { Context::borrow_raw(device.driver(), ptr::null_mut()) }.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    Ok(())
}

on_both_drivers!(buffers_outlive_a_borrowed_stream);
fn buffers_outlive_a_borrowed_stream(gpu: &Gpu) -> Result<()> {
    let (kernels, ours, mut theirs) = (gpu.kernels()?, gpu.stream()?, ptr::null_mut());
    let mut values = ours.zeros::<u32>(256)?;
    // SAFETY: the pointer is to a live local.
    gpu.context.call(|driver| unsafe { driver.cuStreamCreate(&raw mut theirs, 1) })?;
    // SAFETY: the stream is destroyed after the handle is dropped.
    let borrowed = unsafe { gpu.context.borrow_stream(theirs) }?;
    kernels.delay(&borrowed, LATE)?;
    kernels.increase(&borrowed, &mut values, 2)?;
    drop(borrowed);
    // SAFETY: nothing submits to the stream any more.
    gpu.context.call(|driver| unsafe { driver.cuStreamDestroy(theirs) })?;
    assert_eq!(ours.download(&values)?, [2; 256]);
    Ok(())
}

on_both_drivers!(isolated only_streams_of_the_context_can_be_borrowed);
fn only_streams_of_the_context_can_be_borrowed(gpu: &Gpu) -> Result<()> {
    // SAFETY: each handle is a default stream's, or of a stream that outlives the result.
    let borrow = |raw: CUstream| unsafe { gpu.context.borrow_stream(raw) }.map_err(|e| e.kind());
    assert!(borrow(ptr::null_mut()).unwrap().is_default());
    assert!(borrow(ptr::without_provenance_mut(1)).unwrap().is_default());
    assert_eq!(borrow(ptr::without_provenance_mut(2)), Err(ErrorKind::InvalidInput));
    let alien = gpu.device().new_context(ContextFlags::empty())?.new_stream()?;
    assert_eq!(borrow(alien.share_raw()?), Err(ErrorKind::ContextMismatch));
    if let Some(sim) = &gpu.sim {
        let kinds: Vec<_> = sim.take_violations().iter().map(|found| found.kind()).collect();
        assert_eq!(kinds, [ViolationKind::WrongContext]);
    }
    Ok(())
}

on_both_drivers!(our_work_on_a_shared_stream_is_not_held_up_by_later_foreign_work);
fn our_work_on_a_shared_stream_is_not_held_up_by_later_foreign_work(gpu: &Gpu) -> Result<()> {
    let (shared, reader) = (gpu.stream()?, gpu.stream()?);
    // SAFETY: `shared` outlives the handle, which stands for the other library.
    let library = unsafe { gpu.context.borrow_stream(shared.share_raw()?) }?;
    let mut values = shared.alloc::<u8>(16)?;
    let mut copy = gpu.context.alloc_pinned::<u8>(16)?;
    shared.fill(&mut values, 3)?;
    let _stall = custrata_testkit::Stall::new(&library)?;
    reader.copy(&values, &mut copy)?;
    assert_eq!(*copy.read()?, [3; 16]);
    assert!(!shared.is_idle()?, "the stream does know of the foreign work");
    Ok(())
}
