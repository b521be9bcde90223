//! The benchmarks, by area.

mod codec;
mod completion;
mod files;
mod graph;
mod instance;
mod launch;
mod pinned;
mod pool;
mod profile;
mod storage;
mod transfer;

use crate::bench::Suite;

pub const ALL: &[(&str, Suite)] = &[
    ("codec", codec::run),
    ("completion", completion::run),
    ("files", files::run),
    ("objects", storage::run_small),
    ("compression", storage::run_compressed),
    ("graph", graph::run),
    ("instance", instance::run),
    ("launch", launch::run),
    ("pinned", pinned::run),
    ("pool", pool::run),
    ("pool-streams", pool::run_on_streams),
    ("profile", profile::run),
    ("storage", storage::run),
    ("transfer", transfer::run),
];
