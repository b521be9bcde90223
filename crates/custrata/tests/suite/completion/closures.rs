//! Closures that run after work.

use std::collections::HashSet;
use std::sync::{Arc, RwLock, mpsc};
use std::{mem, panic, thread};

use custrata::{ErrorKind, EventFlags, Result};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

use super::{TIMEOUT, assert_fails, assert_pending, finish, pooled_stream};

on_both_drivers!(closures_run_after_a_stream_a_checkpoint_or_an_event);
fn closures_run_after_a_stream_a_checkpoint_or_an_event(gpu: &Gpu) -> Result<()> {
    let (stream, event) = (gpu.stream()?, gpu.context.new_event(EventFlags::empty())?);
    let stall = Stall::new(&stream)?;
    stream.record(&event)?;
    let mut all = [stream.then(|| 1)?, stream.checkpoint()?.then(|| 2)?, event.then(|| 3)?];
    all.iter_mut().for_each(assert_pending);
    drop(stall);
    assert_eq!(all.map(finish).into_iter().collect::<Result<Vec<_>>>()?, [1, 2, 3]);
    assert_eq!(finish(gpu.stream()?.then(|| "no work")?)?, "no work");
    Ok(())
}

on_both_drivers!(a_closure_may_call_cuda_and_wait_for_other_closures);
fn a_closure_may_call_cuda_and_wait_for_other_closures(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, pooled_stream(gpu)?);
    let (mut values, same) = (stream.upload(&[1_u32, 2])?, stream.clone());
    kernels.delay(&stream, LATE)?;
    let outer = stream.then(move || {
        kernels.increase(&same, &mut values, 10)?;
        same.clone().then(move || same.download(&values))?.wait()?
    })?;
    assert_eq!(finish(outer)??, [11, 12]);
    Ok(())
}

on_both_drivers!(blocked_closures_hold_up_neither_their_stream_nor_any_other_closure);
fn blocked_closures_hold_up_neither_their_stream_nor_any_other_closure(gpu: &Gpu) -> Result<()> {
    let (stream, gate) = (pooled_stream(gpu)?, Arc::new(RwLock::new(())));
    let (closed, stall) = (gate.write().unwrap(), Stall::new(&stream)?);
    let block = |_| {
        let gate = gate.clone();
        stream.then(move || drop(gate.read()))
    };
    let blocked = (0..40).map(block).collect::<Result<Vec<_>>>()?;
    let quick = stream.then(|| 7)?;
    drop(stall);
    assert_eq!(finish(quick)?, 7);
    assert_eq!(finish(stream.download_async(&stream.upload(&[3_u8; 4])?))?, [3; 4]);
    assert!(blocked.iter().all(|closure| !closure.is_done()));
    drop(closed);
    blocked.into_iter().try_for_each(finish)
}

on_both_drivers!(a_panic_fails_only_its_own_closure);
fn a_panic_fails_only_its_own_closure(gpu: &Gpu) -> Result<()> {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("when dropped");
        }
    }
    let stream = gpu.stream()?;
    let stall = Stall::new(&stream)?;
    let (plain, odd) = (
        stream.then(|| assert!("".len() > 1, "out of {}", "cheese".to_owned()))?,
        stream.then(|| -> () { panic::panic_any(PanicsWhenDropped) })?,
    );
    drop(stream.then(|| PanicsWhenDropped)?);
    let sound = stream.then(|| 5)?;
    drop(stall);
    assert_eq!(finish(plain).unwrap_err().to_string(), "the closure panicked: out of cheese");
    assert_fails(finish(odd), ErrorKind::Other);
    assert_eq!((finish(sound)?, finish(stream.then(|| 6)?)?), (5, 6));
    Ok(())
}

on_both_drivers!(a_closure_runs_though_its_handle_and_its_stream_are_gone);
fn a_closure_runs_though_its_handle_and_its_stream_are_gone(gpu: &Gpu) -> Result<()> {
    let (stream, (sender, ran)) = (gpu.stream()?, mpsc::channel());
    let (stall, other) = (Stall::new(&stream)?, sender.clone());
    drop(stream.then(move || sender.send(1))?);
    mem::forget(stream.then(move || other.send(2))?);
    drop((stream, stall));
    assert_eq!(ran.recv_timeout(TIMEOUT).unwrap() + ran.recv_timeout(TIMEOUT).unwrap(), 3);
    Ok(())
}

on_both_drivers!(a_flood_of_quick_closures_shares_its_threads);
fn a_flood_of_quick_closures_shares_its_threads(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let stall = Stall::new(&stream)?;
    let closures = (0..10_000).map(|_| stream.then(|| thread::current().id()));
    let closures = closures.collect::<Result<Vec<_>>>()?;
    drop(stall);
    let threads = closures.into_iter().map(finish).collect::<Result<HashSet<_>>>()?;
    assert!(threads.len() < 200, "{} threads", threads.len());
    Ok(())
}
