//! Scans of data in pinned memory.

use std::time::Duration;

use custrata::{DeviceBuffer, MIB, PinnedBuffer, Result, Stream};

use super::{Rig, percent};
use crate::bench::{Bench, Goal, gb_s, timed};
use crate::peers;

/// Records an event after the stream's last work, for the next stage to wait on.
fn record(stream: &Stream) -> Result<()> {
    stream.now().record_event()
}

/// Reads, modifies and writes back four times the budget.
pub(super) fn update(bench: &mut Bench) -> Result<()> {
    const PARTS: usize = 64;
    let bytes = bench.scaled(64 * MIB);
    let rig = Rig::new(bench, |builder| builder.device_budget(PARTS / 4 * bytes))?;
    let parts = rig.parts(PARTS, bytes)?;
    let len = parts[0].len();

    let mut host: Vec<PinnedBuffer<u32>> =
        (0..PARTS).map(|_| rig.pinned.alloc(len)).collect::<Result<_>>()?;
    let mut slots: Vec<DeviceBuffer<u32>> =
        (0..4).map(|_| rig.stream.alloc(len)).collect::<Result<_>>()?;
    let (up, down) = (bench.context.new_stream()?, bench.context.new_stream()?);
    let mut by_hand = || {
        for (i, part) in host.iter_mut().enumerate() {
            let slot = &mut slots[i % 4];
            up.copy(part, slot).and_then(|()| record(&up))?;
            rig.kernels.increase(&rig.stream, slot, 1).and_then(|()| record(&rig.stream))?;
            down.copy(slot, part).and_then(|()| record(&down))?;
        }
        down.synchronize()
    };
    let mut scan = || rig.measure(|| rig.update_all(&parts)).map(drop);
    scan().and_then(|()| by_hand())?;
    let [ours, by_hand] = bench.race(
        "update",
        [&mut |rounds| timed(rounds, &mut scan), &mut |rounds| timed(rounds, &mut by_hand)],
    )?;

    let (work, total) = ("Read, modify and write back 4 times the budget", PARTS * bytes);
    let baseline = format!("three streams by hand {}", gb_s(total, by_hand));
    bench.report(work, &gb_s(total, ours), &baseline, by_hand / ours, Goal::AtLeast(1.0));
    if let Some(pytorch) = peers::figure("pytorch", "update-gb-s") {
        let baseline = format!("PyTorch `.cuda()` and `.cpu()` {pytorch:.1} GB/s");
        let ratio = total as f64 / ours / 1e9 / pytorch;
        bench.report("The same", &gb_s(total, ours), &baseline, ratio, Goal::None);
    }
    Ok(())
}

/// Reads one and a half times the budget, again and again.
pub(super) fn read_loop(bench: &mut Bench) -> Result<()> {
    const PARTS: usize = 96;
    let bytes = bench.scaled(32 * MIB);
    let total = PARTS * bytes;
    let new = |bench: &Bench| Rig::new(bench, |builder| builder.device_budget(64 * bytes));

    for has_hints in [true, false] {
        let rig = new(bench)?;
        let parts = rig.parts(PARTS, bytes)?;
        let pass = || {
            if has_hints {
                return rig.read_all(&parts);
            }
            let mut sums = rig.stream.alloc(parts[0].len())?;
            parts.iter().try_for_each(|part| {
                let part = part.read(&rig.stream)?;
                rig.kernels.add(&rig.stream, &part, &part, &mut sums)
            })
        };
        let (warm_up, goal, name) = match has_hints {
            true => (1, 0.4, "Read loop over 1.5 times the budget"),
            false => (2, 0.45, "The same without hints"),
        };
        (0..warm_up).try_for_each(|_| rig.measure(pass).map(drop))?;

        let (source, mut target) =
            (rig.pinned.alloc::<u8>(8 * bytes)?, rig.stream.alloc(8 * bytes)?);
        let mut link = |rounds| {
            let upload =
                || rig.stream.copy(&source, &mut target).and_then(|()| rig.stream.synchronize());
            timed(rounds, upload).map(|time| time * (PARTS / 8) as u32)
        };
        let mut most_uploaded = 0;
        let mut passes = |rounds| -> Result<Duration> {
            let mut one =
                || rig.measure(pass).inspect(|&(_, sent)| most_uploaded = sent.max(most_uploaded));
            (0..rounds).map(|_| one().map(|(time, _)| time)).sum()
        };
        let [ours, link] = bench.race(name, [&mut passes, &mut link])?;

        let share = most_uploaded as f64 / total as f64;
        let work = format!("{name}: uploaded in the worst pass");
        bench.report(&work, &percent(share), "all the data", share, Goal::AtMost(goal));
        let goal = if has_hints { Goal::AtLeast(2.0) } else { Goal::None };
        let (work, baseline) =
            (format!("{name}: rate"), format!("pinned upload {}", gb_s(total, link)));
        bench.report(&work, &gb_s(total, ours), &baseline, link / ours, goal);
    }
    Ok(())
}
