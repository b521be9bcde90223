//! One binary, so that it links once and packs small.

mod arrays;
mod contexts;
mod graphs;
mod handles;
mod kernels;
mod memory;
mod soundness;
mod threads;
mod transfers;
