//! Many copies in one call.

use std::ptr;

use custrata_driver::sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUresult, CUstream};
use custrata_driver::{ErrorKind, Result, View, ViewMut};
use custrata_sim::{Simulator, ViolationKind};
use custrata_testkit::{Gpu, LATE, on_both_drivers, simulate};

use super::pattern;

const PAGE: usize = 96;
/// More than go into one call.
const PAGES: usize = 300;
const IN_ORDER: CUmemcpySrcAccessOrder = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;

on_both_drivers!(a_batch_scatters_pages_up_and_gathers_them_back);
fn a_batch_scatters_pages_up_and_gathers_them_back(gpu: &Gpu) -> Result<()> {
    let (stream, data) = (gpu.stream()?, pattern(PAGES * PAGE, 1));
    let (mut pinned, mut device) =
        (gpu.context.alloc_pinned(PAGES * PAGE)?, stream.alloc(PAGES * PAGE)?);
    pinned.write()?.copy_from_slice(&data);
    // Without the gather kernel, so that the driver gets both batches.
    let no_compiler = CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
    gpu.sim.iter().for_each(|sim| sim.fail_function("cuModuleLoadDataEx", 0, no_compiler));
    let reversed: Vec<_> = device.chunks_mut(PAGE)?.collect();
    stream.copy_batch(pinned.chunks(PAGE)?.zip(reversed.into_iter().rev()))?;
    stream.copy_batch(device.chunks(PAGE)?.zip(pinned.chunks_mut(PAGE)?))?;
    assert!(*pinned.read()? == data.rchunks(PAGE).collect::<Vec<_>>().concat());
    if let Some(sim) = gpu.sim.as_ref().filter(|_| gpu.driver().has("cuMemcpyBatchAsync")) {
        assert_eq!((sim.calls_to("cuMemcpyBatchAsync"), sim.calls_to("cuMemcpyAsync")), (4, 0));
    }
    Ok(())
}

#[test]
fn a_driver_without_batches_copies_one_at_a_time() {
    let builder = Simulator::builder().without_function("cuMemcpyBatchAsync");
    simulate(builder, a_batch_scatters_pages_up_and_gathers_them_back);
}

on_both_drivers!(a_batch_orders_each_of_its_buffers);
fn a_batch_orders_each_of_its_buffers(gpu: &Gpu) -> Result<()> {
    let (copier, worker, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let mut sources = [worker.upload(&[1_u32; 4])?, worker.upload(&[2; 9])?, worker.alloc(0)?];
    let mut targets = [worker.zeros(4)?, worker.zeros(9)?, worker.alloc(0)?];
    kernels.delay(&worker, LATE)?;
    kernels.increase(&worker, &mut sources[1], 10)?;
    kernels.delay(&copier, 2 * LATE)?;
    let targets_mut = targets.iter_mut().map(ViewMut::as_slice_mut);
    copier.copy_batch(sources.iter().map(View::as_slice).zip(targets_mut))?;
    kernels.increase(&worker, &mut sources[0], 10)?;
    assert_eq!(worker.download(&targets[0])?, [1; 4]);
    assert_eq!(worker.download(&targets[1])?, [12; 9]);
    Ok(())
}

on_both_drivers!(a_batch_with_one_bad_pair_copies_nothing);
fn a_batch_with_one_bad_pair_copies_nothing(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (source, mut target) = (stream.upload(&[1_u8; 8])?, stream.zeros::<u8>(7)?);
    let error = stream.copy_batch(source.chunks(4)?.zip(target.chunks_mut(4)?)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LengthMismatch);
    stream.copy_batch::<u8>([])?;
    assert_eq!(stream.download(&target)?, [0; 7]);
    Ok(())
}

/// Copies 8 bytes for each `(to, from)`, with an attribute from each `(first, order)`.
fn raw_batch(
    gpu: &Gpu,
    stream: CUstream,
    copies: &[(u64, u64)],
    attributes: &[(usize, CUmemcpySrcAccessOrder)],
) -> Option<CUresult> {
    let (mut targets, mut sources): (Vec<_>, Vec<_>) = copies.iter().copied().unzip();
    let attribute = |order| CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
    let (mut firsts, mut attributes): (Vec<_>, Vec<_>) =
        attributes.iter().map(|&(first, order)| (first, attribute(order))).unzip();
    // SAFETY: the arrays have the lengths given, and callers pass addresses of live buffers.
    let outcome = unsafe {
        gpu.driver().cuMemcpyBatchAsync(
            targets.as_mut_ptr(),
            sources.as_mut_ptr(),
            vec![8; copies.len()].as_mut_ptr(),
            copies.len(),
            attributes.as_mut_ptr(),
            firsts.as_mut_ptr(),
            firsts.len(),
            &mut 0,
            stream,
        )
    };
    outcome.err().map(|error| error.status())
}

on_both_drivers!(the_driver_refuses_a_malformed_batch);
fn the_driver_refuses_a_malformed_batch(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let mut buffer = stream.zeros::<u8>(32)?;
    let at = buffer.address();
    let copies = [(at, at + 8), (at + 16, at + 24)];
    stream.with_raw(&mut buffer, |raw| {
        let refused = Some(CUresult::CUDA_ERROR_INVALID_VALUE);
        assert_eq!(raw_batch(gpu, raw, &copies, &[(0, IN_ORDER), (1, IN_ORDER)]), None);
        assert_eq!(raw_batch(gpu, ptr::null_mut(), &copies, &[(0, IN_ORDER)]), refused);
        assert_eq!(raw_batch(gpu, raw, &copies, &[(0, CUmemcpySrcAccessOrder(0))]), refused);
        assert_eq!(raw_batch(gpu, raw, &copies, &[(1, IN_ORDER)]), refused);
        assert_eq!(raw_batch(gpu, raw, &copies, &[(0, IN_ORDER), (0, IN_ORDER)]), refused);
    })
}

#[test]
fn the_simulator_reports_copies_of_a_batch_that_depend_on_each_other() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
        let mut buffer = stream.zeros::<u8>(32)?;
        let at = buffer.address();
        let mut races = |second| {
            let copies = [(at, at + 8), second];
            stream.with_raw(&mut buffer, |raw| raw_batch(gpu, raw, &copies, &[(0, IN_ORDER)]))?;
            Result::Ok(sim.take_violations().iter().any(|v| v.kind() == ViolationKind::Race))
        };
        let outcomes: Result<Vec<_>> =
            [(at + 16, at + 8), (at + 16, at + 7), (at + 15, at + 24), (at, at + 24)]
                .into_iter()
                .map(&mut races)
                .collect();
        assert_eq!(outcomes?, [false, true, true, true]);
        Ok(())
    });
}
