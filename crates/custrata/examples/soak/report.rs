//! The figures of a run.

use std::sync::atomic::Ordering::Relaxed;

use custrata::format_size;
use custrata::sim::Backend;
use custrata::storage::Tier;
use serde_json::{Map, json};

use crate::gauges::Gauges;
use crate::workload::Workload;

pub const TIERS: [Tier; 4] = [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk];

pub fn table(backend: &Backend, workload: &Workload, gauges: &Gauges) -> String {
    let (stats, size) = (workload.gpu.storage().stats(), |bytes: u64| format_size(bytes as usize));
    let row = |name: &str, [a, b, c]: [&str; 3]| format!("{name:26}{a:>12}{b:>12}{c:>12}");
    let mut lines = vec![
        format!("driver   {}", backend.name()),
        format!("data     {} in {} objects", format_size(workload.bytes()), workload.objects()),
        format!(
            "checked  {} in {} steps; {} words were wrong\n",
            size(workload.checked_bytes.load(Relaxed)),
            workload.steps.load(Relaxed),
            workload.wrong_words.load(Relaxed),
        ),
        row("tier", ["peak", "in", "out"]),
    ];
    lines.extend(TIERS.map(|tier| {
        let it = stats.tier(tier);
        row(
            &tier.to_string(),
            [&format_size(it.peak_bytes), &size(it.bytes_in), &size(it.bytes_out)],
        )
    }));
    let [start, end] = gauges.window().map(|seconds| format!("at {seconds:.0} s"));
    lines.extend([String::new(), row("", [&start, &end, "may grow"])]);
    lines.extend(gauges.all.iter().map(|gauge| {
        let [start, end] = gauge.levels().map(|level| gauge.format(level));
        row(gauge.name, [&start, &end, &gauge.format(gauge.limit)])
    }));
    let rising = Vec::from_iter(gauges.all.iter().filter(|it| !it.is_flat()).map(|it| it.name));
    lines.push(match rising.as_slice() {
        [] => "\nevery level is flat".to_owned(),
        _ => format!("\nstill rising at the time limit: {}", rising.join(", ")),
    });
    lines.join("\n")
}

pub fn json(backend: &Backend, workload: &Workload, gauges: &Gauges) -> String {
    let stats = workload.gpu.storage().stats();
    let tiers = TIERS.map(|tier| {
        let it = stats.tier(tier);
        let figures =
            json!({"peak_bytes": it.peak_bytes, "bytes_in": it.bytes_in, "bytes_out": it.bytes_out});
        (tier.to_string(), figures)
    });
    let samples = gauges.all.iter().map(|gauge| (gauge.name.to_owned(), json!(gauge.samples)));
    let report = json!({
        "driver": backend.name(),
        "data_bytes": workload.bytes(),
        "objects": workload.objects(),
        "steps": workload.steps,
        "checked_bytes": workload.checked_bytes,
        "wrong_words": workload.wrong_words,
        "tiers": Map::from_iter(tiers),
        "flat": gauges.are_flat(),
        "sample_seconds": gauges.times,
        "samples": Map::from_iter(samples),
    });
    report.to_string()
}
