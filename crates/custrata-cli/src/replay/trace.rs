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

const MAX_LINES: usize = 100_000_000;
const MAX_TITLE_LINES: usize = 20;
const MAX_STREAMS: usize = 4096;
/// How many streams replay a trace that has more than [`MAX_STREAMS`]. This divides 65,536, so the
/// result is the same if a stream's number has wrapped in an [`Event`]'s `u16`.
const MERGED_STREAMS: u16 = 256;
/// More than any GPU can address, and small enough that sums cannot overflow.
const MAX_SIZE: u64 = 1 << 48;

/// What is wrong with a line.
pub type Problem = String;

/// Whether a last line without a line ending is complete. A crash leaves such a line, but so do
/// editors and spreadsheets.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Whole,
    /// The line ends in a number that may have had more digits.
    Doubtful,
    Torn,
}

/// An allocation or a free.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// False for a free.
    pub allocates: bool,
    /// An index into [`Trace::streams`].
    pub stream: u16,
    /// An index into [`Trace::blocks`].
    pub block: u32,
    /// The event's line in the file, from 1.
    pub line: u32,
}

/// An allocation's size and lifetime.
#[derive(Debug)]
pub struct Block {
    /// The size asked for.
    pub bytes: usize,
    /// An index into [`Trace::labels`].
    pub label: u32,
    /// An index into [`Trace::events`].
    pub allocated_at: u32,
    /// An index into [`Trace::events`], or `None` if the trace never frees the block.
    pub freed_at: Option<u32>,
}

/// A parsed memory trace, in custrata's format or RMM's.
#[derive(Debug, Default)]
pub struct Trace {
    /// The allocations and frees, in order.
    pub events: Vec<Event>,
    /// The allocations, in order.
    pub blocks: Vec<Block>,
    /// The allocations' labels.
    pub labels: Interner,
    /// The streams' names.
    pub streams: Interner,
    /// The most bytes that are allocated at once.
    pub peak_live_bytes: usize,
    /// The event that first reaches the peak.
    pub peak_at: usize,
    /// Where the replay will differ from the file, or may.
    pub notes: Vec<String>,
    live_bytes: usize,
    line: u32,
}

/// Numbers distinct texts in order of appearance.
#[derive(Debug, Default)]
pub struct Interner {
    /// The texts, indexed by their numbers.
    pub texts: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Interner {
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
    let is_upper_case = !name.contains(|c: char| c.is_lowercase() || c.is_whitespace());
    is_upper_case
        && name.len() > 1
        && (name.ends_with(['!', '?']) || name.starts_with("N/") || name == "NV")
}

/// Looks for RMM's header in `first`, and below it, since spreadsheets get titles.
fn find_header(first: String, lines: &mut Lines<impl Read>) -> Result<rmm::Log, Problem> {
    let number = lines.number;
    let below = iter::from_fn(|| Some(String::from_utf8_lossy(lines.next().ok()??.0).into_owned()));
    let mut candidates = iter::once(first.clone()).chain(below.take(MAX_TITLE_LINES));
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
        if path.as_os_str() == "-" {
            return Self::from_reader(io::stdin(), path);
        }
        Self::from_reader(File::open(path).map_err(unreadable)?, path)
    }

    /// Reads a trace to its end. `name` is used in error messages only.
    pub fn from_reader(reader: impl Read, name: &Path) -> Result<Self> {
        let mut lines = Lines::new(reader);
        Self::read(&mut lines)
            .map_err(|problem| at_line(name, lines.number, ErrorKind::InvalidInput, problem))
    }

    fn read(lines: &mut Lines<impl Read>) -> Result<Self, Problem> {
        let mut trace = Self::default();
        let mut csv: Option<rmm::Log> = None;
        while let Some((line, is_ended)) = lines.next().map_err(|error| error.to_string())? {
            trace.line += 1;
            if trace.line as usize > MAX_LINES {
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
        if trace.streams.texts.len() > MAX_STREAMS {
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
    pub(super) fn allocate(
        &mut self,
        bytes: u64,
        stream: &str,
        label: &str,
    ) -> Result<usize, Problem> {
        if bytes > MAX_SIZE || self.live_bytes as u64 + bytes > MAX_SIZE {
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

    /// Without a `stream`, the free is on the stream that allocated the block.
    pub(super) fn free(&mut self, number: usize, stream: Option<&str>) -> Result<(), Problem> {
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
