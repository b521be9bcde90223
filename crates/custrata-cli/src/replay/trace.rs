//! A program's allocations and frees, checked and ready to replay.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::iter;
use std::path::Path;

use custrata::{Error, ErrorKind, Result};

use super::lines::Lines;
use super::{native, rmm};

const MOST_LINES: usize = 100_000_000;
const MOST_TITLE_LINES: usize = 20;
const MOST_STREAMS: usize = 4096;
/// It divides 65,536, so a stream's number may wrap in an [`Event`] before it is merged.
const MERGED_STREAMS: u16 = 256;
/// More than any GPU can address, and small enough that sums cannot overflow.
const LARGEST_SIZE: u64 = 1 << 48;

/// What is wrong with a line.
pub type Problem = String;

/// What a last line with no line ending is. A crash leaves one, but so do editors and spreadsheets.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Whole,
    /// It ends in a number that may have had more digits.
    Doubtful,
    Torn,
}

#[derive(Clone, Copy)]
pub struct Event {
    pub allocates: bool,
    /// Counted from 0 in order of appearance.
    pub stream: u16,
    pub block: u32,
    pub line: u32,
}

pub struct Block {
    pub bytes: usize,
    /// An index into [`Trace::labels`].
    pub label: u32,
    /// Events, counted from 0.
    pub allocated_at: u32,
    pub freed_at: Option<u32>,
}

#[derive(Default)]
pub struct Trace {
    pub events: Vec<Event>,
    pub blocks: Vec<Block>,
    pub labels: Names,
    pub streams: Names,
    pub peak_live_bytes: usize,
    /// The event that first reaches the peak.
    pub peak_at: usize,
    /// Where the replay will differ from the file, or may.
    pub notes: Vec<String>,
    live_bytes: usize,
    line: u32,
}

/// Numbers distinct texts in order of appearance.
#[derive(Default)]
pub struct Names {
    pub texts: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Names {
    fn number(&mut self, text: &str) -> u32 {
        self.numbers.get(text).copied().unwrap_or_else(|| {
            self.numbers.insert(text.to_owned(), self.texts.len() as u32);
            self.texts.push(text.to_owned());
            self.texts.len() as u32 - 1
        })
    }
}

pub fn at_line(path: &Path, line: usize, kind: ErrorKind, problem: impl Display) -> Error {
    Error::new(kind, format!("{}: line {line}: {problem}", path.display()))
}

/// Enough of some text to recognise it by, quoted and harmless to print.
pub fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

/// Whether a cell is like `#NAME?`, `#DIV/0!` or `#N/A`, in any of a spreadsheet's languages.
pub fn is_spreadsheet_error(cell: &str) -> bool {
    let Some(name) = cell.strip_prefix('#') else { return false };
    let is_shouted = !name.contains(|c: char| c.is_lowercase() || c.is_whitespace());
    is_shouted
        && name.len() > 1
        && (name.ends_with(['!', '?']) || name.starts_with("N/") || name == "NV")
}

/// Looks for RMM's header in `first`, and below it, since spreadsheets get titles.
fn find_header(first: String, lines: &mut Lines<impl Read>) -> Result<rmm::Log, Problem> {
    let number = lines.number;
    let below = iter::from_fn(|| Some(String::from_utf8_lossy(lines.next().ok()??.0).into_owned()));
    let mut candidates = iter::once(first.clone()).chain(below.take(MOST_TITLE_LINES));
    candidates.find_map(|line| rmm::Log::from_header(&line)).ok_or_else(|| {
        lines.number = number;
        format!(
            "{} is not an event (+BYTES or -N), and no header with Action, Pointer and Size follows",
            excerpt(&first)
        )
    })
}

impl Trace {
    /// Reads a file, or standard input if `path` is `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable =
            |error| Error::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display()));
        let mut lines = Lines::<Box<dyn Read>>::new(match path.as_os_str() == "-" {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path).map_err(unreadable)?),
        });
        Self::read(&mut lines)
            .map_err(|problem| at_line(path, lines.number, ErrorKind::InvalidInput, problem))
    }

    pub fn read(lines: &mut Lines<impl Read>) -> Result<Self, Problem> {
        let mut trace = Self::default();
        let mut csv: Option<rmm::Log> = None;
        while let Some((line, is_ended)) = lines.next().map_err(|error| error.to_string())? {
            trace.line += 1;
            if trace.line as usize > MOST_LINES {
                trace.note("this and the rest are left out, as the trace is too long");
                break;
            }
            let line = String::from_utf8_lossy(line);
            let start = line.trim();
            let is_comment = start.starts_with('#')
                && !is_spreadsheet_error(start)
                && !csv.as_mut().is_some_and(|log| log.is_row(&line));
            if start.is_empty() || is_comment {
                continue;
            }
            if csv.is_none() && trace.events.is_empty() && !start.starts_with(['+', '-']) {
                csv = Some(find_header(line.into_owned(), lines)?);
                trace.line = lines.number as u32;
                continue;
            }
            let ending = match &mut csv {
                _ if is_ended => Ending::Whole,
                Some(log) => log.ending(&line),
                None => native::ending(&line, &trace),
            };
            match (ending, &mut csv) {
                (Ending::Torn, _) => trace.note("it is cut short, and is left out"),
                (_, Some(log)) => log.read(&line, &mut trace)?,
                (_, None) => native::read(&line, &mut trace)?,
            }
            if ending == Ending::Doubtful {
                trace.note("it has no line ending; delete it if the file was cut short");
            }
        }
        if trace.streams.texts.len() > MOST_STREAMS {
            trace.merge_streams();
        }
        if trace.events.is_empty() {
            trace.notes.push("it has no events".to_owned());
        }
        Ok(trace)
    }

    fn note(&mut self, text: &str) {
        self.notes.push(format!("line {}: {text}", self.line));
    }

    /// A program can make any number of streams in turn, but a replay has all of them at once.
    fn merge_streams(&mut self) {
        let count = self.streams.texts.len();
        self.notes.push(format!("its {count} streams are replayed on {MERGED_STREAMS}"));
        self.streams.texts.truncate(MERGED_STREAMS.into());
        self.events.iter_mut().for_each(|event| event.stream %= MERGED_STREAMS);
    }

    fn push(&mut self, allocates: bool, block: usize, stream: u32) {
        self.events.push(Event {
            allocates,
            stream: stream as u16,
            block: block as u32,
            line: self.line,
        });
    }

    /// Returns the block's number.
    pub fn allocate(&mut self, bytes: u64, stream: &str, label: &str) -> Result<usize, Problem> {
        if bytes > LARGEST_SIZE || self.live_bytes as u64 + bytes > LARGEST_SIZE {
            return Err("the size is impossible: no GPU holds more than 256 TiB".to_owned());
        }
        let (bytes, event, block) = (bytes as usize, self.events.len(), self.blocks.len());
        let (stream, label) = (self.streams.number(stream), self.labels.number(label));
        self.push(true, block, stream);
        self.blocks.push(Block { bytes, label, allocated_at: event as u32, freed_at: None });
        self.live_bytes += bytes;
        if self.live_bytes > self.peak_live_bytes {
            (self.peak_live_bytes, self.peak_at) = (self.live_bytes, event);
        }
        Ok(block)
    }

    /// With no stream given, it is the one that allocated the block.
    pub fn free(&mut self, number: usize, stream: Option<&str>) -> Result<(), Problem> {
        let count = self.blocks.len();
        let block = self.blocks.get_mut(number).ok_or_else(|| {
            format!("it frees allocation {number}, but only {count} precede it, counted from 0")
        })?;
        if let Some(earlier) = block.freed_at.replace(self.events.len() as u32) {
            let line = self.events[earlier as usize].line;
            return Err(format!("double free of allocation {number}, first freed on line {line}"));
        }
        self.live_bytes -= block.bytes;
        let own = self.events[block.allocated_at as usize].stream.into();
        let stream = stream.map_or(own, |name| self.streams.number(name));
        self.push(false, number, stream);
        Ok(())
    }
}
