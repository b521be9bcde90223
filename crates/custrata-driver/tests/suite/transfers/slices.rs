//! Copies from and to ordinary slices.

use std::thread;
use std::time::{Duration, Instant};

use custrata_driver::plumbing::Route;
use custrata_driver::sys::CUresult;
use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, KIB, LATE, MIB, Stall, on_both_drivers, simulate};

use super::pattern;

const RING_SLOTS: usize = 32;
const PIECE: usize = 4 * KIB;
/// Goes round the ring with little data.
const SMALL_PIECES: Route = Route::Staged { piece: PIECE, threads: 4 };

fn round_trip(stream: &Stream, route: Route, data: &[u8]) -> Result<Vec<u8>> {
    let (mut buffer, mut back) = (stream.alloc(data.len())?, vec![0; data.len()]);
    stream.copy_from_host_by(route, data, &mut buffer)?;
    stream.copy_to_host_by(route, &buffer, &mut back)?;
    Ok(back)
}

on_both_drivers!(slices_of_any_size_and_offset_arrive_whole);
fn slices_of_any_size_and_offset_arrive_whole(gpu: &Gpu) -> Result<()> {
    let (stream, data) = (gpu.stream()?, pattern(9 * MIB, 1));
    for len in [1, 64 * KIB + 1, MIB - 1, 8 * MIB + 13] {
        let mut buffer = stream.zeros::<u8>(len + 8)?;
        stream.copy_from_host(&data[3..][..len], &mut buffer.slice_mut(5..5 + len)?)?;
        assert!(stream.download(&buffer)? == [&[0; 5], &data[3..][..len], &[0; 3]].concat());

        let mut back = vec![0; len + 2];
        stream.copy_to_host(&buffer.slice(5..5 + len)?, &mut back[1..][..len])?;
        assert!(back == [&[0], &data[3..][..len], &[0]].concat());
    }
    Ok(())
}

on_both_drivers!(a_copy_larger_than_the_ring_goes_round_it);
fn a_copy_larger_than_the_ring_goes_round_it(gpu: &Gpu) -> Result<()> {
    let (stream, data) = (gpu.stream()?, pattern(4 * RING_SLOTS * PIECE + 1, 2));
    gpu.kernels()?.delay(&stream, LATE)?;
    assert!(round_trip(&stream, SMALL_PIECES, &data)? == data);
    if let Some(sim) = &gpu.sim {
        assert!((1..=RING_SLOTS as u64).contains(&sim.calls_to("cuMemHostRegister")));
    }
    Ok(())
}

on_both_drivers!(isolated an_upload_returns_before_earlier_work_and_no_longer_needs_the_slice);
fn an_upload_returns_before_earlier_work_and_no_longer_needs_the_slice(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    for len in [KIB, 2 * MIB] {
        let (mut data, mut buffer) = (pattern(len, 3), stream.alloc::<u8>(len)?);
        let stall = Stall::new(&stream)?;
        stream.copy_from_host_by(Route::up(len, 2), &data, &mut buffer)?;
        assert!(!stream.is_idle()?);
        data.fill(0);
        drop(stall);
        assert!(stream.download(&buffer)? == pattern(len, 3));
    }
    Ok(())
}

on_both_drivers!(a_slice_that_is_pinned_is_not_needed_after_the_call);
fn a_slice_that_is_pinned_is_not_needed_after_the_call(gpu: &Gpu) -> Result<()> {
    let (stream, kernels) = (gpu.stream()?, gpu.kernels()?);
    for len in [KIB, 5 * MIB] {
        let (mut pinned, mut buffer) = (gpu.context.alloc_pinned(len)?, stream.alloc(len)?);
        let (mut slice, data) = (pinned.write()?, pattern(len, 4));
        slice.copy_from_slice(&data);
        kernels.delay(&stream, LATE)?;
        stream.copy_from_host(&slice, &mut buffer)?;
        slice.fill(0);
        kernels.delay(&stream, LATE)?;
        stream.copy_to_host(&buffer, &mut slice)?;
        assert!(*slice == data);
    }
    assert!(gpu.sim.iter().all(|sim| sim.calls_to("cuMemHostRegister") == 0));
    Ok(())
}

#[test]
fn a_pinned_slice_is_not_given_back_while_the_driver_fails_the_waits() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, sim) = (gpu.stream()?, gpu.sim.as_ref().unwrap());
        let (mut pinned, buffer) = (gpu.context.alloc_pinned(4)?, stream.upload(&[7_u8; 4])?);
        let (mut slice, mut failures) = (pinned.write()?, 0..10);
        gpu.kernels()?.delay(&stream, LATE)?;
        sim.fail_when(move |name| {
            let fails = name == "cuStreamSynchronize" && failures.next().is_some();
            fails.then_some(custrata_sim::CUresult::CUDA_ERROR_UNKNOWN)
        });
        assert!(stream.copy_to_host(&buffer, &mut slice).is_err());
        assert_eq!(*slice, [7; 4]);
        Ok(())
    });
}

on_both_drivers!(a_slice_copies_to_and_from_a_pinned_buffer);
fn a_slice_copies_to_and_from_a_pinned_buffer(gpu: &Gpu) -> Result<()> {
    let (stream, mut data) = (gpu.stream()?, pattern(5 * MIB, 5));
    let mut pinned = gpu.context.alloc_pinned(data.len())?;
    gpu.kernels()?.delay(&stream, LATE)?;
    stream.copy_from_host(&data, &mut pinned)?;
    data.fill(0);
    assert!(stream.download(&pinned)? == pattern(5 * MIB, 5));
    Ok(())
}

on_both_drivers!(staged_copies_are_ordered_against_other_streams);
fn staged_copies_are_ordered_against_other_streams(gpu: &Gpu) -> Result<()> {
    let (copier, worker, kernels) = (gpu.stream()?, gpu.stream()?, gpu.kernels()?);
    let mut buffer = worker.zeros::<u32>(2 * PIECE)?;
    let mut back = vec![0; buffer.len()];
    kernels.delay(&worker, LATE)?;
    kernels.increase(&worker, &mut buffer, 100)?;
    copier.copy_from_host_by(SMALL_PIECES, &vec![1; back.len()], &mut buffer)?;
    kernels.delay(&worker, LATE)?;
    kernels.increase(&worker, &mut buffer, 2)?;
    copier.copy_to_host_by(SMALL_PIECES, &buffer, &mut back)?;
    assert!(back.iter().all(|&value| value == 3));
    Ok(())
}

on_both_drivers!(isolated a_stalled_stream_that_holds_the_ring_does_not_hold_up_another);
fn a_stalled_stream_that_holds_the_ring_does_not_hold_up_another(gpu: &Gpu) -> Result<()> {
    let (stalled, other) = (gpu.stream()?, gpu.stream()?);
    let (held, passing) = (pattern(RING_SLOTS * PIECE, 6), pattern(3 * PIECE, 7));
    let (mut first, mut second) = (stalled.alloc(held.len())?, other.alloc(passing.len())?);
    let (stall, mut back) = (Stall::new(&stalled)?, vec![0; passing.len()]);
    stalled.copy_from_host_by(SMALL_PIECES, &held, &mut first)?;
    other.copy_from_host_by(SMALL_PIECES, &passing, &mut second)?;
    other.copy_to_host_by(SMALL_PIECES, &second, &mut back)?;
    assert!(back == passing && !stalled.is_idle()?);
    drop(stall);
    assert!(stalled.download(&first)? == held);
    Ok(())
}

on_both_drivers!(a_dropped_stream_keeps_its_staging_until_its_copies_are_done);
fn a_dropped_stream_keeps_its_staging_until_its_copies_are_done(gpu: &Gpu) -> Result<()> {
    let (kept, kernels) = (gpu.stream()?, gpu.kernels()?);
    let mut buffers = Vec::new();
    for seed in 0..4 {
        let (stream, mut buffer) = (gpu.stream()?, kept.alloc(2 * PIECE)?);
        kernels.delay(&stream, Duration::from_millis(5 * (4 - u64::from(seed))))?;
        stream.copy_from_host_by(SMALL_PIECES, &pattern(2 * PIECE, seed), &mut buffer)?;
        buffers.push((seed, buffer));
    }
    for (seed, buffer) in buffers {
        assert!(kept.download(&buffer)? == pattern(2 * PIECE, seed));
    }
    Ok(())
}

on_both_drivers!(many_threads_share_the_ring);
fn many_threads_share_the_ring(gpu: &Gpu) -> Result<()> {
    let copy = |seed| {
        let data = pattern(20 * PIECE + 1, seed);
        assert!(round_trip(&gpu.stream()?, SMALL_PIECES, &data)? == data);
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || copy(seed))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn small_copies_pin_nothing() {
    simulate(Simulator::builder(), |gpu| {
        let stream = gpu.stream()?;
        assert_eq!(stream.download(&stream.upload(&[5_u8; 4 * KIB])?)?, [5; 4 * KIB]);
        assert_eq!(gpu.sim.as_ref().unwrap().calls_to("cuMemHostRegister"), 0);
        Ok(())
    });
}

#[test]
fn copies_work_where_no_memory_can_be_pinned() {
    let builder = Simulator::builder()
        .without_function("cuMemHostRegister")
        .without_function("cuMemHostAlloc");
    simulate(builder, |gpu| {
        let data = pattern(3 * PIECE, 8);
        assert!(round_trip(&gpu.stream()?, SMALL_PIECES, &data)? == data);
        Ok(())
    });
}

#[test]
fn a_buffer_of_another_context_is_refused_on_the_staged_route_too() {
    simulate(Simulator::builder().devices(2), |gpu| {
        let far = gpu.second_context()?.unwrap().new_stream()?;
        let mut buffer = gpu.stream()?.alloc::<u8>(PIECE)?;
        let error = far.copy_from_host_by(SMALL_PIECES, &[0; PIECE], &mut buffer).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ContextMismatch);
        Ok(())
    });
}

#[test]
fn whichever_call_fails_the_copy_is_right_or_an_error_and_the_ring_recovers() {
    let route = Route::Staged { piece: PIECE, threads: 2 };
    let (data, mut reached) = (pattern(2 * PIECE, 9), true);
    for skip in (0..).step_by(3) {
        simulate(Simulator::builder().seed(skip), |gpu| {
            let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
            sim.fail_call(skip, CUresult::CUDA_ERROR_UNKNOWN);
            assert!(round_trip(&stream, route, &data).ok().is_none_or(|back| back == data));
            reached = sim.cancel_failures() == 0;
            let other = pattern(2 * PIECE, 10);
            assert!(round_trip(&stream, route, &other)? == other);
            Ok(())
        });
        if !reached {
            return assert!(skip > 30);
        }
    }
}

#[test]
fn a_failed_wait_does_not_leave_the_gpu_writing_a_pinned_slice() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
        let (buffer, mut pinned) = (stream.upload(&[1_u8; 8])?, gpu.context.alloc_pinned(8)?);
        let mut slice = pinned.write()?;
        sim.fail_function("cuStreamSynchronize", 0, CUresult::CUDA_ERROR_UNKNOWN);
        assert!(stream.copy_to_host(&buffer, &mut slice).is_err());
        slice.fill(2);
        stream.synchronize()?;
        assert_eq!(*slice, [2; 8]);
        Ok(())
    });
}

on_both_drivers!(a_capture_refuses_slices_and_takes_batches);
fn a_capture_refuses_slices_and_takes_batches(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (source, mut target) = (stream.upload(&[1_u8, 2, 3, 4])?, stream.zeros::<u8>(4)?);
    let graph = stream.capture(|capturing| {
        for route in [Route::Direct, SMALL_PIECES] {
            let up = capturing.copy_from_host_by(route, &[9; 4], &mut target);
            let down = capturing.copy_to_host_by(route, &source, &mut [0; 4]);
            assert_eq!([up, down].map(|copy| copy.unwrap_err().kind()), [ErrorKind::NotAllowed; 2]);
        }
        capturing.copy_batch(source.chunks(2)?.zip(target.chunks_mut(2)?))
    })?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&target)?, [1, 2, 3, 4]);
    Ok(())
}

/// How many pieces `copy` has queued when it blocks in the driver's `call`, behind a stall.
fn pieces_before(
    call: &str,
    copy: fn(&Stream, &mut DeviceBuffer<u8>, &mut [u8]) -> Result<()>,
) -> usize {
    let mut pieces = 0;
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
        let mut data = vec![0; 2 * RING_SLOTS * PIECE];
        let mut buffer = stream.zeros(data.len())?;
        let (stall, start) = (Stall::new(&stream)?, Instant::now());
        thread::scope(|scope| {
            let copy = scope.spawn(|| copy(&stream, &mut buffer, &mut data));
            while sim.calls_to(call) == 0 {
                assert!(start.elapsed() < Duration::from_secs(5), "it never blocked in {call}");
                thread::sleep(Duration::from_millis(1));
            }
            pieces = sim.calls_to("cuMemcpyAsync") as usize;
            drop(stall);
            copy.join().unwrap()
        })
    });
    pieces
}

#[test]
fn a_download_takes_no_slot_until_the_earlier_work_is_done() {
    let pieces = pieces_before("cuStreamSynchronize", |stream, buffer, data| {
        stream.copy_to_host_by(SMALL_PIECES, buffer, data)
    });
    assert_eq!(pieces, 0);
}

#[test]
fn an_upload_that_has_filled_the_ring_blocks_rather_than_polls() {
    let pieces = pieces_before("cuEventSynchronize", |stream, buffer, data| {
        stream.copy_from_host_by(SMALL_PIECES, data, buffer)
    });
    assert_eq!(pieces, RING_SLOTS);
}
