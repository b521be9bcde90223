//! Host functions, which hold their stream up and may not call the driver.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use custrata_driver::ErrorKind::NotAllowed;
use custrata_driver::{Result, Stream};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::kind_of;

fn in_host_function<R: Send + 'static>(
    stream: &Stream,
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R> {
    let (sender, receiver) = mpsc::channel();
    stream.host_function(move || _ = sender.send(work()))?;
    stream.synchronize()?;
    Ok(receiver.recv().expect("the host function's result"))
}

on_both_drivers!(a_host_function_asks_the_driver_for_no_limits);
fn a_host_function_asks_the_driver_for_no_limits(gpu: &Gpu) -> Result<()> {
    let (context, pitched) = (gpu.context.clone(), gpu.context.alloc_pitched::<f32, 2>([8, 8])?);
    let mut array = context.alloc_array::<f32>([8, 8])?;
    let refusals = in_host_function(&gpu.stream()?, move || {
        [
            context.alloc_array::<f32>([8, 8]).map(drop),
            context.alloc_array::<f32>([1 << 30, 8]).map(drop),
            context.array_bytes::<f32>([8, 8]).map(drop),
            array.surface().map(drop),
            pitched.texture(&Default::default()).map(drop),
        ]
    })?;
    assert_eq!(refusals.map(kind_of), [NotAllowed; 5]);
    Ok(())
}

on_both_drivers!(a_host_function_leaves_the_default_stream_usable);
fn a_host_function_leaves_the_default_stream_usable(gpu: &Gpu) -> Result<()> {
    let (default, other) = (gpu.context.default_stream(), gpu.stream()?);
    let (inner, checkpoint) = ((default.clone(), other.clone()), other.checkpoint()?);
    let refusals = in_host_function(&other, move || {
        let (default, other) = inner;
        [
            default.checkpoint().map(drop),
            default.share_raw().map(drop),
            default.wait_for(&checkpoint),
            default.join(&other),
            other.join(&default),
        ]
    })?;
    assert_eq!(in_host_function(&default, || 5)?, 5);
    assert_eq!(refusals.map(kind_of), [NotAllowed; 5]);
    Ok(())
}

on_both_drivers!(isolated a_host_function_never_waits_for_a_replay_that_waits_for_it);
fn a_host_function_never_waits_for_a_replay_that_waits_for_it(gpu: &Gpu) -> Result<()> {
    const MORE_THAN_A_QUEUE_HOLDS: usize = 1200;
    let (stream, mut pinned) = (gpu.stream()?, gpu.context.alloc_pinned::<u32>(4)?);
    let graph = stream.capture(|stream| stream.fill(&mut pinned, 7))?;
    let (pinned, (replayed, replays), (sender, receiver)) =
        (Arc::new(pinned), mpsc::channel(), mpsc::channel());
    let inner = pinned.clone();
    stream.host_function(move || {
        // The replays stop once the queue is full.
        while replays.recv_timeout(LATE).is_ok() {}
        _ = sender.send(inner.read().map(drop));
    })?;
    let replayer = thread::spawn(move || {
        (0..MORE_THAN_A_QUEUE_HOLDS)
            .try_for_each(|_| stream.replay(&graph).map(|()| _ = replayed.send(())))
            .map(|()| graph)
    });
    let outcome = receiver.recv_timeout(Duration::from_secs(10)).expect("no deadlock");
    assert_eq!(kind_of(outcome), NotAllowed);
    replayer.join().expect("no panic")?;
    assert_eq!(*pinned.read()?, [7; 4]);
    Ok(())
}
