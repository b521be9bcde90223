//! Small concurrent programs on the library's own code, which loom runs under many schedules.
//!
//! `cargo xtask test loom` builds them with `--cfg custrata_loom`. Besides its own assertions, a model
//! fails on a deadlock, on a panic in any thread, and on any race or leak that the simulator sees.

#![cfg(custrata_loom)]
#![allow(clippy::unit_arg, reason = "each side of a race gives a `Result`")]

mod completions;
mod harness;
mod pool;
mod storage;
mod streams;
mod threads;
