//! The `custrata` command.

mod bandwidth;
mod bench;
mod completions;
mod info;
mod occupancy;
mod options;
mod output;
mod replay;
mod store;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Inspects GPUs, memory traces and stored data.
#[derive(Parser)]
#[command(name = "custrata", version)]
enum Command {
    Info(info::Command),
    Occupancy(occupancy::Command),
    Bandwidth(bandwidth::Command),
    Replay(replay::Command),
    #[command(subcommand)]
    Store(store::Command),
    #[command(subcommand)]
    Bench(bench::Command),
    Completions(completions::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Info(command) => command.run(),
        Command::Occupancy(command) => command.run(),
        Command::Bandwidth(command) => command.run(),
        Command::Replay(command) => command.run(),
        Command::Store(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Completions(command) => command.run(Command::command()),
    };
    let reader_left = |error: &custrata::Error| {
        error.detail::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    match outcome {
        Err(error) if !reader_left(&error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
