//! Sinks, the timeline and NVTX.

use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use custrata::profile::{Profiler, Record, Sink, labelled};
use custrata::{ErrorKind, Result, Runtime};
use custrata_testkit::{Gpu, child_process, child_role, on_both_drivers};
use serde_json::{Value, json};

use super::launch_empty;

on_both_drivers!(isolated sinks_get_records_unasked_and_a_panicking_one_harms_no_other);
fn sinks_get_records_unasked_and_a_panicking_one_harms_no_other(gpu: &Gpu) -> Result<()> {
    let (kernels, stream, (send, names)) = (gpu.kernels()?, gpu.stream()?, mpsc::channel());
    let profiler = Profiler::builder(&gpu.context)
        .sink(|_: &Record| panic!("on purpose"))
        .sink(move |record: &Record| _ = send.send(record.name.clone()))
        .start()?;
    for label in ["first", "second"] {
        labelled(label, || launch_empty(&kernels, &stream, 1))?;
        assert_eq!(names.recv_timeout(Duration::from_secs(10)).as_deref(), Ok(label));
    }
    assert_eq!(profiler.finish().records().len(), 2);
    assert_eq!(names.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    Ok(())
}

on_both_drivers!(isolated a_sink_that_also_panics_when_dropped_harms_no_other);
fn a_sink_that_also_panics_when_dropped_harms_no_other(gpu: &Gpu) -> Result<()> {
    struct Broken;

    impl Sink for Broken {
        fn record(&mut self, _: &Record) {
            panic!("on purpose");
        }
    }

    impl Drop for Broken {
        fn drop(&mut self) {
            panic!("on purpose, again");
        }
    }

    let (runtime, (send, seen)) =
        (Runtime::builder().context(&gpu.context).build()?, mpsc::channel());
    let sound = move |_: &Record| _ = send.send(());
    let profiler = Profiler::builder(&gpu.context).sink(Broken).sink(sound).start()?;
    runtime.fence("only")?;
    assert_eq!(seen.recv_timeout(Duration::from_secs(5)), Ok(()));
    assert_eq!(profiler.finish().records().len(), 1);
    Ok(())
}

on_both_drivers!(isolated a_sink_may_ask_for_a_report);
fn a_sink_may_ask_for_a_report(gpu: &Gpu) -> Result<()> {
    let (runtime, (send, counts)) =
        (Runtime::builder().context(&gpu.context).build()?, mpsc::channel());
    let known = Arc::new(OnceLock::<Profiler>::new());
    let weak = Arc::downgrade(&known);
    let count = move || Some(weak.upgrade()?.get()?.report().records().len());
    let sink = move |_: &Record| _ = send.send(count());
    known.set(Profiler::builder(&gpu.context).sink(sink).start()?).unwrap();
    for earlier in 0..2 {
        runtime.fence("one")?;
        assert_eq!(counts.recv_timeout(Duration::from_secs(5)), Ok(Some(earlier)));
    }
    Ok(())
}

on_both_drivers!(isolated the_timeline_is_chrome_json_in_which_labels_stay_text);
fn the_timeline_is_chrome_json_in_which_labels_stay_text(gpu: &Gpu) -> Result<()> {
    const LABEL: &str = "a\"},{\\\n\0</script> é";
    let (kernels, first, second) = (gpu.kernels()?, gpu.stream()?, gpu.stream()?);
    let profiler = Profiler::start(&gpu.context)?;
    labelled(LABEL, || launch_empty(&kernels, &first, 1))?;
    second.upload(&[0_u8; 12])?;
    let (report, folder) = (profiler.finish(), tempfile::tempdir()?);
    let path = folder.path().join("trace.json");
    report.save_timeline(&path)?;
    let trace: Value = serde_json::from_slice(&std::fs::read(path)?).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    for record in report.records() {
        let event = events.iter().find(|event| event["name"] == *record.name).unwrap();
        let nanoseconds = |key: &str| (event[key].as_f64().unwrap() * 1e3).round() as u128;
        assert_eq!(
            ["ts", "dur"].map(nanoseconds),
            [record.start, record.duration].map(|t| t.as_nanos())
        );
        let line = events.iter().find(|e| e["name"] == "thread_name" && e["tid"] == event["tid"]);
        let (stream, key, value) = match *record.name == *LABEL {
            true => (&first, "block", json!([32, 1, 1])),
            false => (&second, "bytes", json!(12)),
        };
        assert_eq!((&event["ph"], &event["args"][key]), (&json!("X"), &value));
        assert_eq!(line.unwrap()["args"]["name"], format!("stream {}", stream.id()));
    }
    assert_eq!(events.len(), 5, "{trace}");
    assert_eq!(report.save_timeline(folder.path()).unwrap_err().kind(), ErrorKind::Io);
    Ok(())
}

const MOCK_NVTX: &str = r#"
#include <stdio.h>
int nvtxRangePushA(const char *name) { return fprintf(stderr, "<%s", name); }
int nvtxRangePop(void) { return fprintf(stderr, ">"); }
"#;

#[test]
fn nvtx_ranges_enclose_launches_copies_and_fences() {
    if child_role().is_some() {
        return custrata_testkit::simulate(custrata::sim::Simulator::builder(), |gpu| {
            let runtime = Runtime::builder().context(&gpu.context).build()?;
            let (kernels, stream) = (gpu.kernels()?, gpu.stream()?);
            launch_empty(&kernels, &stream, 1)?;
            labelled("a\0%s", || launch_empty(&kernels, &stream, 1))?;
            stream.upload(&[1_u8])?;
            runtime.fence("done")
        });
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mock.c"), MOCK_NVTX).unwrap();
    let arguments = ["-shared", "-fPIC", "mock.c", "-o", "libnvtx3interop.so.1"];
    let Ok(built) = Command::new("cc").args(arguments).current_dir(&folder).status() else {
        return eprintln!("skipped: the mock NVTX library needs a C compiler");
    };
    assert!(built.success());
    let mut child = child_process("traced");
    let output =
        child.env("LD_LIBRARY_PATH", folder.path()).env("CUSTRATA_NVTX", "1").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "<empty><a %s><copy host to device><done>");
}
