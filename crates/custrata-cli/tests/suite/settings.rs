//! Flags and variables as people type them.

use crate::{command, run};

#[test]
fn a_budget_may_be_a_share_and_a_folder_in_the_home() {
    let (home, here) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let line = "bench storage --driver sim --json --data 1MiB --part 64KiB --passes 1 \
                --device-budget 0.0009765625 --spill-dir=~/spill";
    let mut command = command();
    command.args(line.split(' ')).current_dir(&here).env("HOME", home.path());
    let report = run(command.env("CUSTRATA_SIM_MEMORY", "256MiB")).json();
    assert_eq!(report["peak_bytes"]["device"], 256 << 10);
    assert!(home.path().join("spill").is_dir());
    assert_eq!(here.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_misspelt_variable_is_warned_of_once() {
    let line = "bench storage --driver sim --json --data 1KiB --part 1KiB --device-budget 1MiB";
    let run = run(command().args(line.split(' ')).env("CUSTRATA_HOST_BUGDET", "1GiB"));
    run.json();
    let warning = "CUSTRATA_HOST_BUGDET; did you mean CUSTRATA_HOST_BUDGET?";
    assert_eq!(run.stderr.matches(warning).count(), 1, "{}", run.stderr);
}
