//! Borrowing other libraries' memory, and lending ours.

use std::ptr;
use std::sync::mpsc;

use custrata_driver::{DeviceBuffer, ErrorKind, PinnedBuffer, Result};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

use super::{is_dropped, kind_of};

on_both_drivers!(a_borrowed_pointer_keeps_its_owner_until_its_work_is_done);
fn a_borrowed_pointer_keeps_its_owner_until_its_work_is_done(gpu: &Gpu) -> Result<()> {
    let (stream, (alive, watch)) = (gpu.stream()?, mpsc::channel());
    let (mut theirs, mut copy) = (gpu.context.alloc::<u32>(4)?, stream.alloc::<u32>(3)?);
    gpu.context.copy_from_host(&[1, 2, 3, 4], &mut theirs)?;
    let second = theirs.address() + 4;
    // SAFETY: the owner keeps the elements alive, and nothing else can use them.
    let borrowed = unsafe { DeviceBuffer::from_raw(&gpu.context, second, 3, (theirs, alive)) }?;
    let stall = Stall::new(&stream)?;
    stream.copy(&borrowed, &mut copy)?;
    drop(borrowed);
    assert_eq!(watch.recv_timeout(LATE), Err(mpsc::RecvTimeoutError::Timeout));
    drop(stall);
    gpu.device().wait_for_cleanup();
    assert!(is_dropped(&watch));
    assert_eq!(stream.download(&copy)?, [2, 3, 4]);
    Ok(())
}

on_both_drivers!(foreign_work_on_a_pointer_is_ordered_once_declared);
fn foreign_work_on_a_pointer_is_ordered_once_declared(gpu: &Gpu) -> Result<()> {
    let (kernels, producer, consumer) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let theirs = gpu.context.alloc::<u32>(8)?;
    // SAFETY: `theirs` outlives the work, and is not used otherwise.
    let mut borrowed =
        unsafe { DeviceBuffer::<u32>::from_raw(&gpu.context, theirs.address(), 8, ()) }?;
    let address = borrowed.address();
    kernels.delay(&producer, LATE)?;
    // SAFETY: the buffer has 8 words.
    let fill = |raw| unsafe { gpu.driver().cuMemsetD32Async(address, 6, 8, raw) };
    producer.with_raw(&mut borrowed, fill)??;
    assert_eq!(consumer.download(&borrowed)?, [6; 8]);
    Ok(())
}

on_both_drivers!(foreign_pinned_memory_can_be_borrowed_and_pageable_cannot);
fn foreign_pinned_memory_can_be_borrowed_and_pageable_cannot(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut theirs = gpu.context.alloc_pinned::<u32>(4)?;
    let start = theirs.write()?.as_mut_ptr();
    // SAFETY: the owner keeps the elements alive and pinned, and nothing else can use them.
    let mut borrowed = unsafe { PinnedBuffer::from_raw(&gpu.context, start, 4, theirs) }?;
    kernels.increase(&stream, &mut borrowed, 2)?;
    assert_eq!(*borrowed.read()?, [2; 4]);

    let mut pageable = [0_u32; 4];
    // SAFETY: the elements are valid, and no buffer results.
    let refused = unsafe { PinnedBuffer::from_raw(&gpu.context, pageable.as_mut_ptr(), 4, ()) };
    assert_eq!(kind_of(refused), ErrorKind::InvalidInput);
    Ok(())
}

on_both_drivers!(impossible_pointers_are_refused_and_empty_ones_are_not);
fn impossible_pointers_are_refused_and_empty_ones_are_not(gpu: &Gpu) -> Result<()> {
    for (address, len) in [(0, 1), (0x1002, 1), (u64::MAX - 3, 2), (0x1000, usize::MAX)] {
        // SAFETY: no buffer results.
        let refused = unsafe { DeviceBuffer::<u32>::from_raw(&gpu.context, address, len, ()) };
        assert_eq!(kind_of(refused), ErrorKind::InvalidInput, "{len} at {address:#x}");
    }
    let (alive, watch) = mpsc::channel();
    // SAFETY: there are no elements.
    let empty = unsafe { PinnedBuffer::<u32>::from_raw(&gpu.context, ptr::null_mut(), 0, alive) }?;
    assert!(empty.read()?.is_empty() && !is_dropped(&watch));
    drop(empty);
    gpu.device().wait_for_cleanup();
    assert!(is_dropped(&watch));
    Ok(())
}
