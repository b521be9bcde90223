//! A module's variables.

use custrata_driver::{ErrorKind, Indirect, LaunchConfig, Result};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::{BASIC, load, refused};

on_both_drivers!(constant_memory_is_ordered_across_streams_and_handles);
fn constant_memory_is_ordered_across_streams_and_handles(gpu: &Gpu) -> Result<()> {
    let (kernels, module) = (gpu.kernels()?, load(gpu, BASIC)?);
    let (scale, writer, reader) = (module.function("scale")?, gpu.stream()?, gpu.stream()?);
    let mut values = reader.upload(&[1_u32; 4])?;
    let rounds = [writer.upload(&[1_u32, 2, 3, 4])?, writer.upload(&[10; 4])?];
    for round in &rounds {
        let mut factors = module.global::<u32>("factors")?;
        writer.copy(round, &mut factors)?;
        kernels.delay(&reader, LATE)?;
        // SAFETY: the kernel touches four values, and reads `factors`.
        unsafe { reader.launch(&scale, 4, (&mut values, 4_usize, Indirect(&factors))) }?;
    }
    assert_eq!(reader.download(&values)?, [10, 20, 30, 40]);
    Ok(())
}

on_both_drivers!(a_variable_keeps_its_module_loaded);
fn a_variable_keeps_its_module_loaded(gpu: &Gpu) -> Result<()> {
    let (module, stream) = (load(gpu, BASIC)?, gpu.stream()?);
    let (count, mut counter) = (module.function("count")?, module.global::<u32>("counter")?);
    // SAFETY: the kernel writes `counter`.
    unsafe { stream.launch(&count, LaunchConfig::new(1, 1), Indirect(&mut counter)) }?;
    drop((module, count));
    gpu.device().wait_for_cleanup();
    let mut copy = stream.alloc::<u32>(1)?;
    gpu.stream()?.copy(&counter, &mut copy)?;
    drop(counter);
    assert_eq!(stream.download(&copy)?, [8]);
    Ok(())
}

on_both_drivers!(a_graph_orders_its_variables);
fn a_graph_orders_its_variables(gpu: &Gpu) -> Result<()> {
    let (kernels, module, stream) = (gpu.kernels()?, load(gpu, BASIC)?, gpu.stream()?);
    let (count, mut counter) = (module.function("count")?, module.global::<u32>("counter")?);
    let graph = stream.capture(|stream| {
        kernels.delay(stream, LATE)?;
        // SAFETY: the kernel writes `counter`.
        unsafe { stream.launch(&count, LaunchConfig::new(1, 1), Indirect(&mut counter)) }
    })?;
    drop(counter);
    stream.replay(&graph)?;
    stream.replay(&graph)?;
    assert_eq!(gpu.stream()?.download(&module.global::<u32>("counter")?)?, [9]);
    Ok(())
}

on_both_drivers!(a_variable_has_one_handle_of_a_type_that_fits);
fn a_variable_has_one_handle_of_a_type_that_fits(gpu: &Gpu) -> Result<()> {
    let module = load(gpu, BASIC)?;
    let bytes = module.global::<u8>("halves")?;
    refused(module.global::<f32>("halves"), ErrorKind::Busy, "halves");
    assert_eq!(bytes.len(), 12);
    drop(bytes);
    refused(module.global::<f64>("halves"), ErrorKind::InvalidInput, "12 bytes");
    refused(module.global::<()>("halves"), ErrorKind::InvalidInput, "12 bytes");
    for name in ["absent", "", "counter\0"] {
        refused(module.global::<u8>(name), ErrorKind::NotFound, &format!("{name:?}"));
    }
    Ok(())
}
