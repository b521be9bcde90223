//! `custrata completions`: the script that teaches a shell this command.

use std::io::{self, Write};

use clap_complete::Shell;
use custrata::Result;

/// Prints the completion script for a shell.
#[derive(clap::Args)]
pub struct Command {
    /// The shell.
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Command {
    pub fn run(self, mut root: clap::Command) -> Result<()> {
        // The generator panics if it cannot write, so it gets memory and not standard output.
        let (mut script, name) = (Vec::new(), root.get_name().to_owned());
        clap_complete::generate(self.shell, &mut root, name, &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
