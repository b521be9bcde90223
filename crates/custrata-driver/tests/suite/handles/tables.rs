//! Sets of buffers that kernels reach through tables.

use std::thread;

use custrata_driver::sys::{CUdevice_attribute, CUresult};
use custrata_driver::{
    Arg, ArgList, DeviceBuffer, ErrorKind, Function, Graph, Indirect, Result, Stream, Table,
    Temporaries, View,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, Stall, is_sanitized, on_both_drivers, simulate};

const LEN: usize = 5;

type Pages = Vec<DeviceBuffer<u32>>;

fn pages(stream: &Stream, values: impl IntoIterator<Item = u32>) -> Result<Pages> {
    values.into_iter().map(|value| stream.upload(&[value; LEN])).collect()
}

#[track_caller]
fn check(stream: &Stream, pages: &Pages, values: impl IntoIterator<Item = u32>) -> Result<()> {
    let found = pages.iter().map(|page| stream.download(page)).collect::<Result<Vec<_>>>()?;
    assert_eq!(found, Vec::from_iter(values.into_iter().map(|value| [value; LEN])));
    Ok(())
}

/// Adds each of `count` pages to its sum. `tables` are those of the pages and of the sums.
fn add<'a, M>(
    stream: &Stream,
    kernel: &'a Function,
    count: usize,
    tables: impl Arg<'a, M>,
) -> Result<()> {
    // SAFETY: callers give two tables of `count` pages of `LEN` values, and declare the pages.
    unsafe { stream.launch(kernel, count * LEN, (tables, count, LEN)) }
}

on_both_drivers!(a_table_orders_each_of_its_buffers);
fn a_table_orders_each_of_its_buffers(gpu: &Gpu) -> Result<()> {
    let (adder, other, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let kernel = kernels.module.function("add_pages")?;
    let (mut terms, mut sums) = (pages(&other, 0..40)?, pages(&other, [100; 40])?);
    kernels.delay(&other, LATE)?;
    kernels.increase(&other, &mut terms[39], 1)?;
    kernels.delay(&adder, 2 * LATE)?;
    add(&adder, &kernel, 40, (Table(&terms), Table(&mut sums[..])))?;
    kernels.increase(&other, &mut terms[0], 7)?;
    drop(terms);
    check(&other, &sums, (100..139).chain([140]))
}

on_both_drivers!(tables_wait_neither_for_the_stream_nor_for_memory);
fn tables_wait_neither_for_the_stream_nor_for_memory(gpu: &Gpu) -> Result<()> {
    let (stream, kernel) = (gpu.stream()?, gpu.kernels()?.module.function("add_pages")?);
    let (terms, mut sums) = (pages(&stream, 0..20)?, pages(&stream, [0; 20])?);
    add(&stream, &kernel, 0, (Table(&terms[..0]), Table(&mut sums[..0])))?;
    let allocations = || gpu.sim.as_ref().map(|sim| sim.calls_to("cuMemAlloc"));
    let (before, stall) = (allocations(), (!is_sanitized()).then(|| Stall::new(&stream)));
    for (i, sum) in sums.chunks_mut(1).enumerate() {
        add(&stream, &kernel, 1, (Table(&terms[19 - i]), Table(sum)))?;
    }
    drop(stall.transpose()?);
    assert_eq!(allocations(), before);
    check(&stream, &sums, (0..20).rev())
}

on_both_drivers!(the_default_streams_handles_share_their_memory_for_tables);
fn the_default_streams_handles_share_their_memory_for_tables(gpu: &Gpu) -> Result<()> {
    let (stream, kernels) = (gpu.stream()?, gpu.kernels()?);
    let kernel = kernels.module.function("add_pages")?;
    let (terms, mut sums) = (pages(&stream, 0..20)?, pages(&stream, [0; 20])?);
    let allocations = || gpu.sim.as_ref().map(|sim| sim.calls_to("cuMemAlloc"));
    let before = allocations();
    kernels.delay(&gpu.context.default_stream(), LATE)?;
    for (i, sum) in sums.chunks_mut(1).enumerate() {
        // Half way, a table outgrows the memory that queued launches still read.
        let term = vec![terms[19 - i].as_slice(); if i == 10 { 9000 } else { 1 }];
        add(&gpu.context.default_stream(), &kernel, 1, (Table(&term), Table(sum)))?;
    }
    assert_eq!(allocations(), before.map(|before| before + 2));
    check(&stream, &sums, (0..20).rev())
}

on_both_drivers!(a_table_may_be_longer_than_one_upload);
fn a_table_may_be_longer_than_one_upload(gpu: &Gpu) -> Result<()> {
    const COUNT: usize = 4500;
    let (stream, kernel) = (gpu.stream()?, gpu.kernels()?.module.function("add_pages")?);
    let values = Vec::from_iter(0..(COUNT * LEN) as u32);
    let (all, mut sum) = (stream.upload(&values)?, stream.zeros::<u32>(COUNT * LEN)?);
    let (terms, mut sums) =
        (Vec::from_iter(all.chunks(LEN)?), Vec::from_iter(sum.chunks_mut(LEN)?));
    sums.reverse();
    for count in [1, COUNT] {
        add(&stream, &kernel, count, (Table(&terms[..count]), Table(&mut sums[..count])))?;
    }
    let mut expected = values.rchunks(LEN).collect::<Vec<_>>().concat();
    expected.iter_mut().rev().take(LEN).for_each(|value| *value *= 2);
    assert!(stream.download(&sum)? == expected);
    Ok(())
}

#[test]
fn tables_work_where_the_gpu_reads_pageable_memory_in_place() {
    let shared =
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
    let builder = Simulator::builder().attribute(shared.0, 1);
    simulate(builder, tables_wait_neither_for_the_stream_nor_for_memory);
}

on_both_drivers!(tables_hold_any_argument_and_go_into_lists);
fn tables_hold_any_argument_and_go_into_lists(gpu: &Gpu) -> Result<()> {
    let (stream, kernel) = (gpu.stream()?, gpu.kernels()?.module.function("gather")?);
    let (page, mut out) = (stream.upload(&[7_u32, 8])?, stream.zeros::<u32>(6)?);
    // A table whose first word points to another, which holds an address and two numbers.
    let mut list = ArgList::new();
    list.push(Indirect(Table(&page))).push(Table((Table((&page, 5_u32, 6_u64)), 1_u8)));
    // SAFETY: the kernel copies 6 values from where the table's first word points.
    unsafe { stream.launch(&kernel, 6, (&list, &mut out, 6_usize)) }?;
    let address: [u32; 2] = bytemuck::cast(page.address());
    assert_eq!(stream.download(&out)?, [address, [5, 0], [6, 0]].concat());
    // SAFETY: the launch is refused.
    let refused = unsafe { stream.launch(&kernel, 1, (&page, &list, &mut out, 1_usize)) };
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidLaunch);
    Ok(())
}

on_both_drivers!(threads_that_share_a_stream_keep_their_tables_apart);
fn threads_that_share_a_stream_keep_their_tables_apart(gpu: &Gpu) -> Result<()> {
    let (stream, kernel) = (&gpu.stream()?, &gpu.kernels()?.module.function("add_pages")?);
    let work = |value| {
        let (terms, mut sums) = (pages(stream, [value])?, pages(stream, [0])?);
        (0..100).try_for_each(|_| add(stream, kernel, 1, (Table(&terms), Table(&mut sums))))?;
        check(stream, &sums, [100 * value])
    };
    thread::scope(|scope| {
        let threads = [1, 2, 3].map(|value| scope.spawn(move || work(value)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn a_table_comes_from_the_streams_allocator_if_the_driver_is_full() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, kernel) = (gpu.stream()?, gpu.kernels()?.module.function("add_pages")?);
        let (terms, mut sums) = (pages(&stream, [1])?, pages(&stream, [2])?);
        for attempt in 0..2 {
            let full = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
            gpu.sim.as_ref().unwrap().fail_function("cuMemAlloc", attempt, full);
        }
        add(&stream, &kernel, 1, (Table(&terms), Table(&mut sums)))?;
        check(&stream, &sums, [3])
    });
}

#[test]
fn a_full_driver_does_not_make_a_table_wait_for_dropped_buffers() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, kernel) = (gpu.stream()?, gpu.kernels()?.module.function("add_pages")?);
        let (terms, mut sums) = (pages(&stream, [1])?, pages(&stream, [2])?);
        let stall = Stall::new(&stream)?;
        drop(stream.zeros::<u32>(LEN)?);
        let full = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        gpu.sim.as_ref().unwrap().fail_function("cuMemAlloc", 0, full);
        add(&stream, &kernel, 1, (Table(&terms), Table(&mut sums)))?;
        drop(stall);
        check(&stream, &sums, [3])
    });
}

on_both_drivers!(a_graph_keeps_its_tables);
fn a_graph_keeps_its_tables(gpu: &Gpu) -> Result<()> {
    let (stream, other, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let (kernel, temporaries) = (kernels.module.function("add_pages")?, Temporaries::new(&stream));
    let (terms, mut sums) = (pages(&stream, [1, 10])?, pages(&stream, [0, 0])?);
    kernels.delay(&stream, LATE)?;
    let captured =
        temporaries.capture(|s| add(s, &kernel, 2, (Table(&terms), Table(&mut sums))))?;
    let clearing = temporaries.capture(|s| s.zeros::<u64>(4).map(drop))?;
    let mut builder = stream.graph_builder()?;
    // SAFETY: each table has one page of `LEN` values.
    let explicit = unsafe {
        let arguments = (Table(&terms[..1]), Table(&mut sums[..1]), 1_usize, LEN);
        let node = builder.launch(&[], &kernel, LEN, arguments)?;
        let mut graph = builder.build()?;
        other.replay(&graph)?;
        let arguments = (Table(&terms[1..]), Table(&mut sums[..1]), 1_usize, LEN);
        graph.set_launch(node, &kernel, LEN, arguments).map(|()| graph)?
    };
    drop(terms);
    [&captured, &clearing, &explicit, &captured].into_iter().try_for_each(|it| other.replay(it))?;
    check(&stream, &sums, [13, 20])
}

/// A graph that adds the two pages at the start of the table to the two after them.
fn graph_on_table(gpu: &Gpu, stream: &Stream) -> Result<(Graph, DeviceBuffer<u64>)> {
    let (kernel, table) = (gpu.kernels()?.module.function("add_pages")?, stream.alloc(4)?);
    let graph = stream.capture(|s| add(s, &kernel, 2, (table.slice(..2)?, table.slice(2..)?)))?;
    Ok((graph, table))
}

on_both_drivers!(a_replay_orders_the_buffers_that_it_declares_and_does_not_keep_them);
fn a_replay_orders_the_buffers_that_it_declares_and_does_not_keep_them(gpu: &Gpu) -> Result<()> {
    let (stream, other, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let (graph, mut table) = graph_on_table(gpu, &stream)?;
    let mut sums = pages(&other, [0, 0, 0])?;
    for step in 0..2 {
        let mut terms = pages(&other, [1, 10])?;
        kernels.delay(&other, LATE)?;
        kernels.increase(&other, &mut terms[0], 1)?;
        stream.replay_with(&graph, &mut table, (&terms, &mut sums[step..step + 2]))?;
        stream.replay_with(&graph, &mut table, Indirect((&terms, &mut sums)))?;
        kernels.increase(&other, &mut terms[1], 1)?;
        assert!(!terms[0].resource().is_in_graph());
    }
    let too_many = stream.replay_with(&graph, &mut table, (0_u64, 0_u64, &sums));
    assert_eq!(too_many.unwrap_err().kind(), ErrorKind::OutOfBounds);
    check(&other, &sums, [4, 24, 20])
}

on_both_drivers!(replays_may_declare_the_buffers_of_any_graph_from_any_thread);
fn replays_may_declare_the_buffers_of_any_graph_from_any_thread(gpu: &Gpu) -> Result<()> {
    let (stream, other, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let (kernel, mut table) = (kernels.module.function("add_pages")?, stream.alloc(4)?);
    let (terms, mut sums) = (pages(&stream, [1, 1])?, pages(&stream, [0, 0])?);
    let adding = stream.capture(|s| {
        add(s, &kernel, 2, (table.slice(..2)?, table.slice(2..)?, Indirect((&terms[0], &sums[0]))))
    })?;
    let rival =
        stream.capture(|s| sums.iter_mut().try_for_each(|it| kernels.increase(s, it, 1)))?;
    thread::scope(|scope| {
        let thread = scope.spawn(|| (0..50).try_for_each(|_| other.replay(&rival)));
        (0..50).try_for_each(|_| stream.replay_with(&adding, &mut table, (&terms, &mut sums)))?;
        thread.join().unwrap()
    })?;
    check(&stream, &sums, [100, 100])
}
