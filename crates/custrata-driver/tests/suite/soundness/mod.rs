//! What safe code can try where two features meet.

mod current;
mod forked;
mod host_functions;
mod mixed;
mod shared_streams;
mod sizes;
mod unruly;

use std::fmt::Debug;

use custrata_driver::{ErrorKind, Result};

#[track_caller]
fn kind_of(outcome: Result<impl Debug>) -> ErrorKind {
    outcome.unwrap_err().kind()
}
