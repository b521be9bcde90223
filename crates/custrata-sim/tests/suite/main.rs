//! The simulator, through raw driver calls.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the simulator checks every raw call")]

mod environment;
mod rules;
mod violations;
