//! Printing results, as JSON or as aligned text.

use std::io::{self, Write};

use custrata::Result;
use serde::Serialize;

use crate::options::Format;

impl Format {
    /// Prints `report` as JSON, or else the text that `readable` makes of it.
    pub fn print<R: Serialize>(
        &self,
        report: &R,
        readable: impl FnOnce(&R) -> String,
    ) -> Result<()> {
        let text = match self.json {
            true => serde_json::to_string_pretty(report).map_err(io::Error::from)?,
            false => readable(report),
        };
        Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
    }
}

/// Aligns rows in columns. Control characters are escaped, so a cell cannot drive the terminal.
pub fn table<Row: IntoIterator<Item: ToString>>(rows: impl IntoIterator<Item = Row>) -> String {
    let cells = |row: Row| row.into_iter().map(|cell| printable(&cell.to_string())).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(cells).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = cell.chars().count().clamp(widths[column], MAX_COLUMN_WIDTH);
    }
    let line = |row: &Vec<String>| {
        let padded = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        padded.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A longer cell overhangs its column, instead of widening every row.
const MAX_COLUMN_WIDTH: usize = 60;

fn printable(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect()
}
