//! Every kind of future as a task of a one-thread tokio runtime, which any blocking would stop.

use std::future::IntoFuture;

use custrata::{KIB, Result, Runtime};
use custrata_testkit::{Gpu, Stall, on_both_drivers};
use serde_json::json;
use tokio::task::{JoinHandle, yield_now};

use super::pooled_stream;
use crate::{driver_flag, example, json_of};

fn block_on(test: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(test)
}

/// Starts a task, which takes a `Send + 'static` future, and sees that it has to wait.
async fn spawn_pending<F>(future: F) -> JoinHandle<F::Output>
where
    F: IntoFuture<IntoFuture: Send + 'static, Output: Send + 'static>,
{
    let task = tokio::spawn(future.into_future());
    yield_now().await;
    assert!(!task.is_finished());
    task
}

on_both_drivers!(tasks_await_gpu_work_without_blocking_their_thread);
fn tasks_await_gpu_work_without_blocking_their_thread(gpu: &Gpu) -> Result<()> {
    let stream = pooled_stream(gpu)?;
    let (values, stall) = (stream.upload(&[1_u16, 2])?, Stall::new(&stream)?);
    block_on(async {
        let done = spawn_pending(stream.done()).await;
        let closure = spawn_pending(stream.then(|| "ran")?).await;
        let download = spawn_pending(stream.download_async(&values)).await;
        spawn_pending(stream.download_async(&values)).await.abort();
        drop(stall);
        done.await.unwrap()?;
        assert_eq!((closure.await.unwrap()?, download.await.unwrap()?), ("ran", vec![1, 2]));
        Ok(())
    })
}

on_both_drivers!(tasks_await_stored_objects_their_holders_and_room);
fn tasks_await_stored_objects_their_holders_and_room(gpu: &Gpu) -> Result<()> {
    let runtime = Runtime::builder().context(&gpu.context).device_budget(4 * KIB).build()?;
    let (storage, stream) = (runtime.storage(), runtime.stream());
    let (first, second) = (storage.insert(&[1_u32; KIB])?, storage.insert(&[2_u32; KIB])?);
    block_on(async {
        let mut held = storage.acquire(first.unique(), &stream).await?;
        spawn_pending(storage.acquire(first.unique(), &stream)).await.abort();
        let for_room = spawn_pending(storage.acquire(second.shared(), &stream)).await;
        let for_holder = spawn_pending(storage.acquire_on_host(first.shared())).await;
        stream.fill(&mut held, 3)?;
        drop(held);
        assert_eq!(for_holder.await.unwrap()?[..], [3; KIB]);
        assert_eq!(stream.download_async(&for_room.await.unwrap()?).await?, [2; KIB]);
        Ok(())
    })?;
    drop((first, second));
    runtime.shutdown()
}

on_both_drivers!(the_serve_example_answers_every_request_within_its_budget);
fn the_serve_example_answers_every_request_within_its_budget(gpu: &Gpu) -> Result<()> {
    let flags = "--clients 4 --requests 3 --pages 100 --device-budget 3MiB".split(' ');
    let report = json_of(example("serve").args(flags).args(driver_flag(gpu))).unwrap();
    let expected = (&json!(12), &json!(driver_flag(gpu)[1]));
    assert_eq!((&report["replies"], &report["driver"]), expected);
    let bytes = |key: &str| report[key].as_u64().unwrap() as usize;
    // Pages were evicted and came back: the prompts have 325 in all.
    assert!(bytes("uploaded_bytes") > 325 * 16 * KIB, "{report}");
    assert!(bytes("peak_device_bytes") <= 3072 * KIB, "{report}");
    Ok(())
}
