//! One binary, so that it links once and packs small.

mod disk;
mod manager;
mod resident;
