use serde_json::json;

use crate::{Run, custrata};

fn occupancy(cc: &str, threads: &str, registers: &str, rest: &[&str]) -> Run {
    let start = ["occupancy", "--cc", cc, "--threads", threads, "--registers", registers];
    custrata(start.iter().chain(rest))
}

#[test]
fn it_names_each_limiter() {
    let cases = [
        (["9.0", "256", "32", "0"], json!([8, 1.0, "warps"])),
        (["9.0", "256", "64", "0"], json!([4, 0.5, "registers"])),
        (["9.0", "128", "28", "115712"], json!([2, 0.125, "shared_memory"])),
        (["sm_75", "32", "16", "1KiB"], json!([16, 0.5, "blocks"])),
    ];
    for ([cc, threads, registers, shared], expected) in cases {
        let found = occupancy(cc, threads, registers, &["--shared", shared, "--json"]).json();
        assert_eq!(json!([found["blocks_per_sm"], found["occupancy"], found["limiter"]]), expected);
    }
}

#[test]
fn occupancy_gives_every_bound_and_the_best_block_size() {
    let found = occupancy("9.0", "512", "48", &["--json"]).json();
    let bounds = json!({ "warps": 4, "blocks": 32, "registers": 2, "shared_memory": 228 });
    assert_eq!((&found["bounds"], &found["best_block_size"]), (&bounds, &json!(640)));
    let text = occupancy("9.0", "512", "48", &[]).stdout;
    assert!(text.contains("32 of 64") && text.contains("640 (62.5%)"), "{text}");
}

#[test]
fn a_block_that_cannot_launch_gets_a_remedy() {
    let cases = [
        (["32", "32", "232449"], "at most 232448 bytes"),
        (["1025", "32", "0"], "at most 1024 threads"),
        (["1024", "65", "0"], "fewer registers"),
    ];
    for ([threads, registers, shared], remedy) in cases {
        let run = occupancy("9.0", threads, registers, &["--shared", shared, "--json"]);
        assert!(run.json()["blocks_per_sm"] == 0 && run.stdout.contains(remedy), "{}", run.stdout);
    }
}

#[test]
fn bad_input_is_refused_with_a_remedy() {
    assert!(occupancy("6.1", "32", "32", &[]).error().contains("choose one of 7.0"));
    assert!(occupancy("9.0", "0", "32", &[]).error().contains("at least one"));
    let malformed = occupancy("hopper", "32", "32", &[]);
    assert!(malformed.code == Some(2) && malformed.stderr.contains("like 9.0 or sm_90"));
}
