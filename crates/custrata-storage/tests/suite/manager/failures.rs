//! A driver that fails at each call in turn, and a device that faults.

use custrata_driver::sys::CUresult;
use custrata_driver::{ErrorKind, LaunchConfig, Result};
use custrata_sim::Simulator;
use custrata_storage::{Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers, simulate};

use super::{LEN, PART, Rig, assert_patterns, pattern, refused};

/// Changes each part once, by every route. `values` follows the changes that were accepted.
fn workout(rig: &Rig, parts: &[Stored<u32>], values: &mut [Vec<u32>]) -> Vec<Result<()>> {
    let mut outcomes = Vec::new();
    for (guard, value) in rig.storage.scan_mut(parts, &rig.stream).zip(&mut *values) {
        let filled = guard.and_then(|mut guard| rig.stream.fill(&mut guard.slice_mut(..8)?, 77));
        outcomes.push(filled.map(|()| value[..8].fill(77)));
    }
    outcomes.push(parts[4].evict_to(Tier::Disk));
    outcomes.push(parts[3].write_host().map(|mut it| (it[9], values[3][9]) = (5, 5)));
    outcomes.push(
        rig.storage.acquire([parts[0].shared(), parts[4].shared()], &rig.stream).wait().map(drop),
    );
    outcomes
}

/// Packs a part, and decodes it on the device and for the host.
fn packing(rig: &Rig, parts: &[Stored<u32>], _: &mut [Vec<u32>]) -> Vec<Result<()>> {
    let upload = |_| parts[0].evict().and_then(|()| parts[0].read(&rig.stream).map(drop));
    (0..3).map(upload).chain([parts[0].read_host().map(drop)]).collect()
}

/// Runs `check` after each workout in which one driver call fails, for each call in turn.
fn for_each_failing_call(
    status: CUresult,
    check: impl Fn(&Rig, &[Stored<u32>], &[Vec<u32>]) -> Result<()>,
) {
    sweep(status, (workout, 5), &check);
    sweep(status, (packing, 1), &check);
}

type Workout = fn(&Rig, &[Stored<u32>], &mut [Vec<u32>]) -> Vec<Result<()>>;

fn sweep(
    status: CUresult,
    (workout, count): (Workout, u32),
    check: impl Fn(&Rig, &[Stored<u32>], &[Vec<u32>]) -> Result<()>,
) {
    let (mut has_failed, mut skip, mut errors) = (true, 0, 0);
    while has_failed {
        simulate(Simulator::builder().seed(skip), |gpu| {
            let rig = Rig::with(gpu, |it| {
                let it = it.device_budget(2 * PART).pinned_budget(2 * PART).host_budget(PART);
                if count == 1 { it.least_packed(PART) } else { it }
            })?;
            let sim = gpu.sim.as_ref().unwrap();
            let (parts, mut values) = (rig.parts(count)?, Vec::from_iter((0..count).map(pattern)));
            println!("call {skip}");
            sim.fail_call(skip, status);
            errors += workout(&rig, &parts, &mut values).iter().filter(|it| it.is_err()).count();
            has_failed = sim.cancel_failures() == 0;
            rig.assert_within_budgets();
            check(&rig, &parts, &values)?;
            drop(parts);
            super::eventually(|| {
                let stats = rig.storage.stats();
                stats.device.bytes + stats.pinned.bytes + stats.host.bytes + stats.disk.bytes == 0
            });
            Ok(())
        });
        skip += 1;
    }
    assert!(skip > 50 && errors > 0, "{errors} errors in {skip} calls");
}

fn nothing_is_lost(rig: &Rig, parts: &[Stored<u32>], values: &[Vec<u32>]) -> Result<()> {
    parts
        .iter()
        .zip(values)
        .try_for_each(|(part, value)| rig.download(part).map(|it| assert!(it == *value)))
}

#[test]
fn a_call_that_fails_loses_nothing() {
    for_each_failing_call(CUresult::CUDA_ERROR_UNKNOWN, nothing_is_lost);
}

#[test]
fn a_call_that_finds_no_memory_loses_nothing() {
    for_each_failing_call(CUresult::CUDA_ERROR_OUT_OF_MEMORY, nothing_is_lost);
}

#[test]
fn after_a_fault_no_wrong_bytes_come_back_and_the_lower_tiers_stay_readable() {
    for_each_failing_call(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, |rig, parts, values| {
        _ = rig.stream.synchronize();
        let safe =
            Vec::from_iter(parts.iter().map(|it| it.is_in(Tier::Host) || it.is_in(Tier::Disk)));
        for ((part, value), is_safe) in parts.iter().zip(values).zip(safe) {
            match part.read_host() {
                Ok(elements) => assert!(*elements == **value),
                Err(error) => {
                    assert!(!is_safe && error.kind() == ErrorKind::DeviceFault, "{error}")
                }
            }
        }
        Ok(())
    });
}

// The usual harness would go on to use the faulted context.
on_both_drivers!(
    data_on_the_host_and_the_disk_outlives_a_kernel_faulting,
    custrata_testkit::in_own_process(|| {
        let device = custrata_driver::Device::new(&custrata_driver::Driver::load().unwrap(), 0);
        let gpu = super::Gpu { context: device.unwrap().primary_context().unwrap(), sim: None };
        super::data_on_the_host_and_the_disk_outlives_a_kernel_faulting(&gpu).unwrap();
    })
);
fn data_on_the_host_and_the_disk_outlives_a_kernel_faulting(gpu: &Gpu) -> Result<()> {
    // Reading them back evicts others, and no copy on the faulted device may count as saved.
    let rig = Rig::tiered(gpu, [5, 1, 1])?;
    let (parts, lost) = (rig.parts(4)?, rig.storage.zeros(LEN)?);
    parts[2..].iter().try_for_each(|part| part.evict_to(Tier::Disk))?;
    parts[..2].iter().try_for_each(|part| rig.download(part).map(drop))?;
    rig.increase(&lost, 1)?;
    // SAFETY: the kernel touches no memory.
    unsafe {
        rig.stream.launch(&rig.kernels.module.function("trap")?, LaunchConfig::new(1, 1), ())
    }?;
    refused(rig.stream.synchronize(), ErrorKind::DeviceFault);

    refused(lost.read_host(), ErrorKind::DeviceFault);
    parts.iter().rev().try_for_each(|part| part.read_host().map(drop))?;
    assert_patterns(&parts, 0)?;
    parts[0].write_host()?[0] = 9;
    parts[0].persist("rescued")?;
    assert_eq!(rig.storage.open::<u32>("rescued")?.unwrap().read_host()?[0], 9);
    Ok(())
}
