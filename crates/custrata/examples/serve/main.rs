//! A batching inference service on one tokio thread, with its clients in the same process.
//!
//! `cargo run --release --example serve -- --help`

mod model;
mod service;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use custrata::sim::DriverChoice;
use custrata::{Error, ErrorKind, Result, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::service::{Request, Service};

/// Serves a one-layer model to clients that each send one request after another, and checks every
/// reply against the CPU.
#[derive(Parser)]
#[command(name = "serve")]
struct Options {
    /// The number of clients
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    clients: u16,
    /// The requests that each sends
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u16).range(1..))]
    requests: u16,
    /// The most requests in a batch
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..=4096))]
    batch: u16,
    /// `cuda`, `sim`, or `auto`, which is the simulator only when there is no GPU
    #[arg(long, default_value = "auto")]
    driver: DriverChoice,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Tally {
    replies: u64,
    waited: Duration,
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Other, cause.to_string())
}

async fn client(
    service: mpsc::Sender<Request>,
    seeds: impl Iterator<Item = usize>,
) -> Result<Tally> {
    let (weights, mut tally) = (model::weights(), Tally::default());
    for seed in seeds {
        let (input, (reply, replied), sent) =
            (model::input(seed), oneshot::channel(), Instant::now());
        service.send(Request { input, reply }).await.map_err(failure)?;
        let output = replied.await.map_err(failure)??;
        tally.waited += sent.elapsed();
        tally.replies += 1;
        if output != model::on_cpu(&weights, &input) {
            return Err(failure(format!("the reply to request {seed} differs from the CPU's")));
        }
    }
    Ok(tally)
}

/// The clients' tally, and the number of batches.
async fn serve_clients(gpu: &Runtime, options: &Options) -> Result<(Tally, usize)> {
    let (sender, queue) = mpsc::channel(options.batch.into());
    let service = tokio::spawn(Service::new(gpu)?.run(queue, options.batch.into()));
    let each = usize::from(options.requests);
    let mut clients: JoinSet<_> = (0..usize::from(options.clients))
        .map(|id| client(sender.clone(), id * each..(id + 1) * each))
        .collect();
    drop(sender);
    let mut total = Tally::default();
    while let Some(tally) = clients.join_next().await {
        let tally = tally.map_err(failure)??;
        total.replies += tally.replies;
        total.waited += tally.waited;
    }
    Ok((total, service.await.map_err(failure)?))
}

fn run(options: &Options) -> Result<()> {
    let backend = options.driver.open()?;
    let gpu = Runtime::builder().driver(backend.driver()).build()?;
    let executor = tokio::runtime::Builder::new_current_thread().build()?;
    let (Tally { replies, waited }, batches) = executor.block_on(serve_clients(&gpu, options))?;
    gpu.shutdown()?;

    let (driver, mean) = (backend.name(), waited.div_f64(replies as f64));
    let report = if options.json {
        let seconds = mean.as_secs_f64();
        serde_json::json!({
            "driver": driver, "replies": replies, "batches": batches, "mean_seconds": seconds,
        })
        .to_string()
    } else {
        format!(
            "{replies} correct replies in {batches} batches on {driver}, after {mean:.1?} on average"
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
