//! What the profiler costs on a launch, and what the driver's timed events do.

use std::cell::Cell;
use std::time::Duration;

use custrata::profile::Profiler;
use custrata::{Event, EventFlags, LaunchConfig, Result};
use custrata_testkit::Kernels;

use super::launch::{BURST, bursts};
use crate::bench::{Bench, Goal, nanoseconds, timed};

pub fn run(bench: &mut Bench) -> Result<()> {
    let context = bench.context.clone();
    let kernel = Kernels::load(&context)?.module.function("empty")?;
    let stream = context.new_stream()?;
    let _current = context.make_current()?;
    // SAFETY: the kernel does nothing.
    let launch =
        || unsafe { stream.launch(&kernel, LaunchConfig::new(1, 32), (0_u64, 0_u64, 0_u64)) };
    let events = (0..2 * BURST).map(|_| context.new_event(EventFlags::empty()));
    let events = events.collect::<Result<Vec<Event>>>()?;
    let (driver, raw_stream) = (context.driver(), stream.with_raw((), |raw| raw)?);
    // SAFETY: the event and the stream are alive, and their context is current.
    let record = |event: &Event| Ok(unsafe { driver.cuEventRecord(event.as_raw(), raw_stream) }?);
    let with_events = |rounds, launches: usize, records: usize| {
        let mut events = events.iter().cycle();
        bursts(rounds, &stream, || {
            (0..launches).try_for_each(|_| launch())?;
            events.by_ref().take(records).try_for_each(record)
        })
    };
    let mean = Cell::new(Duration::ZERO);
    let profiled = |rounds: u64, time_every| {
        let profiler = Profiler::builder(&context).time_every(time_every).start()?;
        // The first launches create the events that later ones reuse.
        bursts(16.min(rounds * 4), &stream, launch)?;
        drop(profiler.report());
        let time = bursts(rounds, &stream, launch)?;
        let report = profiler.finish();
        assert_eq!(report.lost(), 0);
        mean.set(report.rows()[0].mean);
        context.device().wait_for_cleanup();
        Ok(time)
    };
    let [plain, sampled, profiled, one, two, alone] = bench
        .race(
            "empty launch",
            [
                &mut |rounds| with_events(rounds, 1, 0),
                &mut |rounds| profiled(rounds, 32),
                &mut |rounds| profiled(rounds, 1),
                &mut |rounds| with_events(rounds, 1, 1),
                &mut |rounds| with_events(rounds, 1, 2),
                &mut |rounds| with_events(rounds, 0, 1),
            ],
        )?
        .map(|time| time / BURST as f64);
    println!("the profiler gives an empty kernel {:?}", mean.get());
    stream.synchronize()?;
    let mut milliseconds = 0.0;
    let (first, last) = (events[0].as_raw(), events[1].as_raw());
    // SAFETY: both events are alive, and the pointer is to a live local.
    let mut read = || Ok(unsafe { driver.cuEventElapsedTime(&raw mut milliseconds, first, last) }?);
    let read = bench.time("elapsed time", |rounds| timed(rounds, &mut read))?;
    let baseline = format!("plain launch {}", nanoseconds(plain));
    for (work, time, goal) in [
        ("Empty launch, profiled, timing each", profiled, Goal::AtMost(1.25)),
        ("The same, timing one in 32", sampled, Goal::AtMost(1.25)),
        ("Launch and one raw timed event", one, Goal::None),
        ("Launch and two raw timed events", two, Goal::None),
        ("A raw timed event alone", alone, Goal::None),
        ("`cuEventElapsedTime`", read, Goal::None),
    ] {
        bench.report(work, &nanoseconds(time), &baseline, time / plain, goal);
    }
    Ok(())
}
