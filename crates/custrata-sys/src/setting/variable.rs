//! Environment variables.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Invalid, Result, path, switch};

const PREFIX: &str = "CUSTRATA_";

/// Every variable that users set, after `CUSTRATA_`.
pub const VARIABLES: &str = "\
    CACHE_DIR STREAMS VIRTUAL_MEMORY COMPRESSION DISK_BUDGET \
    DEVICE_BUDGET DEVICE_SOFT_LIMIT DEVICE_POOL_LIMIT \
    PINNED_BUDGET PINNED_SOFT_LIMIT PINNED_POOL_LIMIT HOST_BUDGET HOST_SOFT_LIMIT HOST_POOL_LIMIT \
    DRIVER NVRTC TRACE PROFILE TIMELINE TIME_EVERY NVTX DEBUG \
    SIM_DEVICES SIM_MEMORY SIM_SEED SIM_STEP_LIMIT SIM_VERSION SIM_WITHOUT SIM_INIT_STATUS";

/// How the variables of this repository's tests and benchmarks start.
const FOR_DEVELOPMENT: [&str; 6] = ["TEST_", "LOOM_", "ORACLE_TABLE", "PACK", "PEERS", "RECORD"];

/// A variable's value. Blanks around it do not count, such as the carriage return of a file that
/// was saved on Windows. An empty value counts as unset.
#[derive(Debug)]
pub struct Variable<'a> {
    name: &'a str,
    value: Option<OsString>,
}

impl<'a> Variable<'a> {
    /// From the process's environment.
    pub fn get(name: &'a str) -> Self {
        Self::new(name, env::var_os(name))
    }

    /// With this value.
    pub fn new(name: &'a str, value: Option<OsString>) -> Self {
        let value = value.map(|value| OsStr::from_bytes(value.as_bytes().trim_ascii()).to_owned());
        Self { name, value: value.filter(|value| !value.is_empty()) }
    }

    /// Reads it with a parser, if it is set.
    pub fn parse<T>(&self, parser: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let parsed = self.value.as_ref().map(|value| parser(&value.to_string_lossy()));
        parsed.transpose().map_err(|error| error.of(self.name))
    }

    /// Reads it as a [`path()`] to write to. A word for "off" leaves it unset.
    pub fn path(&self) -> Result<Option<PathBuf>> {
        let Some(value) = &self.value else { return Ok(None) };
        match switch(&value.to_string_lossy()) {
            Ok(false) => Ok(None),
            Ok(true) => Err(Invalid::new(value, "is not a path; say where to write, like ./out")),
            Err(_) if value.eq_ignore_ascii_case("none") => Ok(None),
            Err(_) => path(value).map(Some),
        }
        .map_err(|error| error.of(self.name))
    }

    /// Reads the value as a [`path()`] to load from. A bad path is kept, for the loader's error to
    /// show.
    pub fn library(self) -> Option<PathBuf> {
        self.value.map(|value| path(&value).unwrap_or_else(|_| value.into()))
    }
}

/// Names the `CUSTRATA_` variables that nothing reads, on standard error and at most once.
pub fn warn_of_unknown_variables() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let names = env::vars_os().map(|(name, _)| name);
    let warnings: String = names.filter_map(|name| warning(name.to_str()?)).collect();
    if !warnings.is_empty() && !WARNED.swap(true, Ordering::Relaxed) {
        _ = io::stderr().write_all(warnings.as_bytes());
    }
}

fn warning(name: &str) -> Option<String> {
    let is_known = |rest: &str| {
        VARIABLES.split(' ').any(|known| known == rest)
            || FOR_DEVELOPMENT.iter().any(|start| rest.starts_with(start))
    };
    let upper = name.to_ascii_uppercase();
    let rest = upper.strip_prefix(PREFIX).filter(|rest| name != upper || !is_known(rest))?;
    let similarity = |known: &str| strsim::normalized_damerau_levenshtein(rest, known);
    let nearest = VARIABLES.split(' ').max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    let nearest = nearest.filter(|known| similarity(known) >= 0.5);
    let hint = nearest.map(|known| format!("; did you mean {PREFIX}{known}?")).unwrap_or_default();
    Some(format!("warning: custrata ignores the unknown variable {}{hint}\n", name.escape_debug()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_in_a_path_variable_never_names_a_file() {
        let read = |text: &str| Variable::new("CUSTRATA_TRACE", Some(text.into())).path();
        assert_eq!(["", " ", "0", "OFF", "None"].map(read), [const { Ok(None) }; 5]);
        assert_eq!(["./1", " ./1\r"].map(read), [(); 2].map(|()| Ok(Some("./1".into()))));
        assert!(read("1").unwrap_err().0.starts_with("CUSTRATA_TRACE: \"1\" is not a path"));
    }

    #[test]
    fn an_unknown_variable_is_named_with_the_nearest_known_one() {
        for name in ["CUSTRATA_DEVICE_BUGDET", "CUSTRATA_DEVICEBUDGET", "custrata_device_budget"] {
            let warning = warning(name).unwrap();
            assert!(warning.contains(&format!("{name}; did you mean CUSTRATA_DEVICE_BUDGET?")));
        }
        assert!(warning("CUSTRATA_COLOUR").unwrap().ends_with("CUSTRATA_COLOUR\n"));
        assert_eq!(["CUSTRATA_HOST_BUDGET", "CUSTRATA", "PATH"].map(warning), [None, None, None]);
    }
}
