//! Buffers, slices, copies and fills.

use std::fmt::Debug;

use custrata_driver::{
    Checkpoint, Context, Device, DeviceBuffer, Error, ErrorKind, Event, Function, LengthMismatch,
    Module, PinnedBuffer, Pod, Result, Stream,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, MIB, on_both_drivers, simulate};

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Device, Context, Stream, Event, Checkpoint, Module, Function, Error)>();
    shareable::<(DeviceBuffer<f32>, PinnedBuffer<f32>)>();
};

on_both_drivers!(sub_slices_copy_at_their_offsets);
fn sub_slices_copy_at_their_offsets(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let source = stream.upload(&[1_u16, 2, 3, 4, 5, 6])?;
    let mut target = stream.zeros::<u16>(6)?;
    stream.copy(&source.slice(1..)?.slice(1..=2)?, &mut target.slice_mut(3..5)?)?;
    stream.copy_from_host(&[9], &mut target.slice_mut(..1)?)?;
    assert_eq!(stream.download(&target)?, [9, 0, 0, 3, 4, 0]);
    assert_eq!(stream.download(&source.slice(2..4)?.cast::<u8>()?)?, [3, 0, 4, 0]);
    Ok(())
}

on_both_drivers!(any_element_fills_at_any_offset);
fn any_element_fills_at_any_offset(gpu: &Gpu) -> Result<()> {
    fn check<T: Pod + PartialEq + Debug>(stream: &Stream, value: T) -> Result<()> {
        let mut buffer = stream.zeros::<T>(1003)?;
        stream.fill(&mut buffer.slice_mut(1..1002)?, value)?;
        let mut expected = vec![T::zeroed(); 1003];
        expected[1..1002].fill(value);
        assert_eq!(stream.download(&buffer)?, expected);
        Ok(())
    }
    let stream = gpu.stream()?;
    check(&stream, 7_u8)?;
    check(&stream, 0x0102_u16)?;
    check(&stream, 1.5_f32)?;
    check(&stream, -2.25_f64)?;
    check(&stream, u64::MAX)?;
    check(&stream, [1_u8, 2, 3])?;
    check(&stream, [1_u16, 2, 1, 2, 5])
}

on_both_drivers!(bad_ranges_and_lengths_are_typed_errors);
fn bad_ranges_and_lengths_are_typed_errors(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (short, mut long) = (stream.zeros::<u32>(3)?, stream.upload(&[1_u32; 4])?);
    let error = stream.copy(&short, &mut long).unwrap_err();
    assert_eq!(error.detail::<LengthMismatch>().map(|m| (m.from, m.to)), Some((3, 4)));
    assert_eq!(
        stream.copy_from_host(&[0; 5], &mut long).unwrap_err().kind(),
        ErrorKind::LengthMismatch
    );
    assert_eq!(
        stream.copy_to_host(&long, &mut [0; 5]).unwrap_err().kind(),
        ErrorKind::LengthMismatch
    );
    let (high, low) = (2, 1);
    for refused in [short.slice(..4), short.slice(high..low), short.slice(..=usize::MAX)] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfBounds);
    }
    assert_eq!(short.slice(..)?.cast::<u64>().unwrap_err().kind(), ErrorKind::InvalidInput);
    for len in [usize::MAX, 1 << 50] {
        assert_eq!(stream.alloc::<u32>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert_eq!(stream.download(&long)?, [1; 4]);
    Ok(())
}

on_both_drivers!(empty_buffers_work_everywhere);
fn empty_buffers_work_everywhere(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (device, mut pinned) = (stream.zeros::<u64>(0)?, gpu.context.alloc_pinned::<u64>(0)?);
    stream.copy(&device, &mut pinned)?;
    assert!(pinned.write()?.is_empty() && stream.download(&device)?.is_empty());
    assert_eq!(stream.download(&stream.upload(&[(); 3])?)?.len(), 3);
    Ok(())
}

on_both_drivers!(a_buffer_of_another_context_is_refused);
fn a_buffer_of_another_context_is_refused(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let (near, far) = (gpu.stream()?, second.new_stream()?);
    let mut buffer = near.zeros::<u8>(8)?;
    assert_eq!(far.fill(&mut buffer, 1).unwrap_err().kind(), ErrorKind::ContextMismatch);

    // Pinned memory belongs to all of them.
    let mut pinned = gpu.context.alloc_pinned::<u8>(8)?;
    far.copy(&far.upload(&[5_u8; 8])?, &mut pinned)?;
    near.copy(&pinned, &mut buffer)?;
    assert_eq!(near.download(&buffer)?, [5; 8]);
    Ok(())
}

#[test]
fn memory_of_another_driver_is_refused() {
    simulate(Simulator::builder(), |one| {
        simulate(Simulator::builder(), |other| {
            let error = other.stream()?.download(&one.context.alloc_pinned::<u8>(1)?).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ContextMismatch);
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn an_allocation_waits_for_dropped_memory_before_it_gives_up() {
    simulate(Simulator::builder().device_memory(3 * MIB), |gpu| {
        let stream = gpu.stream()?;
        for _ in 0..20 {
            drop(stream.zeros::<u8>(2 * MIB)?);
        }
        let error = stream.alloc::<u8>(4 * MIB).unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("4194304"));
        Ok(())
    });
}
