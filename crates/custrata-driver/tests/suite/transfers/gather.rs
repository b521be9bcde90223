//! Batches of small copies across the link, which a kernel carries out.

use custrata_driver::sys::{CUdevice_attribute, CUresult};
use custrata_driver::{
    ArgList, LaunchConfig, PinnedBuffer, PinnedFlags, Result, Slice, SliceMut, Stream, Table, View,
    ViewMut,
};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, LATE, MIB, Stall, is_sanitized, on_both_drivers, simulate};

use super::pattern;

const PAGES: usize = 20;
const PAGE: usize = 64;

fn pinned(gpu: &Gpu, data: &[u8]) -> Result<PinnedBuffer<u8>> {
    let mut buffer = gpu.context.alloc_pinned(data.len())?;
    buffer.write()?.copy_from_slice(data);
    Ok(buffer)
}

fn by_pages(
    stream: &Stream,
    from: &impl View<Element = u8>,
    to: &mut impl ViewMut<Element = u8>,
) -> Result<()> {
    let (from, mut to) = (from.as_slice(), to.as_slice_mut());
    stream.copy_batch(from.chunks(PAGE)?.zip(to.chunks_mut(PAGE)?))
}

/// Uploads a batch, and checks it.
fn upload(gpu: &Gpu, stream: &Stream, from: &mut PinnedBuffer<u8>) -> Result<()> {
    let (data, mut device) = (pattern(from.len(), 1), gpu.context.alloc(from.len())?);
    from.write()?.copy_from_slice(&data);
    by_pages(stream, from, &mut device)?;
    assert!(stream.download(&device)? == data);
    Ok(())
}

/// The first batch has the kernel loaded.
fn warm_stream(gpu: &Gpu) -> Result<Stream> {
    let stream = gpu.stream()?;
    for _ in 0..2 {
        upload(gpu, &stream, &mut gpu.context.alloc_pinned(PAGES * PAGE)?)?;
        gpu.device().wait_for_cleanup();
    }
    Ok(stream)
}

/// Checks how many launches and batches of the driver's `work` makes.
#[track_caller]
fn makes(gpu: &Gpu, expected: [u64; 2], work: impl FnOnce() -> Result<()>) -> Result<()> {
    let Some(sim) = &gpu.sim else { return work() };
    let counts = || ["cuLaunchKernelEx", "cuMemcpyBatchAsync"].map(|name| sim.calls_to(name));
    let before = counts();
    work()?;
    assert_eq!([0, 1].map(|i| counts()[i] - before[i]), expected);
    Ok(())
}

on_both_drivers!(a_batch_copies_any_length_at_any_alignment_both_ways);
fn a_batch_copies_any_length_at_any_alignment_both_ways(gpu: &Gpu) -> Result<()> {
    let stream = warm_stream(gpu)?;
    any_length_at_any_alignment(gpu, &stream, |pairs| {
        makes(gpu, [1, 0], || stream.copy_batch(pairs))
    })
}

on_both_drivers!(the_kernels_own_code_does_so_in_any_grid);
fn the_kernels_own_code_does_so_in_any_grid(gpu: &Gpu) -> Result<()> {
    // Under another name, the simulator interprets it.
    let ptx =
        include_str!("../../../src/transfer/gather.ptx").replace("custrata_copy_batch", "copy");
    // SAFETY: it is PTX.
    let (kernel, stream) =
        (unsafe { gpu.context.load_module(ptx) }?.function("copy")?, gpu.stream()?);
    [(1_u32, 1_u32), (16, 3)].into_iter().try_for_each(|(blocks, parts)| {
        any_length_at_any_alignment(gpu, &stream, |pairs| {
            let (mut copies, count) = (ArgList::new(), pairs.len() as u32);
            pairs.into_iter().for_each(|(from, to)| _ = copies.push((from, to, from.len())));
            let config = LaunchConfig::new(blocks, 256);
            // SAFETY: the table has that many sources, each with a destination and their length.
            unsafe { stream.launch(&kernel, config, (Table(&copies), count, parts)) }
        })
    })
}

fn any_length_at_any_alignment(
    gpu: &Gpu,
    stream: &Stream,
    submit: impl for<'a> Fn(Vec<(Slice<'a, u8>, SliceMut<'a, u8>)>) -> Result<()>,
) -> Result<()> {
    const SLOT: usize = 8 * KIB;
    let lengths = [0, 1, 3, 15, 16, 17, 31, 513, 4096, 4131];
    let offsets = [(0, 0), (1, 1), (15, 15), (4, 0), (3, 7), (0, 8), (1, 0), (2, 13)];
    let cases = Vec::from_iter(lengths.into_iter().flat_map(|len| offsets.map(|it| (len, it))));
    let data = pattern(cases.len() * SLOT, 2);
    let copy = |from: &dyn View<Element = u8>, to: &mut dyn ViewMut<Element = u8>| {
        let (from, mut to) = (from.as_slice(), to.as_slice_mut());
        let mut pairs = Vec::new();
        for ((from, to), &(len, at)) in from.chunks(SLOT)?.zip(to.chunks_mut(SLOT)?).zip(&cases) {
            pairs.push((from.slice(at.0..at.0 + len)?, to.into_slice(at.1..at.1 + len)?));
        }
        submit(pairs)
    };
    let mut expected = vec![0; data.len()];
    for (slot, &(len, (from, to))) in (0..).step_by(SLOT).zip(&cases) {
        expected[slot + to..][..len].copy_from_slice(&data[slot + from..][..len]);
    }
    let (mut device, mut host) = (stream.zeros(data.len())?, gpu.context.alloc_pinned(data.len())?);
    copy(&pinned(gpu, &data)?, &mut device)?;
    copy(&stream.upload(&data)?, &mut host)?;
    assert!(stream.download(&device)? == expected && *host.read()? == expected);
    Ok(())
}

on_both_drivers!(a_long_batch_takes_several_launches_and_does_not_wait);
fn a_long_batch_takes_several_launches_and_does_not_wait(gpu: &Gpu) -> Result<()> {
    let (stream, data) = (warm_stream(gpu)?, pattern(2100 * PAGE, 3));
    let (host, mut device) = (pinned(gpu, &data)?, stream.alloc(data.len())?);
    let stall = (!is_sanitized()).then(|| Stall::new(&stream)).transpose()?;
    makes(gpu, [2, 0], || by_pages(&stream, &host, &mut device))?;
    drop(stall);
    assert!(stream.download(&device)? == data);
    Ok(())
}

on_both_drivers!(the_driver_takes_what_does_not_suit_the_kernel);
fn the_driver_takes_what_does_not_suit_the_kernel(gpu: &Gpu) -> Result<()> {
    let (stream, data) = (warm_stream(gpu)?, pattern(MIB + (PAGES + 1) * PAGE, 4));
    let (host, device) = (pinned(gpu, &data)?, stream.upload(&data)?);
    let mut target = stream.alloc::<u8>(data.len())?;
    let (long, mut short) = target.split_at_mut(MIB)?;
    let sources = [host.slice(..MIB)?, device.slice(MIB..MIB + PAGE)?].into_iter();
    let sources = sources.chain(host.slice(MIB + PAGE..)?.chunks(PAGE)?);
    let pairs = sources.zip([long].into_iter().chain(short.chunks_mut(PAGE)?));
    makes(gpu, [1, 1], || stream.copy_batch(pairs))?;
    assert!(stream.download(&target)? == data);

    makes(gpu, [0, 1], || upload(gpu, &stream, &mut gpu.context.alloc_pinned(2 * PAGE)?))?;
    let (few, mut managed) =
        (host.slice(..PAGES * PAGE)?, gpu.context.alloc_managed(PAGES * PAGE)?);
    makes(gpu, [0, 1], || by_pages(&stream, &few, &mut managed))?;
    assert!(stream.download(&managed)? == data[..few.len()]);
    Ok(())
}

on_both_drivers!(the_kernel_finds_every_sort_of_pinned_memory_or_leaves_it_to_the_driver);
fn the_kernel_finds_every_sort_of_pinned_memory_or_leaves_it_to_the_driver(
    gpu: &Gpu,
) -> Result<()> {
    let (stream, len) = (warm_stream(gpu)?, PAGES * PAGE);
    let mut mapped = gpu.context.alloc_pinned_with(len, PinnedFlags::all())?;
    makes(gpu, [1, 0], || upload(gpu, &stream, &mut mapped))?;
    let mut unmapped = gpu.context.alloc_pinned_with(len, PinnedFlags::WRITE_COMBINED)?;
    makes(gpu, [0, 1], || upload(gpu, &stream, &mut unmapped))?;
    makes(gpu, [1, 0], || upload(gpu, &gpu.context.default_stream(), &mut mapped))?;
    let Some(other) = gpu.second_context()? else { return Ok(()) };
    makes(gpu, [1, 0], || upload(gpu, &stream, &mut other.alloc_pinned(len)?))
}

#[test]
fn another_devices_pinned_memory_is_left_to_the_driver_where_addresses_differ() {
    let same = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    simulate(Simulator::builder().devices(2).attribute(same.0, 0), |gpu| {
        let (stream, other) = (warm_stream(gpu)?, gpu.second_context()?.unwrap());
        makes(gpu, [0, 1], || upload(gpu, &stream, &mut other.alloc_pinned(PAGES * PAGE)?))
    });
}

on_both_drivers!(the_kernel_is_ordered_like_a_copy);
fn the_kernel_is_ordered_like_a_copy(gpu: &Gpu) -> Result<()> {
    let (copier, worker, kernels) = (warm_stream(gpu)?, gpu.stream()?, gpu.kernels()?);
    let (mut device, mut host) = (worker.upload(&[1; PAGES])?, gpu.context.alloc_pinned(PAGES)?);
    kernels.delay(&worker, LATE)?;
    kernels.increase(&worker, &mut device, 1)?;
    kernels.delay(&copier, 2 * LATE)?;
    makes(gpu, [1, 0], || copier.copy_batch(device.chunks(1)?.zip(host.chunks_mut(1)?)))?;
    kernels.increase(&worker, &mut device, 1)?;
    assert_eq!(*host.read()?, [2; PAGES]);
    Ok(())
}

on_both_drivers!(loading_the_kernel_spoils_no_capture);
fn loading_the_kernel_spoils_no_capture(gpu: &Gpu) -> Result<()> {
    let context = gpu.device().new_context(Default::default())?;
    let (gpu, data) = (&Gpu { context, sim: gpu.sim.clone() }, pattern(PAGES * PAGE, 5));
    let (stream, beside, host) = (gpu.stream()?, gpu.stream()?, pinned(gpu, &data)?);
    let (mut captured, mut direct) = (stream.alloc(data.len())?, stream.alloc(data.len())?);
    let mut graph = stream.capture(|capturing| {
        by_pages(capturing, &host, &mut captured)?;
        by_pages(&beside, &host, &mut direct)
    })?;
    gpu.device().wait_for_cleanup();
    makes(gpu, [1, 0], || by_pages(&beside, &host, &mut direct))?;
    makes(gpu, [0, 0], || graph.update(|capturing| by_pages(capturing, &host, &mut captured)))?;
    stream.replay(&graph)?;
    assert!(stream.download(&captured)? == data && stream.download(&direct)? == data);
    Ok(())
}

#[test]
fn batches_go_to_the_driver_while_the_kernel_cannot_be_had() {
    let cases = [
        ("cuModuleLoadDataEx", CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND, [0, 1]),
        ("cuModuleGetFunction", CUresult::CUDA_ERROR_NOT_FOUND, [0, 1]),
        ("cuModuleLoadDataEx", CUresult::CUDA_ERROR_OUT_OF_MEMORY, [1, 0]),
    ];
    for (function, status, afterwards) in cases {
        simulate(Simulator::builder(), |gpu| {
            gpu.sim.as_ref().unwrap().fail_function(function, 0, status);
            let (stream, mut host) = (warm_stream(gpu)?, gpu.context.alloc_pinned(PAGES * PAGE)?);
            makes(gpu, afterwards, || upload(gpu, &stream, &mut host))
        });
    }
}
