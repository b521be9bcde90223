//! A runtime's settings: what was given, what the environment adds, and the defaults.

use std::ffi::OsString;
use std::fmt::Write;
use std::path::PathBuf;

use crate::{Error, ErrorKind, Result, format_size, parse_size};

const DEFAULT_STREAMS: usize = 4;
const MOST_STREAMS: usize = 1024;

pub(super) const DEVICE: usize = 0;
pub(super) const PINNED: usize = 1;
pub(super) const HOST: usize = 2;
const TIER_NAMES: [&str; 3] = ["device", "pinned", "host"];
/// Of the free memory. The rest is for ordinary allocations, and for other programs.
const DEFAULT_PERCENT: [usize; 3] = [80, 40, 30];

/// One memory tier's limits, each of which must be at most the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tier {
    pub(super) soft_limit: Option<usize>,
    pub(super) budget: Option<usize>,
    pub(super) pool_limit: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) cache_dir: Option<PathBuf>,
    pub(super) streams: Option<usize>,
    /// The pool reads its variable itself.
    pub(super) virtual_memory: Option<bool>,
    pub(super) tiers: [Tier; 3],
    pub(super) disk_budget: Option<usize>,
}

fn variable(setting: &str) -> String {
    format!("CUSTRATA_{}", setting.to_ascii_uppercase())
}

/// A setting by both of its names, as either may have been used.
fn named(setting: &str) -> String {
    format!("{setting} ({})", variable(setting))
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Tier {
    fn limits(&mut self, tier: &str) -> [(String, &mut Option<usize>); 3] {
        [
            (format!("{tier}_soft_limit"), &mut self.soft_limit),
            (format!("{tier}_budget"), &mut self.budget),
            (format!("{tier}_pool_limit"), &mut self.pool_limit),
        ]
    }
}

impl Settings {
    fn sizes(&mut self) -> impl Iterator<Item = (String, &mut Option<usize>)> {
        let tiers =
            self.tiers.iter_mut().zip(TIER_NAMES).flat_map(|(tier, name)| tier.limits(name));
        tiers.chain([("disk_budget".to_owned(), &mut self.disk_budget)])
    }

    /// Fills in from the environment what the program has not set.
    pub(super) fn add_environment(&mut self, get: impl Fn(&str) -> Option<OsString>) -> Result<()> {
        let get = |setting: &str| {
            get(&variable(setting)).filter(|v| !v.as_encoded_bytes().trim_ascii().is_empty())
        };
        self.cache_dir = self.cache_dir.take().or_else(|| get("cache_dir").map(PathBuf::from));
        if let Some(text) = get("streams").filter(|_| self.streams.is_none()) {
            let count = text.to_str().and_then(|text| text.trim().parse().ok());
            let malformed =
                || refusal(format!("{} must be a whole number, not {text:?}", variable("streams")));
            self.streams = Some(count.ok_or_else(malformed)?);
        }
        for (name, size) in self.sizes().filter(|(_, size)| size.is_none()) {
            let parsed = get(&name).map(|text| parse_size(&text.to_string_lossy())).transpose();
            *size = parsed.map_err(|error| refusal(format!("{}: {error}", variable(&name))))?;
        }
        Ok(())
    }

    pub(super) fn check(&mut self) -> Result<()> {
        if !(1..=MOST_STREAMS).contains(&self.stream_count()) {
            let (name, count) = (named("streams"), self.stream_count());
            return Err(refusal(format!("{name} is {count}, and must be 1 to {MOST_STREAMS}")));
        }
        if self.disk_budget.is_some_and(|bytes| bytes > 0) && self.cache_dir.is_none() {
            return Err(refusal(format!(
                "{} needs a folder; set {}",
                named("disk_budget"),
                named("cache_dir")
            )));
        }
        for (tier, name) in self.tiers.iter_mut().zip(TIER_NAMES) {
            let given =
                tier.limits(name).into_iter().filter_map(|(name, size)| Some((name, (*size)?)));
            let given: Vec<_> = given.collect();
            if let Some([(inner, more), (outer, less)]) =
                given.array_windows().find(|[a, b]| a.1 > b.1)
            {
                let (inner, outer) = (named(inner), named(outer));
                return Err(refusal(format!(
                    "{inner} is {more} bytes, above {outer} of {less}; lower the first or raise the second"
                )));
            }
        }
        Ok(())
    }

    /// Gives each tier a budget, from the free device and host memory.
    pub(super) fn add_defaults(&mut self, free_device: usize, free_host: usize) {
        let free = [free_device, free_host, free_host];
        for ((tier, free), percent) in self.tiers.iter_mut().zip(free).zip(DEFAULT_PERCENT) {
            let share = (free / 100 * percent)
                .min(tier.pool_limit.map_or(usize::MAX, |limit| limit - limit / 8));
            tier.budget.get_or_insert(share.max(tier.soft_limit.unwrap_or(0)));
        }
    }

    pub(super) fn stream_count(&self) -> usize {
        self.streams.unwrap_or(DEFAULT_STREAMS)
    }

    pub(super) fn describe(&self) -> String {
        let folder = self
            .cache_dir
            .as_ref()
            .map_or("none, so no disk tier".into(), |dir| format!("{dir:?}"));
        let mut text =
            format!("{:18} {}\n{:18} {folder}\n", "streams", self.stream_count(), "cache_dir");
        for (name, size) in self.clone().sizes() {
            _ = writeln!(text, "{name:18} {}", size.map_or("not set".to_owned(), format_size));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{GIB, MIB};

    fn resolve(mut settings: Settings, environment: &[(&str, &str)]) -> Result<Settings> {
        settings.add_environment(|name| {
            environment.iter().find(|(n, _)| *n == name).map(|(_, v)| v.into())
        })?;
        settings.check()?;
        settings.add_defaults(1000 * MIB, 100 * GIB);
        Ok(settings)
    }

    #[test]
    fn the_program_beats_the_environment_which_beats_the_defaults() {
        let mut given = Settings::default();
        given.tiers[DEVICE].budget = Some(5);
        let environment = [
            ("CUSTRATA_DEVICE_BUDGET", "1GiB"),
            ("CUSTRATA_PINNED_BUDGET", " 2 mib\r"),
            ("CUSTRATA_HOST_BUDGET", " "),
            ("CUSTRATA_STREAMS", "7 "),
        ];
        let settings = resolve(given, &environment).unwrap();
        assert_eq!(settings.tiers.map(|tier| tier.budget), [5, 2 * MIB, 30 * GIB].map(Some));
        assert_eq!(settings.stream_count(), 7);
    }

    #[test]
    fn a_default_budget_fits_between_the_limits_given() {
        let environment =
            [("CUSTRATA_DEVICE_SOFT_LIMIT", "900MiB"), ("CUSTRATA_PINNED_POOL_LIMIT", "8MiB")];
        let budgets =
            resolve(Settings::default(), &environment).unwrap().tiers.map(|tier| tier.budget);
        assert_eq!(budgets[..2], [Some(900 * MIB), Some(7 * MIB)]);
    }

    #[test]
    fn contradictions_and_typos_are_refused_by_name() {
        let cases: [&[(&str, &str)]; 6] = [
            &[("CUSTRATA_DEVICE_BUDGET", "2GB"), ("CUSTRATA_DEVICE_POOL_LIMIT", "1GB")],
            &[("CUSTRATA_HOST_SOFT_LIMIT", "2GB"), ("CUSTRATA_HOST_POOL_LIMIT", "1GB")],
            &[("CUSTRATA_DISK_BUDGET", "1GB"), ("CUSTRATA_CACHE_DIR", "")],
            &[("CUSTRATA_STREAMS", "0")],
            &[("CUSTRATA_STREAMS", "many")],
            &[("CUSTRATA_PINNED_BUDGET", "lots")],
        ];
        for environment in cases {
            let message = resolve(Settings::default(), environment).unwrap_err().to_string();
            assert!(environment.iter().all(|(name, _)| message.contains(name)), "{message}");
        }
    }
}
