//! The library's one simulator, configured from the environment.

use std::env;
use std::io::{self, Write};
use std::str::FromStr;

use custrata_sim::{CUresult, Driver, Simulator, Version};

pub(crate) struct Library {
    pub(crate) driver: Driver,
    pub(crate) init_status: CUresult,
}

/// Unlike `eprintln!`, this cannot panic.
fn say(message: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "custrata-sim: {message}");
}

fn number<T: FromStr>(name: &str) -> Result<Option<T>, String> {
    let text = env::var_os(name).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(None),
        text => text
            .parse()
            .map(Some)
            .map_err(|_| format!("{name} must be a whole number, not {text:?}")),
    }
}

impl Library {
    /// `None`, after a message, if a setting is malformed.
    pub(crate) fn from_environment() -> Option<Self> {
        Self::configure().map_err(say).ok()
    }

    fn configure() -> Result<Self, String> {
        let mut builder = Simulator::builder()
            .on_violation(|violation| say(violation))
            .devices(number("CUSTRATA_SIM_DEVICES")?.unwrap_or(1))
            .seed(number("CUSTRATA_SIM_SEED")?.unwrap_or(0))
            .version(number("CUSTRATA_SIM_VERSION")?.map_or(Version::BINDINGS, Version::from_raw));
        if let Some(bytes) = number("CUSTRATA_SIM_MEMORY")? {
            builder = builder.device_memory(bytes);
        }
        if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
            builder = builder.visible_devices(&list);
        }
        for name in env::var("CUSTRATA_SIM_WITHOUT").unwrap_or_default().split(',') {
            builder = builder.without_function(name.trim());
        }
        let init_status = CUresult(number("CUSTRATA_SIM_INIT_STATUS")?.unwrap_or(0));
        Ok(Self { driver: builder.build().driver(), init_status })
    }
}
