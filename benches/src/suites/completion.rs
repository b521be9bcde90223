//! How soon the host hears of finished work, and what waiting and idling cost.

use std::ffi::c_void;
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{self, Waker};
use std::time::{Duration, Instant};
use std::{hint, ptr, thread};

use custrata::{Completion, Function, KIB, LaunchConfig, MIB, Result, Runtime, Stream};
use custrata_testkit::{Kernels, Stall};
use rustix::time::{ClockId, clock_gettime};

use crate::bench::{Bench, Goal, timed};

const FUTURES: usize = 100_000;
const LONGEST_START: Duration = Duration::from_millis(10);

pub fn run(bench: &mut Bench) -> Result<()> {
    let gpu = start(bench)?;
    latency(bench, &gpu)?;
    downloads(bench, &gpu)?;
    many_pending(bench, &gpu)?;
    idle(bench, &gpu)?;
    gpu.shutdown()
}

fn microseconds(seconds: f64) -> String {
    format!("{:.1} us", seconds * 1e6)
}

/// Times making a runtime. The driver and its context already exist, so none of the time is theirs.
fn start(bench: &mut Bench) -> Result<Runtime> {
    let start = Instant::now();
    let gpu = Runtime::builder().driver(bench.context.driver()).build()?;
    let time = start.elapsed();
    let (ours, limit) = (format!("{time:.2?}"), format!("a limit of {LONGEST_START:?}"));
    let ratio = time.div_duration_f64(LONGEST_START);
    bench.report("Creating a runtime", &ours, &limit, ratio, Goal::AtMost(1.0));
    Ok(gpu)
}

/// Ways to learn that a kernel has ended. Each method returns the time since just before the
/// launch.
struct Listener {
    stream: Stream,
    kernel: Function,
    is_simulated: bool,
}

type Method = fn(&Listener, Duration) -> Result<Duration>;

impl Listener {
    fn launch(&self, length: Duration) -> Result<Instant> {
        let (start, config) = (Instant::now(), LaunchConfig::new(1, 1));
        // SAFETY: the kernel touches no memory.
        unsafe { self.stream.launch(&self.kernel, config, length.as_nanos() as u64) }?;
        Ok(start)
    }

    fn closure(&self, length: Duration) -> Result<Duration> {
        let start = self.launch(length)?;
        self.stream.then(move || start.elapsed())?.wait()
    }

    fn future(&self, length: Duration) -> Result<Duration> {
        let start = self.launch(length)?;
        self.stream.done().wait().map(|()| start.elapsed())
    }

    fn synchronize(&self, length: Duration) -> Result<Duration> {
        let start = self.launch(length)?;
        self.stream.synchronize().map(|()| start.elapsed())
    }

    fn host_function(&self, length: Duration) -> Result<Duration> {
        extern "C" fn note_time(called: *mut c_void) {
            // SAFETY: the cell lives until the stream has been synchronized.
            unsafe { &*called.cast::<OnceLock<Instant>>() }.get_or_init(Instant::now);
        }
        let called = OnceLock::<Instant>::new();
        let start = self.launch(length)?;
        // SAFETY: the stream is alive, and the function takes this cell.
        self.stream.submit(&[], |driver, stream| unsafe {
            driver.cuLaunchHostFunc(stream, Some(note_time), ptr::from_ref(&called) as *mut c_void)
        })?;
        // The simulator only works when it is asked to.
        while !self.is_simulated && called.get().is_none() {
            hint::spin_loop();
        }
        self.stream.synchronize()?;
        Ok(*called.wait() - start)
    }

    /// Median seconds beyond the kernel's length, with a pause before each launch.
    fn median(&self, method: Method, pause: Duration, length: Duration) -> Result<f64> {
        let sample = |_| {
            thread::sleep(pause);
            method(self, length)
        };
        let samples = if self.is_simulated { 1 } else { 41 };
        let mut times = (0..samples).map(sample).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[samples / 2].saturating_sub(length).as_secs_f64())
    }
}

fn latency(bench: &mut Bench, gpu: &Runtime) -> Result<()> {
    let kernel = Kernels::load(gpu.context())?.module.function("spin")?;
    let listener = &Listener { stream: gpu.stream(), kernel, is_simulated: bench.sim.is_some() };
    let methods: [Method; _] =
        [Listener::closure, Listener::host_function, Listener::future, Listener::synchronize];
    let mut cases = methods.map(|method| {
        move |rounds: u64| (0..rounds).map(|_| method(listener, Duration::ZERO)).sum()
    });
    let [closure, host_function, future, synchronize] =
        bench.race("launch to closure", cases.each_mut().map(|case| case as _))?;
    let mut report = |work: &str, ours, peer: &str, theirs, goal| {
        let baseline = format!("`{peer}` {}", microseconds(theirs));
        bench.report(work, &microseconds(ours), &baseline, ours / theirs, goal);
    };
    report("Launch to closure", closure, "cuLaunchHostFunc", host_function, Goal::AtMost(0.6));
    report("Launch to finished future", future, "cuStreamSynchronize", synchronize, Goal::None);

    // Cases in which our background threads have gone to sleep.
    for (work, pause, length) in [
        ("Launch to closure, after 5 ms of idling", 5000, 0),
        ("Launch to closure, beyond a 0.5 ms kernel", 0, 500),
        ("Launch to closure, beyond a 10 ms kernel", 0, 10_000),
    ] {
        let [pause, length] = [pause, length].map(Duration::from_micros);
        let ours = listener.median(Listener::closure, pause, length)?;
        let theirs = listener.median(Listener::host_function, pause, length)?;
        report(work, ours, "cuLaunchHostFunc", theirs, Goal::None);
    }
    Ok(())
}

fn downloads(bench: &mut Bench, gpu: &Runtime) -> Result<()> {
    let stream = gpu.stream();
    for (name, bytes) in [("4 KiB", 4 * KIB), ("64 MiB", 64 * MIB)] {
        let values = stream.zeros::<u8>(bench.scaled(bytes))?;
        let mut awaited =
            |rounds| timed(rounds, || stream.download_async(&values).wait().map(drop));
        let mut blocking = |rounds| timed(rounds, || stream.download(&values).map(drop));
        let work = format!("Awaited download of {name}");
        let [ours, theirs] = bench.race(&work, [&mut awaited, &mut blocking])?;
        let baseline = format!("`download` {}", microseconds(theirs));
        bench.report(&work, &microseconds(ours), &baseline, ours / theirs, Goal::None);
    }
    Ok(())
}

fn many_pending(bench: &mut Bench, gpu: &Runtime) -> Result<()> {
    type Waiter = fn(&Stream) -> Result<Completion<()>>;
    let waiters: [(_, Waiter); _] =
        [("futures", |stream| Ok(stream.done())), ("closures", |stream| stream.then(|| ()))];
    let (stream, count) = (gpu.stream(), bench.scaled(FUTURES));
    let mut context = task::Context::from_waker(Waker::noop());
    for (name, waiter) in waiters {
        let (stall, start) = (Stall::new(&stream)?, Instant::now());
        let mut pending = (0..count).map(|_| waiter(&stream)).collect::<Result<Vec<_>>>()?;
        pending.retain_mut(|future| Pin::new(future).poll(&mut context).is_pending());
        let made = start.elapsed();
        drop(stall);
        let finished = pending.into_iter().filter_map(|future| future.wait().ok()).count();
        let ours = format!("made in {made:.0?}, done in {:.0?}", start.elapsed() - made);
        let (work, share) = (format!("{count} pending {name}"), finished as f64 / count as f64);
        bench.report(&work, &ours, "all complete", share, Goal::AtLeast(1.0));
    }
    Ok(())
}

/// The process's CPU time includes the driver's own threads, hence a goal that is not quite zero.
fn idle(bench: &mut Bench, gpu: &Runtime) -> Result<()> {
    let stream = gpu.stream();
    let stored = gpu.storage().insert(&[1_u32; 1024])?;
    stream.download_async(&stored.read(&stream)?).wait()?;
    stored.evict()?;
    let interval = Duration::from_millis(bench.scaled(3000) as u64);
    thread::sleep(interval / 2);
    let before = clock_gettime(ClockId::ProcessCPUTime);
    thread::sleep(interval);
    let used =
        Duration::try_from(clock_gettime(ClockId::ProcessCPUTime) - before).unwrap_or_default();
    let (ours, baseline) = (format!("{used:.1?}"), format!("{interval:?} of one core"));
    let share = used.div_duration_f64(interval);
    bench.report("CPU time of an idle runtime", &ours, &baseline, share, Goal::AtMost(0.005));
    Ok(())
}
