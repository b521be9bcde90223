//! Scans: what they yield, and how little they move.

use std::thread;

use custrata_driver::{ErrorKind, Result};
use custrata_storage::{Stored, Tier};
use custrata_testkit::{Gpu, MIB, Stall, on_both_drivers};

use super::{LEN, PART, Rig, assert_patterns, pattern, pattern_of, refused};

impl Rig {
    fn increase_all(&self, parts: &[Stored<u32>], passes: usize) -> Result<()> {
        let mut scan = self.storage.scan_mut(parts, &self.stream).passes(passes);
        scan.try_for_each(|part| self.kernels.increase(&self.stream, &mut part?, 1))
    }

    /// The share of the parts that `pass` uploads.
    fn uploaded_share(&self, parts: usize, pass: impl FnOnce() -> Result<()>) -> Result<f64> {
        let before = self.storage.stats().uploaded_bytes;
        pass()?;
        Ok((self.storage.stats().uploaded_bytes - before) as f64 / (parts * PART) as f64)
    }
}

on_both_drivers!(a_scan_changes_data_four_times_the_budget);
fn a_scan_changes_data_four_times_the_budget(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 8)?;
    let parts = rig.parts(32)?;
    rig.increase_all(&parts, 3)?;
    assert_patterns(&parts, 3)?;
    rig.assert_within_budgets();
    Ok(())
}

on_both_drivers!(a_scan_works_under_any_budget_that_holds_one_part);
fn a_scan_works_under_any_budget_that_holds_one_part(gpu: &Gpu) -> Result<()> {
    for budget in [PART, PART * 3 / 2, 2 * PART, 3 * PART, 5 * PART] {
        let rig = Rig::with(gpu, |builder| builder.device_budget(budget))?;
        let uneven = |i| rig.storage.insert(&pattern_of(i, LEN - 111 * i as usize));
        let parts = (0..9).map(uneven).collect::<Result<Vec<_>>>()?;
        rig.increase_all(&parts, 2)?;
        assert_patterns(&parts, 2)?;
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(a_scan_changes_data_in_all_four_tiers);
fn a_scan_changes_data_in_all_four_tiers(gpu: &Gpu) -> Result<()> {
    for budgets in [[6, 4, 4], [6, 0, 8], [6, 8, 0], [2, 0, 1]] {
        let rig = Rig::tiered(gpu, budgets)?;
        let parts = rig.parts(20)?;
        rig.increase_all(&parts, 2)?;
        assert_patterns(&parts, 2)?;
        assert!(rig.storage.stats().disk.bytes_out > 0);
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(a_loop_over_one_and_a_half_budgets_uploads_at_most_40_percent);
fn a_loop_over_one_and_a_half_budgets_uploads_at_most_40_percent(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 64)?;
    let parts = rig.parts(96)?;
    let pass = || rig.storage.scan(&parts, &rig.stream).try_for_each(|part| part.map(drop));
    assert_eq!(rig.uploaded_share(96, pass)?, 1.0);
    for _ in 0..4 {
        let share = rig.uploaded_share(96, pass)?;
        assert!(share <= 0.4, "{share}");
    }
    let five_passes =
        || rig.storage.scan(&parts, &rig.stream).passes(5).try_for_each(|p| p.map(drop));
    assert!(rig.uploaded_share(96 * 5, five_passes)? <= 0.4);
    assert_eq!(rig.storage.stats().device.bytes_out, 0, "clean parts were written back");
    Ok(())
}

on_both_drivers!(the_same_loop_without_hints_uploads_at_most_45_percent);
fn the_same_loop_without_hints_uploads_at_most_45_percent(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 64)?;
    let parts = rig.parts(96)?;
    let pass = || parts.iter().try_for_each(|part| part.read(&rig.stream).map(drop));
    pass()?;
    for _ in 0..4 {
        let share = rig.uploaded_share(96, pass)?;
        assert!(share <= 0.45, "{share}");
    }
    Ok(())
}

on_both_drivers!(a_scan_that_fits_uploads_once);
fn a_scan_that_fits_uploads_once(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 12)?;
    let parts = rig.parts(12)?;
    rig.increase_all(&parts, 4)?;
    let device = rig.storage.stats().device;
    assert_eq!((device.misses, device.hits, device.evictions), (12, 36, 0));
    Ok(())
}

on_both_drivers!(a_new_list_takes_the_place_of_one_that_is_no_longer_scanned);
fn a_new_list_takes_the_place_of_one_that_is_no_longer_scanned(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 32)?;
    let (old, new) = (rig.parts(48)?, rig.parts(48)?);
    let pass = |parts| rig.storage.scan(parts, &rig.stream).try_for_each(|part| part.map(drop));
    [&old, &old, &new, &new, &new].into_iter().try_for_each(pass)?;
    let share = rig.uploaded_share(48, || pass(&new))?;
    assert!(share <= 0.45, "{share}");
    Ok(())
}

on_both_drivers!(a_loop_over_the_disk_keeps_what_fits_in_host_memory);
fn a_loop_over_the_disk_keeps_what_fits_in_host_memory(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [8, 8, 8])?;
    let parts = rig.parts(32)?;
    let pass = || rig.storage.scan(&parts, &rig.stream).try_for_each(|part| part.map(drop));
    (0..3).try_for_each(|_| pass())?;
    let before = rig.storage.stats().disk;
    pass()?;
    let after = rig.storage.stats().disk;
    assert!(after.bytes_out - before.bytes_out <= 16 * PART as u64, "{before:?} {after:?}");
    assert!(after.bytes_in <= 32 * PART as u64, "clean parts were written twice");
    Ok(())
}

on_both_drivers!(a_scan_runs_ahead_of_a_stalled_gpu_within_its_memory);
fn a_scan_runs_ahead_of_a_stalled_gpu_within_its_memory(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| builder.device_budget(8 * MIB))?;
    let parts: Vec<_> =
        (0..24).map(|_| rig.storage.zeros::<u32>(MIB / 4)).collect::<Result<_>>()?;
    rig.increase(&parts[0], 0)?;
    let stall = Stall::new(&rig.stream)?;
    for part in rig.storage.scan_mut(&parts, &rig.stream) {
        rig.kernels.increase(&rig.stream, &mut part?.slice_mut(..4)?, 1)?;
    }
    assert!(!rig.stream.is_idle()?, "the host waited for the GPU");
    let reserved = rig.pool.stats().reserved_bytes;
    assert!(reserved < 16 * MIB, "{reserved}");
    drop(stall);
    parts.iter().try_for_each(|part| part.read_host().map(|it| assert_eq!(it[3..5], [1, 0])))
}

on_both_drivers!(a_scan_fetches_ahead);
fn a_scan_fetches_ahead(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 8)?;
    let parts = rig.parts(32)?;
    for (i, part) in rig.storage.scan(&parts, &rig.stream).enumerate().take(31) {
        let _held = part?;
        assert_eq!(parts[i + 1].tier(), Some(Tier::Device), "at part {i}");
    }
    Ok(())
}

on_both_drivers!(scans_may_repeat_objects_and_overlap_each_other);
fn scans_may_repeat_objects_and_overlap_each_other(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 8)?;
    let parts = rig.parts(24)?;
    let windows = rig.storage.scan(parts.windows(3).flatten(), &rig.stream);
    for (step, part) in (0..).zip(windows) {
        assert!(rig.stream.download(&part?)? == pattern(step / 3 + step % 3));
    }
    assert_eq!(rig.storage.stats().device.misses, 24);

    thread::scope(|scope| {
        let halves = [&parts[..16], &parts[8..], &parts[..8], &parts[16..]];
        let threads = halves.map(|half| scope.spawn(|| rig.increase_all(half, 2)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    rig.assert_within_budgets();
    assert_patterns(&parts, 4)
}

on_both_drivers!(a_scan_goes_on_after_a_part_that_cannot_be_acquired);
fn a_scan_goes_on_after_a_part_that_cannot_be_acquired(gpu: &Gpu) -> Result<()> {
    let (rig, other) = (Rig::new(gpu, 2)?, Rig::new(gpu, 2)?);
    let mut parts = rig.parts(2)?;
    parts.insert(1, rig.storage.zeros(3 * LEN)?);
    parts.insert(1, other.parts(9)?.remove(8));
    let mut scan = rig.storage.scan(&parts, &rig.stream);
    assert_eq!(scan.len(), 4);
    scan.next().unwrap()?;
    refused(scan.next().unwrap(), ErrorKind::InvalidInput);
    refused(scan.next().unwrap(), ErrorKind::OutOfMemory);
    assert!(rig.stream.download(&scan.next().unwrap()?)? == pattern(1));
    assert!(scan.next().is_none());
    assert_eq!(rig.storage.scan(&parts[..0], &rig.stream).passes(3).count(), 0);
    assert_eq!(rig.storage.scan(&parts, &rig.stream).passes(0).count(), 0);
    Ok(())
}

#[test]
fn many_small_objects_move_in_batches() {
    custrata_testkit::simulate(custrata_sim::Simulator::builder(), |gpu| {
        let (rig, sim) = (Rig::new(gpu, 512)?, gpu.sim.as_ref().unwrap());
        let parts = rig.parts(1024)?;
        rig.increase_all(&parts, 1)?;
        let copies = sim.calls_to("cuMemcpyAsync") + sim.calls_to("cuMemcpyBatchAsync");
        assert!(copies < 150, "{copies} calls for 1,024 uploads and 512 write-backs");
        assert_patterns(&parts, 1)
    });
}
