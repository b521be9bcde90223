//! A runtime's settings: what was given, what the environment adds, and the defaults.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::path::PathBuf;

use custrata_driver::sys::setting::{self, Variable};

use crate::{Device, Error, ErrorKind, MemoryLimit, Result, format_size};

const DEFAULT_STREAMS: usize = 4;
const MAX_STREAMS: usize = 1024;

pub(super) const DEVICE: usize = 0;
pub(super) const PINNED: usize = 1;
pub(super) const HOST: usize = 2;
const TIER_NAMES: [&str; 3] = ["device", "pinned", "host"];
/// Each tier's default budget, in percent of the free memory. The rest is for ordinary
/// allocations, and for other programs.
const DEFAULT_PERCENT: [usize; 3] = [80, 40, 30];

/// One memory tier's limits, each of which must be at most the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TierLimits {
    pub(super) soft_limit: Option<usize>,
    pub(super) budget: Option<usize>,
    pub(super) pool_limit: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) cache_dir: Option<PathBuf>,
    pub(super) streams: Option<usize>,
    pub(super) virtual_memory: Option<bool>,
    pub(super) compression: Option<bool>,
    pub(super) tiers: [TierLimits; 3],
    pub(super) disk_budget: Option<usize>,
    /// Limits that came as text, until the size of their tier is known. A limit that is also
    /// set in bytes ignores its entry here.
    unresolved: BTreeMap<String, MemoryLimit>,
    /// The program has turned the folder off, so `CUSTRATA_CACHE_DIR` is ignored.
    is_folder_off: bool,
}

/// Where a setting is kept, which also says how its text is read.
enum Field<'a> {
    Streams(&'a mut Option<usize>),
    Folder(&'a mut Option<PathBuf>),
    Switch(&'a mut Option<bool>),
    /// A limit in bytes, and the index of its memory tier. The disk's has no index.
    Limit(&'a mut Option<usize>, Option<usize>),
}

fn variable(setting: &str) -> String {
    format!("CUSTRATA_{}", setting.to_ascii_uppercase())
}

/// A setting by both of its names, as either may have been used.
fn named(setting: &str) -> String {
    format!("{setting} ({})", variable(setting))
}

fn invalid_input(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn disk_needs_folder() -> Error {
    invalid_input(format!("{} needs a folder; set {}", named("disk_budget"), named("cache_dir")))
}

impl TierLimits {
    fn limits(&mut self, tier: &str) -> [(String, &mut Option<usize>); 3] {
        [
            (format!("{tier}_soft_limit"), &mut self.soft_limit),
            (format!("{tier}_budget"), &mut self.budget),
            (format!("{tier}_pool_limit"), &mut self.pool_limit),
        ]
    }
}

fn stream_count(text: &str) -> Result<usize, setting::Invalid> {
    setting::number(text, 1, MAX_STREAMS as u64).map(|count| count as usize)
}

impl Settings {
    /// Every setting. A row here gives it its variable, and its name in Python and C.
    fn fields(&mut self) -> Vec<(String, Field<'_>)> {
        let plain = [
            ("streams", Field::Streams(&mut self.streams)),
            ("cache_dir", Field::Folder(&mut self.cache_dir)),
            ("virtual_memory", Field::Switch(&mut self.virtual_memory)),
            ("compression", Field::Switch(&mut self.compression)),
        ];
        let limits = self.tiers.iter_mut().enumerate().flat_map(|(index, tier)| {
            let limits = tier.limits(TIER_NAMES[index]);
            limits.map(|(name, bytes)| (name, Field::Limit(bytes, Some(index))))
        });
        let disk = ("disk_budget".to_owned(), Field::Limit(&mut self.disk_budget, None));
        let plain = plain.into_iter().map(|(name, field)| (name.to_owned(), field));
        plain.chain(limits).chain([disk]).collect()
    }

    pub(super) fn names() -> Vec<String> {
        Self::default().fields().into_iter().map(|(name, _)| name).collect()
    }

    /// Parses `value` into the setting of this name.
    pub(super) fn set(&mut self, name: &str, value: &OsStr) -> Result<()> {
        let Some((_, field)) = self.fields().into_iter().find(|(known, _)| known == name) else {
            let names = Self::names().join(", ");
            return Err(invalid_input(format!(
                "there is no setting {name:?}; choose from {names}"
            )));
        };
        let (text, of) = (value.to_string_lossy(), |error: setting::Invalid| error.of(name));
        match field {
            Field::Streams(count) => *count = Some(stream_count(&text).map_err(of)?),
            Field::Folder(folder) => {
                *folder = Variable::new(name, Some(value.into())).path()?;
                self.is_folder_off = folder.is_none() && !text.trim().is_empty();
            }
            Field::Switch(is_on) => *is_on = Some(setting::switch(&text).map_err(of)?),
            Field::Limit(bytes, _) => {
                *bytes = None;
                let limit = MemoryLimit(setting::amount(&text).map_err(of)?);
                self.unresolved.insert(name.to_owned(), limit);
            }
        }
        Ok(())
    }

    /// Fills in from the environment what the program has not set, and expands its folder.
    pub(super) fn add_environment(&mut self, get: impl Fn(&str) -> Option<OsString>) -> Result<()> {
        let (mut limits, is_folder_off) = (self.unresolved.clone(), self.is_folder_off);
        for (name, field) in self.fields() {
            let upper = variable(&name);
            let variable = Variable::new(&upper, get(&upper));
            match field {
                Field::Streams(count @ None) => *count = variable.parse(stream_count)?,
                Field::Folder(folder @ None) if !is_folder_off => *folder = variable.path()?,
                Field::Folder(Some(folder)) => {
                    *folder = setting::path(&folder).map_err(|error| error.of(&name))?;
                }
                Field::Switch(is_on @ None) => *is_on = variable.parse(setting::switch)?,
                Field::Limit(None, _) if !limits.contains_key(&name) => {
                    limits
                        .extend(variable.parse(setting::amount)?.map(|it| (name, MemoryLimit(it))));
                }
                _ => {}
            }
        }
        self.unresolved = limits;
        Ok(())
    }

    /// Turns each limit that came as text into bytes.
    pub(super) fn resolve_limits(&mut self, device: &Device) -> Result<()> {
        let (limits, folder) = (std::mem::take(&mut self.unresolved), self.cache_dir.clone());
        for (name, field) in self.fields() {
            if let (Field::Limit(bytes @ None, tier), Some(limit)) = (field, limits.get(&name)) {
                *bytes = Some(match (tier, &folder) {
                    (Some(DEVICE), _) => limit.on_device(device)?,
                    (Some(_), _) => limit.on_host()?,
                    (None, Some(folder)) => limit.on_disk(folder)?,
                    (None, None) => limit.resolve(|| Err(disk_needs_folder()))?,
                });
            }
        }
        Ok(())
    }

    pub(super) fn check(&mut self) -> Result<()> {
        if !(1..=MAX_STREAMS).contains(&self.stream_count()) {
            let (name, count) = (named("streams"), self.stream_count());
            return Err(invalid_input(format!(
                "{name} is {count}, and must be 1 to {MAX_STREAMS}"
            )));
        }
        if self.disk_budget.is_some_and(|bytes| bytes > 0) && self.cache_dir.is_none() {
            return Err(disk_needs_folder());
        }
        for (tier, name) in self.tiers.iter_mut().zip(TIER_NAMES) {
            let given =
                tier.limits(name).into_iter().filter_map(|(name, size)| Some((name, (*size)?)));
            let given: Vec<_> = given.collect();
            if let Some([(inner, more), (outer, less)]) =
                given.array_windows().find(|[a, b]| a.1 > b.1)
            {
                let (inner, outer) = (named(inner), named(outer));
                return Err(invalid_input(format!(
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
        let (mut text, streams) = (String::new(), self.stream_count());
        for (name, field) in self.clone().fields() {
            let value = match field {
                Field::Streams(_) => Some(streams.to_string()),
                Field::Folder(None) => Some("none, so no disk tier".to_owned()),
                Field::Folder(Some(folder)) => Some(format!("{folder:?}")),
                Field::Switch(is_on) => is_on.map(|is_on| if is_on { "on" } else { "off" }.into()),
                Field::Limit(bytes, _) => bytes.map(format_size),
            };
            _ = writeln!(text, "{name:18} {}", value.as_deref().unwrap_or("not set"));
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
        let simulator = custrata_sim::Simulator::builder().device_memory(2000 * MIB).build();
        settings.resolve_limits(&Device::new(&simulator.driver(), 0)?)?;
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
    fn a_share_is_of_the_whole_tier() {
        let (folder, mut given) = (tempfile::tempdir().unwrap(), Settings::default());
        given.set("device_budget", "0.25".as_ref()).unwrap();
        given.set("cache_dir", folder.path().join("not/yet").as_ref()).unwrap();
        let environment = [
            ("CUSTRATA_DEVICE_BUDGET", "1"),
            ("CUSTRATA_DEVICE_POOL_LIMIT", "1.0"),
            ("CUSTRATA_HOST_BUDGET", "50%"),
            ("CUSTRATA_DISK_BUDGET", "0.5"),
        ];
        let Settings { tiers, disk_budget, .. } = resolve(given, &environment).unwrap();
        assert_eq!(
            (tiers[DEVICE].budget, tiers[DEVICE].pool_limit),
            (Some(500 * MIB), Some(2000 * MIB))
        );
        assert_eq!(tiers[HOST].budget, crate::plumbing::total_memory().map(|bytes| bytes / 2));
        let disk = rustix::fs::statvfs(folder.path()).unwrap();
        assert_eq!(disk_budget, Some((disk.f_blocks * disk.f_frsize / 2) as usize));
    }

    #[test]
    fn the_last_value_that_a_program_gives_wins() {
        for (values, bytes) in [(["50%", "4096"], 4096), (["4096", "50%"], 1000 * MIB)] {
            let mut given = Settings::default();
            values.iter().for_each(|text| given.set("device_budget", text.as_ref()).unwrap());
            assert_eq!(resolve(given, &[]).unwrap().tiers[DEVICE].budget, Some(bytes));
        }
    }

    #[test]
    fn a_folder_given_as_text_reads_as_its_variable_does() {
        let folder = |text: &str| {
            let mut given = Settings::default();
            given.set("cache_dir", text.as_ref())?;
            resolve(given, &[("CUSTRATA_CACHE_DIR", "other")]).map(|settings| settings.cache_dir)
        };
        assert_eq!(["off", "None", "0"].map(|text| folder(text).unwrap()), [None, None, None]);
        assert_eq!(folder(" ./off\r").unwrap(), Some("./off".into()));
        assert_eq!(folder("").unwrap(), Some("other".into()));
        assert!(folder("true").unwrap_err().to_string().contains("cache_dir"));
    }

    #[test]
    fn no_settings_variable_is_warned_of() {
        for name in Settings::names() {
            let is_known = setting::VARIABLES.split(' ').any(|it| it.eq_ignore_ascii_case(&name));
            assert!(is_known, "add {name} to `setting::VARIABLES`");
        }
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
        let cases: [&[(&str, &str)]; 9] = [
            &[("CUSTRATA_DEVICE_BUDGET", "2GB"), ("CUSTRATA_DEVICE_POOL_LIMIT", "1GB")],
            &[("CUSTRATA_HOST_SOFT_LIMIT", "2GB"), ("CUSTRATA_HOST_POOL_LIMIT", "1GB")],
            &[("CUSTRATA_DISK_BUDGET", "1GB"), ("CUSTRATA_CACHE_DIR", "")],
            &[("CUSTRATA_DISK_BUDGET", "80%"), ("CUSTRATA_CACHE_DIR", "off")],
            &[("CUSTRATA_CACHE_DIR", "$SCRATCH/kv")],
            &[("CUSTRATA_VIRTUAL_MEMORY", "maybe")],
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
