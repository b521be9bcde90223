mod driver;

use std::collections::BTreeSet;
use std::{env, fs};

use custrata_info::{Architecture, ComputeCapability, Error, KernelUsage, Limiter};

fn hopper() -> Architecture {
    Architecture::of(ComputeCapability::new(9, 0)).unwrap()
}

/// Stands for the `-` of a resource that sets no bound.
const UNBOUNDED: u32 = u32::MAX;

fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [u32; N]> {
    let number = |cell: &str| if cell == "-" { UNBOUNDED } else { cell.parse().unwrap() };
    let row = move |line: &str| line.split('\t').map(number).collect::<Vec<_>>().try_into();
    table.lines().skip(1).map(move |line| row(line).unwrap())
}

#[test]
fn it_agrees_with_figures_recorded_on_an_h100() {
    let recorded: Vec<_> = rows(include_str!("h100.tsv")).collect();
    assert_eq!(recorded.len(), 66);
    for row @ [registers, threads, shared, blocks] in recorded {
        let kernel = KernelUsage::new().registers(registers).shared_bytes(shared as usize);
        assert_eq!(hopper().occupancy(kernel, threads).unwrap().blocks_per_sm, blocks, "{row:?}");
    }
}

/// `CUSTRATA_ORACLE_TABLE` names a larger table from `oracle.cpp` to check instead.
#[test]
fn it_agrees_with_the_toolkits_calculator() {
    let larger = env::var_os("CUSTRATA_ORACLE_TABLE").map(|path| fs::read_to_string(path).unwrap());
    let mut covered = BTreeSet::new();
    for row in rows::<14>(larger.as_deref().unwrap_or(include_str!("oracle.tsv"))) {
        let [major, minor, registers, threads, shared, per_thread, most_threads, ..] = row;
        let [.., blocks, by_warps, by_blocks, by_registers, by_shared, limiters, best] = row;
        let architecture = Architecture::of(ComputeCapability::new(major, minor)).unwrap();
        let kernel = KernelUsage::new()
            .registers(registers)
            .shared_bytes(shared as usize)
            .shared_bytes_per_thread(per_thread as usize);

        let found = architecture.occupancy(kernel, threads).unwrap();
        let ours = [
            found.blocks_per_sm,
            found.bounds.warps,
            found.bounds.blocks,
            found.bounds.registers.unwrap_or(UNBOUNDED),
            found.bounds.shared_memory.unwrap_or(UNBOUNDED),
            architecture.best_block_size_up_to(kernel, most_threads).map_or(0, |it| it.threads),
        ];
        assert_eq!(ours, [blocks, by_warps, by_blocks, by_registers, by_shared, best], "{row:?}");
        let bits = [Limiter::Warps, Limiter::Registers, Limiter::SharedMemory, Limiter::Blocks];
        let bit = bits.iter().position(|&limiter| limiter == found.limiter).unwrap();
        assert_ne!(limiters & 1 << bit, 0, "{row:?}");
        covered.insert(architecture.compute_capability());
    }
    assert!(covered.into_iter().eq(Architecture::all().map(|it| it.compute_capability())));
}

#[test]
fn of_equal_bounds_the_one_that_no_tuning_lifts_is_named() {
    let limiter = |registers, threads| {
        hopper().occupancy(KernelUsage::new().registers(registers), threads).unwrap().limiter
    };
    assert_eq!([limiter(32, 256), limiter(33, 256)], [Limiter::Warps, Limiter::Registers]);
    assert_eq!([limiter(64, 32), limiter(65, 32)], [Limiter::Blocks, Limiter::Registers]);
}

#[test]
fn a_partly_filled_warp_counts_whole() {
    let found = hopper().occupancy(KernelUsage::new().shared_bytes(77_000), 33).unwrap();
    assert_eq!((found.blocks_per_sm, found.warps_per_sm, found.fraction), (2, 4, 0.0625));
    assert_eq!(serde_json::to_value(found).unwrap()["limiter"], "shared_memory");
}

#[test]
fn the_largest_inputs_fit_nowhere_and_do_not_overflow() {
    let none = KernelUsage::new();
    let cases = [
        (none, u32::MAX, Limiter::Warps),
        (none.registers(u32::MAX), 1, Limiter::Registers),
        (none.shared_bytes(usize::MAX), 1, Limiter::SharedMemory),
        (none.shared_bytes_per_thread(usize::MAX), 2, Limiter::SharedMemory),
    ];
    for (kernel, threads, limiter) in cases {
        let found = hopper().occupancy(kernel, threads).unwrap();
        assert_eq!((found.blocks_per_sm, found.fraction, found.limiter), (0, 0.0, limiter));
        assert_eq!(hopper().best_block_size(kernel).is_some(), kernel == none);
    }
}

#[test]
fn empty_blocks_and_unknown_architectures_are_refused() {
    assert!(matches!(hopper().occupancy(KernelUsage::new(), 0), Err(Error::EmptyBlock)));
    assert_eq!(hopper().best_block_size_up_to(KernelUsage::new(), 0), None);
    for (major, minor) in [(6, 1), (9, 1), (13, 0)] {
        let error = Architecture::of(ComputeCapability::new(major, minor)).unwrap_err();
        assert!(error.to_string().contains("7.0, 7.2, 7.5"), "{error}");
    }
}
