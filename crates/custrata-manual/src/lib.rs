//! Makes doctests of the code in the README and the manual. `build.rs` prepares the pages.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
