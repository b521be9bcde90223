//! Awaiting objects, with no executor but a parked thread.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use custrata_driver::{ErrorKind, Result};
use custrata_storage::Tier;
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

use super::acquiring::await_a_waiter;
use super::{LEN, Rig, assert_patterns, eventually, loading, pattern, refused};

struct WakeSignal(mpsc::Sender<()>);

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

/// Polls only when woken, so a lost wake-up fails the test. `meanwhile` runs after the first poll.
pub(super) fn drive<F>(future: F, meanwhile: impl FnOnce()) -> F::Output
where
    F: IntoFuture<IntoFuture: Send + 'static>,
{
    let (bell, rung) = mpsc::channel();
    let (waker, mut future) = (Waker::from(Arc::new(WakeSignal(bell))), pin!(future.into_future()));
    let mut meanwhile = Some(meanwhile);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        meanwhile.take().into_iter().for_each(|meanwhile| meanwhile());
        rung.recv_timeout(Duration::from_secs(20)).expect("a wake-up");
    }
}

/// Polls `latency` after each wake-up, and gives up after `limit`.
pub(super) fn drive_slowly<F: Future + Unpin>(
    future: &mut F,
    latency: Duration,
    limit: Duration,
) -> Option<F::Output> {
    let ((bell, rung), began) = (mpsc::channel(), Instant::now());
    let waker = Waker::from(Arc::new(WakeSignal(bell)));
    loop {
        if let Poll::Ready(output) = pin!(&mut *future).poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        rung.recv_timeout(limit.checked_sub(began.elapsed())?).ok()?;
        thread::sleep(latency);
    }
}

on_both_drivers!(a_resident_object_is_ready_at_the_first_poll);
fn a_resident_object_is_ready_at_the_first_poll(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    part.evict_to(Tier::Disk)?;
    let request = || rig.storage.acquire(part.shared(), &rig.stream);
    assert!(rig.stream.download(&drive(request(), || {})?)? == pattern(0));
    drive(request(), || panic!("it was pending"))?;
    drive(rig.storage.acquire_on_host(part.shared()), || {}).map(drop)
}

on_both_drivers!(a_future_waits_for_a_holder_and_for_capacity);
fn a_future_waits_for_a_holder_and_for_capacity(gpu: &Gpu) -> Result<()> {
    for wanted in [0, 1] {
        let rig = Rig::new(gpu, 1)?;
        let parts = rig.parts(2)?;
        let held = parts[0].write(&rig.stream)?;
        let release = || {
            await_a_waiter(&rig.storage);
            drop(held);
        };
        let guard = drive(rig.storage.acquire(parts[wanted].unique(), &rig.stream), release)?;
        assert!(rig.stream.download(&guard)? == pattern(wanted as u32));
    }
    Ok(())
}

on_both_drivers!(a_future_that_can_never_fit_fails);
fn a_future_that_can_never_fit_fails(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (parts, large) = (rig.parts(2)?, rig.storage.zeros::<u32>(2 * LEN)?);
    parts[0].set_lowest_tier(Tier::Device);
    rig.increase(&parts[0], 0)?;
    let request =
        |part: &custrata_storage::Stored<u32>| rig.storage.acquire(part.shared(), &rig.stream);
    refused(drive(request(&parts[1]), || {}), ErrorKind::OutOfMemory);
    let _held = parts[0].read(&rig.stream)?;
    refused(drive(request(&large), || {}), ErrorKind::OutOfMemory);
    Ok(())
}

on_both_drivers!(a_host_future_is_not_woken_while_its_next_poll_would_block);
fn a_host_future_is_not_woken_while_its_next_poll_would_block(gpu: &Gpu) -> Result<()> {
    let (rig, (bell, rung)) = (Rig::new(gpu, 1)?, mpsc::channel());
    let part = rig.storage.insert(&pattern(0))?;
    rig.increase(&part, 0)?;
    let stall = Stall::new(&rig.stream)?;
    rig.increase(&part, 1)?;
    let mut future = pin!(rig.storage.acquire_on_host(part.shared()).into_future());
    let waker = Waker::from(Arc::new(WakeSignal(bell)));
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    assert!(rung.recv_timeout(2 * LATE).is_err());
    drop(stall);
    rung.recv_timeout(Duration::from_secs(20)).expect("a wake-up");
    Ok(())
}

on_both_drivers!(host_futures_wait_for_the_gpu_without_blocking_others);
fn host_futures_wait_for_the_gpu_without_blocking_others(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 8)?;
    let (parts, ready) = (rig.parts(8)?, rig.storage.zeros::<u32>(LEN)?);
    rig.increase(&parts[0], 0)?;
    let stall = Stall::new(&rig.stream)?;
    parts.iter().try_for_each(|part| rig.increase(part, 1))?;
    let request = |i: usize| Box::pin(rig.storage.acquire_on_host(parts[i].shared()).into_future());
    let mut waiting = Vec::from_iter((1..8).map(request));
    let mut nobody = Context::from_waker(Waker::noop());
    assert!(waiting.iter_mut().all(|future| future.as_mut().poll(&mut nobody).is_pending()));
    drive(rig.storage.acquire_on_host(ready.shared()), || {})?;
    assert!(!rig.stream.is_idle()?);

    assert!(*drive(request(0), || drop(stall))? == pattern(1));
    (2..)
        .zip(waiting)
        .try_for_each(|(i, future)| drive(future, || {}).map(|it| assert!(*it == pattern(i))))
}

on_both_drivers!(a_cancelled_future_leaves_nothing_held);
fn a_cancelled_future_leaves_nothing_held(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let ((go, gate), (started, has_started)) = (mpsc::channel::<()>(), mpsc::channel());
    let gate = Mutex::new(gate);
    let slow = rig.storage.lazy(LEN, move |elements| {
        _ = (started.send(()), gate.lock().unwrap().recv());
        loading(pattern(1))(elements)
    })?;
    let parts = [rig.storage.insert(&pattern(0))?, slow];
    let held = parts[0].read(&rig.stream)?;
    let mut futures = parts
        .each_ref()
        .map(|part| Box::pin(rig.storage.acquire(part.unique(), &rig.stream).into_future()));
    let mut nobody = Context::from_waker(Waker::noop());
    assert!(futures.iter_mut().all(|future| future.as_mut().poll(&mut nobody).is_pending()));
    has_started.recv().unwrap();
    drop((futures, go, held));

    parts.iter().try_for_each(|part| rig.increase(part, 1))?;
    assert_patterns(&parts, 1)?;
    drop(parts);
    eventually(|| rig.storage.stats().objects == 0);
    Ok(())
}

on_both_drivers!(an_object_that_is_dropped_in_mid_prefetch_goes_afterwards);
fn an_object_that_is_dropped_in_mid_prefetch_goes_afterwards(gpu: &Gpu) -> Result<()> {
    let (rig, meeting) = (Rig::new(gpu, 1)?, Arc::new(std::sync::Barrier::new(2)));
    let in_loader = meeting.clone();
    let slow =
        rig.storage.lazy(LEN, move |_: &mut [u32]| Ok(_ = (in_loader.wait(), in_loader.wait())))?;
    slow.prefetch(&rig.stream)?;
    meeting.wait();
    refused(rig.storage.acquire(slow.shared(), &rig.stream).try_now(), ErrorKind::Busy);
    drop(slow);
    meeting.wait();
    eventually(|| {
        let stats = rig.storage.stats();
        (stats.objects, stats.device.bytes, stats.pinned.bytes) == (0, 0, 0)
    });
    Ok(())
}
