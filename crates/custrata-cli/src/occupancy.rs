//! `custrata occupancy`.

use std::collections::BTreeMap;

use custrata::info::{Architecture, ComputeCapability, KernelUsage, Limiter};
use custrata::{Result, parse_size};
use serde::Serialize;

use crate::options::Format;
use crate::output::table;

/// Works out how many blocks of a kernel an SM runs at once. It needs no GPU.
///
/// It assumes that the kernel has opted in to the most shared memory.
#[derive(clap::Args)]
pub struct Command {
    /// The compute capability, such as 9.0 or sm_90
    #[arg(long)]
    cc: ComputeCapability,
    /// The threads of a block
    #[arg(long, value_name = "N")]
    threads: u32,
    /// The registers of a thread
    #[arg(long, value_name = "N")]
    registers: u32,
    /// The shared memory of a block, static and dynamic together, such as 4096 or 48KiB
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = parse_size)]
    shared: usize,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let architecture = Architecture::of(self.cc)?;
        let kernel = KernelUsage::new().registers(self.registers).shared_bytes(self.shared);
        let found = architecture.occupancy(kernel, self.threads)?;
        let best = architecture.best_block_size(kernel);
        let report = Report {
            compute_capability: self.cc.to_string(),
            threads: self.threads,
            registers: self.registers,
            shared_bytes: self.shared,
            blocks_per_sm: found.blocks_per_sm,
            warps_per_sm: found.warps_per_sm,
            occupancy: found.fraction,
            limiter: found.limiter.to_string(),
            bounds: found.bounds.iter().map(|(by, blocks)| (by.to_string(), blocks)).collect(),
            best_block_size: best.map(|best| best.threads),
            best_occupancy: best.map(|best| best.fraction),
            problem: (found.blocks_per_sm == 0).then(|| why_none_fits(found.limiter, architecture)),
        };
        self.format.print(&report, |report| report.text(architecture))
    }
}

fn why_none_fits(limiter: Limiter, architecture: Architecture) -> String {
    let remedy = match limiter {
        Limiter::SharedMemory => {
            format!("use at most {} bytes of shared memory", architecture.shared_bytes_per_block())
        }
        Limiter::Registers => "use fewer threads, or fewer registers (255 at most)".into(),
        _ => "use at most 1024 threads".into(),
    };
    format!("such a block cannot be launched; {remedy}")
}

#[derive(Serialize)]
struct Report {
    compute_capability: String,
    threads: u32,
    registers: u32,
    shared_bytes: usize,
    blocks_per_sm: u32,
    warps_per_sm: u32,
    occupancy: f64,
    limiter: String,
    bounds: BTreeMap<String, u32>,
    best_block_size: Option<u32>,
    best_occupancy: Option<f64>,
    problem: Option<String>,
}

impl Report {
    fn text(&self, architecture: Architecture) -> String {
        let percent = |fraction: f64| format!("{:.1}%", fraction * 100.0);
        let best = self.best_block_size.zip(self.best_occupancy);
        let best = best.map(|(threads, fraction)| format!("{threads} ({})", percent(fraction)));
        let summary = table([
            ["blocks per SM", &self.blocks_per_sm.to_string()],
            ["warps per SM", &format!("{} of {}", self.warps_per_sm, architecture.warps_per_sm())],
            ["occupancy", &percent(self.occupancy)],
            ["limiter", &self.limiter],
            ["best block size", best.as_deref().unwrap_or("none fits")],
        ]);
        let heading = ["resource".to_owned(), "blocks it allows".to_owned()];
        let bounds = self.bounds.iter().map(|(by, blocks)| [by.clone(), blocks.to_string()]);
        let bounds = table([heading].into_iter().chain(bounds));
        format!("{summary}\n{bounds}\n{}", self.problem.as_deref().unwrap_or_default())
    }
}
