//! Handles in a forked child, and at exit.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Mutex;

use custrata_driver::{Device, Driver, ErrorKind, EventFlags, Result, Stream};
use custrata_sim::Simulator;
use custrata_testkit::{MIB, child_process, child_role, in_own_process};

/// A stream, and a handle of each other kind with work still queued.
fn handles(device: &Device) -> Result<(Stream, Box<dyn Any + Send>)> {
    let (stream, event) = (device.new_stream()?, device.new_event(EventFlags::empty())?);
    let (buffer, pinned) = (stream.zeros::<u8>(MIB)?, stream.context().alloc_pinned::<u8>(64)?);
    stream.record(&event)?;
    let rest = (event, buffer, pinned, stream.checkpoint()?, device.default_stream()?);
    Ok((stream, Box::new(rest)))
}

fn a_forked_child_drops_its_handles_and_harms_nothing(
    device: &Device,
    sim: Option<&Simulator>,
) -> Result<()> {
    let ((stream, rest), event) = (handles(device)?, device.new_event(EventFlags::empty())?);
    let values = stream.upload(&[5_u32; 8])?;
    stream.record(&event)?;
    event.synchronize()?;
    device.wait_for_cleanup();
    let calls = sim.map(Simulator::calls);

    // SAFETY: the child only drops handles, which takes no lock, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = stream.synchronize().is_err_and(|error| error.kind() == ErrorKind::ShutDown);
        drop((stream, rest, event, values));
        let quiet = sim.map(Simulator::calls) == calls;
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(i32::from(!(refused && quiet))) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a live local.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    stream.record(&event)?;
    event.synchronize()?;
    assert_eq!(stream.download(&values)?, [5; 8]);
    Ok(())
}

#[test]
fn a_forked_child_drops_its_handles_and_harms_nothing_simulated() {
    in_own_process(|| super::run_simulated(a_forked_child_drops_its_handles_and_harms_nothing));
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_drops_its_handles_and_harms_nothing_real() {
    super::run_real(a_forked_child_drops_its_handles_and_harms_nothing);
}

type Held = (Stream, Box<dyn Any + Send>);

static GLOBAL: Mutex<Option<(Held, Option<Simulator>)>> = Mutex::new(None);
thread_local!(static LOCAL: RefCell<Option<Held>> = const { RefCell::new(None) });

/// Runs after the real driver's own exit handler. Only its verdict gives exit code 0.
extern "C" fn drop_the_global() {
    let Some((held, sim)) = GLOBAL.lock().ok().and_then(|mut held| held.take()) else { return };
    sim.iter().for_each(Simulator::shut_down);
    let refused = held.0.synchronize().is_err_and(|error| error.kind() == ErrorKind::ShutDown);
    // Each of the two background threads may have had one call under way.
    let most = sim.as_ref().map(|sim| sim.calls() + 2);
    let device = held.0.context().device().clone();
    drop(held);
    device.wait_for_cleanup();
    let quiet = sim.map(|sim| sim.calls()) <= most;
    // SAFETY: it takes no pointers.
    unsafe { libc::_exit(i32::from(!(refused && quiet))) };
}

fn handles_left_at_exit_do_no_harm(runs: usize, open: fn() -> (Driver, Option<Simulator>)) {
    if child_role().is_none() {
        for _ in 0..runs {
            let output = child_process("exiting").output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        return;
    }
    // SAFETY: the handler takes nothing, and does not unwind.
    unsafe { libc::atexit(drop_the_global) };
    let (driver, sim) = open();
    let device = Device::new(&driver, 0).unwrap();
    *GLOBAL.lock().unwrap() = Some((handles(&device).unwrap(), sim));
    LOCAL.set(Some(handles(&device).unwrap()));
    // The thread-local is dropped first, so its cleanup races the shutdown.
    std::process::exit(2);
}

#[test]
fn handles_left_at_exit_do_no_harm_simulated() {
    handles_left_at_exit_do_no_harm(100, || {
        let sim = Simulator::new();
        (sim.driver(), Some(sim))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn handles_left_at_exit_do_no_harm_real() {
    // Few runs, as each sets a context up.
    handles_left_at_exit_do_no_harm(5, || (Driver::load().unwrap(), None));
}
