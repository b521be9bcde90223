//! Hints never hurt: what scans and prefetches upload, beside plain acquires.

use std::cell::RefCell;

use custrata_driver::Result;
use custrata_sim::Simulator;
use custrata_storage::{Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers, simulate};

use super::{PART, Rig};

const UNIT: usize = 256;

impl Rig {
    fn of_sizes(&self, units: impl IntoIterator<Item = usize>) -> Result<Vec<Stored<u8>>> {
        units.into_iter().map(|units| self.storage.insert(&vec![1; units * UNIT])).collect()
    }

    /// The units that each pass uploads, after two that warm up.
    fn uploads<const N: usize>(&self, pass: impl Fn() -> Result<()>) -> Result<[usize; N]> {
        (0..2).try_for_each(|_| pass())?;
        let mut uploads = [0; N];
        for uploaded in &mut uploads {
            let before = self.storage.stats().uploaded_bytes;
            pass()?;
            *uploaded = (self.storage.stats().uploaded_bytes - before) as usize / UNIT;
        }
        Ok(uploads)
    }
}

/// The mean of the units that a pass uploads, by a scan and by plain acquires.
fn compare(gpu: &Gpu, budget: usize, sizes: &[usize], steps: &[Vec<usize>]) -> Result<[usize; 2]> {
    let measure = |scans: bool| {
        let rig = Rig::with(gpu, |builder| builder.device_budget(budget * UNIT))?;
        let objects = rig.of_sizes(sizes.iter().copied())?;
        let sets =
            || steps.iter().map(|it| Vec::from_iter(it.iter().map(|&i| objects[i].shared())));
        let uploads = rig.uploads::<3>(|| match scans {
            true => rig.storage.scan_sets(sets(), &rig.stream).try_for_each(|it| it.map(drop)),
            false => {
                sets().try_for_each(|it| rig.storage.acquire(it, &rig.stream).wait().map(drop))
            }
        });
        uploads.map(|uploads| uploads.iter().sum::<usize>() / 3)
    };
    Ok([measure(true)?, measure(false)?])
}

on_both_drivers!(a_scan_of_uneven_parts_uploads_no_more_than_plain_acquires);
fn a_scan_of_uneven_parts_uploads_no_more_than_plain_acquires(gpu: &Gpu) -> Result<()> {
    for sizes in
        [[vec![352], vec![16; 106]], [vec![5; 100], vec![600]], [vec![16; 60], vec![300; 4]]]
    {
        let sizes = sizes.concat();
        let steps = Vec::from_iter((0..sizes.len()).map(|i| vec![i]));
        let [scan, plain] = compare(gpu, 1024, &sizes, &steps)?;
        assert!(scan <= plain + plain / 10, "{scan} against {plain}");
    }
    Ok(())
}

#[test]
fn any_scan_uploads_no_more_than_plain_acquires_and_what_it_fetches_ahead() {
    for seed in 0..60 {
        simulate(Simulator::builder(), |gpu| {
            let mut random = fastrand::Rng::with_seed(seed);
            let (count, spread) = (random.usize(2..50), random.u32(1..7));
            let sizes =
                Vec::from_iter((0..count).map(|_| random.usize(1..4) << random.u32(0..spread)));
            let mut order = Vec::from_iter(0..count);
            order.extend((0..random.usize(0..3) * count / 2).map(|_| random.usize(0..count)));
            random.shuffle(&mut order);
            let steps = Vec::from_iter(order.chunks(random.usize(1..5)).map(Vec::from));
            let size = |step: &Vec<usize>| step.iter().map(|&i| sizes[i]).sum::<usize>();
            let largest = steps.iter().map(size).max().unwrap();
            let budget = largest + random.usize(0..sizes.iter().sum::<usize>());
            let [scan, plain] = compare(gpu, budget, &sizes, &steps)?;
            let ahead = (2 * largest).max(budget / 16);
            assert!(scan <= plain + ahead, "seed {seed}: {scan} against {plain} and {ahead} ahead");
            Ok(())
        });
    }
}

on_both_drivers!(a_scan_leaves_capacity_for_held_objects_and_still_fetches_ahead);
fn a_scan_leaves_capacity_for_held_objects_and_still_fetches_ahead(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| builder.device_budget(80 * UNIT))?;
    let (held, parts) = (rig.of_sizes([16])?, rig.of_sizes([1; 160])?);
    let _pin = held[0].pin(&rig.stream)?;
    let uploads = rig.uploads::<3>(|| {
        let scan = rig.storage.scan(&parts, &rig.stream);
        let scan = scan.reserved_bytes(16 * UNIT).prefetch_bytes(4 * UNIT);
        for (i, guard) in scan.enumerate() {
            let _guard = guard?;
            // Four are fetched ahead, in batches of two.
            assert!(
                parts[i..].iter().take(5 - i % 2).all(|it| it.is_in(Tier::Device)),
                "at step {i}"
            );
        }
        Ok(())
    })?;
    // 96 do not fit, and five are in use or on their way.
    assert!(uploads[2] <= 96 + 5, "{uploads:?}");
    Ok(())
}

on_both_drivers!(a_models_layers_upload_little_more_than_what_does_not_fit);
fn a_models_layers_upload_little_more_than_what_does_not_fit(gpu: &Gpu) -> Result<()> {
    // SmolLM2-135M in units of 8 KiB: an embedding that is also the head, and 30 layers.
    const MIB: usize = 128;
    for (spare, compression) in [(0, false), (1, false), (0, true), (1, true)] {
        // At this scale, only the embedding is large enough to be packed.
        let rig = Rig::with(gpu, |it| it.device_budget(128 * MIB * UNIT).compression(compression))?;
        let layer = |_| rig.of_sizes([1, 81, 27, 27, 81, 1, 216, 216, 216]);
        let mut steps = (0..30).map(layer).collect::<Result<Vec<_>>>()?;
        steps.insert(0, rig.of_sizes([54 * MIB])?);
        steps.push([rig.of_sizes([1])?, steps[0].clone()].concat());
        let uploads = rig.uploads::<3>(|| {
            let sets = steps.iter().map(|step| Vec::from_iter(step.iter().map(Stored::shared)));
            let mut earlier = None;
            for (i, guards) in
                rig.storage.scan_sets(sets, &rig.stream).held_steps(spare).enumerate()
            {
                earlier = Some(guards?).filter(|_| spare > 0);
                let is_on_its_way = |it: &Stored<u8>| it.is_in(Tier::Device);
                assert!(i == 0 || i >= 30 || steps[i + 1].iter().all(is_on_its_way), "at step {i}");
            }
            drop(earlier);
            Ok(())
        })?;
        assert!(
            uploads.iter().all(|&units| units <= 150 * MIB),
            "{:?}",
            uploads.map(|it| it / MIB)
        );
    }
    Ok(())
}

on_both_drivers!(prefetching_two_ahead_in_a_loop_costs_only_their_capacity);
fn prefetching_two_ahead_in_a_loop_costs_only_their_capacity(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 15)?;
    let parts = rig.parts(32)?;
    let uploads = rig.uploads::<6>(|| {
        (0..32).try_for_each(|i| {
            assert!(rig.storage.stats().device.evictions == 0 || parts[i].is_in(Tier::Device));
            let _held = parts[i].read(&rig.stream)?;
            parts[(i + 2) % 32].prefetch(&rig.stream)
        })
    })?;
    assert!(uploads.iter().all(|&units| units * UNIT <= 21 * PART), "{uploads:?}");
    Ok(())
}

on_both_drivers!(scans_that_share_a_loop_upload_at_most_42_percent);
fn scans_that_share_a_loop_upload_at_most_42_percent(gpu: &Gpu) -> Result<()> {
    // Imitates threads: each scan runs for up to this many steps, and then pauses holding a guard.
    for (seed, longest_turn) in (0..).zip([1, 3, 10, 30]) {
        let (rig, random) = (Rig::new(gpu, 64)?, RefCell::new(fastrand::Rng::with_seed(seed)));
        let parts = rig.parts(96)?;
        let uploads = rig.uploads::<8>(|| {
            let scan = |first| rig.storage.scan(parts[first..].iter().step_by(4), &rig.stream);
            let (mut threads, mut random) =
                (Vec::from_iter((0..4).map(|i| (scan(i), None))), random.borrow_mut());
            while !threads.is_empty() {
                let thread = random.usize(..threads.len());
                let (scan, held) = &mut threads[thread];
                for _ in 0..random.usize(1..=longest_turn) {
                    drop(held.take());
                    *held = scan.next().transpose()?;
                }
                threads.retain(|(scan, held)| scan.len() > 0 || held.is_some());
            }
            Ok(())
        })?;
        let percent = uploads.map(|units| (100 * units * UNIT).div_ceil(96 * PART));
        assert!(percent.iter().all(|&percent| percent <= 42), "seed {seed}: {percent:?}");
    }
    Ok(())
}
