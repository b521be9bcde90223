//! Futures and closures.

mod closures;
mod failures;
mod futures;
mod room;
mod with_tokio;

use std::fmt::Debug;
use std::time::Duration;

use custrata::pool::DevicePool;
use custrata::{Completion, ErrorKind, Result, Stream};
use custrata_testkit::Gpu;

/// Turns a test that would hang into one that fails. A stalled stream waits longer than this.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a completion that comes too early to show.
const SETTLE_TIME: Duration = Duration::from_millis(5);

/// Frees from a pool do not wait for a stalled stream, as the driver's do.
fn pooled_stream(gpu: &Gpu) -> Result<Stream> {
    DevicePool::new(&gpu.context)?.new_stream()
}

#[track_caller]
fn finish<T>(mut completion: Completion<T>) -> Result<T> {
    assert!(completion.wait_timeout(TIMEOUT), "it did not complete");
    completion.wait()
}

#[track_caller]
fn assert_pending<T>(completion: &mut Completion<T>) {
    assert!(!completion.wait_timeout(SETTLE_TIME), "it completed too early");
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind) {
    assert!(outcome.as_ref().is_err_and(|error| error.kind() == kind), "{outcome:?}, not {kind:?}");
}
