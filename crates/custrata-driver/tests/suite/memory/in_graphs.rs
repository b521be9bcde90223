//! Memory that a graph refers to.

use custrata_driver::{ErrorKind, Result};
use custrata_testkit::{Gpu, on_both_drivers};

use super::kind_of;

on_both_drivers!(a_buffer_in_a_graph_splits_only_once_the_graph_is_gone);
fn a_buffer_in_a_graph_splits_only_once_the_graph_is_gone(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut buffer = stream.zeros::<u32>(4)?;
    let graph = stream.capture(|stream| kernels.increase(stream, &mut buffer, 1))?;
    let refused = buffer.into_split(2).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::Busy);
    assert!(refused.to_string().contains("a graph"), "{refused}");
    stream.replay(&graph)?;
    drop(graph);
    assert_eq!(gpu.stream()?.download(&refused.into_inner().into_split(2)?.1)?, [1, 1]);
    Ok(())
}

on_both_drivers!(a_buffer_in_a_graph_grows_but_does_not_shrink);
fn a_buffer_in_a_graph_grows_but_does_not_shrink(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, granule) =
        (gpu.kernels()?, gpu.stream()?, gpu.context.physical_granularity()?);
    let mut buffer = gpu.context.reserve_growable::<u32>(granule)?;
    buffer.grow_to(2)?;
    stream.fill(&mut buffer, 5)?;
    let graph = stream.capture(|stream| kernels.increase(stream, &mut buffer, 1))?;
    buffer.grow_to(granule)?;
    assert_eq!(kind_of(buffer.unmap()), ErrorKind::Busy);
    stream.replay(&graph)?;
    assert_eq!(stream.download(&buffer.slice(..2)?)?, [6, 6]);
    Ok(())
}

on_both_drivers!(no_replay_runs_while_the_host_has_managed_memory);
fn no_replay_runs_while_the_host_has_managed_memory(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut buffer = gpu.context.alloc_managed::<u32>(4)?;
    let graph = stream.capture(|stream| kernels.increase(stream, &mut buffer, 1))?;
    let refused = buffer.with_host(|values| {
        values.fill(1);
        stream.replay(&graph)
    })?;
    assert_eq!(kind_of(refused), ErrorKind::Busy);
    stream.replay(&graph)?;
    assert_eq!(buffer.with_host(|values| values.to_vec())?, [2; 4]);
    Ok(())
}

on_both_drivers!(a_graph_keeps_a_temporary_from_the_driver_pool);
fn a_graph_keeps_a_temporary_from_the_driver_pool(gpu: &Gpu) -> Result<()> {
    let stream = gpu.context.driver_pool()?.attach(&gpu.stream()?)?;
    let mut result = stream.alloc::<u32>(4)?;
    let graph = stream.capture(|stream| {
        let mut temporary = stream.alloc(4)?;
        stream.fill(&mut temporary, 3)?;
        stream.copy(&temporary, &mut result)
    })?;
    let later = stream.upload(&[9_u32; 4])?;
    stream.replay(&graph)?;
    assert_eq!((stream.download(&result)?, stream.download(&later)?), (vec![3; 4], vec![9; 4]));
    Ok(())
}
