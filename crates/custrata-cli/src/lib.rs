//! The implementation of the `custrata` command.
//!
//! The command line and its JSON output are the stable interface. This library exists so that the
//! trace parser can be fuzzed, and may change in any release.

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

pub use crate::replay::trace::{Block, Event, Interner, Trace};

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

/// Parses the process's arguments and runs the subcommand that they name.
pub fn run() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Info(command) => command.run(),
        Command::Occupancy(command) => command.run(),
        Command::Bandwidth(command) => command.run(),
        Command::Replay(command) => command.run(),
        Command::Store(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Completions(command) => command.run(Command::command()),
    };
    let is_broken_pipe = |error: &custrata::Error| {
        error.detail::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    match outcome {
        Err(error) if !is_broken_pipe(&error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
