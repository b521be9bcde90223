//! Switching the profiler and debug mode on from the environment.

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::sys::setting::{self, Variable};

use crate::profile::Profiler;
use crate::{Context, ErrorKind, Result};

/// Runtimes of one context share its session.
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// What the environment asks for.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Diagnostics {
    table: bool,
    trace: Option<PathBuf>,
    time_every: Option<NonZeroU32>,
    nvtx: bool,
    debug: bool,
}

/// A profiler that reports when the last runtime of its context goes.
pub(super) struct Session {
    profiler: Profiler,
    asked: Diagnostics,
}

impl Diagnostics {
    pub(super) fn from_environment(get: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let get = |name| Variable::new(name, get(name));
        let switch = |name| get(name).parse(setting::switch).map(|is_on| is_on == Some(true));
        let count = |text: &str| setting::number(text, 1, u32::MAX.into()).map(|n| n as u32);
        Ok(Self {
            table: switch("CUSTRATA_PROFILE")?,
            // It is written at the end, when the working folder may be another.
            trace: get("CUSTRATA_TIMELINE").path()?.map(std::path::absolute).transpose()?,
            time_every: get("CUSTRATA_TIME_EVERY").parse(count)?.and_then(NonZeroU32::new),
            nvtx: switch("CUSTRATA_NVTX")?,
            debug: switch("CUSTRATA_DEBUG")?,
        })
    }

    pub(super) fn apply(mut self, context: &Context) -> Result<Option<Arc<Session>>> {
        if self.debug {
            context.set_debug_mode(true);
        }
        if !self.table && !self.nvtx && self.trace.is_none() {
            return Ok(None);
        }
        let mut sessions = SESSIONS.lock();
        sessions.retain(|session| session.strong_count() > 0);
        let mut known = sessions.iter().filter_map(Weak::upgrade);
        if let Some(session) = known.find(|session| session.profiler.context() == context) {
            return Ok(Some(session));
        }
        let time_every = self.time_every.map_or(1, NonZeroU32::get);
        let profiler =
            match Profiler::builder(context).time_every(time_every).nvtx(self.nvtx).start() {
                // The program has its own, and the program beats the environment.
                Err(error) if error.kind() == ErrorKind::Busy => return Ok(None),
                started => started?,
            };
        if let Some(path) = &mut self.trace {
            let ordinal = context.device().ordinal();
            if ordinal > 0 {
                path.as_mut_os_string().push(format!(".{ordinal}"));
            }
            // A bad path is better found now than after the run.
            profiler.report().save_timeline(path)?;
        }
        let session = Arc::new(Session { profiler, asked: self });
        sessions.push(Arc::downgrade(&session));
        Ok(Some(session))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let context = self.profiler.context();
        if !context.driver().is_usable() {
            return;
        }
        let report = self.profiler.report();
        if self.asked.table {
            _ = write!(io::stderr(), "custrata: profile of {:?}\n{report}", context.device());
        }
        if let Some(Err(error)) = self.asked.trace.as_ref().map(|path| report.save_timeline(path)) {
            _ = writeln!(io::stderr(), "custrata: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_read_as_people_write_them_and_typos_are_refused_by_name() {
        let debug = |text: &str| {
            Diagnostics::from_environment(|name| (name == "CUSTRATA_DEBUG").then(|| text.into()))
        };
        for (text, debug_mode) in [("1", true), (" On\r", true), ("FALSE", false), (" ", false)] {
            let expected = Diagnostics { debug: debug_mode, ..Diagnostics::default() };
            assert_eq!(debug(text).unwrap(), expected);
        }
        let message = debug("ture").unwrap_err().to_string();
        assert!(message.contains("CUSTRATA_DEBUG") && message.contains("ture"), "{message}");
    }
}
