//! The soak, briefly.

use std::process::Command;

use custrata::MIB;

use crate::{example, json_of};

fn soak(flags: &[&str]) -> Command {
    let mut command = example("soak");
    command.args(["--budget=256KiB", "--seconds=2"]).args(flags);
    command
}

fn finds_no_wrong_byte_and_no_leak(driver: &str) {
    let report = json_of(&mut soak(&["--driver", driver])).unwrap();
    let [data, checked] = ["data_bytes", "checked_bytes"].map(|key| report[key].as_u64().unwrap());
    assert!(data >= 3 * MIB as u64 && checked > data && report["wrong_words"] == 0, "{report}");
}

// Not `on_both_drivers!`, whose three seeds would not reach the other process.
#[test]
fn finds_no_wrong_byte_and_no_leak_simulated() {
    finds_no_wrong_byte_and_no_leak("sim");
}

#[test]
#[ignore = "needs a GPU"]
fn finds_no_wrong_byte_and_no_leak_real() {
    finds_no_wrong_byte_and_no_leak("cuda");
}

#[test]
fn each_check_can_fail() {
    let faults = "--provoke=wrong-word,host-leak,device-leak,pool-leak,descriptor-leak";
    let message = json_of(&mut soak(&["--driver=sim", "--threads=2", faults])).unwrap_err();
    assert!(message.contains("were wrong"), "{message}");
    for gauge in
        ["device pool", "other device memory (all)", "other host memory", "heap", "descriptors"]
    {
        assert!(message.contains(&format!("{gauge} grew")), "{message}");
    }
}

#[test]
fn a_budget_that_the_threads_could_fill_is_refused() {
    let message = json_of(&mut soak(&["--driver=sim", "--threads=100"])).unwrap_err();
    assert!(message.contains("from 400 KiB"), "{message}");
}
