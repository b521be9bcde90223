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
