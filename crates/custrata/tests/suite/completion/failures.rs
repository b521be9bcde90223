//! Faults, refusals, fork, and what an idle runtime costs.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{self, Wake, Waker};
use std::time::{Duration, Instant};
use std::{fs, thread};

use custrata::pool::{DevicePool, PinnedPool};
use custrata::sim::Simulator;
use custrata::sys::CUresult;
use custrata::{Completion, ErrorKind, EventFlags, Result};
use custrata_testkit::{Gpu, MIB, Stall, in_own_process, on_both_drivers, simulate};

use super::{TIMEOUT, assert_fails, assert_pending, finish, pooled_stream};

on_both_drivers!(isolated every_waiter_fails_after_faulting);
fn every_waiter_fails_after_faulting(gpu: &Gpu) -> Result<()> {
    let trap = gpu.kernels()?.module.function("trap")?;
    let (stream, event) = (pooled_stream(gpu)?, gpu.context.new_event(EventFlags::empty())?);
    let device = DevicePool::builder(&gpu.context).limit(2 * MIB).build()?;
    let host = PinnedPool::builder(&gpu.context).limit(2 * MIB).build()?;
    let mut pinned = host.alloc::<u8>(2 * MIB)?;
    let values = device.attach(&stream)?.zeros::<u8>(2 * MIB)?;
    let _warm = finish(stream.download_async(&values))?;

    let stall = Stall::new(&stream)?;
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&trap, 1, ()) }?;
    stream.copy(&values, &mut pinned)?;
    stream.record(&event)?;
    let (never_called, dropped) = mpsc::channel();
    let closure = stream.then(move || never_called.send(()).unwrap())?;
    let waiters = [stream.done(), stream.checkpoint()?.done(), event.done(), pinned.readable()];
    let download = stream.download_async(&values);
    let room = (device.alloc_async::<u8>(&stream, MIB), host.alloc_async::<u8>(MIB));
    drop(stall);

    for waiter in waiters.into_iter().chain([closure]) {
        assert_fails(finish(waiter), ErrorKind::DeviceFault);
    }
    assert_eq!(dropped.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    assert_fails(finish(download).map(drop), ErrorKind::DeviceFault);
    assert_fails(finish(room.0), ErrorKind::DeviceFault);
    assert_fails(finish(room.1), ErrorKind::DeviceFault);
    assert_fails(finish(stream.done()), ErrorKind::DeviceFault);
    assert_fails(stream.then(|| ()), ErrorKind::DeviceFault);
    Ok(())
}

on_both_drivers!(a_capture_refuses_futures_and_closures_and_goes_on);
fn a_capture_refuses_futures_and_closures_and_goes_on(gpu: &Gpu) -> Result<()> {
    let stream = pooled_stream(gpu)?;
    let mut values = stream.zeros::<u32>(2)?;
    let graph = stream.capture(|captured| {
        assert_fails(finish(captured.done()), ErrorKind::NotAllowed);
        assert_fails(finish(captured.download_async(&values)), ErrorKind::NotAllowed);
        assert_fails(captured.then(|| ()), ErrorKind::NotAllowed);
        assert_fails(captured.checkpoint()?.then(|| ()), ErrorKind::NotAllowed);
        captured.fill(&mut values, 4)
    })?;
    stream.replay(&graph)?;
    assert_eq!(finish(stream.download_async(&values))?, [4, 4]);
    Ok(())
}

on_both_drivers!(a_host_function_cannot_wait_for_the_work_that_it_holds_up);
fn a_host_function_cannot_wait_for_the_work_that_it_holds_up(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let ((give, given), (tell, told)) = (mpsc::channel(), mpsc::channel());
    stream.host_function(move || tell.send(given.recv().map(wait_in_both_ways)).unwrap())?;
    give.send(stream.done()).unwrap();
    finish(stream.done())?;
    assert_fails(told.recv().unwrap().unwrap(), ErrorKind::NotAllowed);
    Ok(())
}

fn wait_in_both_ways(mut completion: Completion<()>) -> Result<()> {
    assert!(!completion.wait_timeout(Duration::MAX));
    completion.wait()
}

on_both_drivers!(a_waker_cannot_wait_for_the_poller_that_calls_it);
fn a_waker_cannot_wait_for_the_poller_that_calls_it(gpu: &Gpu) -> Result<()> {
    struct Waiting(custrata::Stream, mpsc::Sender<Result<()>>);
    impl Wake for Waiting {
        fn wake(self: Arc<Self>) {
            let Self(stream, tell) = &*self;
            drop(stream.zeros::<u8>(8));
            stream.context().device().wait_for_cleanup();
            tell.send(wait_in_both_ways(stream.done())).unwrap();
        }
    }
    let (stream, (tell, told)) = (gpu.stream()?, mpsc::channel());
    let (stall, mut done) = (Stall::new(&stream)?, stream.done());
    let waker = Waker::from(Arc::new(Waiting(stream.clone(), tell)));
    assert!(Pin::new(&mut done).poll(&mut task::Context::from_waker(&waker)).is_pending());
    drop(stall);
    assert_fails(told.recv_timeout(TIMEOUT).unwrap(), ErrorKind::NotAllowed);
    finish(stream.done())
}

#[test]
fn a_query_that_fails_once_fails_no_waiter() {
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
        let _values = stream.zeros::<u8>(8)?;
        sim.fail_function("cuEventQuery", 0, CUresult::CUDA_ERROR_UNKNOWN);
        finish(stream.done())?;
        assert_eq!(sim.cancel_failures(), 0);
        Ok(())
    });
}

#[test]
fn a_forked_child_gets_an_error_and_not_an_endless_wait() {
    in_own_process(|| {
        simulate(Simulator::builder(), |gpu| {
            let stream = gpu.stream()?;
            let (stall, mut done) = (Stall::new(&stream)?, stream.done());
            assert_pending(&mut done);
            // SAFETY: the child takes no lock of ours, and ends with `_exit`.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let refused = done.wait().is_err_and(|error| error.kind() == ErrorKind::ShutDown);
                // SAFETY: it takes no pointers.
                unsafe { libc::_exit(i32::from(!refused)) };
            }
            let mut status = -1;
            // SAFETY: the pointer is to a live local.
            assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
            drop(stall);
            finish(done)
        });
    });
}

/// The name and state of each of custrata's threads, as in `(custrata-poller) S`.
fn our_threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let stats = tasks.filter_map(|task| fs::read_to_string(task.path().join("stat")).ok());
    let named = stats.map(|stat| stat.split(' ').skip(1).take(2).collect::<Vec<_>>().join(" "));
    named.filter(|thread| thread.starts_with("(custrata-") && !thread.contains("sim")).collect()
}

#[test]
fn when_idle_the_blocking_pool_ends_and_other_threads_sleep_until_the_next_closure() {
    in_own_process(|| {
        simulate(Simulator::builder(), |gpu| {
            let (sim, stream) = (gpu.sim.as_ref().unwrap(), gpu.stream()?);
            assert_eq!(our_threads(), [""; 0]);
            let _values = stream.zeros::<u8>(8)?;
            let threads = finish(stream.then(our_threads)?)?;
            assert!(threads.iter().any(|thread| thread.contains("runner")), "{threads:?}");

            let (calls, start) = (sim.calls(), Instant::now());
            while our_threads() != ["(custrata-poller) S"] {
                assert!(start.elapsed() < TIMEOUT, "{:?}", our_threads());
                thread::sleep(Duration::from_millis(20));
            }
            assert_eq!(sim.calls(), calls);
            finish(stream.then(|| ())?)
        });
    });
}
