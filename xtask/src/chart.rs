//! The README's chart, drawn from the tables that the benchmarks print.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use crate::{Result, root};

const CHART: &str = "docs/speed.svg";

/// A benchmark's row whose ratio is "times faster", and the words for it and its baseline.
const BARS: [(&str, &str, &str); 8] = [
    ("Allocate and free 1 MiB, untyped", "Allocate and free 1 MiB", "the fastest other pool"),
    ("gpt2-train, warm, untyped", "GPT-2 training's allocations", "the fastest other pool"),
    ("llama-generate, warm, untyped", "Llama generation's allocations", "the fastest other pool"),
    ("Grow by 1 GiB", "Pin 1 GiB", "cuMemHostAlloc"),
    ("1 GiB Vec, Up", "Upload a 1 GiB Vec", "the driver"),
    ("4,096 copies of 64 KiB, Up", "Upload 4,096 small buffers", "a call each"),
    ("Launch with three tracked buffers, times faster", "Launch a kernel", "cudarc"),
    (
        "Read, modify and write back 4 times the budget",
        "Update 4 times the budget",
        "a hand-written pipeline",
    ),
];

const LEFT: f64 = 230.0;
const LONGEST: f64 = 330.0;
const TOP: usize = 44;
const ROW: usize = 28;

pub fn write(tables: &Path) -> Result<()> {
    let text = fs::read_to_string(tables)
        .map_err(|error| format!("cannot read {}: {error}", tables.display()))?;
    Ok(fs::write(root().join(CHART), draw(&text)?)?)
}

fn ratio(tables: &str, work: &str) -> Result<f64> {
    let rows = tables.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let mut ratios = rows.filter_map(|cells| match cells[..] {
        [_, name, _, _, ratio, ..] if name == work => ratio.parse::<f64>().ok(),
        _ => None,
    });
    let ratio = ratios.next_back().filter(|ratio| ratio.is_finite() && *ratio > 0.0);
    ratio.ok_or_else(|| format!("no ratio for {work:?}; run `peers`, then every benchmark").into())
}

fn draw(tables: &str) -> Result<String> {
    let ratios = BARS.iter().map(|(work, ..)| ratio(tables, work)).collect::<Result<Vec<_>>>()?;
    let unit = LONGEST / ratios.iter().copied().fold(1.0, f64::max);
    let (even, bottom) = (LEFT + unit, TOP + ROW * BARS.len());
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="16" y="26" font-size="15" font-weight="bold">Times faster than the baseline in the same run</text>
"##,
        bottom + 26
    );
    for (row, ((_, work, baseline), ratio)) in BARS.iter().zip(ratios).enumerate() {
        let (top, width) = (TOP + ROW * row, unit * ratio);
        let (line, before, after) = (top + 15, LEFT - 10.0, LEFT + width.max(unit) + 8.0);
        writeln!(
            svg,
            r##"<text x="{before}" y="{line}" text-anchor="end">{work}</text>
<rect x="{LEFT}" y="{top}" width="{width:.0}" height="20" fill="#2f6fb3"/>
<text x="{after:.0}" y="{line}"><tspan font-weight="bold">{ratio:.1}×</tspan> <tspan fill="#59636e">{baseline}</tspan></text>"##
        )?;
    }
    writeln!(
        svg,
        r##"<path d="M{even:.0} {}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>
<text x="{even:.0}" y="{}" text-anchor="middle" fill="#59636e">1×</text>
</svg>"##,
        TOP - 4,
        bottom + 15
    )?;
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_shows_the_published_figures() -> Result<()> {
        let published = draw(&fs::read_to_string(root().join("docs/performance.md"))?)?;
        let remedy = "run `cargo xtask chart docs/performance.md`";
        assert!(published == fs::read_to_string(root().join(CHART))?, "{remedy}");
        Ok(())
    }

    #[test]
    fn a_row_without_a_peer_is_named() {
        let error = draw("| Allocate and free 1 MiB, untyped | 30 ns | no peer's figure |  |  |");
        assert!(error.unwrap_err().to_string().contains("Allocate and free 1 MiB, untyped"));
    }
}
