//! `custrata store`.

use std::path::PathBuf;

use custrata::storage::inspect::{self, ObjectFile, Usage};
use custrata::{Error, ErrorKind, Result, format_size};
use serde::Serialize;

use crate::options::Format;
use crate::output::table;

/// Lists, checks and cleans a storage folder.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Lists the persistent objects. Exits with 1 if a header cannot be read or a file is cut short.
    Ls(Arguments),
    /// Checks every byte of every persistent object. Exits with 1 if any is damaged.
    Verify(Arguments),
    /// Removes the temporary files of dead processes, and nothing else.
    Gc {
        #[command(flatten)]
        arguments: Arguments,
        /// Also removes the files of processes that cannot be proved dead. Use it only when no
        /// other machine is using the folder.
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The disk tier's folder. Other processes may be using it.
    #[arg(value_parser = crate::options::path())]
    dir: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Ls(Arguments { dir, format }) => show(inspect::list(dir)?, &format, "listed"),
            Self::Verify(Arguments { dir, format }) => {
                show(inspect::verify(dir)?, &format, "verified")
            }
            Self::Gc { arguments: Arguments { dir, format }, force } => {
                let removed = match force {
                    true => inspect::force_collect_garbage(dir)?,
                    false => inspect::collect_garbage(dir)?,
                };
                format.print(&Collection { removed }, |it| {
                    format!("removed {}", describe(it.removed))
                })
            }
        }
    }
}

fn show(contents: inspect::Contents, format: &Format, verb: &str) -> Result<()> {
    let objects = contents.objects;
    let listing = Listing {
        bytes: objects.iter().flat_map(|object| &object.header).map(|header| header.bytes).sum(),
        damaged: objects.iter().filter(|object| object.error.is_some()).count(),
        objects,
        in_use: contents.in_use,
        garbage: contents.garbage,
        unproven: contents.unproven,
    };
    let printed = format.print(&listing, |listing| listing.text(verb));
    // The exit code tells of damage even if nobody read the report.
    if listing.damaged > 0 {
        let message = format!("{} cannot be read", count(listing.damaged as u64, "object"));
        return Err(Error::new(ErrorKind::Corrupt, message));
    }
    printed
}

#[derive(Serialize)]
struct Listing {
    objects: Vec<ObjectFile>,
    bytes: u64,
    damaged: usize,
    in_use: Usage,
    garbage: Usage,
    unproven: Usage,
}

impl Listing {
    fn text(&self, verb: &str) -> String {
        let mut text = String::new();
        if !self.objects.is_empty() {
            let heading = ["KEY", "SIZE", "TYPE", "STATE"].map(String::from);
            text += &table([heading].into_iter().chain(self.objects.iter().map(row)));
        }
        let objects = count(self.objects.len() as u64, "object");
        text += &format!("{verb} {objects}, {}\n", size(self.bytes));
        if self.in_use.files > 0 {
            text += &format!("in use: {}\n", describe(self.in_use));
        }
        if self.garbage.sessions > 0 {
            text +=
                &format!("garbage: {}; `custrata store gc` removes it\n", describe(self.garbage));
        }
        if self.unproven.sessions > 0 {
            let advice =
                "if no other machine uses the folder, `custrata store gc --force` removes it";
            text += &format!("unproven: {}; {advice}\n", describe(self.unproven));
        }
        text
    }
}

fn row(object: &ObjectFile) -> [String; 4] {
    let [key, bytes, tag] = object.header.as_ref().map_or(["?"; 3].map(String::from), |header| {
        // Quoted, so that an empty key, spaces and invisible characters show.
        [format!("{:?}", header.key), size(header.bytes), header.tag.escape_debug().to_string()]
    });
    [key, bytes, tag, object.error.as_ref().map_or("ok".into(), Error::to_string)]
}

#[derive(Serialize)]
struct Collection {
    removed: Usage,
}

fn describe(usage: Usage) -> String {
    let (files, sessions) =
        (count(usage.files, "temporary file"), count(usage.sessions, "session"));
    format!("{files} of {sessions}, {}", size(usage.bytes))
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn size(bytes: u64) -> String {
    format_size(usize::try_from(bytes).unwrap_or(usize::MAX))
}
