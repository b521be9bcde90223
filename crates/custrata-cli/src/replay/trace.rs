//! A program's allocations and frees, checked and ready to replay.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::iter;
use std::path::Path;

use custrata::{Error, ErrorKind, Result};

use super::lines::Lines;
use super::{native, rmm};

const MOST_LINES: usize = 100_000_000;
const MOST_TITLE_LINES: usize = 20;
const MOST_STREAMS: usize = 4096;
/// More than any GPU can address, and small enough that sums cannot overflow.
const LARGEST_SIZE: u64 = 1 << 48;

/// What is wrong with a line.
pub type Problem = String;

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

/// Looks for RMM's header in `first`, and below it, since spreadsheets get titles.
fn find_header(first: String, lines: &mut Lines<impl Read>) -> Result<rmm::Log, Problem> {
    let number = lines.number;
    let below = iter::from_fn(|| Some(String::from_utf8_lossy(lines.next().ok()??).into_owned()));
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
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable =
            |error| Error::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display()));
        let mut lines = Lines::new(File::open(path).map_err(unreadable)?);
        Self::read(&mut lines)
            .map_err(|problem| at_line(path, lines.number, ErrorKind::InvalidInput, problem))
    }

    pub fn read(lines: &mut Lines<impl Read>) -> Result<Self, Problem> {
        let mut trace = Self::default();
        let mut csv: Option<rmm::Log> = None;
        while let Some(line) = lines.next().map_err(|error| error.to_string())? {
            trace.line += 1;
            if trace.line as usize > MOST_LINES {
                return Err(format!("a trace may have at most {MOST_LINES} lines; split it"));
            }
            let line = String::from_utf8_lossy(line);
            if line.trim().is_empty() || line.trim_start().starts_with('#') {
                continue;
            }
            if let Some(log) = &mut csv {
                log.read(&line, &mut trace)?;
            } else if trace.events.is_empty() && !line.trim_start().starts_with(['+', '-']) {
                let line = line.into_owned();
                csv = Some(find_header(line, lines)?);
                trace.line = lines.number as u32;
            } else {
                native::read(&line, &mut trace)?;
            }
        }
        Ok(trace)
    }

    fn push(&mut self, allocates: bool, block: usize, stream: u32) -> Result<(), Problem> {
        if stream as usize >= MOST_STREAMS {
            return Err(format!("a trace may have at most {MOST_STREAMS} streams; merge some"));
        }
        self.events.push(Event {
            allocates,
            stream: stream as u16,
            block: block as u32,
            line: self.line,
        });
        Ok(())
    }

    /// Returns the block's number.
    pub fn allocate(&mut self, bytes: u64, stream: &str, label: &str) -> Result<usize, Problem> {
        if bytes > LARGEST_SIZE || self.live_bytes as u64 + bytes > LARGEST_SIZE {
            return Err("the size is impossible: no GPU holds more than 256 TiB".to_owned());
        }
        let (bytes, event, block) = (bytes as usize, self.events.len(), self.blocks.len());
        let (stream, label) = (self.streams.number(stream), self.labels.number(label));
        self.push(true, block, stream)?;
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
        self.push(false, number, stream)
    }
}
