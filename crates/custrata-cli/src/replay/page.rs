//! The HTML report. It has no script and loads nothing, and its size does not grow with the trace.

use std::cmp::Reverse;
use std::fmt::Write;

use custrata::pool::{Segment, SegmentState};
use custrata::{Result, format_size};

use super::player::Player;
use super::trace::Trace;

/// The drawing's dimensions are in the units of the page's view boxes.
const MARGIN: f64 = 80.0;
const WIDTH: usize = 1000;
const HEIGHT: f64 = 300.0;
const ROWS: usize = 24;
const ROW_HEIGHT: usize = 12;
const LISTED_BLOCKS: usize = 25;
const MAX_LABEL_CHARS: usize = 200;

/// The highest live and reserved bytes among a column's events.
type Column = [usize; 2];

pub fn render(
    title: &str,
    summary: &[[String; 2]],
    trace: &Trace,
    player: &mut Player<'_>,
) -> Result<String> {
    let events_per_column = trace.events.len().div_ceil(WIDTH).max(1);
    let mut columns = vec![Column::default(); trace.events.len().div_ceil(events_per_column)];
    let (mut live, mut at_peak) = (0, Vec::new());
    player.pass(|number, pool| {
        let event = trace.events[number];
        let bytes = trace.blocks[event.block as usize].bytes;
        live = if event.allocates { live + bytes } else { live - bytes };
        let [most_live, reserved] = &mut columns[number / events_per_column];
        *most_live = live.max(*most_live);
        // Statistics are too slow to take at each event, and an untrimmed pool only grows.
        if (number + 1) % events_per_column == 0 || number + 1 == trace.events.len() {
            *reserved = pool.stats().reserved_bytes;
        }
        if number == trace.peak_at {
            at_peak = pool.layout();
            at_peak.retain(|segment| segment.state != SegmentState::Unmapped);
        }
    })?;
    let summary =
        summary.iter().map(|[name, value]| format!("<tr><th>{}<td>{}", text(name), text(value)));
    Ok(format!(
        include_str!("page.html"),
        title = text(title),
        summary = summary.collect::<String>(),
        timeline = timeline(&columns, trace.events.len()),
        peak_line = trace.events.get(trace.peak_at).map_or(0, |event| event.line),
        row_size = format_size(at_peak.iter().map(|segment| segment.bytes).sum::<usize>() / ROWS),
        layout_height = ROWS * ROW_HEIGHT,
        layout = layout(&at_peak),
        largest = largest(trace),
    ))
}

/// Escapes text for an element's content or an attribute.
fn text(raw: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '"' | '\'' => format!("&#{};", c as u32),
        _ if c.is_control() => c.escape_default().collect(),
        _ => c.to_string(),
    };
    raw.chars().map(escape).collect()
}

fn timeline(columns: &[Column], events: usize) -> String {
    let top = columns.iter().flatten().copied().max().unwrap_or(0).max(1);
    let y = |bytes: usize| 10.0 + HEIGHT * (1.0 - bytes as f64 / top as f64);
    let x = |part: usize, whole: usize| MARGIN + (WIDTH * part) as f64 / whole as f64;
    let mut svg = String::new();
    for (class, series) in [("free", 1), ("live", 0)] {
        _ = write!(svg, r#"<path class="{class}" d="M{MARGIN} {}"#, y(0));
        for (number, column) in columns.iter().enumerate() {
            _ = write!(svg, "V{:.1}H{:.1}", y(column[series]), x(number + 1, columns.len()));
        }
        _ = write!(svg, r#"V{}Z"/>"#, y(0));
    }
    for quarter in 0..=4 {
        let (bytes, right) = (top * quarter / 4, x(1, 1));
        let (level, size, across) = (y(bytes), format_size(bytes), x(quarter, 4));
        let anchor = if quarter == 4 { "end" } else { "middle" };
        _ = write!(
            svg,
            r#"<line x1="{MARGIN}" x2="{right}" y1="{level:.1}" y2="{level:.1}"/>
<text x="74" y="{level:.1}" dy="4" text-anchor="end">{size}</text>
<text x="{across}" y="330" text-anchor="{anchor}">event {}</text>"#,
            events * quarter / 4
        );
    }
    svg
}

/// Draws each pixel in the state that most of its bytes have.
fn layout(segments: &[Segment]) -> String {
    let total: usize = segments.iter().map(|segment| segment.bytes).sum();
    let pixel_bytes = total.div_ceil(ROWS * WIDTH).max(1);
    let mut live_bytes = vec![0; total.div_ceil(pixel_bytes)];
    let mut start = 0;
    for segment in segments {
        let end = start + segment.bytes;
        if segment.state == SegmentState::Live {
            let pixels = start / pixel_bytes..end.div_ceil(pixel_bytes);
            for (pixel, live) in pixels.clone().zip(&mut live_bytes[pixels]) {
                *live += end.min((pixel + 1) * pixel_bytes) - start.max(pixel * pixel_bytes);
            }
        }
        start = end;
    }
    let is_live = |bytes: &usize| 2 * bytes >= pixel_bytes;
    let (mut paths, mut labels) = ([String::new(), String::new()], String::new());
    for (row, pixels) in live_bytes.chunks(WIDTH).enumerate() {
        let (mut x, y) = (MARGIN as usize, row * ROW_HEIGHT);
        for run in pixels.chunk_by(|a, b| is_live(a) == is_live(b)) {
            _ = write!(paths[usize::from(is_live(&run[0]))], "M{x} {y}h{0}v10h-{0}z", run.len());
            x += run.len();
        }
        if row % 4 == 0 {
            let offset = format_size(row * WIDTH * pixel_bytes);
            _ = write!(labels, r#"<text x="74" y="{y}" dy="10" text-anchor="end">{offset}</text>"#);
        }
    }
    let [free, live] = paths;
    format!(r#"<path class="free" d="{free}"/><path class="live" d="{live}"/>{labels}"#)
}

fn largest(trace: &Trace) -> String {
    let mut blocks: Vec<_> = trace.blocks.iter().collect();
    blocks.sort_by_key(|block| Reverse(block.bytes));
    let rows = blocks.into_iter().take(LISTED_BLOCKS).map(|block| {
        let allocation = trace.events[block.allocated_at as usize];
        let label: String =
            trace.labels.texts[block.label as usize].chars().take(MAX_LABEL_CHARS).collect();
        let lifetime =
            block.allocated_at as usize..block.freed_at.map_or(usize::MAX, |at| at as usize);
        let cells = [
            format_size(block.bytes),
            label,
            trace.streams.texts[usize::from(allocation.stream)].clone(),
            allocation.line.to_string(),
            block
                .freed_at
                .map_or("never".to_owned(), |at| trace.events[at as usize].line.to_string()),
            if lifetime.contains(&trace.peak_at) { "yes" } else { "no" }.to_owned(),
        ];
        format!("<tr><td>{}\n", cells.map(|cell| text(&cell)).join("<td>"))
    });
    rows.collect()
}
