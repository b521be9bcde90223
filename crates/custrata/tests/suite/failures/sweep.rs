//! Runs one part of the program once for each call that it makes.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use custrata::sim::Simulator;
use custrata::sys::{CUresult, CallError};
use custrata::{Context, Device, Result};
use custrata_testkit::{Gpu, child_process, child_role};

use super::injector::{Call, Failure, Injector, retry_after};
use super::program::{self, Fixture, Part};

/// After this long, a run counts as hung.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A sweep ends after this many runs in a row that make no call which has not been failed.
const CLEAN_RUNS: usize = 5;

/// What the program does after an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AfterError {
    /// The program drops all that it holds.
    GiveUp,
    /// The program repeats the call, and has to get the right results.
    Retry,
}

const DRIVER_FAILURES: [(Failure, AfterError); 3] = [
    (Failure::Driver(CUresult::CUDA_ERROR_UNKNOWN), AfterError::GiveUp),
    (Failure::Driver(CUresult::CUDA_ERROR_OUT_OF_MEMORY), AfterError::Retry),
    (Failure::Driver(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS), AfterError::GiveUp),
];
const FILE_FAILURES: [(Failure, AfterError); 3] = [
    (Failure::File(libc::EIO), AfterError::GiveUp),
    (Failure::File(libc::EIO), AfterError::Retry),
    (Failure::File(libc::ENOSPC), AfterError::Retry),
];

/// The panics of every thread, since the library catches those on its own threads.
static PANICS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn play(
    part: &Part,
    sim: &Simulator,
    injector: &Injector,
    device: &mut Option<Device>,
) -> Result<()> {
    let device = device.insert(ok!(Device::new(&sim.driver(), 0)));
    let gpu = Gpu { context: ok!(device.primary_context()), sim: Some(sim.clone()) };
    let fixture = Fixture::new(&gpu, injector.clone());
    let outcome = (part.run)(&fixture).and_then(|()| {
        ok!(gpu.context.synchronize());
        Ok(())
    });
    if let Err(error) = &outcome
        && injector.has_faulted()
    {
        let contexts = fixture.contexts();
        let call = |error: &custrata::Error| error.detail::<CallError>().copied();
        // A faulted device refuses new contexts, and that call has no context to keep its error.
        if call(error).is_some_and(|call| call.function() == "cuCtxCreate") {
            assert_eq!(gpu.context.synchronize().unwrap_err().status(), error.status());
            return outcome;
        }
        let faults = |context: &&Context| context.fault().and_then(call) == call(error);
        let context = contexts.iter().find(faults);
        let context = context.unwrap_or_else(|| panic!("no context has kept {error:?}"));
        for later in [context.check_fault(), context.synchronize(), context.new_stream().map(drop)]
        {
            assert_eq!(call(&later.unwrap_err()), call(error), "the first fault is reported");
        }
    }
    outcome
}

/// Says whether the program met an error, and panics if it broke a rule.
fn run(
    part: &Part,
    (failure, then): (Failure, AfterError),
    seed: u64,
    injector: &Injector,
) -> bool {
    let sim = Simulator::builder().devices(2).seed(seed).build();
    sim.fail_when(injector.driver_hook());
    if then == AfterError::Retry {
        retry_after(failure);
    }
    let mut device = None;
    let outcome = play(part, &sim, injector, &mut device);
    if let Err(error) = &outcome {
        let is_due = injector.failed().is_some() && then == AfterError::GiveUp;
        assert!(is_due && failure.explains(error), "it gave {error:?}");
    }
    device.iter().for_each(Device::wait_for_cleanup);
    // Blocks of the driver's own pool outlive their context, and a faulted one cannot free them.
    if injector.has_faulted() && part.name == "driver_pool" {
        assert_eq!((sim.primary_retains(0), sim.take_violations()), (0, vec![]));
    } else {
        assert_eq!(sim.finish(), []);
    }
    assert_eq!(injector.paused(|| Context::current_raw(&sim.driver())).unwrap(), None);
    outcome.is_err()
}

/// Returns the calls that the sweep failed, which are all that the last runs made.
fn sweep(part: &'static Part, plan: (Failure, AfterError)) -> HashSet<Call> {
    let (mut failed, mut clean_runs, mut errors) = (HashSet::new(), 0, 0);
    for seed in 0.. {
        let (injector, (done, ended)) = (Injector::new(plan.0, failed), mpsc::channel());
        let theirs = injector.clone();
        let program = move || done.send(run(part, plan, seed, &theirs));
        thread::Builder::new().name("program".into()).spawn(program).unwrap();
        let outcome = ended.recv_timeout(TIMEOUT);
        failed = injector.finish();
        let panics = std::mem::take(&mut *PANICS.lock().unwrap());
        let call = injector.failed();
        let is_sound = outcome.is_ok() && panics.is_empty();
        assert!(is_sound, "{plan:?} at {call:?}, with seed {seed}: {outcome:?}, {panics:#?}");
        errors += usize::from(outcome == Ok(true));
        clean_runs = if call.is_none() { clean_runs + 1 } else { 0 };
        if clean_runs == CLEAN_RUNS {
            break;
        }
    }
    println!("{} with {plan:?}: {} calls failed, {errors} errors", part.name, failed.len());
    assert_eq!(errors > 0, plan.1 == AfterError::GiveUp);
    failed
}

/// Counts the open files, once all threads that belong to a device or a storage have ended.
fn descriptors_at_rest() -> usize {
    let list = |kind| fs::read_dir(format!("/proc/self/{kind}")).unwrap().flatten();
    let start = Instant::now();
    loop {
        let names = list("task").flat_map(|task| fs::read_to_string(task.path().join("comm")));
        // The threads that copy serve the whole process.
        let is_left = |name: &String| name.starts_with("custrata-") && !name.contains("copy");
        let left = Vec::from_iter(names.filter(is_left));
        if left.is_empty() {
            return list("fd").count();
        }
        assert!(start.elapsed() < TIMEOUT, "threads are left: {left:?}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Sweeps in a process of its own, so that it sees every panic, thread and descriptor.
pub fn each_call_of(part: &'static Part) {
    match child_role().as_deref() {
        None => {
            let output = child_process("sweeper").output().unwrap();
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            println!("{text}");
            return assert!(output.status.success() && text.contains("1 passed"));
        }
        Some(program::EXPORTER) => return program::export().unwrap(),
        Some(_) => {}
    }
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        PANICS.lock().unwrap().push(panic.to_string());
        print(panic);
    }));
    // What lasts for the life of the process starts in this run.
    run(part, DRIVER_FAILURES[0], 0, &Injector::default());
    let descriptors = descriptors_at_rest();

    for (plans, is_driver) in [(DRIVER_FAILURES, true), (FILE_FAILURES, false)] {
        let due = part.reaches.split_whitespace().filter(|it| it.starts_with("cu") == is_driver);
        let due = BTreeSet::from_iter(due);
        for plan in plans.into_iter().filter(|_| !due.is_empty()) {
            let failed = sweep(part, plan);
            let reached = BTreeSet::from_iter(failed.iter().map(|call| &*call.function));
            assert_eq!(Vec::from_iter(due.difference(&reached)), [&""; 0], "never failed");
        }
    }
    assert_eq!(descriptors_at_rest(), descriptors);
}
