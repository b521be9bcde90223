//! The device pool against PyTorch's, RMM's and the driver's.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use custrata::pool::{DevicePool, RawAllocator};
use custrata::{Context, ErrorKind, MIB, Result};
use custrata_testkit::traces::{RECORDED, Random, Trace};

use crate::bench::{Bench, Goal, median, nanoseconds, resident_bytes, timed};
use crate::peers::{figure, figures};

const EXPANDABLE: &str = "pytorch-expandable";
const THREADS: usize = 8;
/// As in the peers' harness: one pass to warm up, then the median of five.
const LIMITED_PASSES: usize = 6;

pub fn run(bench: &mut Bench) -> Result<()> {
    pairs(bench)?;
    threads(bench)?;
    for (name, text) in RECORDED {
        let trace = Trace::parse(text);
        warm(bench, name, &trace)?;
        cold(bench, name, &trace)?;
        limited(bench, name, &trace)?;
        tightest(bench, name, &trace, 1.01)?;
    }
    let synthetic = Trace::synthetic(0);
    warm(bench, "synthetic", &synthetic)?;
    tightest(bench, "synthetic", &synthetic, 1.02)?;
    for seed in 0..3 {
        tightest(bench, &format!("kv-cache {seed}"), &Trace::kv_cache(seed), 1.02)?;
    }
    crowded(bench, RECORDED[0].0, &Trace::parse(RECORDED[0].1))
}

/// The same on 4, 16 and 64 streams, which one thread serves in turn.
pub fn run_on_streams(bench: &mut Bench) -> Result<()> {
    let (name, resnet) = (RECORDED[2].0, Trace::parse(RECORDED[2].1));
    many_streams(bench, "random", Trace::random)?;
    many_streams(bench, name, |streams| resnet.interleaved(streams))
}

fn many_streams(bench: &mut Bench, kind: &str, make: impl Fn(usize) -> Trace) -> Result<()> {
    let mut costs = Vec::new();
    for count in [4, 16, 64] {
        let (context, trace) =
            (bench.context.clone(), make(if bench.sim.is_some() { 2 } else { count }));
        let (case, work) = (format!("{kind}-{count}"), format!("{kind} on {count} streams"));
        let streams = (0..count).map(|_| context.new_stream()).collect::<Result<Vec<_>>>()?;
        let fresh = || {
            context.device().wait_for_cleanup();
            let pool = DevicePool::new(&context)?;
            let allocators = streams.iter().map(|stream| pool.raw_allocator(stream));
            allocators.collect::<Result<Vec<_>>>().map(|allocators| (pool, allocators))
        };
        let cold = (0..3).map(|_| replay_on_streams(&trace, &fresh()?.1));
        let cold = (median(cold.collect::<Result<_>>()?) * 1e3, "ms");
        let peer = expandable(&format!("{case}/cold"));
        report_speed(bench, &format!("{work}, cold"), cold, peer, 1.0);

        let (pool, allocators) = fresh()?;
        replay_on_streams(&trace, &allocators)?;
        let warm = |rounds| passes(rounds, || replay_on_streams(&trace, &allocators));
        let warm = per_event(&trace, bench.time(&case, warm)?);
        report_speed(bench, &format!("{work}, warm"), warm, fastest(&format!("{case}/warm")), 5.0);
        costs.push(warm.0);

        let peer = figures(&format!("{case}/reserved")).min_by(|a, b| a.1.total_cmp(&b.1));
        report_reserved(bench, &work, &pool, peer, 0.05);
    }
    let [few, many] = [costs[0], costs[2]].map(|cost| format!("{cost:.1} ns/event"));
    let work = format!("{kind}, warm, 64 streams against 4");
    bench.report(&work, &many, &few, costs[2] / costs[0], Goal::AtMost(2.0));
    Ok(())
}

/// Reports the peak of reserved bytes over that of live ones, which may be `margin` above a peer's.
fn report_reserved(
    bench: &mut Bench,
    work: &str,
    pool: &DevicePool,
    peer: Option<(&str, f64)>,
    margin: f64,
) {
    let stats = pool.stats();
    let ours = stats.peak_reserved_bytes as f64 / stats.peak_requested_bytes as f64;
    let (baseline, goal) = match peer {
        Some((peer, ratio)) => {
            (format!("{ratio:.3} ({peer})"), Goal::AtMost(((ratio + margin) * 1e4).round() / 1e4))
        }
        None => ("no peer's figure".into(), Goal::None),
    };
    let work = format!("{work}, reserved over live");
    bench.report(&work, &format!("{ours:.3}"), &baseline, ours, goal);
}

/// A new pool, once all earlier ones have gone.
fn fresh(context: &Context, limit: Option<usize>) -> Result<(DevicePool, RawAllocator)> {
    context.device().wait_for_cleanup();
    let pool = DevicePool::builder(context).limit(limit).build()?;
    let allocator = pool.raw_allocator(&context.new_stream()?)?;
    Ok((pool, allocator))
}

/// Reports how many times faster than a peer we are. Both figures are in `unit`s of time.
fn report_speed(
    bench: &mut Bench,
    work: &str,
    (ours, unit): (f64, &str),
    peer: Option<(&str, f64)>,
    times: f64,
) {
    let shown = format!("{ours:.1} {unit}");
    match peer {
        Some((peer, theirs)) => {
            let baseline = format!("{theirs:.1} {unit} ({peer})");
            bench.report(work, &shown, &baseline, theirs / ours, Goal::AtLeast(times));
        }
        None => bench.report(work, &shown, "no peer's figure", f64::NAN, Goal::None),
    }
}

fn fastest(case: &str) -> Option<(&'static str, f64)> {
    figures(case).min_by(|a, b| a.1.total_cmp(&b.1))
}

fn expandable(case: &str) -> Option<(&'static str, f64)> {
    Some((EXPANDABLE, figure(EXPANDABLE, case)?))
}

#[inline]
fn raw_pair(allocator: &RawAllocator) -> Result<()> {
    let block = black_box(allocator.allocate(black_box(MIB))?);
    // SAFETY: the block is this allocator's, and nothing uses it.
    unsafe { allocator.free(block) };
    Ok(())
}

fn pairs(bench: &mut Bench) -> Result<()> {
    let (pool, allocator) = fresh(&bench.context, None)?;
    let (idle, busy) = (pool.new_stream()?, pool.new_stream()?);
    // Work that is never seen to finish, which each block then inherits.
    drop((idle.alloc::<u8>(MIB)?, busy.zeros::<u8>(MIB)?));
    let safe_pair =
        |stream: &custrata::Stream| stream.alloc::<u8>(black_box(MIB)).map(black_box).map(drop);
    let [raw, on_idle, on_busy] = bench.race(
        "pair",
        [
            &mut |rounds| timed(rounds, || raw_pair(&allocator)),
            &mut |rounds| timed(rounds, || safe_pair(&idle)),
            &mut |rounds| timed(rounds, || safe_pair(&busy)),
        ],
    )?;
    for (level, seconds, times) in [
        ("untyped", raw, 7.0),
        ("safe buffer", on_idle, 4.0),
        ("safe buffer, work pending", on_busy, 4.0),
    ] {
        let work = format!("Allocate and free 1 MiB, {level}");
        report_speed(bench, &work, (seconds * 1e9, "ns"), fastest("pair_1mib"), times);
    }
    Ok(())
}

fn threads(bench: &mut Bench) -> Result<()> {
    let (pool, each) = (DevicePool::new(&bench.context)?, bench.scaled(500_000) as u64);
    let allocators = (0..THREADS).map(|_| pool.raw_allocator(&bench.context.new_stream()?));
    let allocators = allocators.collect::<Result<Vec<_>>>()?;
    let round = || {
        let line = Barrier::new(THREADS);
        let work = |allocator| {
            line.wait();
            let start = Instant::now();
            timed(each, || raw_pair(allocator)).map(|time| (start, start + time))
        };
        let spans = thread::scope(|scope| {
            let workers: Vec<_> = allocators.iter().map(|a| scope.spawn(move || work(a))).collect();
            workers.into_iter().map(|worker| worker.join().unwrap()).collect::<Result<Vec<_>>>()
        })?;
        let (start, end) = spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap();
        Ok(end - start)
    };
    let seconds = median((0..5).map(|_| round()).collect::<Result<_>>()?);
    let ours = seconds * 1e9 / (THREADS as u64 * each) as f64;
    let peer = figures("threads_8").map(|(peer, rate)| (peer, 1e9 / rate));
    let peer = peer.min_by(|a, b| a.1.total_cmp(&b.1));
    report_speed(bench, "8 threads on their own streams", (ours, "ns a pair"), peer, 50.0);
    Ok(())
}

/// Times one pass through an untyped allocator for each stream.
fn replay_on_streams(trace: &Trace, allocators: &[RawAllocator]) -> Result<Duration> {
    trace.replay(
        |stream, bytes| allocators[stream].allocate(bytes),
        // SAFETY: the block is this allocator's, and nothing uses it.
        |stream, block| unsafe { allocators[stream].free(block) },
    )
}

/// Times one pass through one untyped allocator.
fn replay(trace: &Trace, allocator: &RawAllocator) -> Result<Duration> {
    // SAFETY: the block is this allocator's, and nothing uses it.
    trace.replay(|_, bytes| allocator.allocate(bytes), |_, block| unsafe { allocator.free(block) })
}

fn passes(rounds: u64, pass: impl Fn() -> Result<Duration>) -> Result<Duration> {
    (0..rounds).map(|_| pass()).sum()
}

fn per_event(trace: &Trace, seconds: f64) -> (f64, &'static str) {
    (seconds * 1e9 / trace.events.len() as f64, "ns/event")
}

fn warm(bench: &mut Bench, name: &str, trace: &Trace) -> Result<()> {
    let (pool, allocator) = fresh(&bench.context, None)?;
    let stream = pool.attach(allocator.stream())?;
    replay(trace, &allocator)?;
    let calls = pool.stats().driver_calls;
    let [raw, safe] = bench.race(
        name,
        [&mut |rounds| passes(rounds, || replay(trace, &allocator)), &mut |rounds| {
            passes(rounds, || trace.replay(|_, bytes| stream.alloc::<u8>(bytes), |_, b| drop(b)))
        }],
    )?;
    let (stats, peer) = (pool.stats(), fastest(&format!("{name}/warm")));
    report_speed(bench, &format!("{name}, warm, untyped"), per_event(trace, raw), peer, 7.0);
    report_speed(bench, &format!("{name}, warm, safe buffer"), per_event(trace, safe), peer, 4.0);
    let calls = stats.driver_calls - calls;
    let work = format!("{name}, driver calls when warm");
    bench.report(&work, &calls.to_string(), "", calls as f64, Goal::AtMost(0.0));

    report_reserved(bench, name, &pool, expandable(&format!("{name}/reserved")), 0.01);
    Ok(())
}

fn cold(bench: &mut Bench, name: &str, trace: &Trace) -> Result<()> {
    let pass = || replay(trace, &fresh(&bench.context, None)?.1);
    let seconds = median((0..3).map(|_| pass()).collect::<Result<_>>()?);
    let peer = expandable(&format!("{name}/cold"));
    report_speed(bench, &format!("{name}, cold"), (seconds * 1e3, "ms"), peer, 1.0);
    Ok(())
}

fn limited(bench: &mut Bench, name: &str, trace: &Trace) -> Result<()> {
    let random = &mut Random(1);
    let jittered = (0..LIMITED_PASSES).map(|_| trace.jittered(random)).collect();
    for (case, sizes, passes) in [
        ("limited", "", vec![trace.clone(); LIMITED_PASSES]),
        ("limited_jitter", ", sizes changing", jittered),
    ] {
        let peak = passes.iter().map(Trace::peak_live).max().unwrap_or(0);
        let (pool, allocator) = fresh(&bench.context, Some((peak as f64 * 1.03) as usize))?;
        let pass = |pass: &Trace| Ok((replay(pass, &allocator)?, pool.stats().driver_calls));
        let passes = passes.iter().map(pass).collect::<Result<Vec<_>>>()?;
        println!("{name}/{case}: each pass's time, and the driver calls so far: {passes:.1?}");
        let ours = per_event(trace, median(passes[1..].iter().map(|pass| pass.0).collect()));
        let work = format!("{name}, warm, limit of 1.03{sizes}");
        report_speed(bench, &work, ours, expandable(&format!("{name}/{case}")), 3.0);
    }
    Ok(())
}

/// Lowers the limit until three passes no longer finish.
fn tightest(bench: &mut Bench, name: &str, trace: &Trace, goal: f64) -> Result<()> {
    let mut tightest = f64::INFINITY;
    for ratio in [1.02, 1.01, 1.005] {
        let limit = (trace.peak_live() as f64 * ratio) as usize;
        let (_, allocator) = fresh(&bench.context, Some(limit))?;
        match passes(3, || replay(trace, &allocator)) {
            Ok(_) => tightest = ratio,
            Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
            Err(error) => return Err(error),
        }
    }
    let work = format!("{name}, smallest limit that fits, of 1.02, 1.01 and 1.005");
    bench.report(&work, &tightest.to_string(), "peak live", tightest, Goal::AtMost(goal));
    Ok(())
}

/// A trace beside a million live blocks, with a million free ones between them.
fn crowded(bench: &mut Bench, name: &str, trace: &Trace) -> Result<()> {
    let ((_, alone), (_, crowded)) = (fresh(&bench.context, None)?, fresh(&bench.context, None)?);
    let (count, random) = (bench.scaled(2_000_000), &mut Random(2));
    // Filled first, so that the list of blocks is not taken for the pool's own memory.
    let mut blocks = (0..count).map(|_| crowded.allocate(0)).collect::<Result<Vec<_>>>()?;
    let before = resident_bytes()? as f64;
    for block in &mut blocks {
        *block = crowded.allocate(1 + random.below(2048))?;
    }
    // SAFETY: the blocks are this allocator's, and nothing uses them.
    blocks.drain(..).step_by(2).for_each(|block| unsafe { crowded.free(block) });
    let each = (resident_bytes()? as f64 - before) / count as f64;
    let shown = format!("{each:.0} bytes");
    bench.report("Bookkeeping for each block", &shown, "", each, Goal::AtMost(128.0));

    replay(trace, &alone).and(replay(trace, &crowded))?;
    let [beside, without] = bench.race(
        "crowded",
        [&mut |rounds| passes(rounds, || replay(trace, &crowded)), &mut |rounds| {
            passes(rounds, || replay(trace, &alone))
        }],
    )?;
    let shown = |seconds| nanoseconds(seconds / trace.events.len() as f64);
    let work = format!("{name} beside a million live and a million free blocks");
    bench.report(&work, &shown(beside), &shown(without), beside / without, Goal::AtMost(2.0));
    Ok(())
}
