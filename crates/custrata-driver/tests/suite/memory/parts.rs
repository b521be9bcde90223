//! Buffers split into owned parts.

use custrata_driver::{ErrorKind, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers, simulate};

use super::{counting, kind_of, sim};

on_both_drivers!(parts_do_not_wait_for_each_other);
fn parts_do_not_wait_for_each_other(gpu: &Gpu) -> Result<()> {
    let (slow, quick) = (gpu.stream()?, gpu.stream()?);
    let (mut front, mut back) = gpu.context.alloc_pinned::<u32>(10)?.into_split(3)?;
    let (ones, twos) = (slow.upload(&[1; 3])?, quick.upload(&[2; 7])?);
    let stall = Stall::new(&slow)?;
    slow.copy(&ones, &mut front)?;
    quick.copy(&twos, &mut back)?;
    assert_eq!(*back.read()?, [2; 7]);
    assert!(!slow.is_idle()?);
    drop(stall);
    assert_eq!(*front.read()?, [1; 3]);
    Ok(())
}

on_both_drivers!(parts_wait_for_work_from_before_the_split);
fn parts_wait_for_work_from_before_the_split(gpu: &Gpu) -> Result<()> {
    let (kernels, first, second) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let (mut whole, mut copy) = (first.upload(&counting(10))?, first.alloc(10)?);
    kernels.delay(&first, LATE)?;
    kernels.increase(&first, &mut whole, 100)?;
    first.copy(&whole, &mut copy)?;
    let mut parts = whole.into_chunks(4)?;
    second.fill(&mut parts[1], 0)?;
    let values = parts.iter().map(|part| second.download(part)).collect::<Result<Vec<_>>>()?;
    assert_eq!(values, [vec![100, 101, 102, 103], vec![0; 4], vec![108, 109]]);
    assert_eq!(second.download(&copy)?, (100..110).collect::<Vec<_>>());
    Ok(())
}

on_both_drivers!(the_allocation_outlives_the_work_of_every_part);
fn the_allocation_outlives_the_work_of_every_part(gpu: &Gpu) -> Result<()> {
    let (stream, (alive, watch)) = (gpu.stream()?, std::sync::mpsc::channel());
    let memory = gpu.context.alloc::<u32>(8)?;
    let address = memory.address();
    // SAFETY: the owner keeps the elements alive, and nothing else can use them.
    let whole = unsafe {
        custrata_driver::DeviceBuffer::from_raw(&gpu.context, address, 8, (memory, alive))
    }?;
    let (front, back) = whole.into_split(4)?;
    let (mut busy, idle) = back.into_split(2)?;
    let stall = Stall::new(&stream)?;
    stream.fill(&mut busy, 1_u32)?;
    drop((busy, idle, front));
    assert_eq!(watch.recv_timeout(LATE), Err(std::sync::mpsc::RecvTimeoutError::Timeout));
    drop(stall);
    gpu.device().wait_for_cleanup();
    assert!(super::is_dropped(&watch));
    Ok(())
}

on_both_drivers!(a_refused_split_hands_the_buffer_back);
fn a_refused_split_hands_the_buffer_back(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let refused = stream.upload(&[1_u8, 2, 3])?.into_split(4).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::OutOfBounds);
    let refused = refused.into_inner().into_chunks(0).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::InvalidInput);

    let buffer = refused.into_inner();
    let held = buffer.resource().clone();
    let refused = buffer.into_split(1).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::Busy);
    drop(held);
    let (empty, all) = refused.into_inner().into_split(0)?;
    assert_eq!((empty.len(), stream.download(&all)?), (0, vec![1, 2, 3]));
    assert_eq!(kind_of(stream.alloc::<()>(usize::MAX)?.into_chunks(1)), ErrorKind::OutOfMemory);
    Ok(())
}

#[test]
fn a_million_parts_cost_no_driver_call() {
    simulate(Simulator::builder(), |gpu| {
        let whole = gpu.context.alloc::<u32>(MIB)?;
        let (start, calls) = (whole.address(), sim(gpu).calls());
        let mut parts = whole.into_chunks(1)?;
        let last = parts.pop().expect("a part");
        assert_eq!((parts.len(), last.address() - start), (MIB - 1, 4 * (MIB as u64 - 1)));
        drop(parts);
        assert_eq!((sim(gpu).calls(), sim(gpu).used_memory(0)), (calls, 4 * MIB));
        drop(last);
        gpu.device().wait_for_cleanup();
        assert_eq!(sim(gpu).used_memory(0), 0);
        Ok(())
    });
}

#[test]
fn parts_of_parts_nest_without_limit() {
    simulate(Simulator::builder(), |gpu| {
        let mut rest = gpu.context.alloc::<u8>(100_001)?;
        let start = rest.address();
        while rest.len() > 1 {
            rest = rest.into_split(1)?.1;
        }
        assert_eq!(rest.address() - start, 100_000);
        Ok(())
    });
}
