//! Graphs and capture.

mod capture;
mod explicit;
mod foreign;
mod lifetimes;
mod refusals;
mod replay;
mod temporaries;

use std::fmt::Debug;

use custrata_driver::{ErrorKind, Result};

const LEN: usize = 256;

#[track_caller]
fn kind_of(outcome: Result<impl Debug>) -> ErrorKind {
    outcome.unwrap_err().kind()
}
