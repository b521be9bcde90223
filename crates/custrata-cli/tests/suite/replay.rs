//! `custrata replay`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;

use custrata::pool::DevicePool;
use custrata::sim::Simulator;
use custrata::{Device, MIB};

use crate::{Run, command, run};

const RMM_LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
7,12:00:00.000001,allocate,0x7f00,1048576,0x0
7,12:00:00.000002,allocate failure,(nil),999999999999,0x0
7,12:00:00.000003,allocate,0x8f00,2000,0x55
7,12:00:00.000004,free,0x7f00,1048576,0x0
7,12:00:00.000005,allocate,0x7f00,512,0x0
";

fn replay(trace: impl AsRef<[u8]>, flags: &[&str]) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, trace).unwrap();
    run(command().args(["replay", "--driver", "sim", "--json"]).arg(file.path()).args(flags))
}

fn events_and_peak(trace: impl AsRef<[u8]>) -> [u64; 2] {
    let report = replay(trace, &[]).json();
    ["events", "peak_live_bytes"].map(|key| report[key].as_u64().unwrap())
}

fn page(trace: impl AsRef<[u8]>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    replay(trace, &["--html", file.path().to_str().unwrap()]).json();
    fs::read_to_string(file).unwrap()
}

fn recorded_programs_replay_warm_with_no_driver_call(driver: &str) {
    let workspace = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let root = std::env::var_os("CUSTRATA_PACK").map_or(workspace, PathBuf::from);
    for (name, peak_gib) in [
        ("gpt2-train", 21.64),
        ("llama-generate", 4.82),
        ("resnet50-train", 10.31),
        ("qwen-checkpointed", 11.51),
    ] {
        let trace = root.join(format!("benches/traces/{name}.trace"));
        let report =
            run(command().args(["replay", "--json", "--driver", driver]).arg(&trace)).json();
        let figure = |key: &str| report[key].as_f64().unwrap();
        assert_eq!(figure("events") as usize, fs::read_to_string(trace).unwrap().lines().count());
        assert!(
            (figure("peak_live_bytes") / f64::from(1 << 30) - peak_gib).abs() < 0.005,
            "{report}"
        );
        assert!(figure("peak_reserved_bytes") >= figure("peak_live_bytes"), "{report}");
        assert_eq!(figure("warm_driver_calls"), 0.0, "{name}");
    }
}

#[test]
fn recorded_programs_replay_warm_with_no_driver_call_simulated() {
    recorded_programs_replay_warm_with_no_driver_call("sim");
}

#[test]
#[ignore = "needs a GPU"]
fn recorded_programs_replay_warm_with_no_driver_call_real() {
    recorded_programs_replay_warm_with_no_driver_call("cuda");
}

#[test]
fn a_fault_in_a_trace_names_its_line() {
    let long = format!("+1\n+1\n+1 #{}", "x".repeat(1 << 17));
    let cases = [
        ("+1\n\nwhat\n", "not an event"),
        ("\n\nwhat,\n+1\n-0\n", "not an event"),
        ("Title\nAction,Pointer,Size\nfree,0x20,4\n", "double free"),
        ("+1\r\n\r\n+1.5\r\n", "not an event"),
        ("+1\r+2\r+-3\r", "not an event"),
        ("+1\n+1\né\n", "not an event"),
        ("+1\n-0\n-0\n", "double free of allocation 0, first freed on line 2"),
        ("+1\n+1\n-2\n", "only 2 precede it"),
        ("+1\n+1\n+99999999999999999999999\n", "impossible"),
        ("+1\n+1\n+200000000000000\n", "out of memory"),
        ("Action,Pointer,Size\nallocate,0x10,4\nfree,0x20,4\n", "double free of 0x20"),
        ("Action,Pointer,Size\nallocate,0x10,4\nallocate,0x10,4\n", "allocated again"),
        ("Action,Pointer,Size\nallocate,0x10,4\nallocate,0x20,-4\n", "not a size"),
        ("Action,Pointer,Size\n\nallocate,0x20\n", "fewer columns"),
        ("Action,Pointer,Size,Stream\n\nallocate,0x20,67\n", "fewer columns"),
        ("Action,Pointer,Size\n\nallocate,,4\n", "\"\" is not a pointer"),
        ("Pointer,Action,Size\n\n#REF!,allocate,4\n", "not a pointer"),
        ("Size,Pointer,Action\n\n#####,0x20,allocate\n", "not a size"),
        ("Action,Pointer,Size,Stream\n\nallocate,0x20,4,#N/A\n", "not a stream"),
        ("+1\n+1\n#NAME?\n", "a spreadsheet's error"),
        ("+1\n-0\n-0", "double free"),
        (&long, "longer than"),
    ];
    for (trace, problem) in cases {
        let failed = replay(trace, &[]);
        assert!(
            failed.error().contains("line 3: ") && failed.error().contains(problem),
            "{}",
            failed.stderr
        );
    }
    let failed = replay("+3000000\n\n+3000000\n", &["--limit", "4MiB"]);
    assert!(
        failed.error().contains("line 3: ") && failed.error().contains("limit of 4 MiB"),
        "{}",
        failed.stderr
    );
    assert!(run(command().args(["replay", "no-such.trace"])).error().contains("no-such.trace"));
}

#[test]
fn a_trace_reads_alike_however_it_was_saved() {
    let utf16: Vec<u8> = "\u{feff}+100\r\n+0\r\n+28 s1\r\n-0\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let untidy = "\u{feff}# a comment\r\n\r\n +100 \t\r\n+0\r+ 28  S1 #a label, too\n\n-0";
    for trace in [b"+100\n+0\n+28 s1\n-0\n", untidy.as_bytes(), &utf16] {
        assert_eq!(events_and_peak(trace), [4, 128]);
    }
    assert_eq!(events_and_peak(""), [0, 0]);
}

#[test]
fn an_rmm_log_reads_alike_after_a_spreadsheet() {
    let quoted = RMM_LOG.lines().map(|line| format!("\"{}\"\r\n", line.replace(',', "\",\"")));
    let reversed =
        RMM_LOG.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(" , ") + "\n");
    let variants = [
        RMM_LOG.to_owned(),
        format!("Memory report\n,,,,,\n{RMM_LOG}"),
        format!(
            "\u{feff}sep=;\r\n{};;;;;\r\n",
            RMM_LOG.replace(',', ";").replace("1048576", "1,048576E+06")
        ),
        RMM_LOG.replace(',', "\t").replace("2000", "2000.00").to_uppercase(),
        quoted.collect::<String>().replace("1048576", "1,048,576"),
        reversed.collect(),
        RMM_LOG.replace("\n7,", "\n#VALUE!,") + "# a, b, c, d, e, f\n#7,0,allocate,0x1,1,0\n",
    ];
    for log in variants {
        assert_eq!(events_and_peak(&log), [4, 1_050_576], "{log}");
    }
}

#[test]
fn a_line_that_a_crash_cut_short_is_left_out_and_named() {
    let last = "7,12:00:00.000006,allocate,0x9f00,67108864,0x2";
    let read = |text: String| {
        let run = replay(text, &[]);
        (run.json()["peak_live_bytes"].as_u64().unwrap(), run.stderr)
    };
    for end in ["7", ",alloc", ",0x9f", "00,", ",671", "864", "864,", "864,0x"] {
        let cut = &last[..last.find(end).unwrap() + end.len()];
        let (peak, note) = read(format!("{RMM_LOG}{cut}"));
        assert!(peak == 1_050_576 && note.contains("line 7: it is cut short"), "{cut}: {note}");
    }
    assert_eq!(read(format!("{RMM_LOG}{last}")), (67_111_376, String::new()));
    assert_eq!(read(format!("{RMM_LOG}\0\0\0")), (1_050_576, String::new()));

    let native = "+1\n".repeat(20) + "-1\n";
    for (end, bytes, expected) in [
        ("+", 20, "cut short,"),
        ("+9 s", 20, "cut short,"),
        ("-1", 20, "cut short,"),
        ("+9", 28, "no line ending"),
    ] {
        let (peak, note) = read(format!("{native}{end}"));
        assert!(peak == bytes && note.contains(expected), "{end}: {note}");
    }
}

#[test]
fn a_dash_is_standard_input() {
    let piped = |recording: &std::path::Path| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(RMM_LOG.as_bytes()).unwrap();
        drop(writer);
        let arguments = ["replay", "-", "--driver=sim", "--json"];
        run(command().args(arguments).env("CUSTRATA_TRACE", recording).stdin(Stdio::from(reader)))
    };
    assert_eq!(piped("".as_ref()).json()["peak_live_bytes"], 1_050_576);
    let recording = tempfile::NamedTempFile::new().unwrap();
    assert!(piped(recording.path()).error().contains("CUSTRATA_TRACE would overwrite"));
}

#[test]
fn a_recording_of_many_streams_and_a_long_label_replays() -> custrata::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let pool = DevicePool::new(&Device::new(&Simulator::new().driver(), 0)?.primary_context()?)?;
    let recording = pool.record_trace(&file)?;
    let _kept = pool.labelled(&"\u{9f}".repeat(100_000)).new_stream()?.alloc::<u8>(100)?;
    for _ in 0..4200 {
        pool.new_stream()?.alloc::<u8>(28)?;
    }
    recording.finish()?;
    assert_eq!(events_and_peak(fs::read(file)?), [8401, 128]);
    Ok(())
}

#[test]
fn what_a_pool_records_replays_with_its_labels_as_text() -> custrata::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let pool = DevicePool::new(&Device::new(&Simulator::new().driver(), 0)?.primary_context()?)?;
    let recording = pool.record_trace(&file)?;
    let weights = pool.labelled("<script>\"a\\b\"\n#\u{1b}").new_stream()?.alloc::<u8>(3 * MIB)?;
    drop((pool.new_stream()?.alloc::<u8>(MIB)?, weights));
    recording.finish()?;

    let trace = fs::read(&file)?;
    assert_eq!(events_and_peak(&trace), [4, 4 * MIB as u64]);
    let page = page(&trace);
    assert!(page.contains(r"<td>3 MiB<td>&#60;script&#62;&#34;a\b&#34;\n#\u{1b}<td>"), "{page}");
    assert!(!page.contains("<script") && !page.contains("http:") && !page.contains("https:"));
    Ok(())
}

#[test]
fn the_page_does_not_grow_with_the_trace() {
    let trace: String = (0..30_000).map(|n| format!("+{}\n-{n}\n", 1000 + n)).collect();
    assert!(page(trace).len() < 50_000);
    assert!(page("").contains("Largest allocations"));
}

#[test]
fn no_page_or_recording_replaces_the_trace() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "+1\n").unwrap();
    let refused = run(command().arg("replay").arg(file.path()).arg("--html").arg(file.path()));
    assert!(refused.error().contains("--html would overwrite"));
    let refused = run(command().arg("replay").arg(file.path()).env("CUSTRATA_TRACE", file.path()));
    assert!(refused.error().contains("CUSTRATA_TRACE would overwrite"));
    assert_eq!(fs::read_to_string(file).unwrap(), "+1\n");
}
