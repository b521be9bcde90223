//! The handles that every program uses.

mod buffers;
mod dropping;
mod launches;
mod ordering;
mod tables;
mod waits;
