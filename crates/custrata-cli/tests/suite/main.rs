//! Runs the `custrata` command as a user does.

mod bandwidth;
mod bench;
mod completions;
mod info;
mod occupancy;
mod replay;
mod settings;
mod store;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

/// What a run of the command printed.
struct Run {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Run {
    /// The JSON of a run that must have succeeded.
    fn json(&self) -> serde_json::Value {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        serde_json::from_str(&self.stdout).expect("one JSON object")
    }

    /// The message of a run that must have failed cleanly.
    fn error(&self) -> &str {
        assert_eq!(self.code, Some(1), "{}", self.stderr);
        &self.stderr
    }
}

/// The command. In a packed folder it lies beside the tests.
fn command() -> Command {
    let packed = std::env::var_os("CUSTRATA_PACK").map(|pack| PathBuf::from(pack).join("custrata"));
    Command::new(packed.unwrap_or_else(|| env!("CARGO_BIN_EXE_custrata").into()))
}

fn run(command: &mut Command) -> Run {
    let output = command.output().expect("the command");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Run { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

fn custrata(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Run {
    run(command().args(arguments))
}
