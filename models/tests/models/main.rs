//! Small concurrent programs on the library's own code, which loom runs under many schedules.
//!
//! `cargo xtask loom` builds them with `--cfg custrata_loom`. Besides its own assertions, a model
//! fails on a deadlock, on a panic in any thread, and on any race or leak that the simulator sees.

#![cfg(custrata_loom)]

mod completions;
mod harness;
mod pool;
mod storage;
mod streams;
