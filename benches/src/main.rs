//! `cargo bench -p custrata-benches -- [--sim] [SUITE]...`
//!
//! Criterion times each case, and a table at the end sets the ratios against their targets.
//! `--sim` only checks that the benchmarks run: it shrinks them, and prints no figures.

mod bench;
mod peers;
mod samples;
mod suites;

use std::env;
use std::process::ExitCode;

use crate::bench::Bench;

fn main() -> ExitCode {
    let (flags, chosen): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|word| word.starts_with('-'));
    let names = suites::ALL.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("error: there is no suite {unknown:?}; choose from {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let mut bench = match Bench::new(flags.iter().any(|flag| flag == "--sim")) {
        Ok(bench) => bench,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    let mut code = ExitCode::SUCCESS;
    for (name, suite) in suites::ALL {
        if (chosen.is_empty() || chosen.iter().any(|wanted| wanted == name))
            && let Err(error) = bench.run(name, *suite)
        {
            eprintln!("error in {name}: {error}");
            code = ExitCode::FAILURE;
        }
    }
    bench.print_table();
    code
}
