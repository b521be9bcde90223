//! The timeline in Chrome's trace format.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use super::{Launch, Record, Report, Track};
use crate::{Error, ErrorKind, Result};

/// Prints as a JSON string.
struct JsonString<'a>(&'a str);

impl fmt::Display for JsonString<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            '\0'..' ' => write!(f, "\\u{:04x}", u32::from(c)),
            _ => f.write_char(c),
        })?;
        f.write_char('"')
    }
}

/// Prints exactly, so that neighbours never seem to overlap.
struct Microseconds(Duration);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

impl Report {
    /// Writes the timeline as JSON that Perfetto and `chrome://tracing` open.
    pub fn write_timeline(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
        write!(out, r#"{{"ph":"M","name":"process_name","pid":1,"args":{{"name":"custrata"}}}}"#)?;
        let mut tids = BTreeMap::new();
        for record in self.records() {
            // Thread id 1 would be taken for the process's main thread.
            let next = tids.len() + 2;
            let tid = *tids.entry(record.track).or_insert(next);
            if tid == next {
                write_track_name(&mut out, tid, record.track)?;
            }
            write_record(&mut out, tid, record)?;
        }
        writeln!(out, "]}}")?;
        out.flush()
    }

    /// [Writes the timeline](Self::write_timeline) to a file, in place of what it held.
    pub fn save_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = &crate::sys::setting::path(path)?;
        File::create(path).and_then(|file| self.write_timeline(file)).map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot write the timeline to {path:?}: {cause}"))
        })
    }
}

fn write_track_name(out: &mut impl Write, tid: usize, track: Track) -> io::Result<()> {
    let name = match track {
        Track::Stream(id) => format!("stream {id}"),
        Track::Thread(number) => format!("host thread {number}"),
    };
    writeln!(out, ",")?;
    write!(out, r#"{{"ph":"M","name":"thread_name","pid":1,"tid":{tid},"#)?;
    write!(out, r#""args":{{"name":"{name}"}}}}"#)
}

fn write_record(out: &mut impl Write, tid: usize, record: &Record) -> io::Result<()> {
    let (name, category) = (JsonString(&record.name), record.category);
    let (start, duration) = (Microseconds(record.start), Microseconds(record.duration));
    writeln!(out, ",")?;
    write!(out, r#"{{"ph":"X","name":{name},"cat":"{category}","pid":1,"tid":{tid},"#)?;
    write!(out, r#""ts":{start},"dur":{duration},"args":{{"#)?;
    if let Some(Launch { kernel, grid, block, registers, shared_bytes, blocks_per_sm }) =
        &record.launch
    {
        write!(out, r#""kernel":{},"grid":{grid:?},"block":{block:?},"#, JsonString(kernel))?;
        write!(out, r#""registers":{registers},"shared_bytes":{shared_bytes},"#)?;
        write!(out, r#""blocks_per_sm":{blocks_per_sm}"#)?;
    } else if record.bytes > 0 {
        write!(out, r#""bytes":{}"#, record.bytes)?;
    }
    write!(out, "}}}}")
}
