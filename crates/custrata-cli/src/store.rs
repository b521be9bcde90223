//! `custrata store`.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use custrata::storage::inspect;
use custrata::{Error, ErrorKind, Result, format_size};
use serde::Serialize;

use crate::options::Format;
use crate::output::table;

/// Lists, checks and cleans a storage folder.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Lists the persistent objects. Exits with 1 if a header is damaged or a file is cut short.
    Ls(Arguments),
    /// Checks every byte of every persistent object. Exits with 1 if any is damaged.
    Verify(Arguments),
    /// Removes the temporary files of dead processes, and nothing else.
    Gc(Arguments),
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The disk tier's folder. Other processes may be using it.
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
            Self::Gc(Arguments { dir, format }) => {
                let removed = inspect::collect_garbage(dir)?.into();
                format.print(&Collection { removed }, |it| format!("removed {}", it.removed.text()))
            }
        }
    }
}

fn show(contents: inspect::Contents, format: &Format, verb: &str) -> Result<()> {
    let objects: Vec<Object> = contents.objects.into_iter().map(Object::from).collect();
    let listing = Listing {
        bytes: objects.iter().flat_map(|object| object.bytes).sum(),
        damaged: objects.iter().filter(|object| object.error.is_some()).count(),
        objects,
        in_use: contents.in_use.into(),
        garbage: contents.garbage.into(),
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
    objects: Vec<Object>,
    bytes: u64,
    damaged: usize,
    in_use: Usage,
    garbage: Usage,
}

impl Listing {
    fn text(&self, verb: &str) -> String {
        let mut text = String::new();
        if !self.objects.is_empty() {
            let heading = ["KEY", "SIZE", "TYPE", "STATE"].map(String::from);
            text += &table([heading].into_iter().chain(self.objects.iter().map(Object::row)));
        }
        let objects = count(self.objects.len() as u64, "object");
        text += &format!("{verb} {objects}, {}\n", size(self.bytes));
        if self.in_use.files > 0 {
            text += &format!("in use: {}\n", self.in_use.text());
        }
        if self.garbage.sessions > 0 {
            text += &format!("garbage: {}; `custrata store gc` removes it\n", self.garbage.text());
        }
        text
    }
}

/// What the header would say is `null` if it cannot be read.
#[derive(Default, Serialize)]
struct Object {
    key: Option<String>,
    bytes: Option<u64>,
    element_size: Option<u32>,
    tag: Option<String>,
    written_unix_s: Option<u64>,
    file: String,
    error: Option<String>,
}

impl From<inspect::Object> for Object {
    fn from(object: inspect::Object) -> Self {
        let unknown = Self {
            file: object.path.display().to_string(),
            error: object.error.map(|error| error.to_string()),
            ..Self::default()
        };
        let Some(header) = object.header else { return unknown };
        Self {
            key: Some(header.key),
            bytes: Some(header.bytes),
            element_size: Some(header.element_size),
            tag: Some(header.tag),
            written_unix_s: header.written.duration_since(UNIX_EPOCH).ok().map(|it| it.as_secs()),
            ..unknown
        }
    }
}

impl Object {
    fn row(&self) -> [String; 4] {
        let known = |cell: Option<String>| cell.unwrap_or_else(|| "?".into());
        [
            // Quoted, so that an empty key, spaces and invisible characters show.
            known(self.key.as_ref().map(|key| format!("{key:?}"))),
            known(self.bytes.map(size)),
            known(self.tag.as_ref().map(|tag| tag.escape_debug().to_string())),
            self.error.clone().unwrap_or_else(|| "ok".into()),
        ]
    }
}

#[derive(Serialize)]
struct Collection {
    removed: Usage,
}

#[derive(Serialize)]
struct Usage {
    sessions: u64,
    files: u64,
    bytes: u64,
}

impl From<inspect::Usage> for Usage {
    fn from(inspect::Usage { sessions, files, bytes, .. }: inspect::Usage) -> Self {
        Self { sessions, files, bytes }
    }
}

impl Usage {
    fn text(&self) -> String {
        let (files, sessions) =
            (count(self.files, "temporary file"), count(self.sessions, "session"));
        format!("{files} of {sessions}, {}", size(self.bytes))
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn size(bytes: u64) -> String {
    format_size(usize::try_from(bytes).unwrap_or(usize::MAX))
}
