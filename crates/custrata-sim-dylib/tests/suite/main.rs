//! The shared library, as custrata's loader and as other programs find it. Each case runs in a
//! process of its own, as the environment and loaded libraries belong to the process.

mod foreign;
mod loader;

use std::env;
use std::path::PathBuf;

use custrata_testkit::{child_process, child_role};

fn simulator_library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libcustrata_sim_dylib.so")
}

/// Runs `body` in a child whose driver is the simulator's library, unless `variables` say else.
fn with_environment(variables: &[(&str, &str)], body: impl FnOnce()) {
    let role = format!("{variables:?}");
    match child_role() {
        Some(given) if given == role => body(),
        Some(_) => {}
        None => {
            let mut child = child_process(&role);
            child.env("CUSTRATA_DRIVER", simulator_library()).envs(variables.iter().copied());
            let output = child.output().unwrap();
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.success() && text.contains("1 passed"), "{text}");
            assert!(!text.contains("custrata-sim:"), "{text}");
        }
    }
}
