//! `custrata bench`.

mod pattern;
mod source;
mod visit;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::value_parser;
use custrata::plumbing::disk_total_and_free;
use custrata::sim::Backend;
use custrata::{Device, Error, ErrorKind, MemoryLimit, Result, Runtime, format_size, parse_size};
use indicatif::{ProgressBar, ProgressFinish, ProgressIterator};
use serde::Serialize;

use self::pattern::Pattern;
use self::source::Source;
use self::visit::Visitor;
use self::workload::{Part, Pass, into_sets};
use crate::options::{self, DriverOption, Format};
use crate::output::table;

const MAX_PARTS: usize = 1 << 24;

/// Measures a part of the library on this machine.
#[derive(clap::Subcommand)]
pub enum Command {
    Storage(StorageBenchmark),
}

/// Runs kernels over stored data under the given budgets, and then checks every byte.
#[derive(clap::Args)]
pub struct StorageBenchmark {
    /// How much data, like 512MiB or 8GB [default: all of the file, with --from]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, required_unless_present = "from")]
    data: Option<usize>,
    /// Fill the parts from a .safetensors or .npy file, repeated as needed [default: random bytes]
    #[arg(long, value_name = "FILE", value_parser = options::path())]
    from: Option<PathBuf>,
    /// The size of each object
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    part: usize,
    /// GPU memory for the data, like 8GB or 80%
    #[arg(long, value_name = "SIZE")]
    device_budget: MemoryLimit,
    /// Pinned memory for the data [default: 40% of the free memory]
    #[arg(long, value_name = "SIZE")]
    pinned_budget: Option<MemoryLimit>,
    /// Pageable memory for the data [default: 30% of the free memory]
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<MemoryLimit>,
    /// A folder for what does not fit in memory
    #[arg(long, value_name = "DIR", value_parser = options::path())]
    spill_dir: Option<PathBuf>,
    /// The order of the accesses
    #[arg(long, default_value = "loop")]
    pattern: Pattern,
    /// Acquire the parts of N accesses together, and run one kernel on them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    set: u32,
    /// A pass has as many accesses as there are parts
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1_000_000))]
    passes: u32,
    /// Change each part that is accessed
    #[arg(long)]
    write: bool,
    /// Acquire parts one by one, instead of telling the storage each pass in advance
    #[arg(long)]
    no_hints: bool,
    /// Threads that share each pass, with a stream each
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    threads: u16,
    /// Chooses the data and the random accesses
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    driver: DriverOption,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    driver: &'static str,
    parts: usize,
    /// The time of the passes alone. The rate and the hit rate also leave out filling and checking.
    seconds: f64,
    gb_s: f64,
    hit_rate: f64,
    /// Logical bytes over stored bytes, in the tiers below the device at the end of the run.
    compression_ratio: f64,
    mismatches: u64,
    peak_bytes: Peaks,
    uploaded_bytes: Vec<u64>,
}

#[derive(Serialize)]
struct Peaks {
    device: usize,
    pinned: usize,
    host: usize,
    disk: usize,
}

fn invalid_input<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidInput, message))
}

fn progress(steps: usize) -> ProgressBar {
    ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear)
}

impl Command {
    pub fn run(self) -> Result<()> {
        let Self::Storage(command) = self;
        let backend = command.driver.open()?;
        let budget = command.device_budget.on_device(&Device::new(backend.driver(), 0)?)?;
        let gpu = command.runtime(&backend, budget)?;
        let source = command.from.as_deref().map(|path| Source::open(&gpu, path)).transpose()?;
        let data = command.data.or(source.as_ref().map(Source::bytes)).unwrap_or(0);
        command.check_parts(data, budget)?;
        command.check_capacity(&backend, &gpu, data)?;
        let report = command.measure(&backend, &gpu, data, source)?;
        gpu.shutdown()?;
        command.format.print(&report, |report| table(report.rows()))?;
        match report.mismatches {
            0 => Ok(()),
            wrong => {
                Err(Error::new(ErrorKind::Corrupt, format!("kernels met {wrong} wrong bytes")))
            }
        }
    }
}

impl StorageBenchmark {
    fn check_parts(&self, data: usize, budget: usize) -> Result<()> {
        if data == 0 || self.part == 0 {
            return invalid_input("--data and --part must each be at least 1 byte".into());
        }
        let (parts, part) = (data.div_ceil(self.part), self.part.min(data));
        if part > budget {
            return invalid_input(format!(
                "a part of {part} bytes does not fit a --device-budget of {budget}; lower --part"
            ));
        }
        let set = self.set;
        let bytes = part.saturating_mul(set as usize).min(data);
        if bytes > budget {
            return invalid_input(format!(
                "a set of {bytes} bytes does not fit a --device-budget of {budget}; lower --set"
            ));
        }
        if parts > MAX_PARTS {
            return invalid_input(format!("{parts} parts are more than {MAX_PARTS}; raise --part"));
        }
        Ok(())
    }

    fn runtime(&self, backend: &Backend, device_budget: usize) -> Result<Runtime> {
        let mut builder = Runtime::builder().driver(backend.driver()).device_budget(device_budget);
        if let Some(budget) = self.pinned_budget {
            builder = builder.pinned_budget(budget.on_host()?);
        }
        if let Some(budget) = self.host_budget {
            builder = builder.host_budget(budget.on_host()?);
        }
        self.spill_dir.iter().fold(builder, |it, dir| it.cache_dir(dir)).build()
    }

    /// Refuses now what would otherwise fail only after filling the memory or the disk.
    fn check_capacity(&self, backend: &Backend, gpu: &Runtime, data: usize) -> Result<()> {
        let stats = gpu.storage().stats();
        let device = stats.device.budget.min(gpu.context().memory_info()?.total_bytes);
        let host = stats.pinned.budget.saturating_add(stats.host.budget);
        let free_disk =
            self.spill_dir.as_deref().and_then(disk_total_and_free).map(|(_, free)| free);
        let disk = stats.disk.budget.min(free_disk.unwrap_or(usize::MAX));
        if data > device.saturating_add(host).saturating_add(disk) {
            let [data, device, host, disk] = [data, device, host, disk].map(format_size);
            return invalid_input(format!(
                "--data is {data}, with room for {device} on the device, {host} on the host and \
                 {disk} on disk; lower it, raise the budgets, or give a --spill-dir with room"
            ));
        }
        let simulated = backend.simulator().map_or(0, |_| data.min(device));
        let needed = data.min(host).saturating_add(simulated);
        match custrata::plumbing::total_memory().filter(|&memory| memory < needed) {
            None => Ok(()),
            Some(memory) => invalid_input(format!(
                "this would take {} of the machine's {} of memory{}; lower --data or the budgets",
                format_size(needed),
                format_size(memory),
                if simulated > 0 { ", which also holds the simulated device's" } else { "" },
            )),
        }
    }

    fn measure(
        &self,
        backend: &Backend,
        gpu: &Runtime,
        data: usize,
        mut source: Option<Source>,
    ) -> Result<Report> {
        let count = data.div_ceil(self.part);
        let (storage, module) = (gpu.storage(), visit::load(gpu.context())?);
        let visitor = |_| Visitor::new(gpu.device_pool().new_stream()?, &module);
        let mut visitors = (0..self.threads).map(visitor).collect::<Result<Vec<_>>>()?;
        let mut random = fastrand::Rng::with_seed(self.seed);
        let part = |index: usize| {
            let len = self.part.min(data - index * self.part);
            let tensors = source.as_mut().map(|source| source.next_type(len));
            Part::new(storage, &visitors[0].stream, len, random.u32(..), tensors)
        };
        let parts =
            (0..count).progress_with(progress(count)).map(part).collect::<Result<Vec<_>>>()?;
        drop(source);

        let progress = progress(count * (self.passes as usize + 1));
        let pass =
            Pass { storage, progress: &progress, writes: self.write, has_hints: !self.no_hints };
        let mut accesses = self.pattern.accesses(count, random).map(|index| &parts[index]);
        let (mut time, mut bytes, mut uploaded_bytes) = (Duration::ZERO, 0.0, Vec::new());
        for _ in 0..self.passes {
            let mut accesses: Vec<_> = accesses.by_ref().take(count).collect();
            let sets = into_sets(&mut accesses, self.set as usize);
            let (before, start) = (storage.stats().uploaded_bytes, Instant::now());
            pass.run(&sets, &mut visitors)?;
            time += start.elapsed();
            bytes +=
                sets.iter().copied().flatten().map(|part| part.stored.len() as f64).sum::<f64>();
            uploaded_bytes.push(storage.stats().uploaded_bytes - before);
        }
        let hit_rate = storage.stats().device.hit_rate();

        let check = Pass { writes: false, has_hints: true, ..pass };
        check
            .run(&into_sets(&mut Vec::from_iter(&parts), self.set as usize), &mut visitors[..1])?;
        let stats = storage.stats();
        let [device, pinned, host, disk] =
            [stats.device, stats.pinned, stats.host, stats.disk].map(|tier| tier.peak_bytes);
        let below = [stats.pinned, stats.host, stats.disk];
        let (logical, stored) =
            below.iter().fold((0, 0), |sum, tier| (sum.0 + tier.logical_bytes, sum.1 + tier.bytes));
        Ok(Report {
            driver: backend.name(),
            parts: count,
            seconds: time.as_secs_f64(),
            gb_s: bytes / time.as_secs_f64() / 1e9,
            hit_rate,
            compression_ratio: if stored == 0 { 1.0 } else { logical as f64 / stored as f64 },
            mismatches: visitors.iter().map(Visitor::mismatches).sum::<Result<_>>()?,
            peak_bytes: Peaks { device, pinned, host, disk },
            uploaded_bytes,
        })
    }
}

impl Report {
    fn rows(&self) -> Vec<[String; 2]> {
        let Peaks { device, pinned, host, disk } = self.peak_bytes;
        let uploaded = self.uploaded_bytes.iter().map(|&bytes| format_size(bytes as usize));
        let rate = match self.driver {
            "sim" => "none: the simulator has no timing".to_owned(),
            _ => format!("{:.1} GB/s over {:.2} s", self.gb_s, self.seconds),
        };
        let rows = [
            ("Driver", self.driver.to_owned()),
            ("Parts", self.parts.to_string()),
            ("Rate", rate),
            ("Hit rate", format!("{:.1}%", self.hit_rate * 100.0)),
            ("Compression", format!("{:.2} to 1", self.compression_ratio)),
            ("Uploaded, by pass", Vec::from_iter(uploaded).join(", ")),
            ("Peak on the device", format_size(device)),
            ("Peak pinned", format_size(pinned)),
            ("Peak pageable", format_size(host)),
            ("Peak on disk", format_size(disk)),
            ("Wrong bytes", self.mismatches.to_string()),
        ];
        rows.map(|(name, value)| [name.to_owned(), value]).into()
    }
}
