//! `custrata store`.

use custrata::Result;

/// Lists, checks and cleans a storage folder.
#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {}
    }
}
