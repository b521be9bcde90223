//! The kernels of `programs.cu` give the right values, and no violation.

use custrata_driver::{LaunchConfig, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, in_own_environment, on_both_drivers, simulate};

use crate::run;

const PTX: &str = include_str!("programs.ptx");

/// Runs a thread for each of the numbers below 120, in blocks that end with part of a warp.
fn check_each(gpu: &Gpu, name: &str, expected: impl Fn(u32) -> u32) -> Result<()> {
    let words = run(gpu, (PTX, name), LaunchConfig::new(3, 40), &Vec::from_iter(0..120))?;
    assert_eq!(words, Vec::from_iter((0..120).map(expected)), "{name}");
    Ok(())
}

fn fibonacci(n: u32) -> u32 {
    (0..n).fold((0, 1), |(a, b), _| (b, a + b)).0
}

on_both_drivers!(calls_recurse_pass_structs_and_go_through_tables);
fn calls_recurse_pass_structs_and_go_through_tables(gpu: &Gpu) -> Result<()> {
    check_each(gpu, "recursion", |n| fibonacci(n % 12))?;
    check_each(gpu, "structs_and_spaces", |n| 1103 + n + (10 * (n % 5) + 7) + (2 * n + 1))?;
    check_each(gpu, "tables", |n| {
        [2 * (n % 10), (n % 10).pow(2), fibonacci(n % 10)][n as usize % 3]
            + [4, 7, 8, 5][n as usize % 4]
    })
}

on_both_drivers!(divergent_lanes_meet_at_different_instructions);
fn divergent_lanes_meet_at_different_instructions(gpu: &Gpu) -> Result<()> {
    let next = |&n: &u32| (n != 1).then(|| if n % 2 == 1 { 3 * n + 1 } else { n / 2 });
    let steps: Vec<_> =
        (1..=32).map(|n| std::iter::successors(Some(n), next).count() as u32 - 1).collect();
    let odd: u32 = steps.iter().filter(|&steps| steps % 2 == 1).sum();
    let expected = (0..32)
        .map(|lane| steps[lane ^ 1] + steps[lane ^ 1] % 2 * odd + (1 - steps[lane] % 2) * 10_000);
    let words = run(gpu, (PTX, "divergence"), LaunchConfig::new(1, 32), &Vec::from_iter(0..32))?;
    assert_eq!(words, Vec::from_iter(expected));
    Ok(())
}

on_both_drivers!(locks_flags_and_barriers_order_their_threads);
fn locks_flags_and_barriers_order_their_threads(gpu: &Gpu) -> Result<()> {
    assert_eq!(run(gpu, (PTX, "spin_lock"), LaunchConfig::new(5, 64), &[0, 0])?, [0, 319 * 160]);
    let chained = run(gpu, (PTX, "chain"), LaunchConfig::new(50, 64), &[0; 100])?;
    assert_eq!(chained[..50], Vec::from_iter(1..=50));
    let fed = run(gpu, (PTX, "pipeline"), LaunchConfig::new(1, 64), &[0; 32])?;
    assert_eq!(fed, Vec::from_iter((0..32).map(|lane| 3 * (32 - lane))));
    Ok(())
}

on_both_drivers!(a_cooperative_grid_synchronises);
fn a_cooperative_grid_synchronises(gpu: &Gpu) -> Result<()> {
    let shape = LaunchConfig::new(20, 96).cooperative();
    let words = run(gpu, (PTX, "reverse_grid"), shape, &Vec::from_iter(0..1920))?;
    assert_eq!(words, Vec::from_iter((0..1920).rev()));
    Ok(())
}

on_both_drivers!(early_returns_equal_stores_and_swap_loops_are_not_mistakes);
fn early_returns_equal_stores_and_swap_loops_are_not_mistakes(gpu: &Gpu) -> Result<()> {
    assert_eq!(run(gpu, (PTX, "idioms"), LaunchConfig::new(2, 64), &[0])?, [2 * 48 * (47 + 64)]);
    Ok(())
}

#[test]
fn printf_formats_as_c_does() {
    let print = |gpu: &Gpu| run(gpu, (PTX, "print"), LaunchConfig::new(1, 2), &[42]).map(drop);
    let output = in_own_environment(&[], || simulate(Simulator::builder(), print));
    let line = "[-7|   42|ff  |0X00FF|-1099511627776|z|te|+2.500|1.234500e+03|0.0001|1e+10|%]\n";
    assert!(
        custrata_testkit::child_role().is_some() || output.contains(&line.repeat(2)),
        "{output}"
    );
}
