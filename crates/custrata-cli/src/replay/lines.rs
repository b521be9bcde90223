//! A text file as lines, however it was saved: any line ending, and UTF-8 or UTF-16 with a BOM.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

pub const MAX_LINE_BYTES: usize = 1 << 16;

pub struct Lines<R> {
    text: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    line: Vec<u8>,
    after_return: bool,
    /// The number of the line last asked for, from 1.
    pub number: usize,
}

impl<R: Read> Lines<R> {
    pub fn new(file: R) -> Self {
        let decoded =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Self { text: BufReader::new(decoded), line: Vec::new(), after_return: false, number: 0 }
    }

    /// The next line without its ending, and whether it had one.
    pub fn next(&mut self) -> io::Result<Option<(&[u8], bool)>> {
        self.line.clear();
        self.number += 1;
        if self.after_return && self.text.fill_buf()?.first() == Some(&b'\n') {
            self.text.consume(1);
        }
        loop {
            let available = self.text.fill_buf()?;
            let end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let len = end.unwrap_or(available.len());
            self.line.extend_from_slice(&available[..len]);
            self.after_return = available.get(len) == Some(&b'\r');
            if self.line.len() > MAX_LINE_BYTES {
                return Err(io::Error::other(format!(
                    "a line is longer than {MAX_LINE_BYTES} bytes; is this a trace?"
                )));
            }
            if available.is_empty() {
                // After a power cut, a file can end in zeros.
                let last = self.line.iter().rposition(|&byte| byte != 0);
                return Ok(last.map(|last| (&self.line[..=last], false)));
            }
            self.text.consume(len + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(Some((&self.line, true)));
            }
        }
    }
}
