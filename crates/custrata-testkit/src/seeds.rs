//! Tests that run a random program for each of several seeds.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, panic, process, thread};

use custrata_driver::Result;
use custrata_sim::Simulator;

use crate::{Gpu, simulate, test_name};

const VARIABLE: &str = "CUSTRATA_TEST_SEEDS";
/// A seed that takes longer than this has hung.
const TIMEOUT: Duration = Duration::from_secs(240);

fn parse(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once("..").unwrap_or(("0", text));
    Some(start.trim().parse().ok()?..end.trim().parse().ok()?).filter(|seeds| !seeds.is_empty())
}

/// Runs `body` for the first `usual` seeds, or for those that `CUSTRATA_TEST_SEEDS` names: a count
/// such as `5000`, or a range such as `17..18`. If one fails or hangs, it says how to run it again.
pub fn for_each_seed(usual: u64, body: impl Fn(u64)) {
    let asked = |text: String| parse(&text).expect("a count or a range of seeds, like 17..18");
    let name = test_name();
    let again = |seed| {
        let test = format!("cargo test {name} -- --exact --include-ignored");
        format!("run it again with {VARIABLE}={seed}..{} {test}", seed + 1)
    };
    for seed in env::var(VARIABLE).map_or(0..usual, asked) {
        let (running, ended) = mpsc::channel::<()>();
        let outcome = thread::scope(|scope| {
            scope.spawn(move || {
                if ended.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                    // `eprintln!` would be captured, and lost.
                    _ = writeln!(io::stderr(), "seed {seed} hangs; {}", again(seed));
                    process::abort();
                }
            });
            let _running = running;
            panic::catch_unwind(panic::AssertUnwindSafe(|| body(seed)))
        });
        assert!(outcome.is_ok(), "seed {seed} failed; {}", again(seed));
    }
}

/// As [`for_each_seed`], each on a simulator whose order of work has the same seed.
pub fn simulate_each_seed(usual: u64, body: impl Fn(&Gpu, u64) -> Result<()>) {
    for_each_seed(usual, |seed| simulate(Simulator::builder().seed(seed), |gpu| body(gpu, seed)));
}

/// As [`on_both_drivers!`](crate::on_both_drivers), for `fn NAME(gpu: &Gpu, seed: u64)` and the
/// usual number of seeds. The real one runs in a process of its own.
#[macro_export]
macro_rules! seeded_on_both_drivers {
    ($name:ident, $usual:expr) => {
        mod $name {
            #[test]
            fn simulated() {
                $crate::seeds::simulate_each_seed($usual, super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                let run = |seed| $crate::run_real(|gpu| super::$name(gpu, seed));
                $crate::in_own_process(|| $crate::seeds::for_each_seed($usual, run));
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_are_a_count_or_a_range() {
        let asked = ["3", " 17..18 ", "0", "5..5", "many"].map(parse);
        assert_eq!(asked, [Some(0..3), Some(17..18), None, None, None]);
    }

    #[test]
    #[should_panic(expected = "seed 2 failed; run it again with CUSTRATA_TEST_SEEDS=2..3 cargo")]
    fn a_failure_names_its_seed() {
        for_each_seed(5, |seed| assert!(seed < 2));
    }
}
