//! The primary context's count, flags and reset.

use std::ptr;

use custrata_driver::{
    ContextFlags, Device, ErrorKind, EventFlags, GreenContext, Result, Stream, TextureDescriptor,
};
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::{Kernels, MIB};

use super::{release_raw, retain_raw};

fn live_the_slower_kinds(stream: &Stream) -> Result<()> {
    let context = stream.context();
    drop(context.alloc_array::<u8>([2, 2])?.texture(&TextureDescriptor::new())?);
    drop((context.alloc_managed::<u8>(64)?, context.alloc_pitched::<u8, 2>([2, 2])?));
    context.reserve_growable::<u8>(64)?.grow_to(64)?;
    drop(context.driver_pool()?.attach(stream)?.alloc::<u8>(64)?);
    drop(stream.capture(|stream| stream.zeros::<u8>(64).map(drop))?);
    drop(GreenContext::new(&context.device().split_sms(8)?.groups()[..1])?.new_stream()?);
    assert!(context.alloc_array::<u8>([1 << 30, 1 << 30]).is_err());
    assert!(stream.capture(Stream::synchronize).is_err());
    Ok(())
}

/// Whether the context is active, and our retains of it, once cleanup is over.
fn settled(device: &Device) -> Result<(bool, usize)> {
    device.wait_for_cleanup();
    device.primary_state().map(|state| (state.active, state.own_retains))
}

on_unused_devices!(buffers_keep_the_context_alive_in_every_order_of_drop);
fn buffers_keep_the_context_alive_in_every_order_of_drop(
    device: &Device,
    _: Option<&Simulator>,
) -> Result<()> {
    let stream = || Device::new(device.driver(), 0)?.new_stream();
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        assert_eq!(settled(device)?, (false, 0));
        let a = stream()?.upload(&[2_u32; 64])?;
        let (mut b, mut sum) = (stream()?.alloc(64)?, stream()?.alloc(64)?);
        stream()?.copy(&a, &mut b)?;
        Kernels::load(a.context())?.add(&stream()?, &a, &b, &mut sum)?;
        assert_eq!(stream()?.download(&sum)?, [4; 64]);
        let mut buffers = [Some(a), Some(b), Some(sum)];
        for index in order {
            assert_eq!(settled(device)?, (true, 1));
            buffers[index] = None;
        }
    }
    assert_eq!(settled(device)?, (false, 0));
    Ok(())
}

on_unused_devices!(a_thousand_lives_leave_only_the_other_librarys_count);
fn a_thousand_lives_leave_only_the_other_librarys_count(
    device: &Device,
    sim: Option<&Simulator>,
) -> Result<()> {
    retain_raw(device)?;
    for round in 0..if custrata_testkit::is_sanitized() { 50 } else { 1000 } {
        let stream = device.new_stream()?;
        let context = stream.context();
        drop((stream.alloc::<u8>(64)?, context.alloc_pinned::<u8>(64)?, stream.checkpoint()?));
        drop((device.new_event(EventFlags::empty())?, device.default_stream()?));
        // SAFETY: it is PTX.
        drop(unsafe { context.load_module(".version 8.0\n.target sm_70\n.address_size 64\n") }?);
        // SAFETY: it is text.
        assert!(unsafe { context.load_module("no PTX") }.is_err());
        // These take a GPU milliseconds each.
        if sim.is_some() || round % 50 == 0 {
            live_the_slower_kinds(&stream)?;
        }
        if round % 10 == 0 {
            assert_eq!(stream.alloc::<u8>(1 << 46).unwrap_err().kind(), ErrorKind::OutOfMemory);
            drop(stream);
            assert_eq!(settled(device)?, (true, 0));
        }
    }
    assert_eq!(settled(device)?, (true, 0));
    if let Some(sim) = sim {
        sim.fail_function("cuDevicePrimaryCtxRetain", 0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(device.new_stream().unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert_eq!(device.default_stream()?.download(&device.new_stream()?.upload(&[7_u8])?)?, [7]);
    assert_eq!(settled(device)?, (true, 0));
    release_raw(device)?;
    assert_eq!(settled(device)?, (false, 0));
    Ok(())
}

on_unused_devices!(another_librarys_buffer_outlives_all_our_handles);
fn another_librarys_buffer_outlives_all_our_handles(
    device: &Device,
    _: Option<&Simulator>,
) -> Result<()> {
    let (driver, theirs, mut address) = (device.driver(), retain_raw(device)?, 0);
    // SAFETY: the context is retained, and the fill is of the new allocation.
    unsafe {
        driver.cuCtxPushCurrent(theirs)?;
        driver.cuMemAlloc(&raw mut address, MIB)?;
        driver.cuMemsetD8(address, 9, MIB)?;
    }
    let stream = device.new_stream()?;
    assert_eq!(stream.context().as_raw(), theirs);
    assert_eq!(stream.download(&stream.zeros::<u8>(4)?)?, [0; 4]);
    drop(stream);
    assert_eq!(settled(device)?, (true, 0));

    let mut bytes = vec![0_u8; MIB];
    // SAFETY: both sides hold that many bytes, and the allocation is not used again.
    unsafe {
        driver.cuMemcpyDtoH(bytes.as_mut_ptr().cast(), address, MIB)?;
        driver.cuMemFree(address)?;
        driver.cuCtxPopCurrent(ptr::null_mut())?;
    }
    assert!(bytes == vec![9; MIB]);
    release_raw(device)
}

on_unused_devices!(a_reset_is_refused_while_anything_of_ours_lives);
fn a_reset_is_refused_while_anything_of_ours_lives(
    device: &Device,
    _: Option<&Simulator>,
) -> Result<()> {
    // SAFETY: the other library has only a count.
    let reset = || unsafe { device.reset_primary_context() }.map_err(|error| error.kind());
    let work = || {
        let stream = device.new_stream()?;
        let (kernels, mut values) = (Kernels::load(stream.context())?, stream.zeros::<u32>(10)?);
        kernels.increase(&stream, &mut values, 3)?;
        assert_eq!(stream.download(&values)?, [3; 10]);
        Result::<_>::Ok((kernels, values))
    };
    retain_raw(device)?;
    let (kernels, mut values) = work()?;
    assert_eq!(reset(), Err(ErrorKind::Busy));
    kernels.increase(&device.new_stream()?, &mut values, 1)?;
    drop(kernels);
    assert_eq!(reset(), Err(ErrorKind::Busy));
    assert_eq!(device.new_stream()?.download(&values)?, [4; 10]);
    drop(values);
    assert_eq!(reset(), Ok(()));
    assert_eq!(settled(device)?, (false, 0));

    drop(work()?);
    assert_eq!(settled(device)?, (true, 0), "the reset leaves the other library's count");
    release_raw(device)
}

on_unused_devices!(primary_flags_are_set_before_and_during_use);
fn primary_flags_are_set_before_and_during_use(
    device: &Device,
    _: Option<&Simulator>,
) -> Result<()> {
    let flags = ContextFlags::SCHEDULE_BLOCKING_SYNC | ContextFlags::KEEP_LOCAL_MEMORY;
    device.set_primary_flags(flags)?;
    let state = device.primary_state()?;
    assert_eq!((state.active, state.flags), (false, flags));
    let context = device.primary_context()?;
    assert_eq!(context.flags()?, flags);
    let flags = ContextFlags::SCHEDULE_YIELD | ContextFlags::KEEP_LOCAL_MEMORY;
    device.set_primary_flags(flags)?;
    assert_eq!(device.primary_state()?.flags, flags);
    Ok(())
}

fn a_leaked_context_stays_active(driver: &custrata_driver::Driver) -> Result<()> {
    let device = Device::new(driver, 0)?;
    let raw = device.primary_context()?.leak().as_raw();
    assert_eq!(settled(&device)?, (true, 1));
    assert_eq!(device.primary_context()?.as_raw(), raw);
    assert_eq!(settled(&device)?, (true, 1));
    Ok(())
}

#[test]
fn a_leaked_context_stays_active_simulated() -> Result<()> {
    a_leaked_context_stays_active(&Simulator::new().driver())
}

#[test]
#[ignore = "needs a GPU"]
fn a_leaked_context_stays_active_real() {
    super::run_real(|device, _| a_leaked_context_stays_active(device.driver()));
}
