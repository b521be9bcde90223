//! The host budgets bound the process's resident memory, whatever the objects' sizes.

use std::cell::Cell;
use std::fs;
use std::ops::Range;

use custrata_driver::Result;
use custrata_pool::{DevicePool, HostPool, PinnedPool};
use custrata_sim::Simulator;
use custrata_storage::{Storage, Stored};
use custrata_testkit::{KIB, MIB, in_own_process, simulate};
use fastrand::Rng;
use tempfile::TempDir;

const BUDGET: usize = 256 * MIB;
/// Far less than the documented overhead, as no staging buffer is used here.
const OVERHEAD: usize = 48 * MIB;

/// Stores of this many bytes in all, with sizes spread evenly over the octaves of a range.
type Phase = (usize, Range<usize>);

const MIXED: &[Phase] = &[(6 * BUDGET, 64..32 * MIB)];
const LARGE_DRIFT: &[Phase] = &[
    (2 * BUDGET, 32 * MIB..96 * MIB),
    (2 * BUDGET, MIB..3 * MIB),
    (2 * BUDGET, 4 * MIB..12 * MIB),
    (2 * BUDGET, 32 * MIB..96 * MIB),
];
/// Random frees leave a few small objects in every segment that they share.
const SMALL_THEN_LARGE: &[Phase] = &[(BUDGET, 32 * KIB..256 * KIB), (BUDGET, 2 * MIB..16 * MIB)];

fn status(key: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() * KIB
}

/// Replaces random objects, so that they never exceed `BUDGET` together. No store may fail.
fn churn(storage: &Storage, phases: &[Phase]) -> Result<()> {
    let (mut random, mut used) = (Rng::with_seed(0), 0);
    let mut kept: Vec<(Stored<u8>, u8)> = Vec::new();
    for (total, sizes) in phases {
        let mut stored = 0;
        while stored < *total {
            let ratio = sizes.end as f64 / sizes.start as f64;
            let size = (sizes.start as f64 * ratio.powf(random.f64())) as usize;
            while used + size > BUDGET {
                used -= kept.swap_remove(random.usize(..kept.len())).0.len();
            }
            let mark = random.u8(..);
            let fill = |bytes: &mut [u8]| {
                bytes.fill(mark);
                Ok(())
            };
            kept.push((storage.insert_with(size, fill)?, mark));
            (used, stored) = (used + size, stored + size);
        }
    }
    for (object, mark) in &kept {
        assert!(object.read_host()?.iter().step_by(KIB).all(|byte| byte == mark));
    }
    Ok(())
}

struct Tiers {
    pinned: usize,
    host: usize,
    has_disk: bool,
}

const PINNED: Tiers = Tiers { pinned: BUDGET, host: 0, has_disk: false };
const PAGEABLE: Tiers = Tiers { pinned: 0, host: BUDGET, has_disk: false };

/// The peak growth of the process, and the peak size of the pinned pool.
fn peaks(tiers: &Tiers, phases: &[Phase]) -> (usize, usize) {
    let peaks = Cell::new((0, 0));
    simulate(Simulator::builder(), |gpu| {
        let (pinned, host) = (PinnedPool::new(&gpu.context)?, HostPool::new());
        let builder = Storage::builder(&DevicePool::new(&gpu.context)?, &pinned).host_pool(&host);
        let builder = builder.pinned_budget(tiers.pinned).host_budget(tiers.host);
        let folder = TempDir::new()?;
        let builder = if tiers.has_disk { builder.cache_dir(folder.path()) } else { builder };
        let (storage, before) = (builder.build()?, status("VmRSS:"));
        churn(&storage, phases)?;
        peaks.set((status("VmHWM:") - before, pinned.stats().peak_reserved_bytes));
        Ok(())
    });
    peaks.get()
}

fn assert_bounded(tiers: Tiers, phases: &[Phase]) {
    in_own_process(|| {
        let ((grown, pinned), budgets) = (peaks(&tiers, phases), tiers.pinned + tiers.host);
        let ratio = grown as f64 / budgets as f64;
        assert!(grown <= budgets / 100 * 115 + OVERHEAD, "grew by {ratio:.2} of the budgets");
        assert!(pinned <= tiers.pinned / 100 * 115 + OVERHEAD, "pinned {pinned} bytes");
    });
}

#[test]
fn mixed_sizes_in_pinned_memory() {
    assert_bounded(PINNED, MIXED);
}

#[test]
fn mixed_sizes_in_pageable_memory() {
    assert_bounded(PAGEABLE, MIXED);
}

#[test]
fn drifting_sizes_in_pinned_memory() {
    assert_bounded(PINNED, LARGE_DRIFT);
}

#[test]
fn drifting_sizes_in_pageable_memory() {
    assert_bounded(PAGEABLE, &[SMALL_THEN_LARGE, LARGE_DRIFT].concat());
}

#[test]
fn scattered_pinned_objects_above_a_disk() {
    assert_bounded(Tiers { has_disk: true, ..PINNED }, SMALL_THEN_LARGE);
}

#[test]
fn scattered_pinned_objects_above_pageable_memory() {
    assert_bounded(Tiers { host: BUDGET, ..PINNED }, SMALL_THEN_LARGE);
}

#[test]
fn scattered_pinned_objects_with_nowhere_to_go_are_compacted() {
    assert_bounded(PINNED, SMALL_THEN_LARGE);
}

#[test]
fn scattered_objects_are_compacted_while_both_tiers_are_nearly_full() {
    let tiers = Tiers { pinned: BUDGET / 4 * 3, host: BUDGET / 8 * 3, has_disk: false };
    assert_bounded(tiers, SMALL_THEN_LARGE);
}
