//! How often an object is resident, and what acquiring it then costs.

use std::hint::black_box;
use std::ptr;

use custrata::storage::Stored;
use custrata::{KIB, Result};

use super::{Rig, percent};
use crate::bench::{Bench, Goal, nanoseconds, resident_bytes, timed};

const OBJECTS: usize = 256;
const ROOM: usize = 64;

/// Uniform in `0.0..1.0`.
fn random() -> impl FnMut() -> f64 {
    let mut state = 1_u64;
    move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 11) as f64 / (1_u64 << 53) as f64
    }
}

fn lru_hit_rate(accesses: &[usize]) -> f64 {
    let mut last_use = [None; OBJECTS];
    let is_hit = |&(time, &object): &(usize, &usize)| {
        let before = last_use[object].replace(time);
        before.is_some() && last_use.iter().filter(|&&other| other > before).count() <= ROOM
    };
    accesses.iter().enumerate().filter(is_hit).count() as f64 / accesses.len() as f64
}

pub(super) fn hit_rates(bench: &mut Bench) -> Result<()> {
    let (count, mut random) = (bench.scaled(50_000), random());
    let weights = (1..=OBJECTS)
        .scan(0.0, |sum, rank| Some(*sum + 1.0 / rank as f64).inspect(|new| *sum = *new));
    let weights: Vec<f64> = weights.collect();
    let draws = (0..count).map(|_| random() * weights[OBJECTS - 1]);
    let zipf: Vec<_> = draws.map(|draw| weights.partition_point(|&sum| sum < draw)).collect();
    let shifting = (0..count).map(|i| (i / 5000 * 48 + (random() * 48.0) as usize) % OBJECTS);

    for (name, accesses) in [("Zipf", zipf), ("48 hot ones that change", shifting.collect())] {
        let rig = Rig::new(bench, |builder| builder.device_budget(ROOM * 4 * KIB))?;
        let parts = rig.parts(OBJECTS, 4 * KIB)?;
        accesses.iter().try_for_each(|&object| parts[object].read(&rig.stream).map(drop))?;
        let (ours, lru) = (rig.storage.stats().device.hit_rate(), lru_hit_rate(&accesses));
        let work = format!("256 objects with room for 64, {name}: points of hit rate gained");
        let baseline = format!("LRU {}", percent(lru));
        bench.report(&work, &percent(ours), &baseline, (ours - lru) * 100.0, Goal::AtLeast(-2.0));
    }
    Ok(())
}

pub(super) fn acquire(bench: &mut Bench) -> Result<()> {
    /// Few enough launches that the queue never fills.
    const BURST: usize = 256;
    let context = bench.context.clone();
    let _current = context.make_current()?;
    let million = bench.scaled(1_000_000);
    let cases = [
        ("Acquire and release of a resident object", BURST, BURST, Goal::AtMost(0.1)),
        ("The same among a million objects", million, BURST, Goal::AtMost(0.1)),
        ("The same, picked at random from all of them", million, million, Goal::None),
    ];
    let rig = Rig::new(bench, |builder| builder)?;
    let mut parts: Vec<Stored<u32>> = Vec::new();
    for (work, objects, in_use, goal) in cases {
        let known = parts.len();
        parts.reserve_exact(objects - known);
        let before = resident_bytes()?.saturating_sub(rig.pinned.stats().reserved_bytes);
        (known..objects).try_for_each(|_| rig.storage.insert(&[1; 64]).map(|it| parts.push(it)))?;
        if objects > known + BURST {
            let after = resident_bytes()?.saturating_sub(rig.pinned.stats().reserved_bytes);
            let each = after.saturating_sub(before) / (objects - known);
            let (work, ours) =
                ("Bookkeeping for an object in pinned memory", format!("{each} bytes"));
            bench.report(
                work,
                &ours,
                "a limit of 300 bytes",
                each as f64 / 300.0,
                Goal::AtMost(1.0),
            );
        }
        rig.storage.scan(&parts[known..], &rig.stream).try_for_each(|part| part.map(drop))?;

        let mut random = random();
        let mut pick = |_| &parts[(random() * objects as f64) as usize];
        let picked: Vec<_> = (0..in_use).map(&mut pick).collect();
        let mut next = picked.iter().cycle();
        let mut acquires = |rounds| {
            let mut burst = || {
                next.by_ref()
                    .take(BURST)
                    .try_for_each(|part| black_box(part.read(&rig.stream)).map(drop))
            };
            timed(rounds, &mut burst)
        };

        let (kernel, stream) =
            (rig.kernels.module.function("empty")?, rig.stream.with_raw((), |raw| raw)?);
        let mut null = 0_u64;
        let mut arguments = [(&raw mut null).cast(); 3];
        let mut launch = || {
            let (kernel, arguments, extra) =
                (kernel.as_raw(), arguments.as_mut_ptr(), ptr::null_mut());
            // SAFETY: the kernel does nothing, its context is current, and the stream is alive.
            Ok(unsafe {
                context
                    .driver()
                    .cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, arguments, extra)
            }?)
        };
        let mut launches = |rounds| {
            (0..rounds)
                .map(|_| context.synchronize().and_then(|()| timed(BURST as u64, &mut launch)))
                .sum()
        };
        // A burst of launches takes far longer, so each sets its own number of rounds.
        let ours = bench.time(work, &mut acquires)? / BURST as f64;
        let raw = bench.time(&format!("{work}, launches"), &mut launches)? / BURST as f64;
        let baseline = format!("`cuLaunchKernel` {}", nanoseconds(raw));
        bench.report(work, &nanoseconds(ours), &baseline, ours / raw, goal);
    }
    Ok(())
}
