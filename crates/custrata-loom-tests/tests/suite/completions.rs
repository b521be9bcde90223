//! Completions, and the threads behind them: the poller, the cleanup thread and the blocking pool.

use std::sync::Arc;
use std::time::Duration;

use custrata_driver::plumbing::sync::{AtomicBool, Instant, Ordering, thread};
use custrata_driver::plumbing::{Pending, Promise};
use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream};

use crate::harness::{Gpu, block_on, explore, model, poll_once, race};

/// How long an idle thread of the blocking pool sleeps before it ends.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// A stream with work on it.
fn busy(gpu: &Gpu) -> Result<(Stream, DeviceBuffer<u32>)> {
    let stream = gpu.context.new_stream()?;
    stream.zeros(1).map(|buffer| (stream, buffer))
}

#[test]
fn a_result_reaches_a_thread_that_waits() {
    model(3, |_| {
        let (promise, completion) = Promise::new();
        let (result, ()) = race(|| completion.wait(), move || Ok(promise.settle(Ok(7))))?;
        assert_eq!(result, 7);
        Ok(())
    });
}

#[test]
fn a_dropped_promise_wakes_the_latest_waker() {
    model(3, |_| {
        let (promise, mut completion) = Promise::<()>::new();
        assert!(poll_once(&mut completion).is_pending());
        let (result, ()) = race(|| Ok(block_on(completion)), move || Ok(drop(promise)))?;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::ShutDown);
        Ok(())
    });
}

#[test]
fn the_poller_wakes_for_a_watch_that_comes_as_it_falls_asleep() {
    model(2, |gpu| {
        let (stream, mut buffer) = busy(gpu)?;
        explore(|| {
            (0..2).try_for_each(|round| {
                stream.fill(&mut buffer, round)?;
                let end = stream.timeline().last_point();
                block_on(stream.done()).map(|()| assert!(end.is_known_done()))
            })
        })
    });
}

#[test]
fn a_dropped_future_takes_no_wake_up_from_another() {
    model(1, |gpu| {
        let (stream, _buffer) = busy(gpu)?;
        let (end, twin) = (stream.timeline().last_point(), stream.clone());
        race(|| block_on(stream.done()), move || Ok(poll_once(&mut twin.done())))
            .map(|_| assert!(end.is_known_done()))
    });
}

#[test]
fn a_deferred_job_runs_after_its_work_and_before_the_wait_for_cleanup_ends() {
    model(2, |gpu| {
        let ((stream, _buffer), device) = (busy(gpu)?, gpu.context.device().clone());
        let (end, has_run) = (stream.timeline().last_point(), Arc::new(AtomicBool::new(false)));
        let (own_device, flag) = (device.clone(), has_run.clone());
        let second = move || flag.store(true, Ordering::Relaxed);
        explore(|| {
            device.cleanup().defer(end.clone().into(), move || {
                assert!(end.is_known_done());
                own_device.cleanup().defer(Pending::new(), second);
            });
            device.wait_for_cleanup();
            assert!(has_run.load(Ordering::Relaxed));
        });
        Ok(())
    });
}

#[test]
fn a_closure_that_blocks_holds_up_no_other() {
    model(1, |gpu| {
        let stream = gpu.context.new_stream()?;
        let ((promise, answer), start) = (Promise::new(), Instant::now());
        let answer = explore(|| {
            let blocked = stream.then(move || answer.wait())?;
            drop(stream.then(move || promise.settle(Ok(7)))?);
            blocked.wait()?
        })?;
        assert!(answer == 7 && start.elapsed() < KEEP_ALIVE);
        Ok(())
    });
}

#[test]
fn a_closure_gets_a_thread_as_the_last_idle_one_ends() {
    model(1, |gpu| {
        let stream = gpu.context.new_stream()?;
        stream.then(|| ())?.wait()?;
        let start = Instant::now();
        thread::sleep(KEEP_ALIVE / 2);
        explore(|| {
            thread::sleep(KEEP_ALIVE - start.elapsed());
            stream.then(|| ())?.wait().map(|()| assert!(start.elapsed() < 2 * KEEP_ALIVE))
        })
    });
}
