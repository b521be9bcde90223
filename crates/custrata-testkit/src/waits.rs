//! Checks for waits whose absence shows in no buffer's values.

use std::sync::mpsc;
use std::thread;

use custrata_driver::{Result, Stream};
use custrata_sim::Simulator;

use crate::{Gpu, LATE, Stall, simulate};

/// Asserts, on the simulator, that the driver function `call` is deferred until a stream's work is
/// done. `submit` uses the value from `make` on a stalled stream, and drops it. A free during the
/// stall would hold up other threads, and any other destruction would be too early.
#[track_caller]
pub fn assert_put_off<T>(
    call: &str,
    make: impl FnOnce(&Gpu) -> Result<T>,
    submit: impl FnOnce(T, &Stream) -> Result<()>,
) {
    simulate(Simulator::builder(), |gpu| {
        let (sim, stream, made) = (gpu.sim.as_ref().unwrap(), gpu.stream()?, make(gpu)?);
        let stall = Stall::new(&stream)?;
        let before = sim.calls_to(call);
        submit(made, &stream)?;
        thread::sleep(LATE);
        assert_eq!(sim.calls_to(call), before, "{call} came before the work was done");
        drop(stall);
        gpu.device().wait_for_cleanup();
        assert_eq!(sim.calls_to(call), before + 1, "{call}");
        Ok(())
    });
}

/// Delays `stream`, and asserts that `work` does not return before the delay has passed.
#[track_caller]
pub fn assert_blocks<T>(stream: &Stream, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (end, ended) = mpsc::channel();
    stream.host_function(move || {
        thread::sleep(2 * LATE);
        _ = end.send(());
    })?;
    let outcome = work();
    assert!(ended.try_recv().is_ok(), "it did not wait for the stream");
    outcome
}
