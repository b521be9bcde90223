//! The `custrata` command.

fn main() {}
