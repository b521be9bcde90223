//! A paged KV cache on one tokio thread, with its clients in the same process.
//!
//! `cargo run --release --example serve -- --help`

mod cache;
mod model;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use custrata::sim::DriverChoice;
use custrata::{Device, Error, ErrorKind, MemoryLimit, Result, Runtime, format_size};
use tokio::task::JoinSet;

use crate::cache::Conversation;
use crate::model::State;

/// Serves conversations whose pages do not all fit on the GPU. Each request reads every page of
/// its conversation and adds one, and each reply is checked against the CPU.
#[derive(Parser)]
#[command(name = "serve")]
struct Options {
    /// The number of clients, each with a conversation
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    clients: u16,
    /// The requests that each sends, one after another
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    requests: u16,
    /// The 16 KiB pages of each prompt, of which all clients share the first quarter
    #[arg(long, value_name = "N", default_value_t = 256)]
    pages: u16,
    /// GPU memory for the pages, like 512MiB, 8GB or 80%
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    device_budget: MemoryLimit,
    /// `cuda`, `sim`, or `auto`, which is the simulator only when there is no GPU
    #[arg(long, default_value = "auto")]
    driver: DriverChoice,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Other, cause.to_string())
}

/// A conversation on the GPU, and the CPU's model of the same pages.
#[derive(Clone)]
struct Client {
    conversation: Conversation,
    expected: State,
}

impl Client {
    fn prompt(mut self, seeds: impl Iterator<Item = u32>) -> Result<Self> {
        for page in seeds.map(model::prompt_page) {
            self.conversation.append(&page)?;
            self.expected.append(&page);
        }
        Ok(self)
    }

    /// Sends the requests, checks each reply, and returns how long each took.
    async fn talk(mut self, requests: u16) -> Result<Vec<Duration>> {
        let mut waits = Vec::new();
        for token in 0..requests.into() {
            let sent = Instant::now();
            let reply = self.conversation.step(token).await?;
            waits.push(sent.elapsed());
            if reply != self.expected.next_page(token) {
                return Err(failure(format!(
                    "the reply to request {token} differs from the CPU's"
                )));
            }
            self.expected.append(&reply);
        }
        Ok(waits)
    }
}

async fn serve_clients(gpu: &Runtime, options: &Options) -> Result<Vec<Duration>> {
    let pages = u32::from(options.pages);
    let empty = Client { conversation: Conversation::new(gpu)?, expected: State::new() };
    let (shared, mut clients) = (empty.prompt(0..pages / 4)?, JoinSet::new());
    for id in 0..u32::from(options.clients) {
        let client = shared.clone().prompt(id * pages + pages / 4..(id + 1) * pages)?;
        clients.spawn(client.talk(options.requests));
    }
    let mut waits = Vec::new();
    while let Some(outcome) = clients.join_next().await {
        waits.extend(outcome.map_err(failure)??);
    }
    Ok(waits)
}

fn run(options: &Options) -> Result<()> {
    let backend = options.driver.open()?;
    let budget = options.device_budget.on_device(&Device::new(backend.driver(), 0)?)?;
    let gpu = Runtime::builder().driver(backend.driver()).device_budget(budget).build()?;
    let executor = tokio::runtime::Builder::new_current_thread().build()?;
    let waits = executor.block_on(serve_clients(&gpu, options))?;
    let stats = gpu.storage().stats();
    gpu.shutdown()?;

    let (driver, replies) = (backend.name(), waits.len());
    let mean = waits.iter().sum::<Duration>().div_f64(replies as f64);
    let (uploaded, peak) = (stats.uploaded_bytes, stats.device.peak_bytes);
    let report = if options.json {
        serde_json::json!({
            "driver": driver, "replies": replies, "mean_seconds": mean.as_secs_f64(),
            "uploaded_bytes": uploaded, "peak_device_bytes": peak,
        })
        .to_string()
    } else {
        let [uploaded, peak] = [uploaded as usize, peak].map(format_size);
        format!(
            "{replies} correct replies on {driver}, after {mean:.1?} on average; \
             {uploaded} uploaded, and at most {peak} on the device"
        )
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
