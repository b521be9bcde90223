//! What is recorded, and what recording must not do.

use std::thread;
use std::time::{Duration, Instant};

use custrata::profile::{Category, Profiler, Track, labelled};
use custrata::{ContextFlags, ErrorKind, KIB, LaunchConfig, Result, Runtime};
use custrata_testkit::{Gpu, LATE, Stall, on_both_drivers};

use super::launch_empty;

on_both_drivers!(isolated a_launch_has_its_time_shape_and_occupancy);
fn a_launch_has_its_time_shape_and_occupancy(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (kernel, mut out) = (kernels.module.function("through_shared")?, stream.zeros::<u32>(1)?);
    let profiler = Profiler::start(&gpu.context)?;
    kernels.delay(&stream, LATE)?;
    let config = LaunchConfig::new([3, 2, 1], [8, 4, 2]).shared_bytes(40 * KIB);
    // SAFETY: the kernel uses 16 shared words, and writes one of `out`.
    unsafe { stream.launch(&kernel, config, (&mut out, 16_u32)) }?;
    let report = profiler.finish();
    let [spin, record] = report.records() else { panic!("{report:#?}") };
    let launch = record.launch.as_ref().unwrap();
    assert_eq!((&*record.name, record.track), ("through_shared", Track::Stream(stream.id())));
    assert_eq!((launch.grid, launch.block), ([3, 2, 1], [8, 4, 2]));
    assert_eq!(launch.registers, kernel.attributes().registers);
    assert_eq!(launch.shared_bytes, kernel.attributes().static_shared_bytes + 40 * KIB);
    assert_eq!(launch.blocks_per_sm, kernel.blocks_per_sm(64, 40 * KIB)?);
    assert!(launch.blocks_per_sm < kernel.blocks_per_sm(64, 0)?);
    if gpu.sim.is_none() {
        assert!(spin.duration >= LATE * 9 / 10 && spin.duration < LATE * 2, "{report}");
        assert!(record.duration < LATE / 4, "{report}");
    }
    Ok(())
}

on_both_drivers!(isolated waits_and_idle_time_are_no_part_of_a_launch);
fn waits_and_idle_time_are_no_part_of_a_launch(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, other) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let (mut values, pause) = (other.zeros::<u32>(8)?, LATE * 5);
    kernels.increase(&other, &mut values, 1)?;
    other.synchronize()?;
    let profiler = Profiler::start(&gpu.context)?;
    other.host_function(move || thread::sleep(pause))?;
    kernels.increase(&other, &mut values, 1)?;
    launch_empty(&kernels, &stream, 1)?;
    kernels.increase(&stream, &mut values, 1)?;
    stream.synchronize()?;
    thread::sleep(pause);
    launch_empty(&kernels, &stream, 1)?;
    let report = profiler.finish();
    assert!(report.rows().iter().all(|row| row.count == 2 && row.max < pause / 2), "{report}");
    let starts = report.records().iter().map(|record| record.start);
    assert!(starts.max() >= Some(pause * 2), "{report:#?}");
    Ok(())
}

on_both_drivers!(isolated nothing_but_finishing_waits_for_the_work);
fn nothing_but_finishing_waits_for_the_work(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, other) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    launch_empty(&kernels, &stream, 1)?;
    let profiler = Profiler::start(&gpu.context)?;
    let free = || labelled("free", || launch_empty(&kernels, &other, 1)).and(other.synchronize());
    // Under the sanitizer, no stream can overtake another.
    let overtakes = !custrata_testkit::is_sanitized();
    if !overtakes {
        free()?;
    }
    let stall = Stall::new(&stream)?;
    launch_empty(&kernels, &stream, 20)?;
    if overtakes {
        free()?;
    }
    let early = profiler.report();
    assert!(early.row("empty").is_none() && early.row("free").is_some(), "{early}");
    assert!(!stream.is_idle()?);
    drop(stall);
    assert_eq!(profiler.finish().row("empty").map(|row| row.count), Some(20));

    let profiler = Profiler::start(&gpu.context)?;
    let _stall = Stall::new(&stream)?;
    launch_empty(&kernels, &stream, 1)?;
    drop(profiler);
    assert!(!stream.is_idle()?);
    Ok(())
}

on_both_drivers!(isolated the_innermost_label_names_a_launch);
fn the_innermost_label_names_a_launch(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let (profiler, long) = (Profiler::start(&gpu.context)?, "€".repeat(1000));
    let launch = || launch_empty(&kernels, &stream, 1);
    labelled("outer", || {
        launch().and(labelled("inner", launch)).and(labelled("", launch)).and(launch())
    })?;
    labelled(&long, launch)?;
    launch()?;
    let report = profiler.finish();
    let names: Vec<_> = report.records().iter().map(|record| &*record.name).collect();
    assert_eq!(names, ["outer", "inner", "empty", "outer", &long[..1023], "empty"]);
    assert_eq!(&*report.records()[0].launch.as_ref().unwrap().kernel, "empty");
    Ok(())
}

on_both_drivers!(isolated copies_and_fills_have_their_direction_and_bytes);
fn copies_and_fills_have_their_direction_and_bytes(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut a, mut b) = (stream.alloc::<u32>(100)?, stream.alloc::<u32>(100)?);
    let profiler = Profiler::start(&gpu.context)?;
    stream.copy_from_host(&[7; 100], &mut a)?;
    stream.copy(&a, &mut b)?;
    stream.fill(&mut b.slice_mut(..10)?, 1)?;
    stream.copy_batch([(b.slice(..5)?, a.slice_mut(..5)?)])?;
    assert_eq!(stream.download(&a.slice(4..6)?)?, [1, 7]);
    let report = profiler.finish();
    let seen: Vec<_> =
        report.records().iter().map(|record| (&*record.name, record.bytes)).collect();
    let expected = [
        ("copy host to device", 400),
        ("copy device to device", 400),
        ("fill", 40),
        ("copy batch", 20),
        ("copy device to host", 8),
    ];
    assert_eq!(seen, expected);
    Ok(())
}

on_both_drivers!(isolated a_runtimes_spills_and_fences_are_shown);
fn a_runtimes_spills_and_fences_are_shown(gpu: &Gpu) -> Result<()> {
    let runtime = Runtime::builder().context(&gpu.context).device_budget(64 * KIB).build()?;
    let (kernels, instance) = (gpu.kernels()?, runtime.instance()?);
    let parts = [1_u32, 2].map(|n| runtime.storage().insert(&[n; 16 * KIB]).unwrap());
    let profiler = Profiler::start(&gpu.context)?;
    for part in runtime.storage().scan_mut(&parts, instance.stream()).passes(2) {
        kernels.increase(instance.stream(), &mut part?, 1)?;
    }
    instance.fence("one")?;
    runtime.fence("all")?;
    let report = profiler.finish();
    let spill = report.row("spill device to pinned").unwrap_or_else(|| panic!("{report}"));
    assert_eq!((spill.category, spill.bytes), (Category::Move, spill.count * 64 * 1024));
    assert!(report.row("fetch pinned to device").is_some(), "{report}");
    let fences = ["one", "all"].map(|name| report.row(name).map(|row| (row.category, row.count)));
    assert_eq!(fences, [Some((Category::Fence, 1)); 2], "{report}");
    Ok(())
}

on_both_drivers!(isolated a_capture_is_left_alone_and_its_replays_are_timed);
fn a_capture_is_left_alone_and_its_replays_are_timed(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let mut values = stream.zeros::<u32>(4)?;
    let profiler = Profiler::start(&gpu.context)?;
    launch_empty(&kernels, &stream, 1)?;
    let graph = stream.capture(|stream| {
        kernels.increase(stream, &mut values, 1)?;
        drop(profiler.report());
        kernels.increase(stream, &mut values, 2)
    })?;
    stream.replay(&graph)?;
    labelled("step", || stream.replay(&graph))?;
    let report = profiler.finish();
    let seen: Vec<_> = report.records().iter().map(|r| (&*r.name, r.category)).collect();
    assert_eq!(
        seen,
        [("empty", Category::Launch), ("graph", Category::Replay), ("step", Category::Replay)]
    );
    assert_eq!(stream.download(&values)?, [6; 4]);
    Ok(())
}

on_both_drivers!(isolated threads_on_one_stream_lose_nothing_and_never_overlap);
fn threads_on_one_stream_lose_nothing_and_never_overlap(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let profiler = Profiler::builder(&gpu.context).timeline_limit(150).start()?;
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| launch_empty(&kernels, &stream, 50).unwrap()))
    });
    let report = profiler.finish();
    assert_eq!((report.rows()[0].count, report.records().len(), report.lost()), (200, 150, 0));
    for [first, second] in report.records().array_windows() {
        assert!(first.start + first.duration <= second.start, "{first:?} overlaps {second:?}");
    }
    Ok(())
}

on_both_drivers!(isolated sampling_counts_every_launch_and_times_each_kind);
fn sampling_counts_every_launch_and_times_each_kind(gpu: &Gpu) -> Result<()> {
    let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
    let sampling = |launches| Profiler::builder(&gpu.context).time_every(launches).start();
    assert_eq!(sampling(0).unwrap_err().kind(), ErrorKind::InvalidInput);
    let profiler = sampling(4)?;
    for _ in 0..9 {
        kernels.delay(&stream, LATE / 4)?;
        launch_empty(&kernels, &stream, 1)?;
    }
    let report = profiler.finish();
    let [spin, empty] = ["spin", "empty"].map(|name| report.row(name).unwrap());
    assert_eq!([spin, empty].map(|row| (row.count, row.timed)), [(9, 3); 2]);
    assert!(report.records().len() == 6 && report.to_string().contains("spin (estimated from 3)"));
    if gpu.sim.is_none() {
        assert!(spin.min > LATE / 5 && spin.max < LATE / 2 && empty.max < LATE / 8, "{report}");
    }
    Ok(())
}

on_both_drivers!(isolated a_stuck_sink_costs_records_and_not_memory);
fn a_stuck_sink_costs_records_and_not_memory(gpu: &Gpu) -> Result<()> {
    let runtime = Runtime::builder().context(&gpu.context).build()?;
    let (release, released) = std::sync::mpsc::channel::<()>();
    let (entered, stuck) = std::sync::mpsc::channel();
    let sink = move |_: &custrata::profile::Record| _ = (entered.send(()), released.recv());
    let profiler = Profiler::builder(&gpu.context).timeline_limit(0).sink(sink).start()?;
    runtime.fence("first")?;
    stuck.recv_timeout(Duration::from_secs(10)).unwrap();
    (0..16_384 + 10).try_for_each(|_| runtime.fence("later"))?;
    drop(release);
    let report = profiler.finish();
    assert_eq!((report.row("later").map(|row| row.count), report.lost()), (Some(16_384), 10));
    Ok(())
}

on_both_drivers!(isolated a_context_has_one_profiler_which_sees_no_other_context);
fn a_context_has_one_profiler_which_sees_no_other_context(gpu: &Gpu) -> Result<()> {
    let other = gpu.device().new_context(ContextFlags::empty())?;
    let (profiler, started) = (Profiler::start(&gpu.context)?, Instant::now());
    assert_eq!(Profiler::start(&gpu.context).unwrap_err().kind(), ErrorKind::Busy);
    other.new_stream()?.upload(&[1_u8])?;
    gpu.stream()?.upload(&[1_u16])?;
    let report = profiler.finish();
    let [record] = report.records() else { panic!("{report}") };
    assert!(record.bytes == 2 && record.start <= started.elapsed() + LATE, "{record:?}");
    Ok(())
}
