//! Settings from environment variables, for programs that do not build their own simulator.

use std::env;
use std::ops::RangeInclusive;

use custrata_sys::setting::{self, Invalid, Variable};
use custrata_sys::{Function, Version};

use crate::Builder;
use crate::simulator::MAX_DEVICES;

/// An environment variable with a value that the simulator cannot use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingError(String);

impl From<Invalid> for SettingError {
    fn from(error: Invalid) -> Self {
        Self(error.to_string())
    }
}

/// The number in a variable, unless it is unset or blank.
pub fn number(name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>, SettingError> {
    Ok(Variable::get(name).parse(|text| setting::number(text, *range.start(), *range.end()))?)
}

impl Builder {
    /// Applies those of these variables that are set.
    ///
    /// | Variable | Meaning |
    /// | --- | --- |
    /// | `CUSTRATA_SIM_DEVICES` | [`devices`](Self::devices) |
    /// | `CUDA_VISIBLE_DEVICES` | [`visible_devices`](Self::visible_devices), only with `CUSTRATA_SIM_DEVICES`: alone, it is meant for real GPUs |
    /// | `CUSTRATA_SIM_MEMORY` | [`device_memory`](Self::device_memory), such as `8GiB` |
    /// | `CUSTRATA_SIM_SEED` | [`seed`](Self::seed) |
    /// | `CUSTRATA_SIM_STEP_LIMIT` | [`step_limit`](Self::step_limit) |
    /// | `CUSTRATA_SIM_VERSION` | [`version`](Self::version), as `12080` for 12.8 |
    /// | `CUSTRATA_SIM_WITHOUT` | [`without_function`](Self::without_function), with commas between the names |
    pub fn with_environment(mut self) -> Result<Self, SettingError> {
        if let Some(count) = number("CUSTRATA_SIM_DEVICES", 0..=MAX_DEVICES as u64)? {
            self = self.devices(count as usize);
            if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
                self = self.visible_devices(&list);
            }
        }
        if let Some(bytes) = Variable::get("CUSTRATA_SIM_MEMORY").parse(setting::size)? {
            self = self.device_memory(bytes);
        }
        if let Some(seed) = number("CUSTRATA_SIM_SEED", 0..=u64::MAX)? {
            self = self.seed(seed);
        }
        if let Some(steps) = number("CUSTRATA_SIM_STEP_LIMIT", 1..=u64::MAX)? {
            self = self.step_limit(steps);
        }
        if let Some(raw) = number("CUSTRATA_SIM_VERSION", 10_000..=99_990)? {
            self = self.version(Version::from_raw(raw as u32));
        }
        let missing = Variable::get("CUSTRATA_SIM_WITHOUT").parse(|text| Ok(text.to_owned()))?;
        let missing = missing.unwrap_or_default();
        for name in missing.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            if Function::named(name).is_none() {
                return Err(SettingError(format!(
                    "CUSTRATA_SIM_WITHOUT lists {name:?}, which the simulator does not have; name \
                     functions with no `_v2`, like cuMemCreate"
                )));
            }
            self = self.without_function(name);
        }
        Ok(self)
    }
}
