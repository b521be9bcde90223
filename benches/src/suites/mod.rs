//! The benchmarks, by area.

mod graph;
mod launch;
mod pinned;
mod pool;
mod storage;
mod transfer;

use crate::bench::Suite;

pub const ALL: &[(&str, Suite)] = &[
    ("graph", graph::run),
    ("launch", launch::run),
    ("pinned", pinned::run),
    ("pool", pool::run),
    ("storage", storage::run),
    ("transfer", transfer::run),
];
