//! Switching the profiler and debug mode on from the environment.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::sync::Arc;

use custrata_driver::sys::setting::{self, Variable};

use crate::profile::{Outputs, Profiler, Session};
use crate::{Context, Result};

/// What the environment asks for.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Diagnostics {
    outputs: Outputs,
    time_every: Option<NonZeroU32>,
    nvtx: bool,
    debug: bool,
}

impl Diagnostics {
    pub(super) fn from_environment(get: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let get = |name| Variable::new(name, get(name));
        let switch = |name| get(name).parse(setting::switch).map(|is_on| is_on == Some(true));
        let count = |text: &str| setting::number(text, 1, u32::MAX.into()).map(|n| n as u32);
        Ok(Self {
            outputs: Outputs {
                table: switch("CUSTRATA_PROFILE")?,
                // The timeline is written at the end, by when the working folder may have changed.
                timeline: get("CUSTRATA_TIMELINE").path()?.map(std::path::absolute).transpose()?,
            },
            time_every: get("CUSTRATA_TIME_EVERY").parse(count)?.and_then(NonZeroU32::new),
            nvtx: switch("CUSTRATA_NVTX")?,
            debug: switch("CUSTRATA_DEBUG")?,
        })
    }

    pub(super) fn apply(self, context: &Context) -> Result<Option<Arc<Session>>> {
        if self.debug {
            context.set_debug_mode(true);
        }
        if !self.nvtx && self.outputs == Outputs::default() {
            return Ok(None);
        }
        let time_every = self.time_every.map_or(1, NonZeroU32::get);
        Session::join(
            Profiler::builder(context).time_every(time_every).nvtx(self.nvtx),
            self.outputs,
        )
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
