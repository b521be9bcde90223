//! Checks for waits whose absence shows in no buffer's values.

use std::sync::mpsc;
use std::thread;

use custrata_driver::{Result, Stream};
use custrata_sim::Simulator;

use crate::{Gpu, LATE, Stall, simulate};

/// On the simulator, `submit` uses what `make` gave on a stalled stream, and drops it. The driver's
/// `call` must come only after the stall: a free would hold up other threads meanwhile, and anything
/// else would be too early.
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

/// Makes `stream` late. What `work` submits to it, `work` must also wait for.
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
