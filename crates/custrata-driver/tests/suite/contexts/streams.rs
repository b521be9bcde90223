//! Priorities and the default stream.

use custrata_driver::{EventFlags, Result, StreamFlags};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

on_both_drivers!(priorities_are_clamped_to_the_range);
fn priorities_are_clamped_to_the_range(gpu: &Gpu) -> Result<()> {
    let range = gpu.context.stream_priorities()?;
    assert!(*range.start() < 0 && *range.end() == 0);
    for (asked, given) in [(-1, -1), (-1000, *range.start()), (1000, 0)] {
        let stream = gpu.context.new_stream_with(StreamFlags::empty(), asked)?;
        assert_eq!((stream.priority()?, stream.flags()?), (given, StreamFlags::empty()));
    }
    Ok(())
}

on_both_drivers!(isolated only_blocking_streams_wait_for_the_default_stream);
fn only_blocking_streams_wait_for_the_default_stream(gpu: &Gpu) -> Result<()> {
    let (default, free) = (gpu.context.default_stream(), gpu.stream()?);
    let blocking = gpu.context.new_stream_with(StreamFlags::BLOCKING, 0)?;
    assert_eq!(blocking.flags()?, StreamFlags::BLOCKING);
    let (mut a, mut b) = (free.alloc::<u8>(64)?, free.alloc::<u8>(64)?);
    for (stalled, held) in [(&default, &blocking), (&blocking, &default)] {
        let stall = Stall::new(stalled)?;
        held.fill(&mut a, 1)?;
        free.fill(&mut b, 2)?;
        free.synchronize()?;
        let end = held.checkpoint()?;
        std::thread::sleep(LATE / 4);
        for _ in 0..20 {
            assert!(!end.is_done()?);
        }
        drop(stall);
        end.synchronize()?;
    }
    Ok(())
}

on_both_drivers!(a_device_launches_directly_on_its_default_stream);
fn a_device_launches_directly_on_its_default_stream(gpu: &Gpu) -> Result<()> {
    let (device, kernels) = (gpu.device(), gpu.kernels()?);
    let (default, other) = (device.default_stream()?, device.new_stream()?);
    assert!(default.is_default() && !other.is_default() && default == device.default_stream()?);
    let (increase, mut values) = (kernels.module.function("increase")?, other.zeros::<u32>(99)?);
    kernels.delay(&default, LATE)?;
    drop(default);
    // SAFETY: the kernel touches 99 values.
    unsafe { device.launch(&increase, 99, (&mut values, 99_usize, 5_u32)) }?;
    assert_eq!(other.download(&values)?, [5; 99]);
    other.record(&device.new_event(EventFlags::empty())?)
}
