//! RMM's CSV log, `Thread,Time,Action,Pointer,Size,Stream`, also as a spreadsheet re-saves it:
//! with other separators, quotes, reordered columns and reformatted numbers.

use std::collections::HashMap;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::trace::{Ending, Problem, Trace, excerpt, is_spreadsheet_error};

const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];

pub struct Log {
    reader: Reader,
    /// The column indices of the action, the pointer and the size.
    columns: [usize; 3],
    stream_column: Option<usize>,
    live: HashMap<u64, usize>,
}

fn fields(reader: &mut Reader, line: &str) -> Vec<String> {
    reader.reset();
    let (mut input, mut output, mut len) = (line.as_bytes(), vec![0; line.len() + 1], 0);
    let mut fields = Vec::new();
    loop {
        let (outcome, read, written) = reader.read_field(input, &mut output[len..]);
        (input, len) = (&input[read..], len + written);
        match outcome {
            ReadFieldResult::Field { .. } => {
                let field = String::from_utf8_lossy(&output[..std::mem::take(&mut len)]);
                fields.push(field.trim().trim_matches('"').to_ascii_lowercase());
            }
            ReadFieldResult::InputEmpty => {}
            ReadFieldResult::OutputFull | ReadFieldResult::End => return fields,
        }
    }
}

impl Log {
    /// `None` if the line is not the header.
    pub fn from_header(line: &str) -> Option<Self> {
        SEPARATORS.into_iter().find_map(|separator| {
            let mut reader = ReaderBuilder::new().delimiter(separator).build();
            let names = fields(&mut reader, line);
            let column = |wanted| names.iter().position(|name| name == wanted);
            let columns = [column("action")?, column("pointer")?, column("size")?];
            Some(Self { reader, columns, stream_column: column("stream"), live: HashMap::new() })
        })
    }

    /// The number of fields up to the last one that is read.
    fn width(&self) -> usize {
        self.columns.into_iter().chain(self.stream_column).max().unwrap_or(0) + 1
    }

    /// Whether a line that starts with `#` is a row, with a spreadsheet's error in its first cell.
    pub fn is_row(&mut self, line: &str) -> bool {
        let fields = fields(&mut self.reader, line);
        let first = fields.first().map(|cell| cell.to_ascii_uppercase()).unwrap_or_default();
        let is_too_narrow = first.len() > 1 && first.bytes().all(|byte| byte == b'#');
        fields.len() >= self.width() && (is_too_narrow || is_spreadsheet_error(&first))
    }

    /// Says whether a last line without a line ending is complete.
    pub fn ending(&mut self, line: &str) -> Ending {
        let fields = fields(&mut self.reader, line);
        match fields.split_last() {
            _ if fields.iter().all(String::is_empty) => Ending::Whole,
            Some(_) if fields.len() > self.width() => Ending::Whole,
            Some((last, _)) if fields.len() == self.width() && !["", "0x"].contains(&&**last) => {
                let is_stream = self.stream_column == Some(fields.len() - 1);
                if is_stream { Ending::Whole } else { Ending::Doubtful }
            }
            _ => Ending::Torn,
        }
    }

    pub fn read(&mut self, line: &str, trace: &mut Trace) -> Result<(), Problem> {
        let fields = fields(&mut self.reader, line);
        if fields.iter().all(String::is_empty) {
            return Ok(());
        }
        if fields.len() < self.width() {
            return Err(format!(
                "{} has fewer columns than the header; complete the row, or delete it",
                excerpt(line)
            ));
        }
        let [action, pointer, size] = self.columns.map(|column| &fields[column]);
        // A failure allocated nothing, and joined logs repeat the header.
        if ["allocate failure", "action"].contains(&action.as_str()) {
            return Ok(());
        }
        let stream = self.stream_column.map_or("0", |column| &fields[column]);
        let bad_cell = |cell: &str, expected: &str| {
            format!("{} is not {expected}; restore the cell from the original log", excerpt(cell))
        };
        let pointer = address(pointer).ok_or_else(|| bad_cell(pointer, "a pointer"))?;
        if stream.starts_with('#') {
            return Err(bad_cell(stream, "a stream"));
        }
        let stream = if stream.is_empty() { "0" } else { stream };
        let stream = address(stream).map_or_else(|| stream.to_owned(), |number| number.to_string());
        match action.as_str() {
            // RMM logs an empty allocation with a null pointer.
            "allocate" | "free" if pointer == 0 => Ok(()),
            "allocate" => {
                let bytes = quantity(size).ok_or_else(|| bad_cell(size, "a size in bytes"))?;
                match self.live.insert(pointer, trace.allocate(bytes, &stream, "")?) {
                    Some(_) => Err(format!("{pointer:#x} is allocated again before it is freed")),
                    None => Ok(()),
                }
            }
            "free" => {
                let unknown = || {
                    format!("double free of {pointer:#x}, or the log starts after its allocation")
                };
                trace.free(self.live.remove(&pointer).ok_or_else(unknown)?, Some(&stream))
            }
            _ => Err(format!("the action {} is neither allocate nor free", excerpt(action))),
        }
    }
}

fn address(text: &str) -> Option<u64> {
    match text {
        "(nil)" => Some(0),
        _ => u64::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok(),
    }
}

/// Reads `1048576`, and what a spreadsheet makes of it: `1,048,576`, `1048576.00` or `1,05e+06`.
fn quantity(text: &str) -> Option<u64> {
    let groups: Vec<_> = text.split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}']).collect();
    let digits =
        |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
    let thousands = match groups.split_last()? {
        (decimals, whole @ [_, ..]) if ["0", "00"].contains(decimals) => whole,
        _ => &groups,
    };
    if thousands.iter().all(digits) && thousands[1..].iter().all(|group| group.len() == 3) {
        return Some(thousands.concat().parse().unwrap_or(u64::MAX));
    }
    let value: f64 = text.replace(',', ".").parse().ok()?;
    (value >= 0.0 && value.fract() == 0.0).then_some(value as u64)
}
