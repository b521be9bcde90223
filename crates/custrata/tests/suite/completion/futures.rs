//! Awaiting streams, events, downloads and host access.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use custrata::pool::{DevicePool, PinnedPool};
use custrata::{Completion, ErrorKind, EventFlags, Result};
use custrata_testkit::{Gpu, LATE, MIB, Stall, on_both_drivers};

use super::{assert_fails, assert_pending, finish, pooled_stream};

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

fn poll<T, W>(future: &mut Completion<T>, waker: &Arc<W>) -> Poll<Result<T>>
where
    W: Wake + Send + Sync + 'static,
{
    Pin::new(future).poll(&mut Context::from_waker(&Waker::from(waker.clone())))
}

on_both_drivers!(a_future_waits_for_the_work_before_it_and_no_later_work);
fn a_future_waits_for_the_work_before_it_and_no_later_work(gpu: &Gpu) -> Result<()> {
    let (stream, event) = (gpu.stream()?, gpu.context.new_event(EventFlags::empty())?);
    finish(event.done())?;
    let first = Stall::new(&stream)?;
    stream.record(&event)?;
    let mut early = [stream.done(), stream.checkpoint()?.done(), event.done()];
    drop(event);
    let (second, mut late) = (Stall::new(&stream)?, stream.done());
    early.iter_mut().for_each(assert_pending);
    drop(first);
    early.into_iter().try_for_each(finish)?;
    assert_pending(&mut late);
    drop(second);
    finish(late)
}

on_both_drivers!(an_awaited_record_stays_the_same_when_its_event_is_recorded_again);
fn an_awaited_record_stays_the_same_when_its_event_is_recorded_again(gpu: &Gpu) -> Result<()> {
    let (stream, idle) = (gpu.stream()?, gpu.stream()?);
    let event = gpu.context.new_event(EventFlags::empty())?;
    let first = Stall::new(&stream)?;
    stream.record(&event)?;
    let mut early = event.done();
    idle.record(&event)?;
    assert_pending(&mut early);

    let second = Stall::new(&stream)?;
    stream.record(&event)?;
    let mut late = event.done();
    drop(first);
    finish(early)?;
    assert_pending(&mut late);
    drop(second);
    finish(late)
}

on_both_drivers!(a_future_on_a_shared_stream_covers_other_libraries_work);
fn a_future_on_a_shared_stream_covers_other_libraries_work(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, other) = (gpu.kernels()?, gpu.context.default_stream(), gpu.stream()?);
    let event = gpu.context.new_event(EventFlags::empty())?;
    let raw = stream.with_raw((), |raw| raw)?;
    stream.synchronize()?;
    let stall = Stall::new(&other)?;
    kernels.delay(&other, LATE)?;
    other.record(&event)?;
    // SAFETY: the default stream and the event are alive.
    gpu.context.call(|driver| unsafe { driver.cuStreamWaitEvent(raw, event.as_raw(), 0) })?;
    let mut done = stream.done();
    assert_pending(&mut done);
    drop(stall);
    finish(done)
}

on_both_drivers!(a_download_has_the_values_of_its_moment);
fn a_download_has_the_values_of_its_moment(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, pooled_stream(gpu)?);
    for len in [0, 5, MIB / 4 + 1] {
        let expected: Vec<u32> = (0..len as u32).collect();
        let mut values = stream.upload(&expected)?;
        let stall = Stall::new(&stream)?;
        let mut before = stream.download_async(&values);
        let part = stream.download_async(&values.slice(len / 2..)?);
        stream.fill(&mut values, 8)?;
        kernels.increase(&stream, &mut values, 1)?;
        let after = stream.download_async(&values);
        drop(values);
        assert_pending(&mut before);
        drop(stall);
        assert!(finish(before)? == expected && finish(part)? == expected[len / 2..], "of {len}");
        assert!(finish(after)? == vec![9; len], "of {len}");
    }
    Ok(())
}

on_both_drivers!(a_download_does_not_wait_for_later_work);
fn a_download_does_not_wait_for_later_work(gpu: &Gpu) -> Result<()> {
    let stream = pooled_stream(gpu)?;
    let (values, first) = (stream.upload(&[4_u32; 3])?, Stall::new(&stream)?);
    let downloads = [(); 2].map(|()| stream.download_async(&values));
    let _second = Stall::new(&stream)?;
    drop(first);
    for download in downloads {
        assert_eq!(finish(download)?, [4; 3]);
    }
    Ok(())
}

on_both_drivers!(dropped_and_forgotten_downloads_give_their_memory_back);
fn dropped_and_forgotten_downloads_give_their_memory_back(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::builder(&gpu.context).limit(2 * MIB).build()?;
    let stream = pool.new_stream()?;
    let (values, stall) = (stream.zeros::<u8>(4096)?, Stall::new(&stream)?);
    drop(stream.download_async(&values));
    mem::forget(stream.download_async(&values));
    drop((values, stall));
    finish(pool.alloc_async::<u8>(&stream, 2 * MIB)).map(drop)
}

on_both_drivers!(readable_waits_for_writes_and_writable_for_every_use);
fn readable_waits_for_writes_and_writable_for_every_use(gpu: &Gpu) -> Result<()> {
    let (stream, pool) = (pooled_stream(gpu)?, PinnedPool::new(&gpu.context)?);
    let (mut pinned, mut values) = (pool.alloc::<u32>(4)?, stream.upload(&[6; 4])?);
    assert!(pinned.readable().is_done() && pinned.writable().is_done());
    let writing = Stall::new(&stream)?;
    stream.copy(&values, &mut pinned)?;
    let reading = Stall::new(&stream)?;
    stream.copy(&pinned, &mut values)?;
    let (mut readable, mut writable) = (pinned.readable(), pinned.writable());
    assert_pending(&mut readable);
    drop(writing);
    finish(readable)?;
    assert_eq!(*pinned.read()?, [6; 4]);
    assert_pending(&mut writable);
    drop(reading);
    finish(writable)?;
    pinned.write().map(drop)
}

on_both_drivers!(only_the_latest_waker_of_a_live_future_is_woken_and_a_panicking_one_harms_none);
fn only_the_latest_waker_of_a_live_future_is_woken_and_a_panicking_one_harms_none(
    gpu: &Gpu,
) -> Result<()> {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }
    let (stream, [stale, latest]) = (gpu.stream()?, [(); 2].map(|()| Arc::<Wakes>::default()));
    let stall = Stall::new(&stream)?;
    let [mut hostile, mut moved, mut dropped, last] = [(); 4].map(|()| stream.done());
    assert!(poll(&mut hostile, &Arc::new(Panics)).is_pending());
    assert!(poll(&mut moved, &stale).is_pending() && poll(&mut moved, &latest).is_pending());
    assert!(poll(&mut dropped, &stale).is_pending());
    drop(dropped);
    assert_eq!(Arc::strong_count(&stale), 1, "a waker keeps its task alive");
    drop(stall);
    finish(last)?;
    assert_eq!([&stale, &latest].map(|wakes| wakes.0.load(Ordering::SeqCst)), [0, 1]);
    assert!(matches!(poll(&mut moved, &latest), Poll::Ready(Ok(()))));
    assert_fails(moved.wait(), ErrorKind::InvalidInput);
    Ok(())
}

on_both_drivers!(a_hundred_thousand_pending_futures_complete);
fn a_hundred_thousand_pending_futures_complete(gpu: &Gpu) -> Result<()> {
    let (stream, wakes) = (gpu.stream()?, Arc::<Wakes>::default());
    let event = gpu.context.new_event(EventFlags::empty())?;
    let stall = Stall::new(&stream)?;
    stream.record(&event)?;
    let mut futures: Vec<_> = (0..50_000).flat_map(|_| [stream.done(), event.done()]).collect();
    assert!(futures.iter_mut().all(|future| poll(future, &wakes).is_pending()));
    let last = [stream.done(), event.done()];
    drop(stall);
    last.into_iter().try_for_each(finish)?;
    assert_eq!(wakes.0.load(Ordering::SeqCst), 100_000);
    futures.into_iter().try_for_each(Completion::wait)
}
