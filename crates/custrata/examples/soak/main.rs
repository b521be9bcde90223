//! A soak test: many threads work on four times more data than the memory tiers may hold.
//!
//! It runs until the process's memory has stopped growing, or until its time limit.
//! It fails on a wrong byte, an error, a broken budget, or memory or descriptors that keep growing.
//!
//! `cargo run --release --example soak -- --help`

mod gauges;
mod pattern;
mod report;
mod workload;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, hint, mem, panic, thread};

use clap::{Parser, ValueEnum, value_parser};
use custrata::sim::{Backend, DriverChoice};
use custrata::{Error, ErrorKind, GIB, KIB, MIB, Result, Runtime, format_size, parse_size};

use crate::gauges::{Gauges, WINDOW};
use crate::pattern::Kernels;
use crate::workload::{Worker, Workload};

/// The time limit is divided into this many rounds. The gauges are read after each round.
const MAX_ROUNDS: u32 = 3 * WINDOW as u32;

/// Reads, writes, scans, inserts and drops stored objects in all four tiers, checks every byte
/// at each use, and watches for leaks. The exit code is 1 if it finds anything.
#[derive(Parser)]
#[command(name = "soak")]
struct Options {
    /// The time limit, apart from storing the data and checking it at the end. The run ends sooner
    /// once memory has been flat for a third of this time
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Threads, each with two streams
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// The budget of each memory tier; the data is 12 times this [default: 256MiB; 4MiB on the
    /// simulator]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    budget: Option<usize>,
    /// Where to make the disk tier's folder [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// Chooses the sizes and each thread's steps
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Inject these faults after every round, to see the soak catch them
    #[arg(long, value_name = "FAULT,...", value_delimiter = ',')]
    provoke: Vec<Fault>,
    /// `cuda`, `sim`, or `auto`, which is the simulator only when there is no GPU
    #[arg(long, default_value = "auto")]
    driver: DriverChoice,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    WrongWord,
    HostLeak,
    DeviceLeak,
    PoolLeak,
    DescriptorLeak,
}

impl Fault {
    fn inject(self, workload: &Workload, bytes: usize) -> Result<()> {
        match self {
            Self::WrongWord => workload.corrupt()?,
            Self::HostLeak => mem::forget(hint::black_box(vec![1_u8; bytes])),
            // A stream that is not the runtime's allocates from the driver, past the pool.
            Self::DeviceLeak => {
                mem::forget(workload.gpu.context().new_stream()?.alloc::<u8>(bytes)?)
            }
            Self::PoolLeak => mem::forget(workload.gpu.stream().zeros::<u8>(bytes)?),
            Self::DescriptorLeak => mem::forget(File::open(env::current_exe()?)?),
        }
        Ok(())
    }
}

/// Runs `job` for each worker and its number, each on a thread.
fn in_parallel(
    workers: &mut [Worker],
    job: impl Fn(&mut Worker, usize) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let job = &job;
        let start = |(worker, number)| {
            let worker: &mut Worker = worker;
            scope.spawn(move || job(worker, number).and_then(|()| worker.collect()))
        };
        let threads: Vec<_> = workers.iter_mut().zip(0..).map(start).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)))
    })
}

fn soak(options: &Options, workload: &Workload, gauges: &mut Gauges) -> Result<()> {
    let (mut seeds, threads) = (fastrand::Rng::with_seed(options.seed), options.threads.into());
    let workers = (0..threads).map(|_| Worker::new(workload, seeds.u64(..)));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    let share = |number| (number..workload.objects()).step_by(threads);
    in_parallel(&mut workers, |worker, n| share(n).try_for_each(|slot| worker.replace(slot)))?;
    let leak = gauges.all.iter().map(|gauge| gauge.limit as usize / 4).max().unwrap_or(0);
    let start = Instant::now();
    for round in 1..=MAX_ROUNDS {
        let end = start + Duration::from_secs(options.seconds.into()) * round / MAX_ROUNDS;
        in_parallel(&mut workers, |worker, _| {
            loop {
                worker.step()?;
                if Instant::now() >= end {
                    return Ok(());
                }
            }
        })?;
        gauges.sample(&workload.gpu, start.elapsed().as_secs_f64())?;
        if gauges.are_flat() {
            break;
        }
        options.provoke.iter().try_for_each(|fault| fault.inject(workload, leak))?;
    }
    in_parallel(&mut workers, |worker, n| share(n).try_for_each(|slot| worker.check(slot)))
}

/// What is wrong, if anything.
fn findings(backend: &Backend, workload: &Workload, gauges: &Gauges) -> Vec<String> {
    let (stats, wrong) = (workload.gpu.storage().stats(), workload.wrong_words.load(Relaxed));
    let mut found = Vec::from_iter((wrong > 0).then(|| format!("{wrong} words were wrong")));
    let leaking = gauges.all.iter().filter(|gauge| gauge.is_leaking());
    found.extend(leaking.map(|it| format!("{} grew", it.name)));
    for (tier, stats) in report::TIERS.map(|tier| (tier, stats.tier(tier))) {
        if stats.peak_bytes > stats.budget {
            found.push(format!("the {tier} tier went over its budget"));
        }
        if stats.bytes_in.min(stats.bytes_out) == 0 {
            found.push(format!("nothing passed through the {tier} tier; run for longer"));
        }
    }
    let violations = backend.simulator().map(|sim| sim.take_violations()).unwrap_or_default();
    found.extend(violations.iter().map(ToString::to_string));
    found
}

fn run(options: &Options) -> Result<()> {
    let backend = options.driver.open()?;
    let is_real = backend.simulator().is_none();
    let budget = options.budget.unwrap_or(if is_real { 256 * MIB } else { 4 * MIB });
    // An object takes at most one share of a budget, so that the threads' guards and transfers
    // never hold all of a tier.
    let shares = 4 * usize::from(options.threads);
    if !(shares * KIB..=1024 * GIB).contains(&budget) {
        let message = format!("--budget must be from {} to 1 TiB", format_size(shares * KIB));
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let folder = tempfile::tempdir_in(options.spill_dir.clone().unwrap_or_else(env::temp_dir))?;
    let builder = Runtime::builder().driver(backend.driver()).cache_dir(folder.path());
    let gpu = builder.device_budget(budget).pinned_budget(budget).host_budget(budget).build()?;
    let kernels = Kernels::load(gpu.context())?;
    let mut gauges = Gauges::new(!is_real, budget);
    let workload = Workload::new(gpu, kernels, 4 * 3 * budget, budget / shares, options.seed);

    soak(options, &workload, &mut gauges)?;
    let report = if options.json { report::json } else { report::table };
    writeln!(io::stdout(), "{}", report(&backend, &workload, &gauges))?;
    match findings(&backend, &workload, &gauges).as_slice() {
        [] => workload.gpu.shutdown(),
        found => Err(Error::new(ErrorKind::Other, found.join("; "))),
    }
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(
        |error| {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
