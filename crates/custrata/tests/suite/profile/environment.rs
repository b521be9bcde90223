//! Switching on without a change to the program.

use std::fs;

use custrata::{Result, Runtime};
use custrata_testkit::{Gpu, child_process, child_role, on_both_drivers};

use super::launch_empty;

on_both_drivers!(the_environment_gives_one_table_and_timeline_for_a_contexts_runtimes);
fn the_environment_gives_one_table_and_timeline_for_a_contexts_runtimes(gpu: &Gpu) -> Result<()> {
    let builder = Runtime::builder().context(&gpu.context);
    if child_role().is_some() {
        let (first, second, kernels) = (builder.clone().build()?, builder.build()?, gpu.kernels()?);
        assert!(gpu.context.debug_mode());
        launch_empty(&kernels, &first.stream(), 1)?;
        first.shutdown()?;
        launch_empty(&kernels, &second.stream(), 2)?;
        return second.shutdown();
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a trace.json");
    let mut child = child_process("profiled");
    let output = child
        .envs([("CUSTRATA_PROFILE", "1"), ("CUSTRATA_DEBUG", "on"), ("CUSTRATA_TIME_EVERY", "2")])
        .env("CUSTRATA_TIMELINE", &path)
        .output()?;
    let table = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && table.contains("\nlaunch         3 "), "{table}");
    assert_eq!(fs::read_to_string(&path)?.matches(r#""name":"empty""#).count(), 2);
    Ok(())
}

#[test]
fn the_table_says_how_much_work_was_still_running() -> Result<()> {
    if child_role().is_some() {
        let gpu = Runtime::builder().driver(&custrata::sim::Simulator::new().driver()).build()?;
        let (stream, (release, released)) = (gpu.stream(), std::sync::mpsc::channel::<()>());
        let mut values = stream.alloc::<u8>(1)?;
        stream.host_function(move || _ = released.recv())?;
        stream.fill(&mut values, 1)?;
        gpu.end_profile();
        drop(release);
        return gpu.shutdown();
    }
    let output = child_process("profiled").env("CUSTRATA_PROFILE", "1").output()?;
    let table = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && table.contains("1 more had not finished"), "{table}");
    Ok(())
}

#[test]
fn a_timeline_that_cannot_be_written_is_refused_at_the_start() {
    if child_role().is_some() {
        let driver = custrata::sim::Simulator::new().driver();
        let error = Runtime::builder().driver(&driver).build().unwrap_err();
        assert!(error.to_string().contains("missing/trace.json"), "{error}");
        return drop(
            custrata::profile::Profiler::start(
                &custrata::Device::new(&driver, 0).unwrap().primary_context().unwrap(),
            )
            .unwrap(),
        );
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("missing/trace.json");
    let output = child_process("profiled").env("CUSTRATA_TIMELINE", path).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn processes_that_run_together_and_exit_with_a_live_runtime_each_give_a_profile() -> Result<()> {
    if let Some(role) = child_role() {
        let runtime =
            Runtime::builder().driver(&custrata::sim::Simulator::new().driver()).build()?;
        let bytes: usize = role.parse().unwrap();
        if bytes < 3 {
            assert!(child_process(&(bytes + 1).to_string()).status()?.success());
        }
        runtime.stream().upload(&vec![0_u8; bytes])?;
        runtime.context().synchronize()?;
        std::process::exit(0);
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("a.run.json");
    // The second run takes the same names.
    for _ in 0..2 {
        let mut child = child_process("1");
        let output = child.env("CUSTRATA_PROFILE", "1").env("CUSTRATA_TIMELINE", &path).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.contains("a.run-3.json"), "{said}");
        assert_eq!(said.matches("copy host to device").count(), 3, "{said}");
        for (name, bytes) in [("a.run.json", 1), ("a.run-2.json", 2), ("a.run-3.json", 3)] {
            let timeline = fs::read_to_string(folder.path().join(name))?;
            assert!(timeline.contains(&format!(r#""bytes":{bytes}}}"#)), "{name}: {timeline}");
        }
        assert_eq!(fs::read_dir(&folder)?.count(), 3);
    }
    Ok(())
}
