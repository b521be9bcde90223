//! Device scratch, flags and pinned scratch.

use custrata::{ErrorKind, MIB, Result, Runtime};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::runtime;

on_both_drivers!(each_kind_only_grows_in_steps_of_128_bytes);
fn each_kind_only_grows_in_steps_of_128_bytes(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let mut last = (0, [0; 3]);
    for (len, bytes) in [(0, 0), (1, 128), (32, 128), (33, 256), (2, 256), (1000, 4096), (0, 4096)]
    {
        let (device, flags) = (instance.scratch::<f32>(len)?, instance.zeroed_flags(len)?);
        let (pinned, sizes) = (instance.pinned_scratch::<i32>(len)?, instance.scratch_sizes());
        assert_eq!([device.len(), flags.len(), pinned.len()], [len; 3]);
        assert_eq!([sizes.device, sizes.flags, sizes.pinned], [bytes; 3], "after {len}");
        let addresses = [device.address(), flags.address(), pinned.address()];
        assert!(bytes > last.0 || addresses == last.1, "{addresses:x?} after {last:x?}");
        last = (bytes, addresses);
    }
    Ok(())
}

on_both_drivers!(scratch_outlives_its_work_when_it_grows_or_its_instance_goes);
fn scratch_outlives_its_work_when_it_grows_or_its_instance_goes(gpu: &Gpu) -> Result<()> {
    let (runtime, kernels, reader) = (runtime(gpu)?, gpu.kernels()?, gpu.stream()?);
    let (instance, mut seen) = (runtime.instance()?, reader.alloc::<u32>(300)?);
    for (round, len) in [100, 100, 5000].into_iter().enumerate() {
        let mut scratch = instance.scratch(len)?;
        instance.fill(&mut scratch, round as u32)?;
        kernels.delay(&reader, LATE)?;
        reader
            .copy(&scratch.slice(..100)?, &mut seen.slice_mut(100 * round..100 * (round + 1))?)?;
    }
    drop(instance);
    let next = runtime.instance()?;
    next.fill(&mut next.scratch(5000)?, 99_u32)?;
    assert_eq!(reader.download(&seen)?, [[0; 100], [1; 100], [2; 100]].concat());
    Ok(())
}

on_both_drivers!(flags_are_zero_whatever_the_last_borrower_did);
fn flags_are_zero_whatever_the_last_borrower_did(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    for len in [10, 30, 500, 500] {
        let mut flags = instance.zeroed_flags(len)?;
        assert_eq!(instance.stream().download(&flags)?, vec![0; len]);
        instance.fill(&mut flags, 7)?;
        drop(flags);
        // A short loan that is left zero says nothing of the flags beyond it.
        instance.zeroed_flags(1)?.left_zeroed();
        assert_eq!(instance.sum(&instance.stream().upload(&[2_u32; 5000])?)?, 10_000);
    }
    Ok(())
}

on_both_drivers!(the_host_reads_what_a_kernel_wrote_to_pinned_scratch);
fn the_host_reads_what_a_kernel_wrote_to_pinned_scratch(gpu: &Gpu) -> Result<()> {
    let (instance, kernels) = (runtime(gpu)?.instance()?, gpu.kernels()?);
    let mut results = instance.pinned_scratch(3)?;
    results.write()?.copy_from_slice(&[1, 2, 3]);
    kernels.delay(instance.stream(), LATE)?;
    kernels.increase(instance.stream(), &mut results, 10)?;
    assert_eq!(*results.read()?, [11, 12, 13]);
    Ok(())
}

on_both_drivers!(loans_at_the_same_time_never_overlap);
fn loans_at_the_same_time_never_overlap(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let (small, large) = (instance.scratch::<u8>(10)?, instance.scratch::<u8>(1000)?);
    let kept = large.address();
    assert_ne!(small.address(), kept);
    drop((small, large));
    assert_eq!(instance.scratch::<u8>(1)?.address(), kept);
    Ok(())
}

on_both_drivers!(a_graph_keeps_the_scratch_that_it_captured);
fn a_graph_keeps_the_scratch_that_it_captured(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let (stream, mut flags) = (instance.stream(), instance.zeroed_flags(4)?);
    let graph = stream.capture(|stream| stream.fill(&mut flags, 9))?;
    drop(flags);
    let flags = instance.zeroed_flags(4)?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&flags)?, [0; 4]);
    Ok(())
}

on_both_drivers!(too_much_scratch_is_refused_and_harms_nothing);
fn too_much_scratch_is_refused_and_harms_nothing(gpu: &Gpu) -> Result<()> {
    let builder = Runtime::builder().context(&gpu.context);
    let instance = builder.device_pool_limit(8 * MIB).build()?.instance()?;
    drop(instance.scratch::<u8>(100)?);
    for len in [9 * MIB, isize::MAX as usize, usize::MAX] {
        assert_eq!(instance.scratch::<u8>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(instance.team_scratch(4, 1, len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert_eq!((instance.scratch::<u8>(1)?.len(), instance.scratch_sizes().device), (1, 128));
    // Growth gives the old memory back first.
    [5 * MIB, 6 * MIB].into_iter().try_for_each(|len| instance.scratch::<u8>(len).map(drop))
}

on_both_drivers!(flags_that_were_not_left_zeroed_cannot_spoil_a_sum);
fn flags_that_were_not_left_zeroed_cannot_spoil_a_sum(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let mut flags = instance.zeroed_flags(1)?;
    instance.fill(&mut flags, 1)?;
    flags.left_zeroed();
    assert_eq!(instance.sum(&instance.stream().upload(&[2_u32; 5000])?)?, 10_000);
    Ok(())
}

on_both_drivers!(scratch_dropped_during_a_capture_stays_with_the_graph);
fn scratch_dropped_during_a_capture_stays_with_the_graph(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let (stream, mut flags) = (instance.stream(), instance.zeroed_flags(4)?);
    let mut next = None;
    let graph = gpu.stream()?.capture(|capturing| {
        capturing.fill(&mut flags, 9)?;
        drop(flags);
        instance.zeroed_flags(4).map(|flags| next = Some(flags))
    })?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&next.unwrap())?, [0; 4]);
    Ok(())
}
