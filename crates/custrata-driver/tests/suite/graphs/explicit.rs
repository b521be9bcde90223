//! Graphs built node by node.

use custrata_driver::{ErrorKind, LaunchConfig, Result};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::{LEN, kind_of};

on_both_drivers!(nodes_of_every_kind_are_ordered_by_their_buffers);
fn nodes_of_every_kind_are_ordered_by_their_buffers(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let add = kernels.module.function("add")?;
    let [a, b, sum] = [(); 3].map(|()| stream.alloc::<u32>(LEN));
    let (mut a, mut b, mut sum) = (a?, b?, sum?);
    let mut pinned = gpu.context.alloc_pinned::<u32>(LEN)?;
    let mut builder = stream.graph_builder()?;
    let start = builder.empty(&[])?;
    builder.fill(&[start], &mut a, 100)?;
    builder.copy(&[start, start], &pinned, &mut b)?;
    // SAFETY: the kernel touches `LEN` values of each, and writes only `sum`.
    unsafe { builder.launch(&[], &add, LEN, (&a, &b, &mut sum, LEN)) }?;
    builder.copy(&[], &sum, &mut pinned)?;
    let graph = builder.build()?;
    pinned.write()?.fill(7);
    (0..2).try_for_each(|_| stream.replay(&graph))?;
    assert_eq!(*pinned.read()?, [207; LEN]);
    Ok(())
}

on_both_drivers!(dependencies_order_nodes_through_an_empty_one);
fn dependencies_order_nodes_through_an_empty_one(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    // SAFETY: it is PTX.
    let module = unsafe { gpu.context.load_module(include_str!("../kernels/basic.ptx")) }?;
    let (spin, count) = (kernels.module.function("spin")?, module.function("count")?);
    let mut values = module.global::<u32>("counter")?;
    let mut builder = stream.graph_builder()?;
    // SAFETY: the kernel touches no memory.
    let late =
        unsafe { builder.launch(&[], &spin, LaunchConfig::new(1, 1), LATE.as_nanos() as u64) }?;
    let filled = builder.fill(&[late], &mut values, 5)?;
    let join = builder.empty(&[filled])?;
    // SAFETY: it adds 1 to the variable, and the dependency orders that after the fill.
    unsafe {
        builder.launch(&[join], &count, LaunchConfig::new(1, 1), &custrata_driver::ArgList::new())
    }?;
    stream.replay(&builder.build()?)?;
    assert_eq!(stream.download(&values)?, [6]);
    Ok(())
}

on_both_drivers!(fill_nodes_take_every_repeating_value);
fn fill_nodes_take_every_repeating_value(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut bytes, mut halves) = (stream.zeros::<u8>(4)?, stream.zeros::<u16>(3)?);
    let mut wide = stream.upload(&[1.0_f64; 3])?;
    let mut builder = stream.graph_builder()?;
    builder.fill(&[], &mut bytes.slice_mut(1..)?, 7)?;
    builder.fill(&[], &mut halves, 0x1234)?;
    builder.fill(&[], &mut wide, 0.0)?;
    assert_eq!(kind_of(builder.fill(&[], &mut wide, 0.1)), ErrorKind::Unsupported);
    stream.replay(&builder.build()?)?;
    assert_eq!(stream.download(&bytes)?, [0, 7, 7, 7]);
    assert_eq!(stream.download(&halves)?, [0x1234; 3]);
    assert_eq!(stream.download(&wide)?, [0.0; 3]);
    Ok(())
}

on_both_drivers!(single_nodes_are_updated_for_later_replays);
fn single_nodes_are_updated_for_later_replays(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, reader) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let increase = kernels.module.function("increase")?;
    let [work, first, second] = [(); 3].map(|()| stream.alloc::<u32>(LEN));
    let (mut work, mut first, mut second) = (work?, first?, second?);
    let mut builder = stream.graph_builder()?;
    let fill = builder.fill(&[], &mut work, 10)?;
    // SAFETY: the kernel touches `LEN` values.
    let launch = unsafe { builder.launch(&[], &increase, LEN, (&mut work, LEN, 1_u32)) }?;
    let copy = builder.copy(&[], &work, &mut first)?;
    let mut graph = builder.build()?;
    kernels.delay(&stream, LATE)?;
    stream.replay(&graph)?;

    graph.set_fill(fill, &mut work, 20)?;
    // SAFETY: as above.
    unsafe { graph.set_launch(launch, &increase, LEN, (&mut work, LEN, 2_u32)) }?;
    graph.set_copy(copy, &work, &mut second)?;
    assert!(!first.resource().is_in_graph() && second.resource().is_in_graph());
    stream.replay(&graph)?;
    assert_eq!(
        (reader.download(&second)?, reader.download(&first)?),
        (vec![22; LEN], vec![11; LEN])
    );
    Ok(())
}

on_both_drivers!(an_update_that_would_race_is_refused);
fn an_update_that_would_race_is_refused(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let [a, b, c] = [(); 3].map(|()| stream.zeros::<u32>(LEN));
    let (mut a, mut b, mut c) = (a?, b?, c?);
    let mut builder = stream.graph_builder()?;
    let root = builder.fill(&[], &mut a, 1)?;
    let left = builder.fill(&[root], &mut b, 2)?;
    let right = builder.fill(&[root], &mut c, 3)?;
    let mut graph = builder.build()?;
    assert_eq!(kind_of(graph.set_fill(left, &mut c, 4)), ErrorKind::InvalidInput);
    graph.set_fill(root, &mut b, 5)?;
    graph.set_fill(right, &mut a, 6)?;
    stream.replay(&graph)?;
    let firsts = [&a, &b, &c].map(|buffer| stream.download(buffer).unwrap()[0]);
    assert_eq!(firsts, [6, 2, 0]);
    Ok(())
}

on_both_drivers!(bad_nodes_are_refused_and_the_builder_goes_on);
fn bad_nodes_are_refused_and_the_builder_goes_on(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let increase = kernels.module.function("increase")?;
    let (mut values, mut nothing) = (stream.zeros::<u32>(LEN)?, stream.alloc::<u32>(0)?);
    let stranger = stream.graph_builder()?.empty(&[])?;
    let mut builder = stream.graph_builder()?;
    assert_eq!(kind_of(builder.empty(&[stranger])), ErrorKind::InvalidInput);
    assert_eq!(kind_of(builder.copy(&[], &values, &mut nothing)), ErrorKind::LengthMismatch);
    // SAFETY: it is refused.
    let short = unsafe { builder.launch(&[], &increase, LEN, &mut values) };
    assert_eq!(kind_of(short), ErrorKind::InvalidLaunch);
    if let Some(other) = gpu.second_context()? {
        let mut far = other.new_stream()?.alloc::<u32>(LEN)?;
        assert_eq!(kind_of(builder.fill(&[], &mut far, 1)), ErrorKind::ContextMismatch);
    }
    let empty = builder.fill(&[], &mut nothing, 1)?;
    builder.fill(&[empty], &mut values, 8)?;
    let mut graph = builder.build()?;
    assert_eq!(kind_of(graph.set_fill(empty, &mut values, 1)), ErrorKind::InvalidInput);
    assert_eq!(kind_of(graph.set_fill(stranger, &mut values, 1)), ErrorKind::InvalidInput);
    stream.replay(&graph)?;
    assert_eq!(stream.download(&values)?, [8; LEN]);
    Ok(())
}
