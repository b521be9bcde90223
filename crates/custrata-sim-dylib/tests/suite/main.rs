//! The shared library, as custrata's loader and as other programs find it. Each case runs in a
//! process of its own, as the environment and loaded libraries belong to the process.

mod foreign;
mod loader;

use std::env;
use std::path::PathBuf;

use custrata_testkit::in_own_environment;

fn simulator_library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libcustrata_sim_dylib.so")
}

/// Runs `body` in a child whose driver is the simulator's library, unless `variables` say else.
fn with_environment(variables: &[(&str, &str)], body: impl FnOnce()) {
    let library = simulator_library();
    let variables = [&[("CUSTRATA_DRIVER", library.to_str().unwrap())], variables].concat();
    let text = in_own_environment(&variables, body);
    assert!(!text.contains("custrata-sim:"), "{text}");
}
