//! `custrata replay`.

mod lines;
mod native;
mod page;
mod player;
mod rmm;
pub mod trace;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use custrata::sys::setting::Variable;
use custrata::{Device, Error, ErrorKind, MemoryLimit, Result, format_size};
use serde::Serialize;

use self::player::Player;
use self::trace::Trace;
use crate::options::{self, DriverOption, Format};
use crate::output::table;

const WARM_PASSES: u32 = 2;

/// Runs a memory trace through the device pool: once cold, then twice warm.
#[derive(clap::Args)]
pub struct Command {
    /// A custrata trace, or a CSV log from RMM; `-` is standard input
    #[arg(value_parser = options::path())]
    file: PathBuf,
    /// The most that the pool may reserve, like 512MiB, 8GB or 80%
    #[arg(long, value_name = "SIZE")]
    limit: Option<MemoryLimit>,
    /// Also write a page of memory over time, the layout at the peak and the largest allocations
    #[arg(long, value_name = "FILE", value_parser = options::path())]
    html: Option<PathBuf>,
    #[command(flatten)]
    driver: DriverOption,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    driver: &'static str,
    events: usize,
    peak_live_bytes: usize,
    peak_reserved_bytes: usize,
    cold_seconds: f64,
    warm_ns_per_event: f64,
    warm_driver_calls: u64,
}

impl Command {
    fn refuse_to_overwrite_trace(&self) -> Result<()> {
        let identity = |path: &Path| {
            let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
            Some((metadata.dev(), metadata.ino()))
        };
        let is_stdin = self.file.as_os_str() == "-";
        let trace = identity(if is_stdin { Path::new("/dev/stdin") } else { &self.file });
        // CUSTRATA_TRACE is often still set from the run that recorded the trace.
        let recording = Variable::get("CUSTRATA_TRACE").path()?;
        // A pipe does not say which file feeds it, so that file may be the one in CUSTRATA_TRACE.
        let is_piped = is_stdin && trace.is_none();
        let outputs = [("--html", &self.html, false), ("CUSTRATA_TRACE", &recording, is_piped)];
        for (name, output, may_be_trace) in outputs {
            let output = output.as_deref().and_then(identity);
            if output.is_some() && (output == trace || may_be_trace) {
                let message =
                    format!("{name} would overwrite the trace; leave it out, or name another file");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
        Ok(())
    }

    pub fn run(self) -> Result<()> {
        self.refuse_to_overwrite_trace()?;
        let trace = Trace::open(&self.file)?;
        for note in &trace.notes {
            _ = writeln!(io::stderr(), "note: {}: {note}", self.file.display());
        }
        let backend = self.driver.open()?;
        let context = Device::new(backend.driver(), 0)?.primary_context()?;
        let limit = self.limit.map(|limit| limit.on_device(context.device())).transpose()?;
        let new_player = || Player::new(&context, limit, &trace, &self.file);

        let mut player = new_player()?;
        let is_too_large = trace.peak_live_bytes > context.memory_info()?.total_bytes;
        let cold = player.pass(|_, _| {}).map_err(|error| match error.kind() {
            // One trace holds the pools of all a process's GPUs.
            kind @ ErrorKind::OutOfMemory if is_too_large => {
                let peak = format_size(trace.peak_live_bytes);
                let remedy = "use --driver sim with a larger CUSTRATA_SIM_MEMORY";
                Error::new(kind, format!("{error}\nthe trace holds {peak} at its peak; {remedy}"))
            }
            _ => error,
        })?;
        let cold_calls = player.pool.stats().driver_calls;
        let warm = (0..WARM_PASSES)
            .map(|_| player.pass(|_, _| {}))
            .sum::<Result<std::time::Duration>>()?;
        let stats = player.pool.stats();
        let report = Report {
            driver: backend.name(),
            events: trace.events.len(),
            peak_live_bytes: trace.peak_live_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            cold_seconds: cold.as_secs_f64(),
            warm_ns_per_event: (warm / WARM_PASSES).as_nanos() as f64
                / trace.events.len().max(1) as f64,
            warm_driver_calls: stats.driver_calls - cold_calls,
        };
        drop(player);

        if let Some(path) = &self.html {
            context.device().wait_for_cleanup();
            let title = self.file.file_name().unwrap_or_default().to_string_lossy();
            let page = page::render(&title, &report.rows(), &trace, &mut new_player()?)?;
            let unwritable = |error| {
                Error::new(ErrorKind::Io, format!("cannot write {}: {error}", path.display()))
            };
            fs::write(path, page).map_err(unwritable)?;
        }
        self.format.print(&report, |report| table(report.rows()))
    }
}

impl Report {
    fn rows(&self) -> Vec<[String; 2]> {
        let overhead = self.peak_reserved_bytes as f64 / self.peak_live_bytes.max(1) as f64;
        let rows = [
            ("Driver", self.driver.to_owned()),
            ("Events", self.events.to_string()),
            ("Peak live", format_size(self.peak_live_bytes)),
            (
                "Peak reserved",
                format!("{} ({overhead:.3} of live)", format_size(self.peak_reserved_bytes)),
            ),
            ("Cold pass", format!("{:.1} ms", self.cold_seconds * 1e3)),
            (
                "Warm",
                format!(
                    "{:.0} ns an event, {} driver calls",
                    self.warm_ns_per_event, self.warm_driver_calls
                ),
            ),
        ];
        rows.map(|(name, value)| [name.to_owned(), value]).into()
    }
}
