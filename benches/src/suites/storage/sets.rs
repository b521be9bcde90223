//! Large working sets of small objects, as a paged KV cache has.

use std::cell::RefCell;
use std::time::Duration;

use custrata::storage::Stored;
use custrata::{Indirect, KIB, MIB, Result, Table};

use super::Rig;
use crate::bench::{Bench, Goal, gb_s, timed};

/// The data has this many sets, and the device room for [`RESIDENT_SETS`].
const SETS: usize = 32;
const RESIDENT_SETS: usize = 4;
/// Odd, so that stepping by it visits each of a power of two of objects once.
const STRIDE: usize = 12_347;

/// Acquires one set after another with no hints, and runs a kernel that reads each.
pub(super) fn scattered(bench: &mut Bench) -> Result<()> {
    let len = if bench.sim.is_some() { 32 } else { 1024 };
    for (kib, goal) in [(4, Goal::None), (16, Goal::AtLeast(0.25)), (64, Goal::AtLeast(0.7))] {
        let bytes = bench.scaled(kib * KIB);
        let rig = Rig::new(bench, |builder| builder.device_budget(RESIDENT_SETS * len * bytes))?;
        let (objects, stream) = (rig.parts(SETS * len, bytes)?, &rig.stream);
        let scattered = (0..objects.len()).map(|i| &objects[i * STRIDE % objects.len()]);
        let scattered = Vec::from_iter(scattered);

        let (kernel, words) = (rig.kernels.module.function("add_pages")?, objects[0].len());
        let mut sums = stream.zeros::<u32>(len * words)?;
        // The output is the same for each set, so its table is made once.
        let outputs = Vec::from_iter(sums.chunks_mut(words)?.map(|sum| sum.address()));
        let (outputs, sums) = (stream.upload(&outputs)?, RefCell::new(sums));
        let pass = || {
            scattered.chunks(len).try_for_each(|set| {
                let set = Vec::from_iter(set.iter().copied().map(Stored::shared));
                let (pages, mut sums) =
                    (rig.storage.acquire(set, stream).wait()?, sums.borrow_mut());
                let arguments = (Table(&pages), &outputs, len, words, Indirect(&mut *sums));
                // SAFETY: both tables have `len` pages of `words` values.
                unsafe { stream.launch(&kernel, len * words, arguments) }
            })
        };
        (0..2).try_for_each(|_| rig.measure(pass).map(drop))?;

        // Sets that stayed on the device do not count.
        let (total, name) = (objects.len() * bytes, format!("sets of {kib} KiB"));
        let mut passes = |rounds| -> Result<Duration> {
            let scaled = |(time, sent): (Duration, usize)| time.mul_f64(total as f64 / sent as f64);
            (0..rounds).map(|_| rig.measure(pass).map(scaled)).sum()
        };
        let source = rig.pinned.alloc::<u8>(bench.scaled(128 * MIB))?;
        let mut target = stream.alloc(source.len())?;
        let mut link = |rounds| {
            let upload = || stream.copy(&source, &mut target).and_then(|()| stream.synchronize());
            timed(rounds, upload).map(|time| time.mul_f64(total as f64 / source.len() as f64))
        };
        let [ours, link] = bench.race(&name, [&mut passes, &mut link])?;

        let work = format!(
            "Sets of 1,024 scattered objects from pinned memory, evicting as they come: {kib} KiB"
        );
        let baseline = format!("pinned upload {}", gb_s(total, link));
        bench.report(&work, &gb_s(total, ours), &baseline, link / ours, goal);
    }
    Ok(())
}
