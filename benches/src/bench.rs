//! Timing through criterion, and the table of targets.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use custrata::sim::Simulator;
use custrata::{Context, Device, Driver, Error, ErrorKind, Result};

const SAMPLES: usize = 10;
const CLOSE_ROUNDS: usize = 400;
/// On the simulator, sizes shrink by this.
const SIMULATED_SCALE: usize = 256;

pub type Suite = fn(&mut Bench) -> Result<()>;

/// The target for a ratio.
#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// Only reported.
    None,
}

pub struct Bench {
    pub context: Context,
    /// The simulator, with `--sim`.
    pub sim: Option<Simulator>,
    criterion: Criterion,
    suite: &'static str,
    rows: Vec<String>,
}

/// The time that `rounds` calls of `work` take.
pub fn timed(rounds: u64, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    (0..rounds).try_for_each(|_| work())?;
    Ok(start.elapsed())
}

/// The median, in seconds.
pub fn median(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64()
}

impl Bench {
    pub fn new(simulated: bool) -> Result<Self> {
        let sim = simulated.then(|| Simulator::builder().allow_unwritten_reads().build());
        let driver = sim.as_ref().map_or_else(Driver::load, |sim| Ok(sim.driver()))?;
        let criterion = Criterion::default()
            .sample_size(SAMPLES)
            .nresamples(1001)
            .warm_up_time(Duration::from_millis(30))
            .measurement_time(Duration::from_millis(200));
        let context = Device::new(&driver, 0)?.primary_context()?;
        Ok(Self { context, sim, criterion, suite: "", rows: Vec::new() })
    }

    pub fn run(&mut self, name: &'static str, suite: Suite) -> Result<()> {
        self.suite = name;
        let start = Instant::now();
        let outcome = suite(self);
        self.context.device().wait_for_cleanup();
        println!("{name} took {:.1?}", start.elapsed());
        outcome
    }

    /// A size for the GPU, or a small one for the simulator.
    pub fn scaled(&self, size: usize) -> usize {
        if self.sim.is_some() { size.div_ceil(SIMULATED_SCALE) } else { size }
    }

    /// Median seconds a round. `case` runs the number of rounds that it is given, and returns the
    /// time that counts. It runs at least 11 times.
    pub fn time(
        &mut self,
        name: &str,
        mut case: impl FnMut(u64) -> Result<Duration>,
    ) -> Result<f64> {
        self.race(name, [&mut case]).map(|[seconds]| seconds)
    }

    /// As [`Bench::time`] for several cases, which take turns so that drift hits them alike.
    /// Criterion reports the first.
    pub fn race<const N: usize>(
        &mut self,
        name: &str,
        mut cases: [&mut dyn FnMut(u64) -> Result<Duration>; N],
    ) -> Result<[f64; N]> {
        let (mut samples, mut failure) = (Vec::new(), Ok(()));
        let mut sample = |rounds: u64| {
            let times = cases.each_mut().map(|case| {
                let time = failure.clone().and_then(|()| case(rounds));
                time.map_err(|error| failure = Err(error)).unwrap_or(Duration::from_secs(1))
            });
            samples.push(times.map(|time| time.as_secs_f64() / rounds as f64));
            times[0]
        };
        if self.sim.is_some() {
            sample(1);
        } else {
            let mut group = self.criterion.benchmark_group(self.suite);
            group.sampling_mode(SamplingMode::Flat);
            group.bench_function(name, |bencher| bencher.iter_custom(&mut sample));
        }
        failure?;
        let mut measured = samples.split_off(samples.len().saturating_sub(SAMPLES));
        Ok(std::array::from_fn(|case| {
            measured.sort_by(|a, b| a[case].total_cmp(&b[case]));
            measured[measured.len() / 2][case]
        }))
    }

    /// As [`Bench::race`], for cases of about a millisecond that differ by a few percent. The
    /// figures are the medians of single rounds, in an order that rotates.
    pub fn close_race<const N: usize>(
        &mut self,
        name: &str,
        cases: [&mut dyn FnMut(u64) -> Result<Duration>; N],
    ) -> Result<[f64; N]> {
        self.time(name, &mut *cases[0])?;
        let mut times = [const { Vec::new() }; N];
        for turn in 0..self.scaled(CLOSE_ROUNDS) * N {
            let case = (turn + turn / N) % N;
            times[case].push(cases[case](1)?);
        }
        Ok(times.map(median))
    }

    /// Adds a row to the table: our figure, the baseline's, and the ratio that has the goal.
    pub fn report(&mut self, work: &str, ours: &str, baseline: &str, ratio: f64, goal: Goal) {
        let verdict = |met| if met { "met" } else { "MISSED" };
        let goal = match goal {
            Goal::AtLeast(least) => format!("at least {least}: {}", verdict(ratio >= least)),
            Goal::AtMost(most) => format!("at most {most}: {}", verdict(ratio <= most)),
            Goal::None => String::new(),
        };
        let ratio = if ratio.is_nan() { String::new() } else { format!("{ratio:.3}") };
        self.rows.push(format!("| {work} | {ours} | {baseline} | {ratio} | {goal} |"));
    }

    pub fn print_table(&self) {
        if self.sim.is_some() {
            return println!("{} cases ran on the simulator, which has no timing", self.rows.len());
        }
        println!(
            "\n| Work | custrata | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |"
        );
        self.rows.iter().for_each(|row| println!("{row}"));
    }
}

/// The memory that the process holds.
pub fn resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib =
        |line: &str| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<usize>().ok();
    let kib = status.lines().find_map(kib);
    kib.map(|kib| kib << 10)
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the system gives no VmRSS"))
}

/// Seconds as nanoseconds, for the table.
pub fn nanoseconds(seconds: f64) -> String {
    format!("{:.0} ns", seconds * 1e9)
}

/// A rate, for the table.
pub fn gb_s(bytes: usize, seconds: f64) -> String {
    format!("{:.1} GB/s", bytes as f64 / seconds / 1e9)
}
