//! Arguments, shapes and their checks.

use custrata_driver::{ArgList, ArgumentMismatch, ErrorKind, Indirect, LaunchConfig, Result};
use custrata_sim::{Simulator, Version};
use custrata_testkit::{Gpu, KIB, LATE, on_both_drivers, simulate};

on_both_drivers!(a_launch_has_a_3d_grid_and_block);
fn a_launch_has_a_3d_grid_and_block(gpu: &Gpu) -> Result<()> {
    let (shape, stream) = (gpu.kernels()?.module.function("shape")?, gpu.stream()?);
    let mut out = stream.alloc::<u32>(6)?;
    // SAFETY: the kernel writes six words.
    unsafe { stream.launch(&shape, LaunchConfig::new((2, 3, 4), (5, 6, 7)), &mut out) }?;
    assert_eq!(stream.download(&out)?, [2, 3, 4, 5, 6, 7]);

    let too_large = [
        LaunchConfig::new((1, 65_536), 1),
        LaunchConfig::new(1, (1, 1, 65)),
        LaunchConfig::new(1, (32, 33)),
        LaunchConfig::new(1, 0),
        LaunchConfig::for_elements(usize::MAX),
    ];
    for config in too_large {
        // SAFETY: as above.
        let refused = unsafe { stream.launch(&shape, config, &mut out) };
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidLaunch, "{config:?}");
    }
    Ok(())
}

on_both_drivers!(wrong_arguments_are_refused_beforehand);
fn wrong_arguments_are_refused_beforehand(gpu: &Gpu) -> Result<()> {
    let (increase, stream) = (gpu.kernels()?.module.function("increase")?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(4)?;
    // SAFETY: none of these is launched.
    let refusals = unsafe {
        [
            (stream.launch(&increase, 4, (&mut values, 4_usize)), vec![8, 8]),
            (stream.launch(&increase, 4, (&mut values, 4_usize, 1_u32, 1_u32)), vec![8, 8, 4, 4]),
            (stream.launch(&increase, 4, (&mut values, 1_u32, 4_usize)), vec![8, 4, 8]),
        ]
    };
    for (refused, given) in refusals {
        let error = refused.unwrap_err();
        let mismatch = error.detail::<ArgumentMismatch>().unwrap();
        assert_eq!((&*mismatch.expected, &mismatch.given), (&[8, 8, 4][..], &given));
    }
    assert_eq!(stream.download(&values)?, [0; 4]);
    Ok(())
}

on_both_drivers!(a_list_built_at_run_time_launches_repeatedly);
fn a_list_built_at_run_time_launches_repeatedly(gpu: &Gpu) -> Result<()> {
    let (increase, stream) = (gpu.kernels()?.module.function("increase")?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(1000)?;
    let mut list = ArgList::new();
    list.push(&mut values).push(1000_usize).push_bytes(&3_u32.to_ne_bytes());
    for _ in 0..2 {
        // SAFETY: the kernel touches 1,000 values.
        unsafe { stream.launch(&increase, 1000, &list) }?;
    }
    drop(list);
    assert_eq!(gpu.stream()?.download(&values)?, [6; 1000]);
    Ok(())
}

on_both_drivers!(a_buffer_reached_through_a_pointer_is_ordered);
fn a_buffer_reached_through_a_pointer_is_ordered(gpu: &Gpu) -> Result<()> {
    let (kernels, writer, reader) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let gather = kernels.module.function("gather")?;
    let (mut hidden, mut out) = (writer.zeros::<u32>(64)?, reader.alloc::<u32>(64)?);
    let table = reader.upload(&[hidden.address()])?;
    kernels.delay(&writer, LATE)?;
    kernels.increase(&writer, &mut hidden, 5)?;
    // SAFETY: the kernel reads 64 values of `hidden`, which is declared.
    unsafe { reader.launch(&gather, 64, (&table, Indirect(&hidden), &mut out, 64_usize)) }?;
    drop(hidden);
    assert_eq!(reader.download(&out)?, [5; 64]);
    Ok(())
}

on_both_drivers!(the_shared_memory_opt_in_counts_static_bytes);
fn the_shared_memory_opt_in_counts_static_bytes(gpu: &Gpu) -> Result<()> {
    use custrata_driver::sys::CUdevice_attribute as A;
    let (kernel, stream) = (gpu.kernels()?.module.function("through_shared")?, gpu.stream()?);
    let most =
        gpu.device().raw_attribute(A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    let mut out = stream.alloc::<u32>(1)?;
    let mut run = |bytes: usize| {
        let config = LaunchConfig::new(1, 1).shared_bytes(bytes);
        // SAFETY: the kernel writes one word, and stays within its shared memory.
        unsafe { stream.launch(&kernel, config, (&mut out, bytes as u32 / 4)) }?;
        stream.download(&out)
    };
    for bytes in [48 * KIB, 64 * KIB, most as usize - 16, 48 * KIB] {
        assert_eq!(run(bytes)?, [bytes as u32 / 4]);
    }
    let message = run(most as usize - 15).unwrap_err().to_string();
    assert!(message.contains(&(most - 15).to_string()) && message.contains(&most.to_string()));
    Ok(())
}

on_both_drivers!(a_launch_over_no_elements_does_nothing);
fn a_launch_over_no_elements_does_nothing(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let unrelated = stream.upload(&[8_u8; 4 * KIB])?;
    kernels.increase(&stream, &mut stream.alloc(0)?, 1)?;
    assert_eq!(stream.download(&unrelated)?, [8; 4 * KIB]);
    Ok(())
}

on_both_drivers!(a_missing_kernel_is_named);
fn a_missing_kernel_is_named(gpu: &Gpu) -> Result<()> {
    let module = gpu.kernels()?.module;
    for name in ["absent", "absent\0", ""] {
        let error = module.function(name).unwrap_err();
        assert!(
            error.kind() == ErrorKind::NotFound && error.to_string().contains(&format!("{name:?}"))
        );
    }
    Ok(())
}

#[test]
fn the_oldest_driver_launches() {
    simulate(Simulator::builder().version(Version::OLDEST), |gpu| {
        let stream = gpu.stream()?;
        let mut values = stream.zeros::<u32>(3)?;
        gpu.kernels()?.increase(&stream, &mut values, 2)?;
        assert_eq!(stream.download(&values)?, [2; 3]);
        Ok(())
    });
}
