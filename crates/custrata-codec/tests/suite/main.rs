//! The codes on the CPU, and the kernels against them.

mod cpu;
mod data;
mod kernels;
